"""The shipped algorithms, one file each."""

from machin.frame.algorithm import Algorithm
from machin.frame.algorithms.a2c import A2C
from machin.frame.algorithms.ddpg import DDPG
from machin.frame.algorithms.ddpg_per import DDPGPer
from machin.frame.algorithms.dqn import DQN
from machin.frame.algorithms.dqn_per import DQNPer
from machin.frame.algorithms.gail import GAIL
from machin.frame.algorithms.hddpg import HDDPG
from machin.frame.algorithms.maddpg import MADDPG
from machin.frame.algorithms.ppo import PPO
from machin.frame.algorithms.rainbow import RAINBOW
from machin.frame.algorithms.sac import SAC
from machin.frame.algorithms.td3 import TD3
from machin.frame.algorithms.trpo import TRPO
from machin.frame.base import TorchFramework

__all__ = [
    "A2C",
    "DDPG",
    "DQN",
    "GAIL",
    "HDDPG",
    "MADDPG",
    "PPO",
    "RAINBOW",
    "SAC",
    "TD3",
    "TRPO",
    "Algorithm",
    "DDPGPer",
    "DQNPer",
    "TorchFramework",
]
