"""The shipped algorithms, one file each."""

from machin.frame.algorithm import Algorithm
from machin.frame.algorithms.dqn import DQN
from machin.frame.algorithms.ppo import PPO
from machin.frame.algorithms.sac import SAC
from machin.frame.base import TorchFramework

__all__ = ["DQN", "PPO", "SAC", "Algorithm", "TorchFramework"]
