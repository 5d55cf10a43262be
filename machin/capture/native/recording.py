"""Running a graph on tensors without values, while each operator adds its statements."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._decomp import decomposition_table
from torch.fx import GraphModule, Node
from torch.fx.node import map_aggregate, map_arg
from torch.utils._python_dispatch import TorchDispatchMode

from machin.capture.collective import SUM_OVER_RANKS
from machin.capture.native import indexing, pointwise, products, reductions  # noqa: F401 (rules)
from machin.capture.native.builder import Builder, extent
from machin.capture.native.rules import RULES, aten
from machin.capture.native.statements import Unsupported

_MOST_OPERATORS = 10_000

DECOMPOSED = {
    getattr(aten, name)
    for name in """
    _softmax _log_softmax _softmax_backward_data _log_softmax_backward_data logsumexp
    mse_loss mse_loss_backward smooth_l1_loss smooth_l1_loss_backward huber_loss huber_loss_backward
    nll_loss_forward nll_loss_backward binary_cross_entropy_with_logits
    binary_cross_entropy binary_cross_entropy_backward
    elu elu_backward leaky_relu leaky_relu_backward gelu gelu_backward silu silu_backward
    softplus softplus_backward mish mish_backward hardtanh hardtanh_backward
    log_sigmoid_forward log_sigmoid_backward lerp addcmul addcdiv
    native_layer_norm native_layer_norm_backward native_batch_norm native_batch_norm_backward
    """.split()
}
"""The operators that PyTorch's own decompositions express by those that have a rule."""

_VIEWS_IN_PLACE = (aten.squeeze_, aten.unsqueeze_, aten.t_, aten.transpose_)
_UNMARKED_VIEWS = (aten._unsafe_view, aten.unsafe_split, aten.unsafe_split_with_sizes)
_SAME_AS = {aten._unsafe_index_put: aten.index_put, aten._unsafe_index: aten.index}


class Place(NamedTuple):
    """Where an input is: in which block of outside memory, and how many elements into it."""

    slot: int
    offset: int


class Recorded(NamedTuple):
    builder: Builder
    outputs: list[Tensor]


def record(graph: GraphModule, inputs: Sequence[Tensor], places: Sequence[Place]) -> Recorded:
    """The statements of a graph, and the tensors that hold its results.

    Raises:
        Unsupported: If the graph is none for this back end.
    """
    if len(graph.graph.nodes) > _MOST_OPERATORS:
        raise Unsupported(f"has more than {_MOST_OPERATORS:,} operators")
    recorder = _Recorder(build := Builder())
    with torch.inference_mode(False), torch.no_grad():
        given = iter(_stand_ins(build, inputs, places))
        values: dict[Node, Any] = {}
        for node in graph.graph.nodes:
            args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
            if node.op == "placeholder":
                values[node] = next(given)
            elif node.op == "output":
                outputs = [build.contiguous(tensor) for tensor in args[0]]
            elif node.target is operator.getitem:
                values[node] = operator.getitem(*args)
            else:
                values[node] = recorder.apply(node.target, args, kwargs, node.meta.get("form"))
    for tensor in outputs:
        build.memory(tensor).is_shared = True
    return Recorded(build, outputs)


def _stand_ins(build: Builder, inputs: Sequence[Tensor], places: Sequence[Place]) -> list[Tensor]:
    """Inputs that overlap become views of one block."""
    sizes: dict[int, int] = {}
    for tensor, (slot, offset) in zip(inputs, places, strict=True):
        sizes[slot] = max(sizes.get(slot, 0), offset + extent(tensor))
    blocks: dict[int, Tensor] = {}
    views = []
    for tensor, (slot, offset) in zip(inputs, places, strict=True):
        if slot not in blocks:
            blocks[slot] = build.new([sizes[slot] * bool(tensor.numel())], tensor.dtype)
            build.memory(blocks[slot]).slot = slot
        views.append(blocks[slot].as_strided(tensor.shape, tensor.stride(), offset))
    return views


