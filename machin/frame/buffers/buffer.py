"""A ring buffer with one preallocated tensor per field."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from machin.arguments import Count, checked
from machin.checkpoint import Table
from machin.errors import ConfigError
from machin.frame.buffers.batch import Batch, as_batch, as_episode
from machin.frame.buffers.links import Links, NextImages
from machin.frame.devices import parse_device

Key = tuple[str, ...]  # ("reward",), or ("state", "image") for an entry of a dict
_SCALARS = ("reward", "terminal", "truncated", "env")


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


def _image_keys(flat: dict[Key, Tensor]) -> list[str]:
    """The keys of a state that are worth keeping only once."""
    return [
        key[1]
        for key, value in flat.items()
        if key[0] == "next_state"
        and value.ndim >= (3 if value.dtype == torch.uint8 else 4)
        and (value.shape, value.dtype) == (flat["state", key[1]].shape, flat["state", key[1]].dtype)
    ]


class Buffer:
    """The last `buffer_size` transitions. The first one stored fixes the fields and their shapes.

    Columns are allocated whole and never move, so a captured step can read them. On the CPU the
    system provides a column's memory only as its rows are written. An image is kept once, where
    one row's `next_state` is a later row's `state`.
    """

    @checked
    def __init__(self, buffer_size: Count, buffer_device: str | torch.device = "cpu") -> None:
        self.buffer_size = buffer_size
        self.buffer_device = parse_device(buffer_device)
        self._columns: dict[Key, Tensor] = {}
        self._arrays: dict[Key, Any] = {}  # the columns' memory
        self._scalars: list[Any] = []
        self._notes: dict[Key, Tensor] = {}
        self._stored = 0  # since the last clear, overwritten ones included
        self._links: Links | None = None  # kept up only where something needs them
        self._images: NextImages | None = None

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
        if self._links is not None:
            self._link()
        if self._images is not None:
            self._images.clear()

    def store_transition(self, transition: Mapping[str, Any]) -> None:
        self.store_batch(as_batch(transition, 1))

    def store_episode(self, episode: Iterable[Mapping[str, Any]]) -> None:
        batches = as_episode(episode)
        self._check_all(batches)
        for batch in batches:
            self.store_batch(batch)

    def _check_all(self, batches: list[Batch]) -> None:
        """Raise what storing these would raise, and store nothing."""
        for batch in batches:
            self._check(_flatten(batch), self._fields() or _flatten(batches[0]))

    def _fields(self) -> dict[Key, Tensor]:
        """For each field that a transition has, a column of its shape and dtype."""
        images = {("next_state", key): column for key, column in self._image_columns().items()}
        return self._columns | images if images else self._columns

    def _image_columns(self) -> dict[str, Tensor]:
        keys = () if self._images is None else self._images.pools
        return {key: self._columns["state", key] for key in keys}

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

    @torch.inference_mode(False)  # what it allocates is written to in either mode
    def store_batch(self, batch: Mapping[str, Any]) -> None:
        """Store each row of a batch as a transition."""
        flat = _flatten(batch if isinstance(batch, Batch) and "env" in batch else as_batch(batch))
        if not self._columns:
            self._start(flat)
        columns, count = self._columns, len(flat["env",])
        self._check(flat, self._fields())
        if count > self.buffer_size:
            raise ConfigError(f"{count} transitions do not fit a buffer of {self.buffer_size}.")
        start = self._stored % self.buffer_size
        rows: Any = slice(start, start + count)
        if rows.stop > self.buffer_size:
            rows = torch.arange(start, rows.stop, device=self.buffer_device) % self.buffer_size
        for key, value in flat.items():
            home = key if key in columns else ("state", key[1])
            if value.dtype != columns[home].dtype and not columns[home].is_floating_point():
                self._widen(home, value.dtype)
            if key is home:
                columns[key][rows] = value.detach().to(columns[key])
        if self._images is not None:
            for i in range(count):
                images = {key: flat["next_state", key][i].detach() for key in self._images.pools}
                self._images.put((start + i) % self.buffer_size, images)
        self._advance(count)

    def _start(self, flat: dict[Key, Tensor]) -> None:
        images = _image_keys(flat)
        unneeded = [("next_state", key) for key in images]
        self._columns = {k: self._allocate(v) for k, v in flat.items() if k not in unneeded}
        self._view_as_arrays()
        if images:
            self._images = NextImages({key: self._columns["state", key] for key in images})
            self._link()

    def _advance(self, count: int) -> None:
        """Take in the rows that have just been written after the newest."""
        first = self._stored
        self._stored += count
        if self._links is not None:
            column = (self._arrays or self._columns)["env",]
            envs = [int(column[i % self.buffer_size, 0]) for i in range(first, self._stored)]
            for row, before in self._links.add(envs, first, self.dropped):
                if self._images is not None and before is not None:
                    self._images.share(before, row, self._image_columns())

    def _link(self) -> None:
        """Link the rows that are here, and from now on each new one."""
        self._links = self._links or Links(self.buffer_size, self.buffer_device)
        envs = self._columns["env",][self.all_rows(), 0] if self._stored else torch.empty(0)
        self._links.rebuild(envs, self.dropped)

    def _store_like_the_last(self, keys: list[Key], values: list[Any], scalars: Any) -> bool:
        """A runner's short cut for rows of a form already stored. False if the long way is needed.

        `values` are the arrays of the fields `keys`, and `scalars` the lists of reward, terminal
        and truncated. For a few numbers NumPy costs a fifth of torch, and a memoryview less again.
        """
        arrays, (rewards, terminals, cuts) = self._arrays, scalars
        start, count = self._stored % self.buffer_size, len(rewards)
        if start + count > self.buffer_size or len(keys) + len(_SCALARS) != len(arrays):
            return False
        rows = slice(start, start + count)
        for i, key in enumerate(keys):
            arrays[key][rows] = values[i]
        reward, terminal, truncated, env = self._scalars
        for i in range(count):
            row = start + i
            reward[row], terminal[row], truncated[row] = rewards[i], terminals[i], cuts[i]
            env[row] = i
        self._advance(count)
        return True

    def _view_as_arrays(self) -> None:
        try:
            self._arrays = {key: column.numpy() for key, column in self._columns.items()}
        except TypeError:  # a device or a dtype that NumPy lacks
            self._arrays = {}
        views = (self._arrays[name,].reshape(-1) for name in _SCALARS if (name,) in self._arrays)
        self._scalars = [memoryview(view) for view in views]

    def _allocate(self, like: Tensor) -> Tensor:
        shape = (self.buffer_size, *like.shape[1:])
        try:
            return torch.empty(shape, dtype=like.dtype, device=self.buffer_device)
        except RuntimeError as error:
            raise ConfigError(
                f"a buffer column of shape {list(shape)} does not fit in memory. Lower replay_size."
            ) from error

    def _widen(self, key: Key, dtype: torch.dtype) -> None:
        """A field that began as `0` must not round a later `0.5`."""
        column = self._columns[key]
        if (wide := torch.promote_types(column.dtype, dtype)) == column.dtype:
            return
        self._columns[key] = self._allocate(column[:0].to(wide))
        self._columns[key][: self.size()] = column[: self.size()]
        self._view_as_arrays()
        if self._images is not None and key[0] == "state" and key[1] in self._images.pools:
            self._images.pools[key[1]] = self._images.pools[key[1]].to(wide)

    def _require_rows(self) -> None:
        if not self._stored:
            raise ConfigError("the buffer is empty, so nothing can be sampled.")

    def sample_rows(self, batch_size: int) -> Tensor:
        """Row numbers drawn uniformly, with replacement, from torch's global generator."""
        self._require_rows()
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
        if self._images is not None and self._links is not None:
            images = self._images.gather(rows, self._links.next[rows], self._image_columns())
            found = batch.get("next_state", {}) | images
            batch["next_state"] = {key: found[key] for key in batch["state"]}
        return batch

    def _follow(self, rows: Tensor, steps: int) -> tuple[Tensor, Tensor]:
        """Up to `steps` rows of an episode from each of these, and which are new; `[B, steps]`.

        A path stays on its last row where the episode ends, or has not been stored any further.
        """
        assert self._links is not None
        path = [rows.to(self.buffer_device)]
        new = [torch.ones_like(path[0], dtype=torch.bool)]
        for _ in range(steps - 1):
            row = path[-1]
            ended = self._columns["terminal",][row, 0] | self._columns["truncated",][row, 0]
            path.append(torch.where(ended, row, self._links.next[row]))
            new.append(path[-1] != row)
        return torch.stack(path, 1), torch.stack(new, 1)

    def sample_batch(self, batch_size: int) -> Batch:
        return self.gather(self.sample_rows(batch_size))

    def annotate(self, rows: Tensor, **fields: Tensor) -> None:
        """Attach values computed for one update, such as advantages. They are not saved."""
        for name, values in fields.items():
            if (name,) not in self._notes:
                self._notes[name,] = self._allocate(values)
            self._notes[name,][rows] = values.detach().to(self.buffer_device)

    def _end_episodes(self, envs: Iterable[int] | None) -> None:
        """Mark the latest transition of each of these environments (None: all) as truncated."""
        if not self._stored:
            return
        rows = self.all_rows()
        owners = self._columns["env",][rows, 0].cpu()
        for env in owners.unique().tolist() if envs is None else envs:
            self._columns["truncated",][rows[owners == env][-1:]] = True

    def state_dict(self) -> dict[str, Any]:
        rows = Table((str(i), c[: self.size()]) for i, c in enumerate(self._columns.values()))
        keys = list(self._columns)
        state = {"capacity": self.buffer_size, "stored": self._stored, "keys": keys, "rows": rows}
        if self._images is not None:
            owners, images = self._images.kept()
            state |= {"image_rows": owners, "images": Table(images)}
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if "priorities" in state:
            raise ConfigError("it was saved with priorities")
        self._load_rows(state)

    def _shift(self, state: Mapping[str, Any]) -> int:
        """The saved row that becomes row 0: in another capacity, the oldest."""
        wrapped = state["stored"] > state["capacity"] != self.buffer_size
        return state["stored"] % state["capacity"] if wrapped else 0

    def _load_rows(self, state: Mapping[str, Any]) -> None:
        size, shift = min(state["stored"], state["capacity"]), self._shift(state)
        if size > self.buffer_size:
            raise ConfigError(f"{size} transitions do not fit a buffer of {self.buffer_size}")
        columns = {}
        for key, rows in zip(state["keys"], state["rows"].values(), strict=True):
            column = self._columns.get(key)
            if column is None or (column.shape[1:], column.dtype) != (rows.shape[1:], rows.dtype):
                column = self._allocate(rows)
            column[:size] = rows.roll(-shift, 0) if shift else rows
            columns[key] = column
        self._columns.clear()
        self._columns.update(columns)
        self._view_as_arrays()
        self._stored = state["stored"] if state["capacity"] == self.buffer_size else size
        self._images = None
        if images := state.get("images"):
            self._images = NextImages({key: columns["state", key] for key in images})
            for i, row in enumerate(state["image_rows"].tolist()):
                self._images.put((row - shift) % size, {key: images[key][i] for key in images})
        if images or self._links is not None:
            self._link()

    def __getstate__(self) -> dict[str, Any]:
        # Raw bytes, because multiprocessing would share tensors between two separate cursors.
        state = Buffer.state_dict(self)
        for name in state.keys() & {"rows", "images"}:
            state[name] = {
                key: (c.cpu().flatten().view(torch.uint8).numpy(), c.dtype, c.shape)
                for key, c in state[name].items()
            }
        emptied: dict[str, Any] = {"_columns": {}, "_arrays": {}, "_scalars": [], "_notes": {}}
        emptied |= {"_links": None, "_images": None}
        return vars(self) | emptied | {"_pickled": state, "_linked": self._links is not None}

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        state, linked = attributes.pop("_pickled"), attributes.pop("_linked", False)
        vars(self).update({"_links": None} | attributes)
        for name in state.keys() & {"rows", "images"}:
            state[name] = {
                key: torch.tensor(data).view(dtype).view(shape)
                if data.size
                else torch.empty(shape, dtype=dtype)
                for key, (data, dtype, shape) in state[name].items()
            }
        if linked:
            self._links = Links(self.buffer_size, self.buffer_device)
        self._load_rows(state)
