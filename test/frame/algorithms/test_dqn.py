import pytest
import torch
from gymnasium import spaces
from torch import nn

from machin import DQN, ConfigError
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


def masked(*mask, rows=1):
    return {"state": torch.ones(rows, 1), "action_mask": torch.tensor([mask]).expand(rows, -1)}


def test_mask_bounds_choosing_exploring_and_the_target():
    agent = DQN(constant(1.0, 9.0, 3.0), discount=0.5)
    assert agent.act_discrete(masked(1, 0, 1)) == 2
    shares = agent.act_discrete_with_noise(masked(1, 0, 1, rows=9_000)).flatten().bincount() / 9_000
    assert shares.tolist() == pytest.approx([0.5, 0, 0.5], abs=0.02)
    for mask, terminal in (((1, 0, 1), False), ((0, 0, 0), True)):
        states = {"state": masked(1, 1, 1), "next_state": masked(*mask)}
        agent.store_transition(transition([1], 0, 4, [1], terminal) | states)
    batch = agent.replay_buffer.gather(torch.arange(2))
    assert agent.compute_target(batch).flatten().tolist() == [4 + 0.5 * 3, 4]
    with pytest.raises(ConfigError, match=r"one entry per option, shape \[1, 3\]"):
        agent.act_discrete(masked(1, 0))


def test_multi_discrete_actions_have_a_value_per_combination():
    agent = DQN(constant(0.0, 1.0, 5.0, 3.0, 9.0, 4.0))  # (0, 0), (0, 1), (0, 2), (1, 0), ...
    agent.set_spaces(spaces.Box(0, 1, (1,)), spaces.MultiDiscrete([2, 3]))
    assert agent.act_discrete(STATE).tolist() == [[1, 1]]
    assert agent.act_discrete(masked(1, 1, 1, 0, 1)).tolist() == [[0, 2]]
    agent.store_transition(transition([1], 0, 1, [1], True) | {"action": torch.tensor([[1, 2]])})
    assert agent.update() == (4 - 1) ** 2
