"""A new algorithm straight from TorchFramework: REINFORCE (Williams, 1992), built from a dict."""

import gymnasium
import torch
from torch import nn
from torch.distributions import Categorical

import machin
from machin import TorchFramework
from machin.testing import check_framework


class Reinforce(TorchFramework):
    _is_top = ["actor"]
    _is_restorable = ["actor"]
    _is_stateful = ["baseline"]

    def __init__(self, actor, learning_rate):
        super().__init__()
        self.actor = actor
        self.optimizer = torch.optim.Adam(actor.parameters(), learning_rate)
        self.baseline = 0.0

    @property
    def optimizers(self):
        return [self.optimizer]

    @classmethod
    def generate_config(cls, config):
        defaults = {"observations": 4, "actions": 2, "learning_rate": 0.05}
        values = defaults | dict(config.get("frame_config", {}))
        return {"frame": cls.__name__, **config, "frame_config": values}

    @classmethod
    def init_from_config(cls, config, model_device="cpu"):
        values = cls.generate_config(config)["frame_config"]
        actor = nn.Linear(values.pop("observations"), values.pop("actions"), device=model_device)
        return cls(actor, **values)

    def train_episode(self, env):
        observation, _ = env.reset(seed=torch.randint(2**31, ()).item())
        log_probs, total, ended = [], 0.0, False
        while not ended:
            policy = Categorical(logits=self.actor(torch.tensor(observation)))
            action = policy.sample()
            log_probs.append(policy.log_prob(action))
            observation, reward, terminal, truncated, _ = env.step(action.item())
            total, ended = total + reward, terminal or truncated
        self.optimizer.zero_grad()
        self.backward_function((self.baseline - total) * torch.stack(log_probs).sum())
        self.optimizer.step()
        self.baseline += 0.1 * (total - self.baseline)


config = {"frame_config": {"learning_rate": 0.1}}
env = gymnasium.make("CartPole-v1", max_episode_steps=200)
check_framework(Reinforce, lambda agent: agent.train_episode(env), config=config)

machin.seed(0)
agent = Reinforce.init_from_config(config)
for episode in range(1, 151):
    agent.train_episode(env)
    if episode % 50 == 0:
        agent.save("runs/reinforce", version=episode, metrics={"return": agent.baseline})

record = Reinforce.init_from_config(config).load("runs/reinforce")
print(f"version {record.version}: return {record.metrics['return']:.0f}")
