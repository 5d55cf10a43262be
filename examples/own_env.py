"""Train on an environment of your own: keep a room at 20 degrees with a heater.

The command line takes it too: machin train --algo sac --env own_env.Room --steps 3000
"""

from statistics import fmean

import gymnasium
import numpy as np
import torch
from gymnasium.spaces import Box

import machin
from machin import PPO, EnvRunner
from machin.rl import evaluate


class Room(gymnasium.Env):
    """Observes the temperature, in degrees. The action is the heater's power, in watts."""

    observation_space = Box(-50, 80, (1,))
    action_space = Box(0, 2_000, (1,))

    def __init__(self, outside=10.0):
        self.outside = outside

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        # Draw only from np_random, so that a resumed run can replay the episode.
        self.temperature, self.time = self.np_random.uniform(15, 25), 0
        return np.float32([self.temperature]), {}

    def step(self, action):
        self.temperature += 0.002 * action[0] - 0.1 * (self.temperature - self.outside)
        self.time += 1
        reward = -abs(self.temperature - 20)
        # The room goes on after 30 steps, so the episode is truncated and not terminated.
        return np.float32([self.temperature]), float(reward), False, self.time == 30, {}


SETTINGS = {"epochs": 10, "discount": 0.9, "normalize_state": True, "normalize_reward": True}
CONFIG = {"env": "own_env.Room", "frame_config": SETTINGS}

if __name__ == "__main__":
    torch.set_num_threads(1)
    machin.seed(0)
    agent = PPO.init_from_config(CONFIG)
    print(f"untrained: return {fmean(evaluate(agent, Room)):.0f}")
    # The class would do as well, but `machin eval` can find only what has an import path.
    runner = EnvRunner(agent, "own_env.Room", out="runs/room", seed=0, update_every=300)
    state = runner.fit(max_steps=6_000)
    print(f"version {state.step}: return {fmean(evaluate(agent, Room)):.0f}")
