"""From a state to the input of a network."""

from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces
from torch import Tensor

from machin.errors import ConfigError

_ARRAYS = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


def observation_parts(space: Space[Any]) -> dict[str, Space[Any]]:
    """The space of each key of a state."""
    parts = dict(space.spaces) if isinstance(space, spaces.Dict) else {"state": space}
    for part in parts.values():
        if not isinstance(part, _ARRAYS):
            raise ConfigError(
                f"observations of the space {space} are not supported. "
                "Wrap the environment in gymnasium.wrappers.FlattenObservation."
            )
    return parts


class Features:
    """Turns a state into one row of floats: indices become one-hot, and bytes are scaled to 1."""

    def __init__(self, observation: int | Space[Any]) -> None:
        if isinstance(observation, int):
            observation = spaces.Box(-np.inf, np.inf, (observation,))
        self.size = spaces.flatdim(observation)
        self._categories: dict[str, tuple[tuple[int, int], ...]] = {}  # (start, count) per column
        for key, part in observation_parts(observation).items():
            self._categories[key] = ()
            if isinstance(part, spaces.Discrete | spaces.MultiDiscrete):
                counts = part.n if isinstance(part, spaces.Discrete) else part.nvec
                pairs = zip(np.ravel(part.start).tolist(), np.ravel(counts).tolist(), strict=True)
                self._categories[key] = tuple(pairs)

    def __call__(self, state: Tensor | None, others: dict[str, Tensor]) -> Tensor:
        given = others if state is None else {"state": state, **others}
        if len(given) == len(self._categories) == 1:
            given = dict(zip(self._categories, given.values(), strict=True))
        columns = []
        for key, categories in self._categories.items():
            if key not in given:
                raise ConfigError(f"the network needs the state key {key}; it got {list(given)}.")
            value = given[key].flatten(1)
            for i, (start, count) in enumerate(categories):
                indices = torch.arange(start, start + count, device=value.device)
                columns.append((value[:, i : i + 1] == indices).float())
            if not categories:
                columns.append(value / 255 if value.dtype == torch.uint8 else value.float())
        return columns[0] if len(columns) == 1 else torch.cat(columns, 1)
