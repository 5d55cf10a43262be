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


@pytest.mark.parametrize(
    ("reward", "terminal", "discount", "expected"),
    [
        (0.0, False, 1.0, [0.2, 0.3, 0.5]),  # every return lands exactly on an atom
        (2.0, False, 1.0, [0, 0.2, 0.8]),
        (
            0.5,
            False,
            0.5,
            [0.2 * 0.25, 0.2 * 0.75 + 0.3 * 0.75 + 0.5 * 0.25, 0.3 * 0.25 + 0.5 * 0.75],
        ),
        (-1.5, True, 0.9, [0.75, 0.25, 0]),
        (0.0, True, 0.9, [0, 1, 0]),
        (-9.0, False, 0.9, [1, 0, 0]),
    ],
)
def test_projection_keeps_all_the_mass(reward, terminal, discount, expected):
    probs, atoms = torch.tensor([[0.2, 0.3, 0.5]]), torch.tensor([-2.0, 0, 2])
    target = losses.categorical_target(column(reward), probs, column(terminal), discount, atoms)
    assert target[0].tolist() == pytest.approx(expected)


def test_projection_agrees_with_the_papers_closed_form():
    probs, atoms = torch.randn(40, 51).softmax(1), torch.linspace(-10, 10, 51)
    reward, discount, terminal = 4 * torch.randn(40, 1), torch.rand(40, 1), torch.rand(40, 1) < 0.3
    returns = (reward + discount * ~terminal * atoms).clamp(-10, 10)
    shares = (1 - (returns[:, None] - atoms[:, None]).abs() / 0.4).clamp(0, 1)
    target = losses.categorical_target(reward, probs, terminal, discount, atoms)
    torch.testing.assert_close(target, (shares * probs[:, None]).sum(2))


def test_cross_entropy_is_finite_where_a_probability_is_zero():
    probs, target = torch.tensor([[0.5, 0.25, 0.25, 0]]), torch.tensor([[0.5, 0.5, 0, 0]])
    assert losses.categorical_loss(probs, target).item() == pytest.approx(1.5 * math.log(2))


def test_hysteresis_scales_each_sign_by_its_own_rate():
    target = losses.hysteretic_target(column(1.0, 1.0), column(5.0, -3.0), 0.5, 0.25)
    assert target.flatten().tolist() == [3, 0]


def test_policy_objectives():
    new, old, advantage = column(0.2, 0.6).log(), column(0.4, 0.2).log(), column(2.0, -1.0)
    expected = -(2 * math.log(0.2) - math.log(0.6)) / 2
    assert losses.policy_gradient_loss(new, advantage).item() == pytest.approx(expected)
    assert losses.surrogate_loss(new, old, advantage).item() == pytest.approx(-(1 - 3) / 2)


def test_sampled_kl_is_the_kl_when_actions_occur_by_their_probability():
    old, new = column(0.25, 0.75, 0.75, 0.75), column(0.6, 0.4, 0.4, 0.4)
    kl = 0.25 * math.log(0.25 / 0.6) + 0.75 * math.log(0.75 / 0.4)
    assert losses.sampled_kl(new.log(), old.log()).item() == pytest.approx(kl)


def test_discriminator_loss_and_reward():
    policy, expert = column(0.9, 0.5), column(0.2)
    bce = nn.BCELoss()
    expected = bce(policy, torch.ones(2, 1)) + bce(expert, torch.zeros(1, 1))
    torch.testing.assert_close(losses.discriminator_loss(policy, expert), expected)
    assert losses.imitation_reward(column(0.25)).item() == pytest.approx(math.log(4))
    assert losses.discriminator_loss(column(0.0), column(1.0)).isfinite()


@pytest.mark.parametrize(
    "loss",
    [
        losses.policy_gradient_loss,
        losses.sampled_kl,
        lambda a, b: losses.surrogate_loss(a, a, b),
        lambda a, b: losses.hysteretic_target(a, b, 1, 1),
        lambda a, b: losses.value_loss(a, a, nn.MSELoss(), b),
        lambda a, b: losses.categorical_target(b, a.expand(2, 2), a > 0, 1, b),
        losses.categorical_loss,
    ],
)
def test_row_against_column_is_refused(loss):
    with pytest.raises(ConfigError, match="one shape"):
        loss(torch.ones(2, 1), torch.ones(2))
