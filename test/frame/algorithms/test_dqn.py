import pytest
import torch
from torch import nn

from machin import DQN
from test.helpers import transition

STATE = {"state": torch.ones(1, 1)}


def constant(*values):
    layer = nn.Linear(1, len(values), bias=False)
    layer.weight.data = torch.tensor(values)[:, None]
    return layer


@pytest.mark.parametrize(
    ("mode", "next_value"), [("vanilla", 2), ("fixed_target", 7), ("double", 3)]
)
def test_loss_of_each_mode(mode, next_value):
    agent = DQN(constant(1.0, 2.0), mode=mode, discount=0.5)
    agent.qnet_target.load_state_dict(constant(7.0, 3.0).state_dict())
    agent.store_transition(transition([1], 0, 4, [1]))
    assert agent.update() == (1 - (4 + 0.5 * next_value)) ** 2


@pytest.mark.parametrize(
    ("terminal", "truncated", "target"), [(False, True, 10), (True, False, 1), (True, True, 1)]
)
def test_time_limit_is_no_ending(terminal, truncated, target):
    agent = DQN(constant(10.0, 0.0), discount=0.9)
    agent.store_transition(transition([0], 0, 1, [1], terminal, truncated=truncated))
    assert agent.compute_target(agent.replay_buffer.sample_batch(1)).item() == target


def test_each_row_explores_on_its_own():
    agent = DQN(constant(0.0, 0.0, 0.0, 1.0), epsilon_decay=0.5)
    agent.epsilon = 0.4
    actions = agent.act_discrete_with_noise({"state": torch.ones(20_000, 1)})
    assert (actions.shape, actions.dtype, agent.epsilon) == ((20_000, 1), torch.long, 0.2)
    shares = (actions.flatten().bincount() / 20_000).tolist()
    assert shares == pytest.approx([0.1, 0.1, 0.1, 0.7], abs=0.015)
    agent.act_discrete_with_noise(STATE, decay_epsilon=False)
    assert agent.epsilon == 0.2


def test_acting_passes_extra_outputs_on_and_can_use_the_target():
    class Verbose(nn.Linear):
        def forward(self, state):
            return super().forward(state), "extra"

    agent = DQN(Verbose(1, 2, bias=False))
    agent.qnet.weight.data = torch.tensor([[1.0], [0.0]])
    agent.qnet_target.weight.data = torch.tensor([[0.0], [1.0]])
    assert agent.act_discrete(STATE) == (0, "extra")
    assert agent.act_discrete(STATE, use_target=True) == (1, "extra")
