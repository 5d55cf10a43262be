"""The forms that a loader's batch may have, and walking through nested ones."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor, nn

from machin.distributed.messages import as_bytes
from machin.errors import ConfigError
from machin.frame.calling import call, describe

Pair = tuple[Any, Any]  # inputs and targets

_TARGET_KEYS = ("targets", "target", "labels", "label", "y")


def split(batch: Any) -> Pair:
    """The targets are a sequence's last entry, or a mapping's entry with a usual name."""
    if isinstance(batch, tuple | list):
        if len(batch) >= 2:
            return batch[0] if len(batch) == 2 else tuple(batch[:-1]), batch[-1]
        found = f"a {type(batch).__name__} of length {len(batch)}"
    elif isinstance(batch, Mapping):
        keys = [key for key in _TARGET_KEYS if key in batch]
        if len(keys) == 1 and len(batch) > 1:
            return {key: value for key, value in batch.items() if key != keys[0]}, batch[keys[0]]
        found = f"a dict with the keys {', '.join(map(str, batch))}"
    else:
        found = describe(batch)
    raise ConfigError(
        f"a batch is (inputs, targets), or a dict of inputs and one of {', '.join(_TARGET_KEYS)}; "
        f"but the loader gave {found}. For other forms, override Learner.split_batch."
    )


def forward(model: nn.Module, inputs: Any) -> Any:
    """A sequence is spread into the model, and a mapping is passed by name."""
    if isinstance(inputs, Tensor):
        return model(inputs)
    if isinstance(inputs, Mapping):
        return call(model, inputs)
    # A list of anything but tensors, such as texts, is one input.
    is_spread = type(inputs) in (tuple, list) and any(isinstance(i, Tensor) for i in leaves(inputs))
    return model(*inputs) if is_spread else model(inputs)


def leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, Tensor) or not isinstance(value, tuple | list | Mapping):
        yield value
    else:
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from leaves(item)


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, tuple | list):
        items = [map_tensors(function, item) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if isinstance(value, Mapping):
        return {key: map_tensors(function, item) for key, item in value.items()}
    return value


def moved(value: Any, device: torch.device, non_blocking: bool = False) -> Any:
    if isinstance(value, Tensor):
        return value if value.device == device else value.to(device, non_blocking=non_blocking)
    if all(leaf.device == device for leaf in leaves(value) if hasattr(leaf, "device")):
        return value
    if hasattr(value, "to"):  # such as a PackedSequence, part of which stays on the CPU
        return value.to(device)
    return map_tensors(lambda tensor: moved(tensor, device, non_blocking), value)


def count_samples(inputs: Any, targets: Any) -> int:
    """By the targets where there are any, because a sequence model's inputs may put time first."""
    if isinstance(targets, Tensor) and targets.ndim:
        return targets.shape[0]
    for leaf in leaves((targets, inputs)):
        if isinstance(leaf, Tensor) and leaf.ndim:
            return leaf.shape[0]
    raise ConfigError(
        "a batch needs a tensor whose first dimension counts its samples, but this one is "
        f"{describe(inputs)} and {describe(targets)}. Does the loader make batches?"
    )


def digest(value: Any) -> str:
    """Of the numbers and the text in a sample or a batch. Other objects do not count."""
    hashed = xxhash.xxh3_64()
    for leaf in leaves(value):
        if isinstance(leaf, Tensor) and leaf.numel() and leaf.layout is torch.strided:
            hashed.update(as_bytes([leaf]).numpy().tobytes())
        elif isinstance(leaf, np.ndarray | np.generic) and leaf.dtype != object:
            hashed.update(leaf.tobytes())
        elif isinstance(leaf, str | int | float):
            hashed.update(repr(leaf).encode())
    return hashed.hexdigest()


def flatten(value: Any, found: list[Any]) -> Any:
    """Append the leaves of plain containers to `found`, and return a hashable form of the rest."""
    kind = type(value)
    if kind is tuple or kind is list:
        return kind, (), tuple(flatten(item, found) for item in value)
    if kind is dict:
        return kind, tuple(value), tuple(flatten(item, found) for item in value.values())
    if value is None:
        return None
    found.append(value)
    return ...


def unflatten(form: Any, values: Iterator[Any]) -> Any:
    if form is ... or form is None:
        return form and next(values)
    kind, keys, children = form
    items = [unflatten(child, values) for child in children]
    return dict(zip(keys, items, strict=True)) if kind is dict else kind(items)
