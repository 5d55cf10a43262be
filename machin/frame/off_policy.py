"""`OffPolicyAlgorithm`: an algorithm with target networks."""

import copy
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Adam, Optimizer

from machin.arguments import Count, Fraction, checked
from machin.capture.optimizers import blend
from machin.checkpoint.wrappers import bare_state_dict, load_bare_state_dict
from machin.errors import ConfigError
from machin.frame.algorithm import Algorithm, Criterion, OptimizerClass

__all__ = ["OffPolicyAlgorithm"]

_RATE = 0.005


class OffPolicyAlgorithm(Algorithm):
    """Adds target networks, which follow their online networks after each update.

    They move by `update_rate` every time or, if `update_steps` is set, are copied that seldom.
    """

    _is_stateful = ["_target_count"]

    @checked
    def __init__(
        self,
        optimizer: OptimizerClass = Adam,
        criterion: Criterion | None = None,
        *,
        update_rate: Fraction | None = _RATE,
        update_steps: Count | None = None,
        **options: Any,
    ) -> None:
        super().__init__(optimizer, criterion, **options)
        if update_rate is None and update_steps is None:
            raise ConfigError("update_rate and update_steps cannot both be None.")
        if update_steps is not None and update_rate not in (None, _RATE):
            raise ConfigError("update_rate has no effect beside update_steps. Set one to None.")
        self.update_rate = update_rate
        self.update_steps = update_steps
        self._target_count = 0
        self._online_weights: list[Tensor] = []
        self._target_weights: list[Tensor] = []
        self._layers_with_buffers: list[tuple[nn.Module, nn.Module]] = []

    def add_target(self, online: nn.Module, target: nn.Module | None = None) -> nn.Module:
        """A target for `online`, in evaluation mode: a copy, or `target` with the same weights."""
        if any(map(nn.parameter.is_lazy, online.parameters())):
            raise ConfigError(
                f"run {type(online).__name__} once, so that its lazy layers have sizes."
            )
        if target is None:
            target = copy.deepcopy(online)
        elif target is online:
            raise ConfigError("a target must be another module than its online network, or None.")
        else:
            weights, own = bare_state_dict(online), bare_state_dict(target)
            for key in {**weights, **own}:
                shapes = [getattr(state.get(key), "shape", None) for state in (weights, own)]
                if shapes[0] != shapes[1]:
                    raise ConfigError(f"a target differs from its online network in {key}.")
            load_bare_state_dict(target, weights)
        self._online_weights += online.parameters()
        self._target_weights += target.parameters()
        layers = ([m for m in net.modules() if list(m.buffers(False))] for net in (online, target))
        self._layers_with_buffers += zip(*layers, strict=True)
        return target.eval()

    def learn(
        self,
        rows: Tensor | None = None,
        skip: Collection[Optimizer] = (),
        update_target: bool = True,
    ) -> dict[str, float]:
        losses = super().learn(rows, skip, update_target)
        if update_target and self.update_steps is not None:
            self._target_count += 1
            if self._target_count % self.update_steps == 0:
                self._follow(1.0)
        return losses

    def _after_step(self, update_target: bool) -> None:
        if update_target and self.update_steps is None and self.update_rate is not None:
            self._follow(self.update_rate)

    def _follow(self, rate: float) -> None:
        blend(self._target_weights, self._online_weights, rate)
        with torch.no_grad():
            for online, target in self._layers_with_buffers:  # such as batch statistics
                for name, buffer in online._buffers.items():
                    if buffer is not None:
                        getattr(target, name).copy_(buffer)
