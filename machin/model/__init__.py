"""The default networks. Each is sized by numbers, or by an environment's spaces."""

from machin.model.layers import NoisyLinear
from machin.model.networks import (
    ActionValueNetwork,
    DeterministicActor,
    Discriminator,
    DistributionalQNetwork,
    QNetwork,
    SquashedActor,
    StochasticActor,
    ValueNetwork,
)

__all__ = [
    "ActionValueNetwork",
    "DeterministicActor",
    "Discriminator",
    "DistributionalQNetwork",
    "NoisyLinear",
    "QNetwork",
    "SquashedActor",
    "StochasticActor",
    "ValueNetwork",
]
