"""A ring buffer with one preallocated tensor per field."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from machin.arguments import Count, checked
from machin.checkpoint import Table
from machin.errors import ConfigError
from machin.frame.buffers.batch import Batch, as_batch, as_episode
from machin.frame.devices import parse_device

Key = tuple[str, ...]  # ("reward",), or ("state", "image") for an entry of a dict


def _flatten(batch: Batch) -> dict[Key, Tensor]:
    flat: dict[Key, Tensor] = {}
    for name, field in batch.items():
        if type(field) is dict:
            for key, value in field.items():
                flat[name, key] = value
        else:
            flat[name,] = field
    return flat


def _names(keys: Iterable[Key]) -> str:
    return ", ".join(".".join(key) for key in keys)


class Buffer:
    """The last `buffer_size` transitions. The first one stored fixes the fields and their shapes.

    Columns are allocated whole and never move, so a captured step can read them. On the CPU the
    system provides a column's memory only as its rows are written.
    """

    @checked
    def __init__(self, buffer_size: Count, buffer_device: str | torch.device = "cpu") -> None:
        self.buffer_size = buffer_size
        self.buffer_device = parse_device(buffer_device)
        self._columns: dict[Key, Tensor] = {}
        self._arrays: dict[Key, Any] = {}  # the columns' memory
        self._notes: dict[Key, Tensor] = {}
        self._stored = 0  # since the last clear, overwritten ones included

    def size(self) -> int:
        return min(self._stored, self.buffer_size)

    def __len__(self) -> int:
        return self.size()

    @property
    def dropped(self) -> int:
        """How many transitions have been overwritten since the last `clear`."""
        return self._stored - self.size()

    def clear(self) -> None:
        self._stored = 0

    def store_transition(self, transition: Mapping[str, Any]) -> None:
        self.store_batch(as_batch(transition, 1))

    def store_episode(self, episode: Iterable[Mapping[str, Any]]) -> None:
        batches = as_episode(episode)
        self.check(batches)
        for batch in batches:
            self.store_batch(batch)

    def check(self, batches: list[Batch]) -> None:
        """Raise what storing these would raise, and store nothing."""
        for batch in batches:
            self._check(_flatten(batch), self._columns or _flatten(batches[0]))

    def _check(self, flat: dict[Key, Tensor], columns: dict[Key, Tensor]) -> None:
        if flat.keys() != columns.keys():
            raise ConfigError(
                "every transition needs the same fields, but this one differs from the first in "
                f"{_names(flat.keys() ^ columns.keys())}."
            )
        for key, value in flat.items():
            if value.shape[1:] != columns[key].shape[1:]:
                raise ConfigError(
                    f"transition, {_names([key])}: a row has shape {list(value.shape[1:])}, but "
                    f"the first one stored had {list(columns[key].shape[1:])}."
                )

    def store_batch(self, batch: Mapping[str, Any]) -> None:
        """Store each row of a batch as a transition."""
        flat = _flatten(batch if isinstance(batch, Batch) and "env" in batch else as_batch(batch))
        if not self._columns:
            self._columns = {key: self._allocate(value) for key, value in flat.items()}
            self._view_as_arrays()
        columns, count = self._columns, len(flat["reward",])
        self._check(flat, columns)
        if count > self.buffer_size:
            raise ConfigError(f"{count} transitions do not fit a buffer of {self.buffer_size}.")
        start = self._stored % self.buffer_size
        rows: Any = slice(start, start + count)
        if rows.stop > self.buffer_size:
            rows = torch.arange(start, rows.stop, device=self.buffer_device) % self.buffer_size
        for key, value in flat.items():
            column = columns[key]
            if value.dtype != column.dtype and not column.is_floating_point():
                column = columns[key] = self._widen(column, value.dtype)
                self._view_as_arrays()
            column[rows] = value.detach().to(column)
        self._stored += count

    def _store_like_the_last(self, flat: dict[Key, Any], count: int) -> bool:
        """A runner's short cut for rows of a form already stored, with lists for scalars.

        NumPy copies a few numbers at a fifth of torch's cost. False if the long way is needed.
        """
        arrays, start = self._arrays, self._stored % self.buffer_size
        rows = slice(start, start + count)
        if rows.stop > self.buffer_size or flat.keys() != arrays.keys():
            return False
        for key, value in flat.items():
            if type(value) is list:
                arrays[key][rows, 0] = value
            else:
                arrays[key][rows] = value.numpy()
        self._stored += count
        return True

    def _view_as_arrays(self) -> None:
        try:
            self._arrays = {key: column.numpy() for key, column in self._columns.items()}
        except TypeError:  # a device or a dtype that NumPy lacks
            self._arrays = {}

    def _allocate(self, like: Tensor) -> Tensor:
        shape = (self.buffer_size, *like.shape[1:])
        try:
            return torch.empty(shape, dtype=like.dtype, device=self.buffer_device)
        except RuntimeError as error:
            raise ConfigError(
                f"a buffer column of shape {list(shape)} does not fit in memory. Lower replay_size."
            ) from error

    def _widen(self, column: Tensor, dtype: torch.dtype) -> Tensor:
        """A field that began as `0` must not round a later `0.5`."""
        if (wide := torch.promote_types(column.dtype, dtype)) == column.dtype:
            return column
        wider = self._allocate(column[:0].to(wide))
        wider[: self.size()] = column[: self.size()]
        return wider

    def sample_rows(self, batch_size: int) -> Tensor:
        """Row numbers drawn uniformly, with replacement, from torch's global generator."""
        if not self._stored:
            raise ConfigError("the buffer is empty, so nothing can be sampled.")
        return torch.randint(self.size(), (batch_size,))

    def all_rows(self) -> Tensor:
        """The numbers of all the rows in use, oldest first."""
        return torch.arange(self.dropped, self._stored) % self.buffer_size

    def gather(self, rows: Tensor) -> Batch:
        """A copy of these rows."""
        rows, batch = rows.to(self.buffer_device), Batch()
        for columns in (self._columns, self._notes):
            for key, column in columns.items():
                if len(key) == 1:
                    batch[key[0]] = column.index_select(0, rows)
                else:
                    batch.setdefault(key[0], {})[key[1]] = column.index_select(0, rows)
        return batch

    def sample_batch(self, batch_size: int) -> Batch:
        return self.gather(self.sample_rows(batch_size))

    def annotate(self, rows: Tensor, **fields: Tensor) -> None:
        """Attach values computed for one update, such as advantages. They are not saved."""
        for name, values in fields.items():
            if (name,) not in self._notes:
                self._notes[name,] = self._allocate(values)
            self._notes[name,][rows] = values.detach().to(self.buffer_device)

    def end_episodes(self, envs: Iterable[int]) -> None:
        """Mark the latest transition of each of these environments as truncated."""
        rows = self.all_rows()
        for env in envs if self._stored else ():
            own = rows[self._columns["env",][rows, 0].cpu() == env]
            self._columns["truncated",][own[-1:]] = True

    def state_dict(self) -> dict[str, Any]:
        rows = Table((str(i), c[: self.size()]) for i, c in enumerate(self._columns.values()))
        keys = list(self._columns)
        return {"capacity": self.buffer_size, "stored": self._stored, "keys": keys, "rows": rows}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        size = min(state["stored"], state["capacity"])
        if size > self.buffer_size:
            raise ConfigError(f"{size} transitions do not fit a buffer of {self.buffer_size}")
        moved = state["capacity"] != self.buffer_size
        columns = {}
        for key, rows in zip(state["keys"], state["rows"].values(), strict=True):
            column = self._columns.get(key)
            if column is None or (column.shape[1:], column.dtype) != (rows.shape[1:], rows.dtype):
                column = self._allocate(rows)
            column[:size] = rows.roll(-state["stored"], 0) if moved and size else rows
            columns[key] = column
        self._columns.clear()
        self._columns.update(columns)
        self._view_as_arrays()
        self._stored = size if moved else state["stored"]

    def __getstate__(self) -> dict[str, Any]:
        # Raw bytes, because multiprocessing would share tensors between two separate cursors.
        state = self.state_dict()
        rows = {
            name: (c.cpu().flatten().view(torch.uint8).numpy(), c.dtype, c.shape)
            for name, c in state["rows"].items()
        }
        return vars(self) | {
            "_columns": {},
            "_arrays": {},
            "_notes": {},
            "_pickled": state | {"rows": rows},
        }

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        state = attributes.pop("_pickled")
        vars(self).update(attributes)
        rows = {
            name: torch.tensor(data).view(dtype).view(shape)
            if data.size
            else torch.empty(shape, dtype=dtype)
            for name, (data, dtype, shape) in state["rows"].items()
        }
        Buffer.load_state_dict(self, state | {"rows": rows})
