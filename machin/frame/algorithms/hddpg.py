"""DDPG with hysteretic Q-learning (Matignon et al., 2007)."""

from typing import Any

from torch import Tensor

from machin.arguments import NonNegative, checked
from machin.frame.algorithms.ddpg import DDPG
from machin.frame.losses import hysteretic_target


class HDDPG(DDPG):
    """DDPG whose critic scales good surprises by one rate, and bad ones by another."""

    @checked
    def __init__(
        self,
        *args: Any,
        q_increase_rate: NonNegative = 1.0,
        q_decrease_rate: NonNegative = 1.0,
        **options: Any,
    ) -> None:
        super().__init__(*args, **options)
        self.q_increase_rate = q_increase_rate
        self.q_decrease_rate = q_decrease_rate

    def td_loss(self, value: Tensor, target: Tensor) -> Tensor:
        target = hysteretic_target(value, target, self.q_increase_rate, self.q_decrease_rate)
        return super().td_loss(value, target)
