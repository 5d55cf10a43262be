"""Recording one call of a function as a graph whose only inputs are tensors."""

import gc
import logging
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution
from torch.fx import GraphModule
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.overrides import TorchFunctionMode

from machin import rng
from machin.capture import ambient, snapshots
from machin.capture.calls import unprofiled
from machin.capture.draws import Draw, hoist
from machin.capture.dtypes import has_float64
from machin.capture.watch import TRACING_LOCK, Uncapturable, Watch, current

_READS_VALUES = {"item", "tolist", "numpy", "__array__", "__bool__", "__int__", "__float__"}
_READS_LISTS = {"tensor", "as_tensor", "asarray", "new_tensor", "new"}


@dataclass
class Trace:
    graph: GraphModule  # takes the arguments' tensors, then `state`, then `draws`
    state: list[Tensor]
    draws: list[Draw]
    pack: Callable[[Any], Any]  # the graph's flat outputs to what the function returns
    watch: Watch


class _RefuseEscapes(TorchFunctionMode):
    """Stops what would freeze a value, or leave a fake tensor in a real object."""

    def __init__(self, watch: Watch) -> None:
        super().__init__()
        self._watch = watch
        self.switched: dict[int, tuple[Tensor, bool]] = {}  # each with its first requires_grad

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        name = getattr(func, "__name__", "")
        if name in _READS_VALUES:
            raise Uncapturable(f"it branches on a tensor's value or takes it out ({name})")
        if _reads_memory(name, args, kwargs or {}):
            raise Uncapturable(f"it takes a tensor's value out, for {name}")
        if name == "backward":
            raise Uncapturable("it calls backward itself, instead of optimize")
        if name == "__set__" and (field := func.__self__.__name__) in ("data", "grad"):
            raise Uncapturable(f"it assigns a tensor's .{field}")
        if name == "__get__" and getattr(func.__self__, "__name__", "") == "grad":
            self._watch.note_effect("it reads a tensor's .grad")
        if name in ("requires_grad_", "__set__") and isinstance(args[0], torch.nn.Parameter):
            if name == "__set__" and field != "requires_grad":
                raise Uncapturable(f"it assigns a parameter's .{field}")
            self.switched.setdefault(id(args[0]), (args[0], args[0].requires_grad))
        if name == "multinomial" and args[1:2] == (1,) and not kwargs:
            # PyTorch's own method, draw for draw. Compiled code would call that through Python.
            noise = torch.empty_like(args[0]).exponential_()
            return (args[0] / noise).argmax(-1, keepdim=True)
        kwargs = kwargs or {}
        if func is torch.autograd.grad:
            ambient.refuse_anomaly_mode()
            self._watch.afterwards(ambient.watch_backward, self._watch.checks)
        if func is torch.autograd.grad or any(map(callable, (*args, *kwargs.values()))):
            return func(*args, **kwargs)
        with _without_onednn() if name == "lstm" else nullcontext():
            return unprofiled(func, *args, **kwargs)

    def switch_back(self) -> bool:
        """Give the parameters their `requires_grad` again. True unless the step itself has."""
        left = [(p, before) for p, before in self.switched.values() if p.requires_grad != before]
        for parameter, before in left:
            parameter.requires_grad_(before)
        return bool(left)


def _reads_memory(name: str, args: Any, kwargs: Mapping[str, Any]) -> bool:
    """Whether a function is given a tensor that it reads directly, and not through an operator."""
    if name in _READS_LISTS:
        return any(_holds_tensor(v) for v in (*args, *kwargs.values()) if not isinstance(v, Tensor))
    if name in ("__getitem__", "__setitem__"):
        indices = args[1] if isinstance(args[1], tuple) else (args[1],)
        return any(_holds_tensor(index) for index in indices if not isinstance(index, Tensor))
    return name == "tensor_split" and sum(map(_holds_tensor, (*args, *kwargs.values()))) > 1


def _holds_tensor(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_holds_tensor, value))
    return isinstance(value, Tensor)


@contextmanager
def _without_onednn() -> Iterator[None]:
    """Then an LSTM is products and pointwise operators, as a GRU is."""
    backend: Any = torch.backends.mkldnn
    before, backend.enabled = backend.enabled, False
    try:
        yield
    finally:
        backend.enabled = before


