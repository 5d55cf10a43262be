"""A new algorithm with an extra network: DQN whose target comes from a network of state values.

The command line takes it too: machin train --algo extra_network.ValueDQN --env CartPole-v1
"""

from statistics import fmean

import torch
from torch import nn

import machin
from machin import DQN, EnvRunner
from machin.frame import LearningRate, call
from machin.frame.losses import td_target
from machin.model import QNetwork, ValueNetwork
from machin.rl import evaluate
from machin.testing import check_framework


class ValueDQN(DQN):
    """`qnet` learns from the value of the next state, and `vnet` from DQN's own target."""

    _is_top = _is_restorable = ["qnet", "qnet_target", "vnet"]
    default_models = {"qnet": QNetwork, "vnet": ValueNetwork}
    vnet_learning_rate = LearningRate("vnet")  # so that it can be set, or follow a schedule

    def __init__(
        self, qnet: nn.Module, vnet: nn.Module, *, vnet_learning_rate: float = 1e-3, **options
    ):
        super().__init__(qnet, **options)
        self.vnet = vnet
        self.vnet_optim = self.add_optimizer(vnet, vnet_learning_rate)

    def compute_target(self, batch):
        later = call(self.vnet, batch.next_state)
        return td_target(batch.reward, later, batch.terminal, self.discount)

    def train_step(self, batch):
        with torch.no_grad():
            target = super().compute_target(batch)
        loss = self.criterion(call(self.vnet, batch.state), target)
        self.optimize(loss, self.vnet_optim)
        return super().train_step(batch) | {"vnet_loss": loss}


if __name__ == "__main__":
    torch.set_num_threads(1)
    settings = {"batch_size": 64, "epsilon_decay": 0.999, "update_rate": 0.02}
    config = {"env": "CartPole-v1", "frame_config": settings}
    check_framework(ValueDQN, config=config)

    machin.seed(0)
    agent = ValueDQN.init_from_config(config)
    state = EnvRunner(agent, "CartPole-v1", out="runs/value-dqn", seed=0).fit(4_000)
    print(f"version {state.step}: return {fmean(evaluate(agent, 'CartPole-v1')):.0f}")
