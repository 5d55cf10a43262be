"""A batch of transitions, and how a user's transition becomes one."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from machin.errors import ConfigError, nearest, suggest

_REQUIRED = ("state", "action", "next_state", "reward", "terminal")
_SCALARS = {
    "reward": torch.float32,
    "terminal": torch.bool,
    "truncated": torch.bool,
    "env": torch.int64,
}


class Batch(dict[str, Any]):
    """Transitions by field, with attribute access. Every tensor's first dimension is the batch.

    `state` and `next_state` are dicts of tensors, and `action` is a tensor. `reward`, `terminal`,
    `truncated` and `env` (which environment a row came from) are `[B, 1]`. Other fields are the
    user's own.
    """

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(f"the batch has no field {name}.{suggest(name, self)}") from None

    def __setattr__(self, name: str, value: Any) -> None:
        self[name] = value

    def map(self, function: Callable[[Tensor], Tensor]) -> "Batch":
        """A batch with `function` applied to every tensor."""
        return Batch(
            (name, {k: function(v) for k, v in f.items()} if type(f) is dict else function(f))
            for name, f in self.items()
        )

    def to(self, device: torch.device) -> "Batch":
        """The batch on `device`."""
        return self if self["reward"].device == device else self.map(lambda t: t.to(device))


def _tensor(value: Any, where: str, rows: int | None) -> Tensor:
    if not isinstance(value, Tensor):
        try:
            value = torch.tensor(value if isinstance(value, float) else np.array(value))
        except (TypeError, ValueError):
            raise ConfigError(
                f"transition, {where}: a buffer holds tensors and numbers, not {value!r:.60}."
            ) from None
    value = value.detach()
    if value.ndim == 0 and rows == 1:
        return value.reshape(1, 1)
    if value.ndim == 0 or len(value) != (len(value) if rows is None else rows):
        raise ConfigError(
            f"transition, {where}: the first dimension must be {rows or 'the batch'}, but the "
            f"shape is {list(value.shape)}. Add one with unsqueeze(0)."
        )
    return value


def require_finite(value: Tensor, where: str) -> None:
    if value.is_floating_point() and not math.isfinite(value.sum(dtype=torch.float64)):
        raise ConfigError(f"transition, {where}: it holds NaN or infinity.")


def as_batch(fields: Mapping[str, Any], rows: int | None = None) -> Batch:
    """Check the fields and bring them into a Batch's form. `fields` is not changed."""
    if not isinstance(fields, Mapping):
        raise ConfigError(f"a transition is a dict, not {type(fields).__name__}.")
    for name in _REQUIRED:
        if name not in fields:
            found = nearest(name, fields.keys() - {*_REQUIRED, *_SCALARS})
            hint = f" Is it {found}?" if found else ""
            raise ConfigError(f"transition: {name} is missing.{hint}")
    batch = Batch()
    for name in dict.fromkeys((*_REQUIRED, *fields)):
        value = fields[name]
        if name == "action" and isinstance(value, Mapping):
            if len(value) != 1:
                raise ConfigError(
                    f"transition, action: expected one entry, but it has {list(value)}. "
                    "Store the others as keys of the transition itself."
                )
            (value,) = value.values()
        if name in ("state", "next_state") and not (isinstance(value, Mapping) and value):
            raise ConfigError(f'transition, {name}: expected a dict such as {{"state": tensor}}.')
        if isinstance(value, Mapping) and name not in _SCALARS:
            batch[name] = {key: _tensor(v, f"{name}[{key!r}]", rows) for key, v in value.items()}
        else:
            batch[name] = _tensor(value, name, rows)
        rows = rows or len(next(iter(batch["state"].values())))
    assert rows is not None
    if batch["state"].keys() != batch["next_state"].keys():
        raise ConfigError("transition: state and next_state must have the same keys.")
    batch.setdefault("truncated", torch.zeros(rows, dtype=torch.bool))
    batch.setdefault("env", torch.arange(rows))
    for name, dtype in _SCALARS.items():
        if batch[name].numel() != rows:
            raise ConfigError(f"transition, {name}: expected one number per transition.")
        batch[name] = batch[name].reshape(rows, 1).to(dtype)
    require_finite(batch["reward"], "reward")
    return batch


def as_episode(transitions: Iterable[Mapping[str, Any]]) -> list[Batch]:
    """One batch per transition. An episode that did not terminate is marked as cut short."""
    if isinstance(transitions, Mapping):
        raise ConfigError("an episode is a list of transitions, not one dict.")
    batches = [as_batch(transition, 1) for transition in transitions]
    if batches:
        batches[-1]["truncated"] = batches[-1]["truncated"] | ~batches[-1]["terminal"]
    return batches
