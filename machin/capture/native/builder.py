"""`Builder`: the statements of a program, written in terms of tensors on the `meta` device.

Such a tensor has a shape, strides and a storage, but no values. So PyTorch itself works out what a
view refers to, and no view needs a rule.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from machin.capture.native.statements import (
    TYPES,
    Access,
    Call,
    Loop,
    Memory,
    Number,
    Statement,
    Unsupported,
    converted,
    literal,
)

MOST_ELEMENTS = 1 << 22
"""A loop runs on one thread, so a longer one is left to TorchInductor."""
_LONGEST_FLOAT_SUM = 1 << 16  # beyond it, adding in turn loses more digits than PyTorch does

Operand = Tensor | Access | Number
"""A tensor is broadcast to the loop's shape. An access already has the loop's dimensions."""


class Reduction(NamedTuple):
    combine: str
    start: Number


SUM = Reduction("{0} + {1}", 0)


def extent(tensor: Tensor) -> int:
    """The number of elements from a tensor's first to its last."""
    return 1 + sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))


class Builder:
    def __init__(self) -> None:
        self.statements: list[Statement] = []
        self.pauses: list[Tensor] = []
        self.complaints: list[str] = []
        """The tensors that Python adds up over the ranks, one between each two stages."""
        # By their storages, which are kept so that no id is used twice.
        self._memories: dict[int, tuple[Memory, torch.UntypedStorage]] = {}
        self._constants: dict[Memory, Number] = {}  # those that hold one known value throughout
        self._checked: dict[Memory, dict[object, Tensor]] = {}

    # Tensors.

    def new(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """A contiguous tensor in the scratch memory."""
        return self.like(torch.empty(tuple(shape), dtype=dtype, device="meta"))

    def like(self, model: Tensor) -> Tensor:
        """A tensor in the scratch memory with the shape, the strides and the dtype of another."""
        if model.dtype not in TYPES or model.layout != torch.strided or not model.numel():
            what = "an empty tensor" if model.dtype in TYPES else f"a tensor of {model.dtype}"
            raise Unsupported(f"has {what}")
        tensor = torch.empty_strided(model.shape, model.stride(), dtype=model.dtype, device="meta")
        storage = tensor.untyped_storage()
        self._memories[id(storage)] = Memory(model.dtype, extent(tensor)), storage
        return tensor

    def memory(self, tensor: Tensor) -> Memory:
        memory, _ = self._memories.get(id(tensor.untyped_storage()), (None, None))
        if memory is None or memory.dtype != tensor.dtype or tensor.is_neg():
            raise Unsupported("reads a tensor's memory as another type")
        if not tensor.numel():
            raise Unsupported("has an empty tensor")
        if int(tensor.storage_offset()) + extent(tensor) > memory.size:
            raise Unsupported("has a view that reaches past its tensor")
        return memory

    def access(self, tensor: Tensor, shape: Sequence[int] | None = None) -> Access:
        """The elements of a tensor in a loop over `shape`, to which it is broadcast."""
        shape = tensor.shape if shape is None else shape
        strides = tensor.expand(tuple(shape)).stride()
        strides = tuple(stride if n > 1 else 0 for stride, n in zip(strides, shape, strict=True))
        return Access(self.memory(tensor), strides, int(tensor.storage_offset()))

    def looked_up(self, tensor: Tensor, dim: int, index: Tensor) -> Access:
        """The elements of `tensor` in a loop over a checked `index`, which chooses along `dim`."""
        whole, lookup = self.access(tensor), self.access(index)
        if index.ndim != tensor.ndim:
            raise Unsupported("has an index with another number of dimensions than its tensor")
        dim, strides = dim % tensor.ndim, []
        for other, (length, room) in enumerate(zip(index.shape, tensor.shape, strict=True)):
            if other != dim and length > room:
                raise Unsupported("has an index that is larger than its tensor")
            strides.append(whole.strides[other] if other != dim and length > 1 else 0)
        return Access(whole.memory, tuple(strides), whole.offset, ((lookup, whole.strides[dim]),))

    # Statements.

    def add(self, statement: Statement) -> None:
        assert statement.target.memory is not None
        self._constants.pop(statement.target.memory, None)
        self._checked.pop(statement.target.memory, None)
        self.statements.append(statement)

    def loop(
        self,
        shape: Sequence[int],
        target: Access,
        formula: str,
        operands: Sequence[Operand],
        dtype: torch.dtype,
        combine: str | None = None,
    ) -> None:
        """Add a `Loop`. The operands are converted to `dtype`, whose name is `{t}` in `formula`."""
        if math.prod(shape) > MOST_ELEMENTS:
            raise Unsupported(f"has a tensor of more than {MOST_ELEMENTS:,} numbers")
        sources: list[Access] = []
        texts = []
        for operand in operands:
            if not isinstance(operand, Tensor | Access):
                texts.append(literal(operand, dtype))
                continue
            source = self.access(operand, shape) if isinstance(operand, Tensor) else operand
            own = torch.int64 if source.memory is None else source.memory.dtype
            if source.memory in self._constants:
                texts.append(converted(literal(self._constants[source.memory], own), own, dtype))
            else:
                texts.append(converted(f"{{{len(sources)}}}", own, dtype))
                sources.append(source)
        formula = formula.format(*texts, t=TYPES[dtype])
        loop = Loop(tuple(shape), target, formula, tuple(sources), combine)
        # In one order and without dimensions of 1, loops over the same elements look the same.
        leader = sources[0] if combine and sources else target
        dims = [dim for dim, length in enumerate(shape) if length > 1]
        if not target.lookups and all(leader.strides[dim] for dim in dims):
            dims.sort(key=lambda dim: -leader.strides[dim])
        self.add(loop.along(dims))

    def map(
        self, out: Tensor, formula: str, *operands: Operand, dtype: torch.dtype | None = None
    ) -> Tensor:
        """Set each element of `out`, computing in `dtype`, which is by default that of `out`."""
        target = self.access(out)
        self.loop(out.shape, target, formula, operands, dtype or out.dtype)
        return out

    def copy(self, out: Tensor, source: Operand) -> Tensor:
        """`out.copy_(source)`. The two may overlap."""
        if not _is_distinct(out):
            raise Unsupported("writes to a tensor whose elements share memory")
        memory = self.memory(out)
        if isinstance(source, Tensor) and self.memory(source) is memory:
            source = self.contiguous(source)
        self.map(out, "{0}", source)
        is_whole = memory.slot is None and out.numel() == memory.size
        if is_whole and not isinstance(source, Tensor | Access):
            self._constants[memory] = source
        return out

    def contiguous(self, tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """A copy, which costs nothing where it ends up in the same loop as its readers."""
        return self.map(self.new(tensor.shape, dtype or tensor.dtype), "{0}", tensor)

    def reduce(
        self,
        shape: Sequence[int],
        dims: Sequence[int],
        dtype: torch.dtype,
        reduction: Reduction,
        formula: str,
        *operands: Operand,
    ) -> Tensor:
        """Reduce `formula` over `dims` of `shape`. The result keeps those, with a length of 1."""
        if len(shape) and not all(0 <= dim < len(shape) for dim in dims):
            raise Unsupported("reduces a dimension that does not exist")
        kept = [1 if dim in dims else length for dim, length in enumerate(shape)]
        terms = math.prod(shape) // math.prod(kept)
        is_long = dtype == torch.float32 and reduction == SUM and terms > _LONGEST_FLOAT_SUM
        out = self.copy(self.new(kept, torch.float64 if is_long else dtype), reduction.start)
        self.loop(shape, self.access(out, shape), formula, operands, dtype, reduction.combine)
        return self.contiguous(out, dtype) if is_long else out

    def checked(self, index: Tensor, length: int, wraps: bool = False) -> Tensor:
        """A copy of `index` that is known to be within `length`, or else the program ends.

        With `wraps`, a negative index counts from the end.
        """
        if index.dtype not in (torch.int64, torch.int32):
            raise Unsupported(f"indexes with a tensor of {index.dtype}")
        key = index.shape, self.access(index), length, wraps
        known = self._checked.setdefault(self.memory(index), {})
        if key not in known:
            known[key] = copy = self.contiguous(index, torch.int64)
            formula = (
                f"if (!within({{0}}, {copy.numel()}, {length}, {int(wraps)}, table)) return 1;"
            )
            self.add(Call(formula, self.access(copy), [self.access(copy)], has_effect=True))
        return known[key]

    def require(self, condition: Tensor, complaint: str) -> None:
        """End the program, with that message, unless a tensor of one element is true."""
        self.complaints.append(complaint)
        holds = self.access(self.contiguous(condition, torch.bool))
        # No length is negative, so that entry can also tell which complaint it is.
        ending = f"return table[BAD_LENGTH] = (word)-{len(self.complaints)}, 1;"
        self.add(Call(f"if (!*({{0}})) {ending}", holds, [holds], has_effect=True))

    def pause(self, tensor: Tensor) -> Tensor:
        """End a stage. Python changes a copy of `tensor` before the next, and that is returned."""
        self.pauses.append(copy := self.contiguous(tensor))
        self.memory(copy).is_shared = True
        formula = f"return 0; case {len(self.pauses)}:;"
        self.add(Call(formula, self.access(copy), [self.access(copy)], has_effect=True))
        return copy


def _is_distinct(tensor: Tensor) -> bool:
    """Whether it is certain that no two elements have one address."""
    reach = 0
    for stride, length in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if length > 1 and stride <= reach:
            return False
        reach += (length - 1) * stride
    return True
