import math

import pytest
import torch
from torch import nn

from machin import A2C
from test.frame.algorithms.test_dqn import constant
from test.frame.algorithms.test_ppo import Coin
from test.helpers import transition, warnings_in


def test_losses_and_step_match_the_arithmetic():
    options = {"discount": 0.9, "epochs": 1, "normalize_advantage": False, "entropy_bonus": 0.1}
    agent = A2C(Coin(), constant(1.0), torch.optim.SGD, actor_learning_rate=1, **options)
    agent.store_episode([transition([1], 0, 1, [2]), transition([2], 1, 5, [10])])
    first, last = 1 + 0.9 * 5 + 0.81 * 10 - 1, 5 + 0.9 * 10 - 2  # cut short, so it bootstraps
    objective, value_loss = agent.update()
    assert objective == pytest.approx(math.log(0.5) * (first + last) / 2 + 0.1 * math.log(2))
    assert value_loss == pytest.approx(0.5 * (first**2 + last**2) / 2)
    step = (first - last) / 4
    assert agent.actor.logits.tolist() == pytest.approx([step, -step], abs=1e-6)


def test_actor_that_cannot_see_the_mask_is_warned_of(caplog):
    agent = A2C(Coin(), nn.Linear(1, 1))
    state = {"state": torch.ones(1, 1), "action_mask": torch.ones(1, 2)}
    agent.store_transition(transition([0], 0, 1, [0]) | {"state": state, "next_state": state})
    agent.update()
    assert "takes no argument of that name" in warnings_in(caplog)[0]
