"""Multilayer perceptrons for each role that a model can have."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, Literal

import torch
from gymnasium import Space, spaces
from torch import Tensor, nn
from torch.nn import functional

from machin.arguments import Count, Finite, checked
from machin.errors import ConfigError
from machin.model.features import Features

Size = Count | Space
Activation = Literal["relu", "tanh", "elu", "silu", "gelu"]
_ACTIVATIONS = {"relu": nn.ReLU, "tanh": nn.Tanh, "elu": nn.ELU, "silu": nn.SiLU, "gelu": nn.GELU}
_LOG_SQRT_2PI = 0.5 * math.log(2 * math.pi)


def _mlp(sizes: Sequence[int], activation: str, output_gain: float | None = None) -> nn.Sequential:
    """With `output_gain`, orthogonal weights, as on-policy methods want (Engstrom et al., 2020)."""
    linears = [nn.Linear(inputs, outputs) for inputs, outputs in pairwise(sizes)]
    if output_gain is not None:
        for linear in linears:
            gain = output_gain if linear is linears[-1] else math.sqrt(2)
            nn.init.orthogonal_(linear.weight, gain)
            nn.init.zeros_(linear.bias)
    layers = [layer for linear in linears for layer in (linear, _ACTIVATIONS[activation]())]
    return nn.Sequential(*layers[:-1])


def _discrete_count(actions: int | Space[Any], network: str) -> int:
    if not isinstance(actions, int | spaces.Discrete):
        raise ConfigError(f"{network} cannot choose actions from {actions}.")
    return actions if isinstance(actions, int) else int(actions.n)


class _Bounded(nn.Module):
    """Holds the bounds of a continuous action as `center` and `radius`."""

    center: Tensor
    radius: Tensor

    def _set_bounds(self, actions: int | Space[Any]) -> int:
        box = spaces.Box(-1, 1, (actions,)) if isinstance(actions, int) else actions
        if not isinstance(box, spaces.Box) or not box.is_bounded():
            raise ConfigError(f"{type(self).__name__} needs a bounded Box of actions, not {box}.")
        low, high = (torch.tensor(b, dtype=torch.float32).flatten() for b in (box.low, box.high))
        self.register_buffer("center", (high + low) / 2)
        self.register_buffer("radius", ((high - low) / 2).clamp(min=1e-8))
        return len(low)


class QNetwork(nn.Module):
    """The value of each discrete action, `[B, actions]`."""

    @checked
    def __init__(
        self,
        observation: Size,
        actions: Size,
        hidden: Sequence[Count] = (64, 64),
        activation: Activation = "relu",
    ) -> None:
        super().__init__()
        self.features = Features(observation)
        count = _discrete_count(actions, "QNetwork")
        self.layers = _mlp([self.features.size, *hidden, count], activation)

    def forward(self, state: Tensor | None = None, **others: Tensor) -> Tensor:
        return self.layers(self.features(state, others))


class ValueNetwork(nn.Module):
    """The value of a state, `[B, 1]`."""

    @checked
    def __init__(
        self, observation: Size, hidden: Sequence[Count] = (64, 64), activation: Activation = "tanh"
    ) -> None:
        super().__init__()
        self.features = Features(observation)
        self.layers = _mlp([self.features.size, *hidden, 1], activation, output_gain=1.0)

    def forward(self, state: Tensor | None = None, **others: Tensor) -> Tensor:
        return self.layers(self.features(state, others))


class StochasticActor(nn.Module):
    """A categorical policy, or for a Box a Gaussian one: action, log-probability and entropy."""

    @checked
    def __init__(
        self,
        observation: Size,
        actions: Size,
        hidden: Sequence[Count] = (64, 64),
        activation: Activation = "tanh",
        log_std: Finite = 0.0,
    ) -> None:
        super().__init__()
        self.features = Features(observation)
        self.log_std = None
        if isinstance(actions, spaces.Box):
            count = spaces.flatdim(actions)
            self.log_std = nn.Parameter(torch.full((count,), log_std))
        elif log_std:
            raise ConfigError("StochasticActor, log_std: discrete actions have none.")
        else:
            count = _discrete_count(actions, "StochasticActor")
        self.layers = _mlp([self.features.size, *hidden, count], activation, output_gain=0.01)

    def forward(
        self, state: Tensor | None = None, action: Tensor | None = None, **others: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        output = self.layers(self.features(state, others))
        if self.log_std is None:
            log_probs = output.log_softmax(1)
            probs = log_probs.exp()
            action = torch.multinomial(probs, 1) if action is None else action.reshape(-1, 1)
            return action, log_probs.gather(1, action), -(probs * log_probs).sum(1, keepdim=True)
        std = self.log_std.exp()
        if action is None:
            action = (output + std * torch.randn_like(output)).detach()
        log_prob = -0.5 * ((action - output) / std).square() - self.log_std - _LOG_SQRT_2PI
        entropy = (self.log_std + 0.5 + _LOG_SQRT_2PI).sum().expand(len(output), 1)
        return action, log_prob.sum(1, keepdim=True), entropy


class SquashedActor(_Bounded):
    """SAC's policy: a Gaussian through tanh, scaled to the bounds (-1 to 1 for a plain size).

    The log-probability is that of the unscaled action, so that a target entropy means the same
    for any bounds.
    """

    @checked
    def __init__(
        self,
        observation: Size,
        actions: Size,
        hidden: Sequence[Count] = (256, 256),
        activation: Activation = "relu",
    ) -> None:
        super().__init__()
        self.features = Features(observation)
        self.layers = _mlp([self.features.size, *hidden, 2 * self._set_bounds(actions)], activation)

    def forward(self, state: Tensor | None = None, **others: Tensor) -> tuple[Tensor, Tensor]:
        mean, log_std = self.layers(self.features(state, others)).chunk(2, 1)
        log_std = log_std.clamp(-20, 2)
        noise = torch.randn_like(mean)
        sample = mean + log_std.exp() * noise
        # log(1 - tanh(x)^2), in a form that stays finite where tanh rounds to 1.
        log_slope = 2 * (math.log(2) - sample - functional.softplus(-2 * sample))
        log_prob = -0.5 * noise.square() - log_std - _LOG_SQRT_2PI - log_slope
        return self.center + self.radius * sample.tanh(), log_prob.sum(1, keepdim=True)


class ActionValueNetwork(_Bounded):
    """The value of a state and a continuous action, `[B, 1]`."""

    @checked
    def __init__(
        self,
        observation: Size,
        actions: Size,
        hidden: Sequence[Count] = (256, 256),
        activation: Activation = "relu",
    ) -> None:
        super().__init__()
        self.features = Features(observation)
        self.layers = _mlp([self.features.size + self._set_bounds(actions), *hidden, 1], activation)

    def forward(
        self, state: Tensor | None = None, action: Tensor | None = None, **others: Tensor
    ) -> Tensor:
        if action is None:
            raise ConfigError("ActionValueNetwork needs an action.")
        unscaled = (action.flatten(1) - self.center) / self.radius
        return self.layers(torch.cat([self.features(state, others), unscaled], 1))
