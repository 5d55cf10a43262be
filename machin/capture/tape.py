"""Writing the operators that a function calls into a graph, while it runs on fake tensors.

PyTorch's `make_fx` does this too, but is made for symbolic shapes and takes three times as long.
Every process waits for its traces, because only what comes after them can be cached.
"""

import operator
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from typing import Any

import torch
from torch import Tensor
from torch._C import _dispatch_has_kernel_for_dispatch_key as _has_kernel
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx import Graph, Node
from torch.utils._python_dispatch import TorchDispatchMode, autograd_would_have_decomposed

from machin.capture.calls import unprofiled
from machin.capture.draws import is_draw
from machin.capture.fakes import AllFake
from machin.capture.form import Form
from machin.capture.refusal import NOT_DENSE, Uncapturable, is_dense
from machin.capture.unrecorded import Paused, Seeds, SharedArrays

aten = torch.ops.aten

_COMPOSITE = torch.DispatchKey.CompositeImplicitAutograd
_PLAIN_TENSORS = frozenset({Tensor, torch.nn.Parameter, FakeTensor})
_CONSTANTS = (
    *(type(None), int, float, complex, str),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format),
)


class Tape(TorchDispatchMode):
    """Each node of its graph has the `Form` of its result in `meta["form"]`.

    Attributes:
        graph: Its inputs are the arguments, and then `state`.
        arguments: Fake tensors like the given ones, for the function to be called with.
        state: Each real tensor that the function has reached, wherever it lives.
    """

    supports_higher_order_operators = True  # in order to name one

    def __init__(self, arguments: Sequence[Tensor], paused: Paused) -> None:
        super().__init__()
        self.graph = Graph()
        self.state: list[Tensor] = []
        self._fakes = AllFake(allow_non_fake_inputs=True)
        self._seeds, self._arrays = Seeds(), SharedArrays(paused)
        self._nodes: dict[int, tuple[Node, Tensor]] = {}  # the tensor, so that its id stays its own
        self._end_of_inputs = self.graph.call_function(aten.alias.default, (None,))
        # Fresh objects, because one tensor passed twice would become one input.
        self.arguments = [self._fakes.from_tensor(item.detach().clone()) for item in arguments]
        for tensor in self.arguments:
            self._add_input(tensor)

    @contextmanager
    def recording(self) -> Iterator[None]:
        # Autocast would keep the casts of real weights, which are fake, for later calls.
        was_caching = torch.is_autocast_cache_enabled()
        torch.set_autocast_cache_enabled(False)
        try:
            with self._fakes, self:
                yield
            self._seeds.check()
            self._arrays.check()
        finally:
            torch.set_autocast_cache_enabled(was_caching)

    def finish(self, outputs: list[Tensor]) -> Graph:
        """The whole graph, which returns these tensors."""
        self.graph.output(self._in_graph(outputs))
        self.graph.erase_node(self._end_of_inputs)
        return self.graph

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not _PLAIN_TENSORS.issuperset(types):
            return NotImplemented  # so the subclass comes first, and calls operators on its parts
        return unprofiled(self._record, func, args, kwargs or {})

    def _record(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if func.namespace == "higher_order":
            raise Uncapturable(f"it passes a function to the operator {func}")
        if func.namespace in ("prim", "profiler"):  # they compute no tensor
            return func(*args, **kwargs)
        if _has_kernel(func.name(), _COMPOSITE) and autograd_would_have_decomposed(func, args):
            # Inference mode has skipped autograd. `decompose` might not take eager code's kernel.
            with self:
                return func._op_dk(_COMPOSITE, *args, **kwargs)
        if torch.Tag.data_dependent_output in func.tags:  # which fails unless it reads a constant
            return func(*args, **kwargs)
        target = func
        if func is aten.lift_fresh.default:  # from `torch.tensor`: each call needs a copy of it
            func, target = aten.lift_fresh_copy.default, aten.clone.default
        named = {name: self._in_graph(value) for name, value in kwargs.items()}
        name = target.overloadpacket.__name__
        node = self.graph.create_node("call_function", target, self._in_graph(args), named, name)
        if is_draw(node):
            self._seeds.note_draw()
        written = list(_written(func, args, kwargs))
        for tensor in written:
            self._arrays.note_write(tensor)
        result = func(*args, **kwargs)
        if isinstance(args[0] if args else None, list | tuple):
            self._fakes.forget_values(written)
        if func is aten.lift_fresh_copy.default:
            self._arrays.note(args[0], result)
        self._note(result, node)
        return result

    def _in_graph(self, value: Any) -> Any:
        """An operator's argument, with a node in place of each tensor."""
        if isinstance(value, Tensor):
            if id(value) not in self._nodes:
                if isinstance(value, FakeTensor):
                    raise Uncapturable("it makes a tensor without an operator, as copy.copy does")
                if not is_dense(value):
                    raise Uncapturable(NOT_DENSE)
                self.state.append(value)
                self._add_input(value)
            return self._nodes[id(value)][0]
        if isinstance(value, list | tuple):
            return (list if isinstance(value, list) else tuple)(map(self._in_graph, value))
        if not isinstance(value, _CONSTANTS):
            raise Uncapturable(f"it passes a {type(value).__name__} to an operator")
        return value

    def _add_input(self, tensor: Tensor) -> None:
        with self.graph.inserting_before(self._end_of_inputs):
            self._nodes[id(tensor)] = self.graph.placeholder(f"input_{len(self._nodes)}"), tensor

    def _note(self, result: Any, node: Node) -> Any:
        """From now on the tensors in a node's result stand for it. Returns the result's form."""
        form: Any = None
        if isinstance(result, Tensor):
            self._nodes[id(result)], form = (node, result), Form.of(result)
        elif isinstance(result, list | tuple):
            parts = (self.graph.call_function(operator.getitem, (node, i)) for i in count())
            form = list(map(self._note, result, parts))
        node.meta["form"] = form
        return form


def _written(func: Any, args: Any, kwargs: dict[str, Any]) -> Iterator[Tensor]:
    """The tensors that an operator changes in place."""
    for place, argument in enumerate(func._schema.arguments if func._schema.is_mutable else ()):
        if argument.alias_info is not None and argument.alias_info.is_write:
            value = args[place] if place < len(args) else kwargs.get(argument.name)
            items = value if isinstance(value, list | tuple) else [value]
            yield from filter(torch.is_tensor, items)
