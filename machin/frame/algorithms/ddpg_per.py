"""DDPG with prioritised replay (Schaul et al., 2016)."""

from typing import Any

from machin.frame.algorithms.ddpg import DDPG


class DDPGPer(DDPG):
    """`DDPG` with `prioritized=True`."""

    def __init__(self, *args: Any, prioritized: bool = True, **options: Any) -> None:
        super().__init__(*args, prioritized=prioritized, **options)
