"""The default networks. Each is sized by numbers, or by an environment's spaces."""

from machin.model.networks import (
    ActionValueNetwork,
    QNetwork,
    SquashedActor,
    StochasticActor,
    ValueNetwork,
)

__all__ = ["ActionValueNetwork", "QNetwork", "SquashedActor", "StochasticActor", "ValueNetwork"]
