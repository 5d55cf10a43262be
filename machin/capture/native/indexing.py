"""The rules for operators that move elements: by an index that is checked first, or in blocks."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from machin.capture.native.builder import SUM, Builder
from machin.capture.native.rules import aten, rule
from machin.capture.native.statements import Access, Unsupported

Indices = Sequence[Tensor | None]


def _chosen(build: Builder, x: Tensor, indices: Indices, wraps: bool) -> tuple[list[int], Access]:
    """The shape and the elements of `x[indices]`."""
    given = {dim: index for dim, index in enumerate(indices) if index is not None}
    if not given or max(given) >= x.ndim:
        raise Unsupported("indexes a tensor of no dimensions")
    given = {dim: build.checked(index, x.shape[dim], wraps) for dim, index in given.items()}
    common = list(torch.broadcast_shapes(*(index.shape for index in given.values())))
    rest = [dim for dim in range(x.ndim) if dim not in given]
    # The indices' dimensions take the place of the ones that they index, if those are neighbours.
    place = min(given) if max(given) - min(given) < len(given) else 0
    before, after, whole = rest[:place], rest[place:], build.access(x)
    shape = [*(x.shape[dim] for dim in before), *common, *(x.shape[dim] for dim in after)]
    strides = [whole.strides[dim] for dim in rest]
    strides[place:place] = [0] * len(common)
    lookups = tuple(
        (build.access(index.view(*index.shape, *[1] * len(after), 1)[..., 0], shape), stride)
        for dim, index in given.items()
        for stride in [whole.strides[dim]]
    )
    return shape, Access(whole.memory, tuple(strides), whole.offset, lookups)


def _along(x: Tensor, dim: int, index: Tensor) -> Indices:
    return [*[None] * (dim % max(x.ndim, 1)), index.reshape(1) if index.ndim == 0 else index]


@rule(aten._assert_async)
def _assert(build: Builder, out: None, x: Tensor, message: str = "Expected a true value") -> None:
    """Newer versions of PyTorch check the inputs of some losses in this way."""
    build.require(x, message)


@rule(aten.index)
def _index(build: Builder, out: Tensor, x: Tensor, indices: Indices, wraps: bool = True) -> Tensor:
    shape, source = _chosen(build, x, indices, wraps)
    if shape != list(out.shape):
        raise Unsupported("has indices of an unusual shape")
    return build.copy(build.like(out), source)


@rule(aten.index_select)
def _index_select(build: Builder, out: Tensor, x: Tensor, dim: int, index: Tensor) -> Tensor:
    return _index(build, out, x, _along(x, dim, index), wraps=False)


@rule(aten.embedding)
def _embedding(build: Builder, out: Tensor, weight: Tensor, index: Tensor, *_: Any) -> Tensor:
    return _index(build, out, weight, [index], wraps=False)


def _as_rows(*tensors: Tensor) -> list[Tensor]:
    """To `gather` and `scatter`, a single number is a row of one."""
    return [tensor.reshape(1) if tensor.ndim == 0 else tensor for tensor in tensors]


@rule(aten.gather)
def _gather(build: Builder, out: Tensor, x: Tensor, dim: int, index: Tensor, **_: bool) -> Tensor:
    x, index, rows = _as_rows(x, index, result := build.like(out))
    build.copy(rows, build.looked_up(x, dim, build.checked(index, x.shape[dim])))
    return result


def _apart(build: Builder, values: Any, x: Tensor) -> Any:
    """Values that writing to `x` cannot change."""
    shared = isinstance(values, Tensor) and build.memory(values) is build.memory(x)
    return build.contiguous(values) if shared else values


def _combine(x: Tensor, adds: bool) -> str:
    return "{1}" if not adds else "{0} | {1}" if x.dtype == torch.bool else SUM.combine


# These work in place, so that a large tensor is not copied. Their plain forms start from a copy.


@rule(aten.scatter_)
def _scatter(
    build: Builder, _: Any, x: Tensor, dim: int, index: Tensor, values: Any, reduce: Any = None
) -> Tensor:
    if reduce not in (None, "add"):
        raise Unsupported(f"scatters with reduce={reduce!r}")
    rows, index = _as_rows(x, index)
    target = build.looked_up(rows, dim, build.checked(index, rows.shape[dim]))
    if isinstance(values, Tensor):
        values = _apart(build, _as_rows(values)[0][tuple(map(slice, index.shape))], x)
    build.loop(index.shape, target, "{0}", [values], x.dtype, _combine(x, bool(reduce)))
    return x


@rule(aten.scatter_add_)
def _scatter_add(build: Builder, out: Tensor, *arguments: Any) -> Tensor:
    return _scatter(build, out, *arguments, reduce="add")  # type: ignore[misc]


@rule(aten.index_put_)
def _index_put(
    build: Builder, _: Any, x: Tensor, indices: Indices, values: Tensor, adds: bool = False
) -> Tensor:
    shape, target = _chosen(build, x, indices, wraps=True)
    while values.ndim > len(shape) and len(values) == 1:
        values = values[0]
    build.loop(shape, target, "{0}", [_apart(build, values, x)], x.dtype, _combine(x, adds))
    return x


@rule(aten.index_add_)
def _index_add(
    build: Builder, _: Any, x: Tensor, dim: int, index: Tensor, values: Tensor, alpha: Any = 1
) -> Tensor:
    shape, target = _chosen(build, x, _along(x, dim, index), wraps=False)
    build.loop(
        shape, target, "{0} * {1}", [_apart(build, values, x), alpha], x.dtype, _combine(x, True)
    )
    return x


@rule(aten.embedding_dense_backward)
def _embedding_backward(
    build: Builder, out: Tensor, grad: Tensor, index: Tensor, _: int, padding: int, by_count: bool
) -> Tensor:
    if by_count:
        raise Unsupported("scales an embedding's gradient by frequency")
    result = _index_put(build, None, build.copy(build.like(out), 0), [index], grad, adds=True)
    if padding >= 0:
        build.copy(result[padding], 0)
    return result


@rule(aten.cat)
def _cat(build: Builder, out: Tensor, parts: Sequence[Tensor], dim: int = 0) -> Tensor:
    result = build.like(out)
    for place, part in zip(result.split([p.shape[dim] for p in parts], dim), parts, strict=True):
        build.copy(place, part)
    return result


@rule(aten.stack)
def _stack(build: Builder, out: Tensor, parts: Sequence[Tensor], dim: int = 0) -> Tensor:
    return _cat(build, out, [part.unsqueeze(dim) for part in parts], dim)


@rule(aten.repeat)
def _repeat(build: Builder, out: Tensor, x: Tensor, times: Sequence[int]) -> Tensor:
    x = x[(None,) * (len(times) - x.ndim)]
    shape = [length for pair in zip(times, x.shape, strict=True) for length in pair]
    spread = x[(None, slice(None)) * x.ndim]
    return build.copy(build.new(shape, x.dtype), spread).view(out.shape)


@rule(aten.flip)
def _flip(build: Builder, out: Tensor, x: Tensor, dims: Sequence[int]) -> Tensor:
    source = build.access(x)
    strides, offset = list(source.strides), source.offset
    for dim in dims if x.ndim else ():
        offset += (x.shape[dim] - 1) * strides[dim]
        strides[dim] *= -1
    return build.copy(build.like(out), Access(source.memory, tuple(strides), offset))


@rule(aten.select_backward)
def _select_backward(build: Builder, out: Tensor, grad: Tensor, _: Any, *place: int) -> Tensor:
    result = build.copy(build.like(out), 0)
    build.copy(aten.select(result, *place), grad)
    return result


@rule(aten.slice_backward)
def _slice_backward(build: Builder, out: Tensor, grad: Tensor, _: Any, *place: int) -> Tensor:
    result = build.copy(build.like(out), 0)
    build.copy(aten.slice(result, *place), grad)
    return result
