"""Handing a graph to TorchInductor."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.fx import GraphModule

from machin import rng

# Without fallback_random, compiled sampling and dropout draw other numbers than eager ones.
_OPTIONS = {"fallback_random": True}

_compiled: dict[object, Callable[..., Any]] = {}


def compile_graph(graph: GraphModule, inputs: Sequence[Tensor]) -> Callable[..., Any]:
    """A function of `inputs`. Equal graphs share one, so a second trace compiles nothing."""
    import torch._inductor

    memories: dict[int, int] = {}
    layout = tuple(
        (
            *(t.shape, t.stride(), t.storage_offset(), t.dtype, t.device),
            memories.setdefault(t.untyped_storage().data_ptr(), len(memories)),
        )
        for t in inputs
    )
    key = graph.code, layout, torch.get_num_threads()
    if key not in _compiled:
        with rng.fenced(), torch.no_grad():
            examples: list[Any] = [tensor.detach() for tensor in inputs]
            _compiled[key] = torch._inductor.compile(graph, examples, _OPTIONS)
    return _compiled[key]
