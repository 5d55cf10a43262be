"""Fine-tune from a saved version: the heater of own_env.py meets a frost. Run that example first.

The command line does the same for a run that it trained:
machin train --init-from RUN --set env.kwargs.outside=-10
"""

from statistics import fmean

import torch
from own_env import CONFIG

import machin
from machin import PPO, EnvRunner
from machin.rl import evaluate

torch.set_num_threads(1)
machin.seed(0)
frost = {"id": "own_env.Room", "kwargs": {"outside": -10.0}}
agent = PPO.init_from_config(CONFIG)

agent.load("runs/room/checkpoints")
print(f"before: return {fmean(evaluate(agent, frost)):.0f}")

# The weights and the state normaliser carry over. The optimizers and the step count start afresh.
runner = EnvRunner(agent, frost, out="runs/frost", seed=0, update_every=300, init_from="runs/room")
state = runner.fit(max_steps=3_000)
print(f"version {state.step}: return {fmean(evaluate(agent, frost)):.0f}")
