"""The settings and hooks of PyTorch as a whole, which change what a step does from outside."""

from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import nn

from machin.capture.checks import Checks
from machin.capture.purity import is_torchs_own
from machin.capture.refusal import Uncapturable

_MODULE_HOOKS = ("forward_hooks", "forward_pre_hooks", "backward_hooks", "backward_pre_hooks")


def watch_forward(checks: Checks) -> None:
    """Refuse what a graph would skip, and guard against its coming. Call it before the trace."""
    for kind in _MODULE_HOOKS:
        if hooks := getattr(nn.modules.module, f"_global_{kind}"):
            raise Uncapturable("there are global module hooks")
        checks.no_hooks(hooks)
    if not is_torchs_own(nn.Module.__call__):
        raise Uncapturable("Module.__call__ is replaced")
    count_dispatch_modes = _private("_len_torch_dispatch_stack")
    if count_dispatch_modes():
        raise Uncapturable("a TorchDispatchMode is in force")
    if None in (devices := _default_devices()):
        raise Uncapturable("a TorchFunctionMode is in force")
    function_modes = _default_devices if devices else _private("_len_torch_function_stack")
    checks.probe(torch, function_modes, "a TorchFunctionMode")
    checks.probe(torch, count_dispatch_modes, "a TorchDispatchMode")
    checks.probe(torch, torch.get_default_dtype, "the default dtype")


def watch_autocast(checks: Checks, device_types: set[str]) -> None:
    """A graph has the casts that autocast made in its trace. `Captured` sees if the CPU's is on."""
    for kind in filter(torch.amp.is_autocast_available, sorted(device_types)):
        if kind != "cpu":
            checks.probe(torch, partial(torch.is_autocast_enabled, kind), f"autocast on {kind}")
        if torch.is_autocast_enabled(kind):
            checks.probe(torch, partial(torch.get_autocast_dtype, kind), f"{kind} autocast's dtype")


def without_autocast() -> AbstractContextManager[None]:
    """A block for compiling or running a graph, which would otherwise be cast a second time."""
    return _private("_DisableAutocast")()


def watch_backward(checks: Checks) -> None:
    """The same for what only a backward pass would notice. Call it after the trace."""
    saved_tensor_hooks = partial(_private("_autograd._top_saved_tensors_default_hooks"), True)
    if saved_tensor_hooks():
        raise Uncapturable("there are hooks for saved tensors")
    refuse_anomaly_mode()
    checks.probe(torch, saved_tensor_hooks, "a hook for saved tensors")
    checks.probe(torch, torch.is_anomaly_enabled, "anomaly detection")


def refuse_anomaly_mode() -> None:
    if torch.is_anomaly_enabled():
        raise Uncapturable("anomaly detection is on")


def _private(path: str) -> Any:
    found = torch._C
    for name in path.split("."):
        found = getattr(found, name)
    return found


def _default_devices() -> tuple[str | None, ...]:
    """For each function mode in force, the device that it makes the default, or None."""
    count = _private("_len_torch_function_stack")()
    modes = map(_private("_get_function_stack_at"), range(count))
    return tuple(
        str(mode.device) if type(mode).__module__ == "torch.utils._device" else None
        for mode in modes
    )
