"""Targets and losses as pure functions. Per-sample values are columns, `[B, 1]`."""

from collections.abc import Callable

import torch
from torch import Tensor

from machin.errors import ConfigError

__all__ = [
    "alpha_loss",
    "check_same_shape",
    "clipped_surrogate_loss",
    "gae",
    "soft_policy_loss",
    "soft_value",
    "td_target",
    "value_loss",
]


def check_same_shape(*tensors: Tensor) -> None:
    """`[B]` against `[B, 1]` broadcasts to `[B, B]` and trains on, wrongly. Refuse it."""
    shape = tensors[0].shape
    for tensor in tensors:
        if tensor.shape != shape:
            shapes = ", ".join(str(list(tensor.shape)) for tensor in tensors)
            raise ConfigError(f"the terms of a loss must have one shape, but have {shapes}.")


def td_target(reward: Tensor, next_value: Tensor, terminal: Tensor, discount: float) -> Tensor:
    """One-step return. Only a true ending stops the bootstrap; a time limit does not."""
    check_same_shape(reward, next_value, terminal)
    return reward + discount * torch.where(terminal, 0.0, next_value)


def value_loss(value: Tensor, target: Tensor, criterion: Callable[..., Tensor]) -> Tensor:
    """The criterion's own reduction stands. If it has none, the mean."""
    check_same_shape(value, target)
    loss = criterion(value, target)
    return loss.mean() if loss.ndim else loss


def gae(error: Tensor, ended: Tensor, env: Tensor, decay: float) -> Tensor:
    """Generalised advantages (Schulman et al., 2016, eq. 16) from one-step errors.

    Rows are in the order in which they happened, and `env` tells interleaved environments apart.
    `ended` marks the last row of an episode, however it ended. `decay` is discount times lambda.
    """
    check_same_shape(error, ended, env)
    advantages, ends, envs = (column.flatten().tolist() for column in (error, ended, env))
    later: dict[int, float] = {}
    for row in reversed(range(len(advantages))):
        if not ends[row]:
            advantages[row] += decay * later.get(envs[row], 0.0)
        later[envs[row]] = advantages[row]
    return error.new_tensor(advantages).reshape(error.shape)


def clipped_surrogate_loss(
    log_prob: Tensor, old_log_prob: Tensor, advantage: Tensor, clip: float
) -> Tensor:
    """The negative of PPO's objective (Schulman et al., 2017, eq. 7)."""
    check_same_shape(log_prob, old_log_prob, advantage)
    ratio = (log_prob - old_log_prob).exp()
    return -torch.minimum(ratio * advantage, ratio.clamp(1 - clip, 1 + clip) * advantage).mean()


def soft_value(value: Tensor, value2: Tensor, log_prob: Tensor, alpha: Tensor) -> Tensor:
    """The lower of two critics plus the entropy bonus (Haarnoja et al., 2018, eq. 3)."""
    check_same_shape(value, value2, log_prob)
    return torch.minimum(value, value2) - alpha * log_prob


def soft_policy_loss(value: Tensor, value2: Tensor, log_prob: Tensor, alpha: Tensor) -> Tensor:
    """SAC's actor loss (Haarnoja et al., 2018, eq. 7)."""
    return -soft_value(value, value2, log_prob, alpha).mean()


def alpha_loss(log_alpha: Tensor, log_prob: Tensor, target_entropy: float) -> Tensor:
    """Raises alpha while the entropy is below its target (Haarnoja et al., 2018, eq. 18).

    The factor is log alpha instead of alpha, so that the step does not vanish as alpha does.
    """
    return -log_alpha * (log_prob.detach().mean() + target_entropy)
