import math

import pytest
import torch
from torch import nn

from machin import RAINBOW, ConfigError
from machin.model import DistributionalQNetwork
from test.helpers import transition, warnings_in


class Lookup(nn.Module):
    """For the states 0, 1 and 2, two actions' distributions over the returns 0, 2 and 4."""

    def __init__(self, *last):
        super().__init__()
        first, second = [[0.5, 0.25, 0.25], [1, 0, 0]], [[1, 0, 0], [1, 0, 0]]
        self.table = nn.Parameter(torch.tensor([first, second, last]))

    def forward(self, state):
        return self.table[state.long().flatten()]


def test_loss_and_priority_match_the_arithmetic():
    online, priority = Lookup([0, 1, 0], [0.25, 0, 0.75]), {"epsilon": 1, "alpha": 1, "beta": 1}
    agent = RAINBOW(online, None, torch.optim.SGD, 0, 4, discount=0.5, priority_kwargs=priority)
    agent.qnet_target.load_state_dict(Lookup([0, 0, 1], [0.5, 0, 0.5]).state_dict())
    assert agent.act_discrete({"state": torch.tensor([[2.0]])}) == 1  # a mean of 3 against 2
    agent.store_episode([transition([0], 0, 1, [1]), transition([1], 1, 2, [2])])
    # Two steps earn 1 + 2/2. The online network picks action 1 in state 2, which by the target
    # network is worth 0 or 4, discounted by 1/4. The returns 2 and 3 project to (0, 3/4, 1/4).
    assert agent.learn(torch.tensor([0]))["value_loss"] == pytest.approx(math.log(4))
    kl = 0.75 * math.log(0.75 / 0.25)
    assert agent.replay_buffer.weigh(torch.arange(2))[0].item() == pytest.approx(1 / (kl + 1))


def test_noisy_layers_explore_and_greedy_acting_is_free_of_them():
    agent, state = RAINBOW(DistributionalQNetwork(1, 4)), {"state": torch.ones(1, 1)}
    agent.epsilon = 0.0
    assert len({agent.act_discrete_with_noise(state).item() for _ in range(40)}) > 1
    assert {agent.act_discrete(state).item() for _ in range(40)} == {agent.predict([1.0])}


def test_mistakes_are_named(tmp_path, caplog):
    with pytest.raises(ConfigError, match="must be below value_max"):
        RAINBOW(nn.Linear(1, 2), value_min=1, value_max=1)
    with pytest.raises(ConfigError, match="takes no criterion"):
        RAINBOW(nn.Linear(1, 2), criterion=nn.MSELoss())
    with pytest.raises(ConfigError, match=r"shape \[1, actions, atoms\]"):
        RAINBOW(nn.Linear(1, 2)).predict([0.0])
    with pytest.raises(ConfigError, match="End it with a softmax"):
        RAINBOW(Lookup([-1, 0, 2], [0, 0, 1])).predict([2.0])
    with pytest.raises(ConfigError, match="softmax over atoms"):
        RAINBOW(nn.Sequential(nn.Linear(1, 10), nn.Unflatten(1, (2, 5)), nn.Softmax(1))).predict(
            [2.0]
        )
    RAINBOW(nn.Linear(1, 2), value_min=0).save(tmp_path)
    RAINBOW(nn.Linear(1, 2)).load(tmp_path)
    assert "trained on returns in [0.0, 10.0]" in warnings_in(caplog)[0]
