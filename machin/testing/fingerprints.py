"""Everything that an object holds, saved or not, as comparable values by path."""

import types
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn

from machin.checkpoint.checksum import digest
from machin.checkpoint.tensors import as_array
from machin.checkpoint.tree import Encoder, has_state
from machin.errors import CheckpointError

_MODULE_INTERNALS = vars(nn.Module()).keys()
_CODE = (type, types.FunctionType, types.MethodType, types.ModuleType, types.BuiltinFunctionType)


def fingerprints(values: Mapping[str, Any]) -> dict[str, Any]:
    return {path: mark for name, value in values.items() for path, mark in _walk(value, name, ())}


def _walk(value: Any, path: str, parents: tuple[int, ...]) -> Iterator[tuple[str, Any]]:
    if id(value) in parents or isinstance(value, _CODE):
        return
    children: dict[str, Any]
    if isinstance(value, nn.Module):
        own = {key: item for key, item in vars(value).items() if key not in _MODULE_INTERNALS}
        members = own | value._parameters | value._buffers | value._modules
        children = {f".{key}": item for key, item in members.items()}
    elif has_state(value):
        children = {"": value.state_dict()}
        if type(value).__module__.partition(".")[0] not in ("torch", "machin"):  # it may omit some
            children |= {f".{key}": item for key, item in getattr(value, "__dict__", {}).items()}
    elif isinstance(value, Mapping):
        children = {f"[{key!r}]": item for key, item in value.items()}
    elif isinstance(value, list | tuple | deque):
        children = {f"[{i}]": item for i, item in enumerate(value)}
    elif (mark := _mark(value)) is not None:
        yield path, mark
        return
    else:
        children = {f".{key}": item for key, item in getattr(value, "__dict__", {}).items()}
    for step, child in children.items():
        yield from _walk(child, path + step, (*parents, id(value)))


def _mark(value: Any) -> Any:
    """A comparable stand-in for a value that a save could hold; None for any other object."""
    if isinstance(value, set | frozenset):
        return sorted(map(repr, value))
    encoder = Encoder()
    try:
        node = encoder.encode(value, "")
    except CheckpointError:
        return None
    return repr(node), [
        digest(as_array(t).tobytes()) for t in encoder.finish().values() if t.numel()
    ]


def differing(first: Mapping[str, Any], second: Mapping[str, Any]) -> list[str]:
    """The attributes that differ, each named once, without the indices within it."""
    paths = (path for path in {**first, **second} if first.get(path) != second.get(path))
    return list(dict.fromkeys(path.partition("[")[0] for path in paths))
