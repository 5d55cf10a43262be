"""DQN in a loop of your own, with your own module, saved and loaded by version.

Kill it at any moment and start it again: it goes on exactly where its last version left off.
"""

import gymnasium
import torch
from torch import nn

import machin
from machin import DQN
from machin.env import Resumable

MODEL_DIR, STEPS, SAVE_EVERY = "runs/own_loop", 4_000, 1_000


class QNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(4, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 2)
        )

    def forward(self, state):
        return self.layers(state)


def as_state(observation):
    return {"state": torch.tensor(observation).unsqueeze(0)}


machin.seed(0)
agent = DQN(QNet(), batch_size=64, epsilon_decay=0.999, update_rate=0.02)
env = Resumable(gymnasium.make("CartPole-v1"))

if record := agent.resume(MODEL_DIR):
    done, observation = record.version, env.load_state_dict(record.extra["env"])
else:
    done, (observation, _) = 0, env.reset(seed=0)

for step in range(done + 1, STEPS + 1):
    state = as_state(observation)
    action = agent.act_discrete_with_noise(state)
    observation, reward, terminal, truncated, _ = env.step(action.item())
    agent.store_transition(
        {
            "state": state,
            "action": {"action": action},
            "next_state": as_state(observation),
            "reward": reward,
            "terminal": terminal,
            "truncated": truncated,
        }
    )
    loss = agent.update()
    if terminal or truncated:
        observation, _ = env.reset()
    if step % SAVE_EVERY == 0:
        agent.save(MODEL_DIR, version=step, extra={"env": env}, metrics={"loss": loss})

for version in range(SAVE_EVERY, STEPS + 1, SAVE_EVERY):
    player = DQN(QNet())
    player.load(MODEL_DIR, version=version)
    observation, _ = env.reset(seed=1)
    total, ended = 0, False
    while not ended:
        observation, reward, terminal, truncated, _ = env.step(player.predict(observation))
        total, ended = total + reward, terminal or truncated
    print(f"version {version}: return {total:.0f}")
