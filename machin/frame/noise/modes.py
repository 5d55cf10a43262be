"""The modes of `act_with_noise`."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from machin.arguments import Finite, NonNegative, Positive, checked
from machin.errors import ConfigError, suggest
from machin.frame.noise import action_space_noise

_INDEPENDENT = {
    "uniform": action_space_noise.add_uniform_noise_to_action,
    "normal": action_space_noise.add_normal_noise_to_action,
    "clipped_normal": action_space_noise.add_clipped_normal_noise_to_action,
}


@checked
def ornstein_uhlenbeck(
    value: Tensor,
    *,
    mu: Finite = 0.0,
    sigma: NonNegative = 0.2,
    theta: NonNegative = 0.15,
    dt: Positive = 1.0,
) -> Tensor:
    """One Euler step of the process. The defaults are those of Lillicrap et al. (2016)."""
    return value + theta * (mu - value) * dt + sigma * math.sqrt(dt) * torch.randn_like(value)


class ActionNoise:
    """Adds noise by mode, and keeps the Ornstein-Uhlenbeck process of each actor."""

    def __init__(self) -> None:
        self._processes: dict[int, Tensor] = {}

    def add(self, action: Tensor, noise_param: Any, ratio: float, mode: str, actor: int) -> Tensor:
        if mode in _INDEPENDENT:
            return _INDEPENDENT[mode](action, noise_param, ratio)
        if mode != "ou":
            raise ConfigError(f"unknown noise mode {mode}.{suggest(mode, [*_INDEPENDENT, 'ou'])}")
        if not isinstance(noise_param, Mapping):
            raise ConfigError(
                f"the mode ou takes a dict of mu, sigma, theta and dt, not {noise_param!r}."
            )
        value = self._processes.get(actor)
        if value is None or value.shape != action.shape:
            value = torch.zeros_like(action)
        self._processes[actor] = value = ornstein_uhlenbeck(value.to(action), **noise_param)
        return action + ratio * value

    def reset(self) -> None:
        """Start each process from 0 again."""
        self._processes = {}

    def state_dict(self) -> dict[int, Tensor]:
        return dict(self._processes)

    def load_state_dict(self, state: Mapping[int, Tensor]) -> None:
        self._processes = dict(state)
