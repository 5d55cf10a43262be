"""A graph as a C function, and the memory that one call of it works in."""

import ctypes
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from machin.capture.collective import SUM_OVER_RANKS
from machin.capture.native import emit, schedule, toolchain
from machin.capture.native.builder import extent
from machin.capture.native.recording import Place, record
from machin.capture.native.statements import Unsupported

_MOST_SCRATCH = 1 << 28


class BadIndex(IndexError, RuntimeError):
    """PyTorch raises either type for an index that is out of range, depending on the operator."""


def locate(tensors: Sequence[Tensor]) -> tuple[list[Place], list[int]]:
    """Each tensor's place, and each slot's address. Tensors that overlap share a slot."""
    starts = [tensor.data_ptr() for tensor in tensors]
    leaders, leader, end = {}, 0, 0
    for i in sorted(range(len(tensors)), key=starts.__getitem__):
        tensor = tensors[i]
        if tensor.numel() and not starts[i]:
            raise Unsupported("has a tensor whose memory is freed")
        if starts[i] >= end:
            leader = i
        elif (
            tensor.dtype != tensors[leader].dtype or (starts[i] - starts[leader]) % tensor.itemsize
        ):
            raise Unsupported("reads a tensor's memory as another type")
        leaders[i], end = leader, max(end, starts[i] + extent(tensor) * tensor.itemsize)
    slots = {
        leader: slot
        for slot, leader in enumerate(dict.fromkeys(map(leaders.get, range(len(tensors)))))
    }
    places = [
        Place(slots[leaders[i]], (starts[i] - starts[leaders[i]]) // tensor.itemsize)
        for i, tensor in enumerate(tensors)
    ]
    return places, [starts[leader] for leader in slots if leader is not None]


@dataclass
class Program:
    """What is known of a graph once it has been written as C. It holds no values.

    Attributes:
        places: Where the graph's inputs are. The C is right only for tensors that `locate` so.
        written: The slots whose memory it changes.
        scratch: The bytes that a call needs.
        outputs: The results, each as its offset in those bytes and a tensor of its form.
        pauses: The same, for the tensors that are added up over the ranks between two stages.
        complaints: The messages of its assertions.
    """

    source: str
    places: list[Place]
    written: set[int]
    scratch: int
    outputs: list[tuple[int, Tensor]]
    pauses: list[tuple[int, Tensor]]
    complaints: list[str]


def translate(graph: GraphModule, inputs: Sequence[Tensor]) -> Program:
    """Write a graph as C. It needs no compiler, and depends on nothing but the graph.

    Raises:
        Unsupported: If the graph is none for this back end.
    """
    for tensor in inputs:
        if not tensor.is_cpu:
            raise Unsupported(f"has a tensor on {tensor.device}")
        if not is_plain(tensor):
            raise Unsupported("has a tensor that is sparse, or of a subclass")
    places, _ = locate(inputs)
    build, outputs = record(graph, inputs, places)
    steps = schedule.fuse(build.statements)
    shared = [build.memory(tensor) for tensor in (*outputs, *build.pauses)]
    offsets, scratch = schedule.place(steps, shared)
    if scratch > _MOST_SCRATCH:
        raise Unsupported(f"needs more than {_MOST_SCRATCH >> 20} MiB for its intermediate results")
    targets = (statement.target.memory for statement in build.statements)
    return Program(
        toolchain.text_of("prelude.h") + emit.source(steps, offsets),
        places,
        {memory.slot for memory in targets if memory and memory.slot is not None},
        scratch,
        [(offsets[build.memory(tensor)], tensor) for tensor in outputs],
        [(offsets[build.memory(tensor)], tensor) for tensor in build.pauses],
        build.complaints,
    )


def is_plain(tensor: Tensor) -> bool:
    """Whether its address and strides say all about its values."""
    is_usual = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return is_usual and not (tensor.is_neg() or tensor.is_nested)


@cache
def entry_of(source: str) -> Any:
    """The C function of a program. Other threads go on while it runs."""
    return ctypes.CDLL(str(toolchain.library(source, toolchain.GRAPH_FLAGS))).run


class Workspace:
    """The scratch memory and the table of addresses of a program. It serves one call at a time.

    Attributes:
        addresses: The address for each slot, which the caller sets.
        outputs: The results of the latest call. The next call overwrites them.
        run: Calls the program, and returns whether it has failed.
    """

    @torch.inference_mode(False)
    def __init__(self, program: Program) -> None:
        self._scratch = torch.zeros(program.scratch, dtype=torch.uint8, device="cpu")
        self.outputs = [self._view(*output) for output in program.outputs]
        self._pauses = [self._view(*pause) for pause in program.pauses]
        self._complaints = program.complaints
        slots = 1 + max((place.slot for place in program.places), default=0)
        self._table = (ctypes.c_int64 * (emit.HEADER + slots))()
        kernels = (getattr(toolchain.runtime(), name) for name in ("tiles", "dots"))
        addresses = (ctypes.cast(kernel, ctypes.c_void_p).value or 0 for kernel in kernels)
        self._table[:3] = [self._scratch.data_ptr(), *addresses]
        self.addresses = memoryview(self._table).cast("B").cast("Q")[emit.HEADER :]
        self._stage = partial(entry_of(program.source), ctypes.byref(self._table))
        self.run: Callable[[], int] = self._in_stages if self._pauses else partial(self._stage, 0)

    def _view(self, offset: int, form: Tensor) -> Tensor:
        return self._scratch[offset : offset + form.nbytes].view(form.dtype).view(form.shape)

    def _in_stages(self) -> int:
        for stage, tensor in enumerate(self._pauses):
            if self._stage(stage):
                return 1
            tensor.copy_(SUM_OVER_RANKS(tensor))
        return self._stage(len(self._pauses))

    def failure(self) -> RuntimeError:
        """The error of a call that has failed."""
        index, length = self._table[3:5]
        if length < 0:
            return RuntimeError(self._complaints[-length - 1])
        return BadIndex(f"index {index} is out of bounds for a dimension of size {length}")
