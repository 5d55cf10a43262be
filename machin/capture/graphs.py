"""A traced and compiled graph, bound to the tensors that it reads and changes."""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from machin.capture.ambient import without_autocast
from machin.capture.draws import Draw
from machin.capture.guard import MOVED, layout_check
from machin.capture.native import toolchain
from machin.capture.native.builder import extent
from machin.capture.native.program import Program, Workspace, is_plain, locate
from machin.capture.native.statements import Unsupported
from machin.capture.trace import Trace

_is_autocasting = partial(torch.is_autocast_enabled, "cpu")


class OnArrays(NamedTuple):
    """A graph with arrays of its own, for a caller on one thread that has no time for tensors.

    Attributes:
        is_valid: Must be true before each run. It stays false once the graph's state has moved.
        inputs: By name, the arrays that it reads. It may change them.
        run: Runs it.
        results: What the function returns, as arrays that each run overwrites.
    """

    is_valid: Callable[[], Any]
    inputs: dict[str, np.ndarray]
    run: Callable[[], None]
    results: Any

    def load(self, arrays: Mapping[str, np.ndarray]) -> bool:
        """Copy these into `inputs`. False if they have other names or forms."""
        for name, own in self.inputs.items():
            given = arrays.get(name)
            if given is None or given.shape != own.shape or given.dtype != own.dtype:
                return False
            own[...] = given
        return len(arrays) == len(self.inputs)


class Graph:
    """One that is a function of a list of tensors: its arguments, its state, and its draws.

    Attributes:
        takes: Tells whether tensors have the form of the arguments that it was traced with.
        binding: An object that is replaced when the functions from `on_arrays` stop working.
        calls: How often it has run through `each` and `on_arrays`.
    """

    def __init__(self, traced: Trace, arguments: list[Tensor], compiled: Any) -> None:
        self.guard = traced.watch.guard
        self.takes = layout_check(arguments)
        self.calls, self.binding = 0, object()
        self._variables = traced.watch.inputs
        self._state, self._pack = traced.state, traced.pack
        self._draws, self._compiled = traced.draws, compiled

    def is_valid(self) -> bool:
        """Whether nothing that the trace depended on has changed."""
        return self.guard.change() is None

    def admits(self, arguments: list[Tensor]) -> bool:
        """Whether it can run on these contiguous tensors of the right shapes and dtypes."""
        return True

    def __call__(self, arguments: list[Tensor], numbers: bool = False) -> Any:
        """Run it. With `numbers`, a result of no dimensions may be a Python number."""
        for memory, read in self._variables:
            memory[0] = read()
        drawn = [draw.into(draw.form.empty())() for draw in self._draws]
        with without_autocast():
            return self._pack(self._compiled(arguments + self._state + drawn))

    def each(self, batches: Tensor) -> Iterator[Any]:
        """Run it on each of `batches`, as its one argument, with no check in between."""
        self.calls += len(batches)
        return (self([batch], numbers=True) for batch in batches)

    def on_arrays(self, names: Sequence[str]) -> OnArrays | None:
        """The graph as a function of arrays with these names, if it can be one."""
        return None


class _Call(Workspace):
    """A workspace with tensors for the draws, and quick ways to its results."""

    @torch.inference_mode(False)
    def __init__(self, program: Program, draws: list[Draw]) -> None:
        super().__init__(program)
        drawn = [draw.form.empty() for draw in draws]
        self.draws = [draw.into(tensor) for draw, tensor in zip(draws, drawn, strict=True)]
        for slot, tensor in enumerate(drawn, len(self.addresses) - len(drawn)):
            self.addresses[slot] = tensor.data_ptr()
        self.inputs: list[np.ndarray] = []  # where the call has arguments of its own
        self.tensors = [output.clone for output in self.outputs]
        self.numbers = [o.clone if o.ndim else o.numpy().item for o in self.outputs]