class _Recorder(TorchDispatchMode):
    """As a mode, it sees the operators that a decomposition calls."""

    def __init__(self, build: Builder) -> None:
        super().__init__()
        self._build = build

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.apply(func, args, kwargs or {})

    def apply(self, func: Any, args: Any, kwargs: Mapping[str, Any], traced: Any = None) -> Any:
        """The result of an operator, in the layout of its `Form` in the trace if that is given."""
        if not hasattr(func, "overloadpacket") or "out" in kwargs:
            raise Unsupported(f"calls {func}")
        if kwargs.get("device") is not None:
            if torch.device(kwargs["device"]).type not in ("cpu", "meta"):
                raise Unsupported(f"has a tensor on {kwargs['device']}")
            kwargs = {**kwargs, "device": "meta", "pin_memory": False}
        try:
            result = self._result(func, args, kwargs, traced)
        except (RuntimeError, TypeError, ValueError, IndexError) as error:
            raise Unsupported(f"calls {func} in a form that is not known") from error
        is_view = func.is_view or func.overloadpacket in _UNMARKED_VIEWS
        is_new = not (is_view or func._schema.is_mutable)
        return self._in_layout(result, traced) if is_new else result

    def _result(self, func: Any, args: Any, kwargs: Mapping[str, Any], traced: Any) -> Any:
        build, packet = self._build, _SAME_AS.get(func.overloadpacket, func.overloadpacket)
        name = packet.__name__
        if func.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd):
            with self:  # which is all that PyTorch does with it
                return func.decompose(*args, **kwargs)
        if func.is_view or packet in _UNMARKED_VIEWS or packet in _VIEWS_IN_PLACE:
            # These would see, or change, more of an input than its stand-in has.
            is_deep = packet is aten.as_strided or packet in _VIEWS_IN_PLACE
            if is_deep and build.memory(args[0]).slot is not None:
                raise Unsupported(f"calls {func} on an input")
            return func(*args, **kwargs)
        if packet is SUM_OVER_RANKS:
            return build.pause(*args)
        if func is torch.ops.prims.copy_strided.default:  # how decompositions choose a layout
            return build.copy(build.like(func(*args)), args[0])
        if packet in RULES:
            out = func(*args, **kwargs) if traced is None else map_aggregate(traced, _on_meta)
            return RULES[packet](build, out, *args, **kwargs)
        if (
            packet in DECOMPOSED or name.startswith("_native_batch_norm_legit")
        ) and func in decomposition_table:
            with self:
                return decomposition_table[func](*args, **kwargs)
        if name == "copy_":
            return build.copy(args[0], args[1])
        if name.endswith("_"):
            plain: Any = getattr(aten, name[:-1], None)
            if plain in RULES or plain in DECOMPOSED:
                with self:
                    result = plain(*args, **kwargs)
                return build.copy(args[0], result)
        elif (in_place := getattr(aten, f"{name}_", None)) in RULES:
            return RULES[in_place](build, None, build.contiguous(args[0]), *args[1:], **kwargs)
        raise Unsupported(f"calls {func}")

    def _in_layout(self, result: Any, traced: Any) -> Any:
        """Later views in the graph may rely on the strides that a result had in the trace."""
        if isinstance(traced, list | tuple):
            return [self._in_layout(*pair) for pair in zip(result, traced, strict=True)]
        if traced is None or 0 in traced.shape:
            return result
        if (result.shape, result.dtype) != (traced.shape, traced.dtype):
            raise Unsupported("has a result of another shape or dtype than in the trace")
        strides = zip(result.shape, result.stride(), traced.strides, strict=True)
        if all(length == 1 or own == wanted for length, own, wanted in strides):
            return result
        return self._build.copy(self._build.like(_on_meta(traced)), result)


def _on_meta(form: Any) -> Any:
    return None if form is None else form.empty("meta")
