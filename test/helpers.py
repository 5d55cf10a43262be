"""Small frameworks, models and environments that the tests share."""

import functools
import json
import os
import subprocess
import sys
import tarfile
from pathlib import Path
from tempfile import NamedTemporaryFile

import gymnasium
import numpy as np
import torch
from torch import nn
from torch.distributions import Categorical, Normal

from machin import DQN, PPO, SAC, TorchFramework
from machin.internals import internals

ROOT = Path(__file__).parent.parent
CHILD_ENV = os.environ | {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"}


def python(*arguments, cwd=ROOT, check=True, fresh=False):
    """Run a Python command to its end. Unless it is `fresh`, torch has been imported for it."""
    command = [sys.executable, *map(str, arguments)]
    if fresh:
        result = subprocess.run(command, cwd=cwd, env=CHILD_ENV, capture_output=True, text=True)
    else:
        with NamedTemporaryFile("r") as out, NamedTemporaryFile("r") as err:
            request = {"arguments": command[1:], "cwd": str(cwd), "variables": CHILD_ENV}
            server = _forking(os.getpid(), command[1:3] == ["-m", "machin"])
            print(json.dumps(request | {"outputs": [out.name, err.name]}), file=server.stdin)
            status = int(server.stdout.readline())
            result = subprocess.CompletedProcess(command, status, out.read(), err.read())
    assert not (check and result.returncode), result.stderr
    return result


@functools.cache
def _forking(owner, with_library):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    command = [
        sys.executable,
        "-m",
        "test.forking",
        *["machin.experiments.preloaded"] * with_library,
    ]
    return subprocess.Popen(command, cwd=ROOT, env=CHILD_ENV, **pipes)


def unpack(path, folder, prefixes=("",)):
    """Extract the members of an archive whose names begin with one of `prefixes`."""
    with tarfile.open(path) as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)  # since Python 3.11.4
        archive.extractall(folder, [item for item in archive if item.name.startswith(prefixes)])


def scripted(module):
    if not hasattr(torch.jit, "script"):
        import pytest  # not above, as the child processes import this module too

        pytest.skip("this PyTorch has no TorchScript")
    return torch.jit.script(module)


class Pair(TorchFramework):
    """Two models, an optimizer and a counter."""

    _is_top = ["actor", "critic"]
    _is_restorable = ["actor", "critic"]
    _is_stateful = ["count"]

    def __init__(self, width=3):
        super().__init__()
        self.actor, self.critic = nn.Linear(2, 3), nn.Linear(2, width)
        self.optimizer = torch.optim.Adam([*self.actor.parameters(), *self.critic.parameters()])
        self.count = 0

    @property
    def optimizers(self):
        return [self.optimizer]

    def train(self):
        inputs = torch.randn(4, 2)
        self.optimizer.zero_grad()
        self.backward_function(self.actor(inputs).square().sum() + self.critic(inputs).sum())
        self.optimizer.step()
        self.count += 1
        return self


def weights(framework):
    models = [getattr(framework, name) for name in internals(framework).models]
    tensors = [value for model in models for value in model.state_dict().values()]
    return torch.cat([tensor.flatten().cpu().double() for tensor in tensors])


def same_weights(first, second):
    return torch.equal(weights(first), weights(second))


def warnings_in(caplog):
    return [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]


def metrics_of(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def mlp(inputs, outputs, *middle):
    return nn.Sequential(nn.Linear(inputs, 16), *middle, nn.Tanh(), nn.Linear(16, outputs))


class CategoricalActor(nn.Module):
    def __init__(self, inputs=4):
        super().__init__()
        self.net = mlp(inputs, 2)

    def forward(self, state, action=None):
        distribution = Categorical(logits=self.net(state))
        action = distribution.sample() if action is None else action.flatten()
        return action[:, None], distribution.log_prob(action), distribution.entropy()


class GaussianActor(nn.Module):
    def __init__(self, inputs=4):
        super().__init__()
        self.net = mlp(inputs, 2)

    def forward(self, state):
        mean, log_std = self.net(state).chunk(2, 1)
        distribution = Normal(mean, log_std.exp())
        sample = distribution.rsample()
        action = sample.tanh()
        return action, distribution.log_prob(sample) - (1 - action.square() + 1e-6).log()


class Critic(nn.Module):
    def __init__(self, inputs=4):
        super().__init__()
        self.net = mlp(inputs + 1, 1)

    def forward(self, state, action):
        return self.net(torch.cat([state, action], 1))


def make(name, inputs=4, **options):
    """An algorithm with modules written as a user would write them."""
    options = {"batch_size": 16, "replay_size": 1000} | options
    if name == "dqn":
        return DQN(mlp(inputs, 2), **options)
    if name == "ppo":
        return PPO(CategoricalActor(inputs), mlp(inputs, 1), **({"epochs": 2} | options))
    return SAC(GaussianActor(inputs), Critic(inputs), **({"target_entropy": "auto"} | options))


def transition(state, action, reward, next_state, terminal=False, **others):
    return {
        "state": {"state": torch.tensor([state], dtype=torch.float32)},
        "action": {"action": torch.tensor([[action]])},
        "next_state": {"state": torch.tensor([next_state], dtype=torch.float32)},
        "reward": reward,
        "terminal": terminal,
        **others,
    }


def fill(agent, count=32):
    for i in range(count):
        action = torch.rand(()).item() if isinstance(agent, SAC) else i % 2
        states = torch.randn(2, 4).tolist()
        agent.store_transition(transition(states[0], action, i % 3, states[1], i % 7 == 6))
    return agent


class Counting(gymnasium.Env):
    """Observes the step's number and pays 1. It terminates after `length` steps, if given."""

    observation_space = gymnasium.spaces.Box(0, 100, (1,))
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, length=None):
        self.length = length

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.time += 1
        return np.full(1, self.time, np.float32), 1.0, self.time == self.length, False, {}


def limited(limit=3, length=None):
    return gymnasium.wrappers.TimeLimit(Counting(length), limit)
