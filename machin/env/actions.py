"""Discrete actions as tensors: indices from 0, `[B, choices]`, and their masks.

A Discrete space is one choice and a MultiDiscrete space several. `counts` has the number of
options of each. A vector over the options, such as a mask, has those of all choices side by side.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from gymnasium import Space, spaces
from torch import Tensor

from machin.errors import ConfigError

MASK = "action_mask"
"""The key of a state that says which options are allowed."""


def option_counts(space: Space[Any] | None) -> tuple[int, ...]:
    """Empty unless the space is discrete."""
    if isinstance(space, spaces.Discrete):
        return (int(space.n),)
    return tuple(space.nvec.ravel().tolist()) if isinstance(space, spaces.MultiDiscrete) else ()


def allowed(state: Mapping[str, Tensor], counts: Sequence[int], like: Tensor) -> Tensor:
    """The state's mask as booleans, on the device of `like`."""
    mask = state[MASK]
    if mask.shape[1:] != (sum(counts),):
        raise ConfigError(
            f"{MASK} needs one entry per option, shape [{len(mask)}, {sum(counts)}], but has "
            f"{list(mask.shape)}."
        )
    return mask.to(like.device) != 0


def one_hot(indices: Tensor, counts: Sequence[int]) -> Tensor:
    columns = indices.reshape(len(indices), -1).split(1, 1)
    options = (torch.arange(count, device=indices.device) for count in counts)
    return torch.cat([c == o for c, o in zip(columns, options, strict=True)], 1).float()


def best(scores: Tensor, counts: Sequence[int]) -> Tensor:
    """The option with the highest score, for each choice."""
    return torch.stack([part.argmax(1) for part in scores.split(list(counts), 1)], 1)


def draw(weights: Tensor, counts: Sequence[int]) -> Tensor:
    """An option drawn in proportion to its weight, for each choice."""
    return best(weights / torch.empty_like(weights).exponential_().clamp(min=1e-30), counts)


def softmax(logits: Tensor, counts: Sequence[int]) -> Tensor:
    return torch.cat([part.softmax(1) for part in logits.split(list(counts), 1)], 1)


def straight_through(probs: Tensor, counts: Sequence[int]) -> Tensor:
    """A one-hot sample with the gradient of its Gumbel-softmax relaxation (Jang et al., 2017)."""
    gumbel = -torch.empty_like(probs).exponential_().clamp(min=1e-30).log()
    soft = softmax((probs + 1e-20).log() + gumbel, counts)
    return one_hot(best(soft, counts), counts) + (soft - soft.detach())


def ravel(indices: Tensor, counts: Sequence[int]) -> Tensor:
    """Several choices as one among all their combinations, `[B, 1]`. The last varies fastest."""
    joint = torch.zeros_like(indices[:, :1])
    for column, count in zip(indices.split(1, 1), counts, strict=True):
        joint = joint * count + column
    return joint


def unravel(joint: Tensor, counts: Sequence[int]) -> Tensor:
    columns = []
    for count in reversed(counts):
        columns.append(joint % count)
        joint = joint // count
    return torch.cat(columns[::-1], 1)


def ravel_mask(mask: Tensor, counts: Sequence[int]) -> Tensor:
    """A combination is allowed if each of its options is."""
    joint, *others = mask.split(list(counts), 1)
    for part in others:
        joint = (joint[:, :, None] & part[:, None]).flatten(1)
    return joint
