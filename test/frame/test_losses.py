import math

import pytest
import torch
from torch import nn

from machin import ConfigError
from machin.frame import losses


def column(*values):
    return torch.tensor(values)[:, None]


def test_only_a_true_ending_stops_the_bootstrap():
    target = losses.td_target(column(1.0, 1.0), column(10.0, math.nan), column(False, True), 0.9)
    assert target.flatten().tolist() == [10, 1]


def test_value_loss_keeps_the_criterions_reduction():
    value, target = column(1.0, 2.0), column(0.0, 5.0)  # squared errors 1 and 9
    for reduction, expected in (("mean", 5), ("sum", 10), ("none", 5)):
        assert losses.value_loss(value, target, nn.MSELoss(reduction=reduction)) == expected


def test_gae_follows_each_environment_and_stops_at_endings():
    error = column(1.0, 10.0, 2.0, 20.0, 4.0, 40.0)
    ended = column(False, False, False, True, False, False)
    advantage = losses.gae(error, ended, column(0, 1, 0, 1, 0, 1), 0.5)
    assert advantage.flatten().tolist() == [1 + 1 + 1, 10 + 10, 2 + 2, 20, 4, 40]


def test_surrogate_is_clipped_only_where_that_is_pessimistic():
    log_prob = column(1.5, 1.5, 0.5, 0.5).log().requires_grad_()
    loss = losses.clipped_surrogate_loss(log_prob, torch.zeros(4, 1), column(1.0, -1, 1, -1), 0.2)
    assert loss.item() == pytest.approx(-(1.2 - 1.5 + 0.5 - 0.8) / 4)
    loss.backward()
    assert log_prob.grad.flatten().tolist() == pytest.approx([0, 1.5 / 4, -0.5 / 4, 0])


def test_soft_losses_use_the_lower_critic():
    arguments = column(1.0, 5.0), column(3.0, 2.0), column(-2.0, 4.0), torch.tensor(0.5)
    assert losses.soft_value(*arguments).flatten().tolist() == [1 + 1, 2 - 2]
    assert losses.soft_policy_loss(*arguments) == -1


def test_alpha_rises_while_entropy_is_below_its_target():
    log_alpha = torch.tensor(0.5, requires_grad=True)
    loss = losses.alpha_loss(log_alpha, column(2.0, 4.0), target_entropy=-1)  # entropy -3
    loss.backward()
    assert (loss.item(), log_alpha.grad.item()) == (-1, -2)


@pytest.mark.parametrize(
    "loss",
    [
        lambda a, b: losses.td_target(a, b, a > 0, 0.9),
        lambda a, b: losses.value_loss(a, b, nn.MSELoss()),
        lambda a, b: losses.clipped_surrogate_loss(a, a, b, 0.2),
        lambda a, b: losses.soft_policy_loss(a, a, b, 1.0),
        lambda a, b: losses.gae(a, b > 0, a, 0.9),
    ],
)
def test_shapes_that_would_broadcast_are_refused(loss):
    with pytest.raises(ConfigError, match="one shape"):
        loss(torch.ones(3, 1), torch.ones(3))
