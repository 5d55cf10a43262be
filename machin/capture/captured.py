"""A function that runs as a compiled graph whenever one is valid, and eagerly otherwise."""

from collections.abc import Callable, Iterable, Mapping
from operator import attrgetter
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from machin.capture.native.statements import Unsupported
from machin.capture.native.toolchain import NoCompiler
from machin.capture.refusal import NOT_DENSE, Uncapturable, is_dense
from machin.log import logger

if TYPE_CHECKING:
    from machin.capture.graphs import Graph

_MAX_SIGNATURES = 8
_GRAPHS_PER_SIGNATURE = 4  # so that switching between train() and eval() traces nothing
_FREE_RETRACES, _CALLS_PER_RETRACE = 12, 5_000
_form_of, _autocasting = attrgetter("shape", "dtype", "device"), torch.is_autocast_enabled


def compile_graph(graph: Any, inputs: list[Tensor]) -> Any:
    """As in `compiler`, which needs private parts of PyTorch and so is imported only now."""
    from machin.capture import compiler

    return compiler.compile_graph(graph, inputs)


class Captured:
    """`function(owner, tensors, *static)`, compiled for each set of shapes and static values.

    The function may read and change any tensor that it reaches. `variables` names the float
    attributes of `owner` that change during a run: they enter the graph as tensors.

    Attributes:
        fallback: Why the function runs eagerly, once it does.
        declined: Why the function must never be traced. The first call says so.
        is_cautious: Compile only a small graph, and only a function without side effects.
        mentions_compiler: Whether it is this one's part to say that there is no compiler.
        was_compiled: Whether it was compiled in the run that has been resumed, if that is known.
        shortcuts: For its owner to keep quicker ways to its graphs in, which a copy does not get.
        latest: The graph that the latest call ran, if it ran one.
    """

    def __init__(self, function: Callable[..., Any], name: str, variables: Iterable[str]) -> None:
        self.fallback: str | None = None
        self.declined: str | None = None
        self.is_cautious, self.mentions_compiler = False, True
        self.was_compiled: bool | None = None
        self.latest: Graph | None = None
        self.shortcuts: dict[object, Any] = {}
        self._function = function
        self._name = name
        self._declared = list(variables)
        self._promoted: set[tuple[int, str]] = set()
        self._graphs: dict[object, list[Graph]] = {}
        self._latest: tuple[object, Graph] | None = None  # the latest call, but for its tensors
        self._calls = self._retraces = 0

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy traces anew."""
        kept = {key: vars(self)[key] for key in ("declined", "is_cautious", "mentions_compiler")}
        return type(self), (self._function, self._name, self._declared), kept

    @property
    def is_compiled(self) -> bool | None:
        """Whether it runs compiled. Before its first call, that is as in any resumed run."""
        return False if self.fallback else True if any(self._graphs.values()) else self.was_compiled

    def __call__(
        self, owner: object, tensors: Mapping[str, Tensor], *static: Any, numbers: bool = False
    ) -> Any:
        """With `numbers`, a result of no dimensions may be a Python number and not a tensor."""
        self.latest = None
        if self.fallback is not None:
            return self._function(owner, tensors, *static)
        self._calls += 1
        call, arguments = (*tensors, static, _autocasting("cpu")), [*tensors.values()]
        # Most calls are like the one before, which is quicker to check than to look up.
        latest, graph = self._latest or (None, None)
        if not (latest == call and graph and graph.takes(*arguments) and graph.is_valid()):
            if not all(map(is_dense, arguments)):
                self.fall_back(NOT_DENSE)
                return self._function(owner, tensors, *static)
            graphs = self._graphs.setdefault((call, *map(_form_of, arguments)), [])
            arguments = list(map(Tensor.contiguous, arguments))
            graph = next((graph for graph in graphs if graph.is_valid()), None)
            if graph is None:
                try:
                    named = dict(zip(tensors, arguments, strict=True))
                    graph = self._capture(owner, named, static, graphs)
                except (Uncapturable, Exception) as error:
                    # First, because a mistake in the function is its own error and no fallback.
                    result = self._function(owner, tensors, *static)
                    self.fall_back(_reason(error))
                    logger.debug("The capture failed here:", exc_info=error)
                    return result
                graphs[:] = [graph, *graphs[: _GRAPHS_PER_SIGNATURE - 1]]
                self.note_mode(True)
            self._latest = call, graph
        if not graph.admits(arguments):
            return self._function(owner, tensors, *static)
        self.latest = graph
        return graph(arguments, numbers)

    def choose(self, is_cautious: bool, declined: str | None = None) -> None:
        """Set those two attributes. If that changes them, what was found out before is dropped."""
        if (is_cautious, declined) != (self.is_cautious, self.declined):
            self.is_cautious, self.declined = is_cautious, declined
            self.fallback = self.latest = self._latest = None
            self._graphs.clear()
            self.shortcuts.clear()

    def fall_back(self, reason: str) -> None:
        self.fallback, self.latest, self._latest = reason, None, None
        self._graphs.clear()
        self.shortcuts.clear()
        if not reason.endswith("compiler was found"):
            logger.info("%s runs eagerly, because %s.", self._name, reason)
        elif self.mentions_compiler:
            logger.info(
                "%s runs eagerly, because %s. With gcc or clang installed, small networks train "
                "several times as fast.",
                *(self._name, reason),
            )
        self.note_mode(False)

    def note_mode(self, is_compiled: bool) -> None:
        """Say so if the resumed run had the other mode, whose results differ in their last bits."""
        if self.was_compiled not in (None, is_compiled):
            modes = ("eagerly", "compiled") if is_compiled else ("compiled", "eagerly")
            logger.warning(
                "%s ran %s before the resume and runs %s now, so the resume is not exact.",
                *(self._name, *modes),
            )
        self.was_compiled = None

    def _capture(
        self,
        owner: object,
        tensors: dict[str, Tensor],
        static: tuple[Any, ...],
        stale: list["Graph"],
    ) -> "Graph":
        if self.declined:
            raise Uncapturable(self.declined)
        if len(self._graphs) > _MAX_SIGNATURES:
            raise Uncapturable(f"it was called with more than {_MAX_SIGNATURES} different shapes")
        variables = self._promoted | {(id(vars(owner)), name) for name in self._declared}
        changed: set[tuple[int, str]] = set()
        if stale:
            self._retraces += 1
            for graph in stale:
                self._calls, graph.calls = self._calls + graph.calls, 0
            if self._retraces > _FREE_RETRACES + self._calls // _CALLS_PER_RETRACE:
                raise Uncapturable(f"{stale[0].guard.change()} keeps changing")
            changed = {(id(mapping), key) for mapping, key in stale[0].guard.changed_floats()}
        if changed:
            # A float that changed once will change again, so it is worth an input of its own.
            try:
                graph = self._compiled(owner, tensors, static, variables | changed)
                self._promoted |= changed
                return graph
            except (Uncapturable, Exception) as error:
                logger.debug("%s keeps a float constant: %s", self._name, _reason(error))
        return self._compiled(owner, tensors, static, variables)

    def _compiled(
        self,
        owner: object,
        tensors: dict[str, Tensor],
        static: tuple[Any, ...],
        variables: set[tuple[int, str]],
    ) -> "Graph":
        # A PyTorch that lacks one of the private names in these costs speed, and nothing else.
        from machin.capture.ambient import without_autocast
        from machin.capture.compiler import compile_small
        from machin.capture.graphs import bound
        from machin.capture.trace import trace

        traced = trace(self._function, owner, tensors, static, variables, self.is_cautious)
        arguments = list(tensors.values())
        # Copies, since arguments that share memory in this call need not do so in the next.
        inputs = [tensor.detach().clone() for tensor in arguments]
        inputs += [*traced.state, *(draw.form.empty() for draw in traced.draws)]
        with without_autocast():
            compiled = (compile_small if self.is_cautious else compile_graph)(traced.graph, inputs)
        return bound(traced, arguments, compiled)


def _reason(error: BaseException) -> str:
    if isinstance(error, Uncapturable | NoCompiler):
        return str(error)
    if isinstance(error, Unsupported):
        return f"it {error}, and the run is too short to wait for TorchInductor"
    if "InvalidCxxCompiler" in f"{error!r} {error}":
        return "no C++ compiler was found"
    first = next(iter(str(error).strip().splitlines()), "")
    return f"it could not be compiled ({type(error).__name__}: {first[:200].rstrip('.')})"
