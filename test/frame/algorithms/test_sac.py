import math

import pytest
import torch
from torch import nn

from machin import SAC, ConfigError
from test.helpers import fill, make, transition


class Fixed(nn.Module):
    """Always the action 2, with log-probability -3."""

    def __init__(self):
        super().__init__()
        self.action = nn.Parameter(torch.tensor(2.0))

    def forward(self, state):
        return self.action.expand(len(state), 1), torch.full((len(state),), -3.0)


class Slope(nn.Module):
    def __init__(self, slope):
        super().__init__()
        self.slope = nn.Parameter(torch.tensor(slope))

    def forward(self, state, action):
        return state + self.slope * action


def test_losses_and_steps_match_the_arithmetic():
    rates = {"actor_learning_rate": 0.1, "critic_learning_rate": 0.01, "alpha_learning_rate": 0.1}
    agent = SAC(
        Fixed(), Slope(1.0), None, Slope(3.0), None, torch.optim.SGD,
        discount=0.5, initial_entropy_alpha=2, target_entropy="auto", **rates,
    )  # fmt: skip
    agent.store_transition(transition([1], 1.0, 4, [10]))
    target = 4 + 0.5 * (min(10 + 2, 10 + 6) + 2 * 3)  # 13, against values of 2 and 4
    slope = 1 + 0.01 * 2 * (target - 2)  # the lower critic after its step
    objective, value_loss = agent.update()
    assert value_loss == pytest.approx(((target - 2) ** 2 + (target - 4) ** 2) / 2)
    assert objective == pytest.approx(1 + slope * 2 + 2 * 3)
    assert agent.actor.action.item() == pytest.approx(2 + 0.1 * slope)
    # An entropy of 3 is 4 above the target of -1.
    assert agent.entropy_alpha.item() == pytest.approx(2 * math.exp(-0.1 * 4))


def test_alpha_is_fixed_without_a_target_or_when_asked():
    fixed, held = fill(make("sac", target_entropy=None)), fill(make("sac"))
    fixed.update()
    held.update(update_entropy_alpha=False)
    assert fixed.entropy_alpha == held.entropy_alpha == 1


def test_alpha_is_saved(tmp_path):
    saved, other = fill(make("sac")), make("sac")
    saved.update()
    saved.save(tmp_path)
    other.resume(tmp_path)
    assert other.entropy_alpha == saved.entropy_alpha != 1


def test_second_critic_starts_apart_or_is_asked_for():
    agent = make("sac")
    assert not torch.equal(agent.critic.net[0].weight, agent.critic2.net[0].weight)
    with pytest.raises(ConfigError, match="Pass critic2"):
        SAC(Fixed(), Slope(1.0))
