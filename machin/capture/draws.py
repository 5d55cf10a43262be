"""Taking a graph's random draws out of it, so that they are made as eager code makes them.

A compiler may drop a draw that nobody uses, reorder two, or fill a tensor in another layout, and
each of those would shift the random stream. So the tensors are filled before the graph runs, by
PyTorch's own functions and in the eager order, and enter it as inputs.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, Node

from machin.capture.form import Form
from machin.capture.refusal import Uncapturable

aten = torch.ops.aten

_FILLS = "uniform_ normal_ exponential_ bernoulli_ random_ cauchy_ log_normal_ geometric_"
_IN_PLACE = {getattr(aten, name): name for name in _FILLS.split()}
_CPU_FLOAT = "cpu", torch.float32
_FACTORIES = {
    aten.rand: "uniform_",
    aten.rand_like: "uniform_",
    aten.randn: "normal_",
    aten.randn_like: "normal_",
}


class Draw(NamedTuple):
    """A tensor of this form, which the method of this name fills."""

    form: Form
    method: str
    arguments: tuple[Any, ...] = ()

    def into(self, tensor: Tensor) -> Callable[[], object]:
        """A function that draws anew into `tensor` at each call."""
        if self.method == "randperm":
            return partial(torch.randperm, len(tensor), out=tensor)
        return partial(getattr(tensor, self.method), *self.arguments)


def hoist(graph: Graph) -> list[Draw]:
    """Replace the draws with new inputs after the others. Returns what each is to be filled with.

    A draw that depends on values, such as a gamma variate, stays, and so must all that follow it.
    """
    draws: list[Draw] = []
    body = next(node for node in graph.nodes if node.op != "placeholder")
    inputs_end = graph.call_function(aten.alias.default, (None,))  # a mark that outlasts `body`
    body.prepend(inputs_end)
    nodes = list(filter(is_draw, graph.nodes))
    while nodes and (found := _as_draw(nodes[0])) is not None:
        node, (draw, use) = nodes.pop(0), found
        with graph.inserting_before(inputs_end):
            drawn = graph.placeholder(f"draw_{len(draws)}")
        with graph.inserting_before(node):
            node.replace_all_uses_with(use(graph.call_function, drawn))
        graph.erase_node(node)
        draws.append(draw)
    graph.erase_node(inputs_end)
    if any(not (node.users or node.target._schema.is_mutable) for node in nodes):
        raise Uncapturable(f"it makes a random draw that it does not use, after {nodes[0].target}")
    return draws


def is_draw(node: Node) -> bool:
    """Whether a node takes numbers from a random generator."""
    is_marked = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
    return is_marked and not _only_may_draw(node)


def _only_may_draw(node: Node) -> bool:
    """Attention and dropout are marked as random, even where their rate is zero."""
    names = [argument.name for argument in node.target._schema.arguments]  # type: ignore[union-attr]
    given = dict(zip(names, node.args, strict=False)) | node.kwargs
    return "dropout_p" in names and not given.get("dropout_p")


def _as_draw(node: Node) -> tuple[Draw, Callable[..., Node]] | None:
    """The draw of a node, and a function that builds the node's value from the drawn input."""
    packet, args, form = node.target.overloadpacket, node.args, node.meta["form"]  # type: ignore[union-attr]
    has_tensors = any(isinstance(argument, Node) for argument in args[1:])
    if node.kwargs.get("generator") is not None or "out" in node.kwargs:
        return None
    if packet in _IN_PLACE and not has_tensors:
        draw = Draw(form, _IN_PLACE[packet], args[1:])
        return draw, lambda call, drawn: call(aten.copy_.default, (args[0], drawn))
    if packet in _FACTORIES:
        return Draw(form, _FACTORIES[packet]), _itself
    if packet is aten.randperm:
        return Draw(form, "randperm"), _itself
    if packet in (aten.randint, aten.randint_like) and not has_tensors:
        return Draw(form, "random_", args[:-1] if packet is aten.randint else args[1:]), _itself
    if packet is aten.normal and not any(isinstance(argument, Node) for argument in args):
        return Draw(form, "normal_", args[:2]), _itself
    if packet is aten.normal:
        return _normal(form, *args)
    if node.target is aten.bernoulli.p:
        return Draw(form, "bernoulli_", args[1:]), _itself
    if node.target is aten.bernoulli.default and (form.device.type, form.dtype) == _CPU_FLOAT:
        return Draw(form, "uniform_"), partial(_below, args[0])
    return None


def _itself(call: Callable[..., Node], drawn: Node) -> Node:
    return call(aten.clone.default, (drawn,))


def _below(chance: Any, call: Callable[..., Node], drawn: Node) -> Node:
    below = call(aten.lt.Tensor, (drawn, chance))
    return call(aten._to_copy.default, (below,), {"dtype": torch.float32})


def _normal(form: Form, mean: Any, deviation: Any = 1.0) -> tuple[Draw, Callable[..., Node]]:
    scales = isinstance(deviation, Node)

    def use(call: Callable[..., Node], drawn: Node) -> Node:
        scaled = call(aten.mul.Tensor, (drawn, deviation)) if scales else drawn
        total = call(aten.add.Tensor, (scaled, mean))
        return call(aten.copy.default, (drawn, total))  # in the dtype and layout of the draw

    return Draw(form, "normal_", (0.0, 1.0 if scales else deviation)), use
