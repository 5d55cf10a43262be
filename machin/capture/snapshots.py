"""Undoing what a trace does to Python's objects, so that the eager call after it counts once."""

import random
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from types import CellType
from typing import Any

import numpy as np
import torch

from machin.capture.guard import ABSENT, same

GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)

Undo = Callable[[], bool]
"""Puts something back as it was, and returns whether it had changed."""


def _undo(read: Callable[[], Any], write: Callable[[Any], object]) -> Undo:
    before = read()

    def undo() -> bool:
        if same(before, read()):
            return False
        write(before)
        return True

    return undo


def of_container(container: Any) -> Undo:
    def write(items: tuple[Any, ...]) -> None:
        container.clear()
        if isinstance(container, dict):
            for key, value in items:
                container[key] = value
        else:
            (container.extend if hasattr(container, "extend") else container.update)(items)

    return _undo(
        partial(tuple, container.items() if isinstance(container, dict) else container), write
    )


def of_array(array: Any) -> Undo:
    before = array.copy()
    return _undo(array.tobytes, lambda _: np.copyto(array, before))


def of_name(owner: Any, namespace: dict[str, Any], name: str) -> Undo:
    """An entry of the namespace of `owner`. A class must be told, because it caches lookups."""

    def write(value: Any) -> None:
        if isinstance(owner, type):
            type.__delattr__(owner, name) if value is ABSENT else type.__setattr__(
                owner, name, value
            )
        elif value is ABSENT:
            del namespace[name]
        else:
            namespace[name] = value

    return _undo(partial(namespace.get, name, ABSENT), write)


def of_stored_fakes(namespace: dict[str, Any]) -> Undo:
    """An object's `__dict__`, where a `cached_property` stores its value without assigning it."""
    before = namespace.copy()

    def undo() -> bool:
        now = namespace.copy()  # another thread may be changing it
        names = [k for k, v in now.items() if before.get(k, ABSENT) is not v and _holds_fake(v)]
        for name in names:
            del namespace[name]
        namespace.update({name: before[name] for name in names if name in before})
        return bool(names)

    return undo


def _holds_fake(value: Any, depth: int = 4) -> bool:
    from torch._subclasses.fake_tensor import FakeTensor

    if isinstance(value, torch.Tensor) or not depth:
        return isinstance(value, FakeTensor)
    if not isinstance(value, list | tuple):
        value = (value if isinstance(value, dict) else getattr(value, "__dict__", {})).values()
    return any(_holds_fake(item, depth - 1) for item in value)


def contents(cell: CellType) -> Any:
    with suppress(ValueError):
        return cell.cell_contents
    return ABSENT


def of_cell(cell: CellType) -> Undo:
    def write(value: Any) -> None:
        if value is ABSENT:
            del cell.cell_contents
        else:
            cell.cell_contents = value

    return _undo(partial(contents, cell), write)


def of_generator(generator: Any) -> Undo:
    if isinstance(generator, random.SystemRandom | torch.Generator):
        return lambda: False  # one has no state, and fake tensors draw nothing from the other
    if isinstance(generator, random.Random):
        return _undo(generator.getstate, generator.setstate)
    if isinstance(generator, np.random.RandomState):
        return _of_numpy_state(partial(generator.get_state, legacy=False), generator.set_state)
    bits = generator.bit_generator
    return _of_numpy_state(partial(getattr, bits, "state"), partial(setattr, bits, "state"))


def of_global_generators() -> tuple[Undo, Undo]:
    numpys = _of_numpy_state(partial(np.random.get_state, legacy=False), np.random.set_state)
    return _undo(random.getstate, random.setstate), numpys


def _of_numpy_state(read: Callable[[], Any], write: Callable[[Any], object]) -> Undo:
    state = read()
    return _undo(lambda: _comparable(read()), lambda _: write(state))


def _comparable(state: Any) -> Any:
    if isinstance(state, dict):
        return tuple(map(_comparable, state.values()))
    return state.tobytes() if isinstance(state, np.ndarray) else state


def of_cache(function: Any) -> Undo:
    """A `functools.cache` that was filled during a trace may hold fake tensors."""
    forget = _undo(lambda: function.cache_info().misses, lambda _: function.cache_clear())
    return lambda: forget() and False  # an empty cache changes no result
