"""The check, before each call, that a graph still describes the objects it was traced from."""

import operator
from collections.abc import Callable, Sized
from itertools import repeat
from typing import Any

from torch import Tensor

ABSENT = object()
_requires_grad = operator.attrgetter("requires_grad")


def same(old: Any, new: Any) -> bool:
    """Identity, or equality where a value cannot change in place."""
    if old is new:
        return True
    if type(old) is not type(new):
        return False
    if isinstance(old, tuple):
        return len(old) == len(new) and all(map(same, old, new))
    return isinstance(old, int | float | str | bytes) and old == new


class Guard:
    """Runs before every step, so each kind of check is one pass of `map` over flat lists."""

    def __init__(self) -> None:
        self._dicts: list[dict[Any, Any]] = []
        self._keys: list[Any] = []
        self._values: list[Any] = []
        self._names: list[str] = []
        self._sized: list[Sized] = []
        self._lengths: list[int] = []
        self._tensors: list[Tensor] = []
        self._addresses: list[int] = []
        self._trainable: list[bool] = []
        self._probes: list[tuple[Callable[[], Any], Any, str]] = []

    def entry(self, mapping: dict[Any, Any], key: Any, name: str) -> None:
        self._dicts.append(mapping)
        self._keys.append(key)
        self._values.append(dict.get(mapping, key, ABSENT))
        self._names.append(name)

    def length(self, container: Sized) -> None:
        self._sized.append(container)
        self._lengths.append(len(container))

    def tensor(self, tensor: Tensor) -> None:
        """`module.to(...)` keeps each parameter object but gives it other memory."""
        self._tensors.append(tensor)
        self._addresses.append(tensor.data_ptr())
        self._trainable.append(tensor.requires_grad)

    def probe(self, read: Callable[[], Any], name: str) -> None:
        self._probes.append((read, read(), name))

    def change(self) -> str | None:
        """What has changed since the trace, or None."""
        now = map(dict.get, self._dicts, self._keys, repeat(ABSENT))
        if not all(map(operator.is_, now, self._values)):
            for i, (mapping, key) in enumerate(zip(self._dicts, self._keys, strict=True)):
                if not same(self._values[i], value := dict.get(mapping, key, ABSENT)):
                    return self._names[i]
                self._values[i] = value
        if list(map(len, self._sized)) != self._lengths:
            return "the number of layers, hooks or entries of a container"
        if (
            list(map(Tensor.data_ptr, self._tensors)) != self._addresses
            or list(map(_requires_grad, self._tensors)) != self._trainable
        ):
            return "a tensor's memory or requires_grad"
        for read, value, name in self._probes:
            if not same(value, read()):
                return name
        return None

    def changed_floats(self) -> list[tuple[dict[Any, Any], Any]]:
        return [
            (mapping, key)
            for mapping, key, old in zip(self._dicts, self._keys, self._values, strict=True)
            if type(old) in (int, float)
            and isinstance(new := dict.get(mapping, key), float)
            and new != old
        ]