class NativeGraph(Graph):
    """One that is a `Program`. Each call takes a workspace of its own, so threads can share it."""

    def __init__(self, traced: Trace, arguments: list[Tensor], compiled: Program) -> None:
        super().__init__(traced, arguments, compiled)
        self._program, self._forms = compiled, [t.to("meta") for t in arguments]
        self._leaves_modes = bool(traced.watch.modes_left)
        self._sizes = [tensor.nbytes for tensor in arguments]
        self._changes_arguments = not compiled.written.isdisjoint(range(len(arguments)))
        self.guard.speed_up(toolchain.runtime().holds)
        self._layouts = [(tensor.shape, tensor.stride(), tensor.dtype) for tensor in self._state]
        self._bind()

    def _bind(self) -> bool:
        """Note where the state is. False if its tensors no longer lie as the program needs."""
        first, state = len(self._forms), self._state
        if not all(tensor.is_cpu and is_plain(tensor) for tensor in state):
            return False
        try:
            places, addresses = locate(state)
        except Unsupported:
            return False
        needed = [(slot - first, offset) for slot, offset in self._program.places[first:]]
        layouts = [(tensor.shape, tensor.stride(), tensor.dtype) for tensor in state]
        if places != needed[: len(state)] or layouts != self._layouts:
            return False
        self._addresses, self.binding = addresses, object()
        # Kept, or a new tensor of another size could come to have the same address.
        self._storages = [tensor.untyped_storage() for tensor in state]
        self._free: list[_Call] = []
        ends = dict.fromkeys(addresses, 0)
        for tensor, (slot, _) in zip(state, places, strict=True):
            end = tensor.data_ptr() + extent(tensor) * tensor.itemsize
            ends[addresses[slot]] = max(ends[addresses[slot]], end)
        slots = enumerate(addresses, first)
        clashing = (
            a for slot, a in slots if self._changes_arguments or slot in self._program.written
        )
        self._bounds = [bound for start in sorted(clashing) for bound in (start, ends[start])]
        self.guard.addresses(state)
        return True

    def is_valid(self) -> bool:
        change = self.guard.change()
        return change is None or (change is MOVED and self._bind())

    def admits(self, arguments: list[Tensor]) -> bool:
        """The program takes each argument to be apart from all the memory that it writes to."""
        if not all(is_plain(tensor) and tensor.data_ptr() for tensor in arguments):
            return False
        if self._changes_arguments and len(locate(arguments)[1]) < len(arguments):
            return False
        return all(map(self._is_apart, map(Tensor.data_ptr, arguments), self._sizes))

    def _is_apart(self, address: int, size: int) -> bool:
        before = bisect_right(self._bounds, address)
        return not before & 1 and before == bisect_right(self._bounds, address + size - 1)

    def _new_call(self) -> _Call:
        call = _Call(self._program, self._draws)
        for slot, address in enumerate(self._addresses, len(self._forms)):
            call.addresses[slot] = address
        return call

    def _take_call(self) -> _Call:
        for memory, read in self._variables:
            memory[0] = read()
        try:
            return self._free.pop()
        except IndexError:
            return self._new_call()

    def __call__(self, arguments: list[Tensor], numbers: bool = False) -> Any:
        free, call = self._free, self._take_call()
        for slot, tensor in enumerate(arguments):
            call.addresses[slot] = tensor.data_ptr()
        for draw in call.draws:
            draw()
        if call.run():
            raise call.failure()
        results = [read() for read in (call.numbers if numbers else call.tensors)]
        free.append(call)
        return self._pack(results)

    def each(self, batches: Tensor) -> Iterator[Any]:
        free, call, pack = self._free, self._take_call(), self._pack
        self.calls += len(batches)
        first, size = batches.data_ptr(), self._sizes[0]
        for address in range(first, first + batches.nbytes, size):
            call.addresses[0] = address
            for draw in call.draws:
                draw()
            if call.run():
                raise call.failure()
            yield pack([read() for read in call.numbers])
        free.append(call)

    def on_arrays(self, names: Sequence[str]) -> OnArrays | None:
        if self._leaves_modes:  # which `_pack` does, at every call
            return None
        call, guard, binding = self._new_call(), self.guard, self.binding
        guard.probe(_is_autocasting, "autocast")
        call.inputs = [torch.empty_like(form, device="cpu").numpy() for form in self._forms]
        for slot, array in enumerate(call.inputs):
            call.addresses[slot] = array.ctypes.data
        variables, draws, program = self._variables, call.draws, call.run

        def is_valid() -> Any:
            return (guard.holds() or guard.change() is None) and self.binding is binding

        def run() -> None:
            for memory, read in variables:
                memory[0] = read()
            for draw in draws:
                draw()
            if program():
                raise call.failure()
            self.calls += 1

        results = self._pack([output.numpy() for output in call.outputs])
        return OnArrays(is_valid, dict(zip(names, call.inputs, strict=True)), run, results)


def bound(traced: Trace, arguments: list[Tensor], compiled: Any) -> Graph:
    """The graph for what `compile_graph` has returned."""
    kind = NativeGraph if isinstance(compiled, Program) else Graph
    return kind(traced, arguments, compiled)