def _refuse_own_step(*_: Any) -> None:
    if current() is not None:
        raise Uncapturable("it steps an optimizer itself, instead of calling optimize")


@contextmanager
def _trace_settings() -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(TRACING_LOCK)
        stack.enter_context(rng.fenced())
        # What `torch.compile` has wrapped is traced as it was written. Dynamo beside the watch
        # would crash the process.
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(register_optimizer_step_pre_hook(_refuse_own_step))
        # A finalizer would pass for a part of the step, and collecting is slow.
        if gc.isenabled():
            stack.callback(gc.enable)
            gc.disable()
        # Validation branches on data.
        stack.callback(Distribution.set_default_validate_args, Distribution._validate_args)
        Distribution.set_default_validate_args(False)
        # A fake kernel logs a traceback before it raises; the eager run reports the real error.
        fakes = logging.getLogger("torch._subclasses.fake_tensor")
        stack.callback(fakes.setLevel, fakes.level)
        fakes.setLevel(logging.CRITICAL)
        yield


def _flatten(result: Any) -> tuple[list[Any], Callable[[Any], Any]]:
    if isinstance(result, dict):
        keys = list(result)
        return list(result.values()), lambda flat: dict(zip(keys, flat))  # noqa: B905  # the keyword costs microseconds
    if type(result) is tuple:
        return list(result), tuple
    return [result], lambda flat: flat[0]


def _with_gaps(pack: Callable[[Any], Any], absent: list[bool], flat: Any) -> Any:
    present = iter(flat)
    return pack([None if gap else next(present) for gap in absent])


def _leaving_modes(
    pack: Callable[[Any], Any], modes: list[tuple[dict[str, Any], bool]], flat: Any
) -> Any:
    for attributes, training in modes:
        attributes["training"] = training
    return pack(flat)


def trace(
    function: Callable[..., Any],
    owner: object,
    tensors: Mapping[str, Tensor],
    static: tuple[Any, ...],
    variables: Collection[tuple[int, str]],
    strict: bool = False,
) -> Trace:
    """Trace `function(owner, tensors, *static)` with fake tensors, so that nothing changes.

    With `strict`, a side effect such as `print` raises `Uncapturable` before it happens. Without,
    it happens this once, and the watch's `side_effect` names it.
    """
    from machin.capture.tape import Tape

    is_wide = all(has_float64(tensor.device) for tensor in tensors.values())
    watch = Watch(variables, torch.float64 if is_wide else torch.float32, strict)
    escapes = _RefuseEscapes(watch)
    with _trace_settings(), watch.watching(owner):
        ambient.watch_forward(watch.checks)
        ambient.watch_autocast(watch.checks, {"cpu", *(t.device.type for t in tensors.values())})
        for undo in snapshots.of_global_generators():
            watch.keep(undo, "it draws from Python's or NumPy's random generator")
        tape = Tape(list(tensors.values()), watch.paused)
        given = dict(zip(tensors, tape.arguments, strict=True))
        try:
            with tape.recording():
                with escapes:
                    result = watch.run(function, owner, given, *static)
                outputs, pack = _flatten(result)
                if not all(isinstance(output, Tensor | None) for output in outputs):
                    raise Uncapturable("it returns something other than tensors")
                copies = [output.detach().clone() for output in outputs if output is not None]
        finally:
            is_switched = escapes.switch_back()
        if is_switched:
            raise Uncapturable("it leaves a parameter's requires_grad changed")
    graph, state = tape.finish(copies), tape.state
    draws = hoist(graph)
    guarded = {id(tensor): tensor for tensor in state if id(tensor) not in watch.settled}
    guarded |= {key: parameter for key, (parameter, _) in escapes.switched.items()}
    watch.guard.tensors(list(guarded.values()))
    for table in watch.optimizer_states.values():
        watch.guard.all_values(table)
    if any(absent := [output is None for output in outputs]):
        pack = partial(_with_gaps, pack, absent)
    if watch.modes_left:
        pack = partial(_leaving_modes, pack, watch.modes_left)
    return Trace(GraphModule({}, graph), state, draws, pack, watch)
