"""n-step returns and prioritised replay, as options of any off-policy algorithm."""

import math

import pytest
import torch
from torch import nn
from torch.nn import functional

from machin import DQN, PPO, ConfigError, DQNPer, TrainingError
from machin.frame import call
from machin.frame.buffers import Buffer, PrioritizedBuffer
from machin.frame.losses import td_target, value_loss
from test.helpers import CategoricalActor, fill, make, transition, warnings_in


def identity():
    layer = nn.Linear(1, 1, bias=False)
    nn.init.ones_(layer.weight)
    return layer


class OneStepMinded(DQN):
    """Written with no thought of n-step returns. The value of a state is the state."""

    def compute_target(self, batch):
        later = call(self.qnet_target, batch.next_state)
        self.seen = td_target(batch.reward, later, batch.terminal, self.discount)
        return self.seen


def targets(agent):
    agent.learn(agent.replay_buffer.all_rows(), agent.optimizers, update_target=False)
    return agent.seen.flatten().tolist()


@pytest.mark.parametrize(
    ("terminal", "truncated", "end"), [(False, True, 80), (True, False, 0), (True, True, 0)]
)
def test_steps_stop_at_any_ending_and_pair_with_their_own_next_state(terminal, truncated, end):
    agent = OneStepMinded(identity(), discount=0.5, reward_future_steps=3)
    for reward, later in ((1, 16), (2, 32), (4, 48)):
        agent.store_transition(transition([0], 0, reward, [later], truncated=False))
    agent.store_transition(transition([0], 0, 8, [80], terminal, truncated=truncated))
    agent.store_transition(transition([0], 0, 1000, [6], truncated=False))
    assert targets(agent) == [
        1 + 2 / 2 + 4 / 4 + 48 / 8,
        2 + 4 / 2 + 8 / 4 + end / 8,
        4 + 8 / 2 + end / 4,
        8 + end / 2,
        1000 + 6 / 2,  # the latest row has nothing after it yet
    ]
    assert agent.discount == 0.5


@pytest.mark.parametrize("capacity", [4, 11, 200])
def test_steps_follow_their_environment_around_the_ring_and_through_a_resume(capacity, tmp_path):
    def build():
        return OneStepMinded(identity(), discount=0.9, reward_future_steps=4, replay_size=capacity)

    agent, rows = build(), []
    for step in range(40):
        envs = torch.randperm(3)[: 1 + step % 3]
        reward, later, chance = torch.rand(3, len(envs), 1)
        ends = {"terminal": chance < 0.1, "truncated": chance > 0.9}
        states = {"state": {"state": reward}, "next_state": {"state": later}}
        agent.store_batch(states | ends | {"action": envs * 0, "reward": reward, "env": envs})
        rows += torch.cat([envs[:, None], reward, later, *ends.values()], 1).tolist()
        if step == 20:
            agent.save(tmp_path)
            (agent := build()).resume(tmp_path)
        expected = []
        for first in range(max(0, len(rows) - capacity), len(rows)):
            own, total = [row for row in rows[first:] if row[0] == rows[first][0]][:4], 0
            for k, (_, r, value, terminal, truncated) in enumerate(own):
                total += 0.9**k * r
                bootstrap = 0.9 ** (k + 1) * value * (not terminal)
                if terminal or truncated:
                    break
            expected.append(total + bootstrap)
        assert targets(agent) == pytest.approx(expected, rel=1e-5)


def test_each_reward_of_the_steps_is_normalised():
    agent = OneStepMinded(identity(), discount=0.5, reward_future_steps=2, normalize_reward=True)
    agent.store_episode([transition([0], 0, 2, [0]), transition([0], 0, 5, [0], True)])
    assert targets(agent) == pytest.approx([(2 + 5 / 2) / 2, 5 / 2])  # returns 2 and 6: deviation 2


def test_steps_without_truncated_warn(caplog):
    fill(make("dqn"))
    assert not warnings_in(caplog)
    fill(make("dqn", reward_future_steps=2))
    assert ["no truncated" in message for message in warnings_in(caplog)] == [True]


def test_scheduled_discount_is_an_input_of_the_captured_step(graphs):
    schedules = {"discount": {"start": 1, "end": 0}}
    agent = DQN(identity(), batch_size=1, reward_future_steps=2, schedules=schedules, compile=True)
    agent.store_episode([transition([0], 0, 1, [0]), transition([0], 0, 2, [8])])
    for discount in (0.75, 0.5):
        agent.advance(progress=1 - discount)
        loss = agent.learn(torch.tensor([0]), agent.optimizers)["value_loss"]
        assert loss == pytest.approx((1 + 2 * discount + 8 * discount**2) ** 2)
    assert len(graphs) == 1


class OwnSquare(nn.Module):
    reduction = "mean"

    def forward(self, value, target):
        return (value - target).square().mean()


@pytest.mark.parametrize("compile", [False, True])
@pytest.mark.parametrize(
    ("criterion", "divisor"),
    [
        (None, 2),
        (nn.MSELoss(reduction="none"), 2),
        (nn.MSELoss(reduction="sum"), 1),
        (functional.mse_loss, 2),
        (OwnSquare(), 2),
    ],
)
def test_no_reduction_defeats_the_importance_weights(criterion, divisor, compile, graphs, caplog):
    priority = {"epsilon": 1, "alpha": 1, "beta": 1}
    agent = DQNPer(
        identity(), criterion=criterion, priority_kwargs=priority, batch_size=2, compile=compile
    )
    agent.store_episode([transition([1], 0, 3, [0], True), transition([1], 0, -4, [0], True)])
    agent.replay_buffer.update_priority([0, 3], [0, 1])  # priorities 1 and 4: weights 1 and 1/4
    assert agent.learn(torch.arange(2)) == {"value_loss": (2**2 + 5**2 / 4) / divisor}
    assert agent.replay_buffer.weigh(torch.arange(2)).flatten().tolist() == [1, (2 + 1) / (5 + 1)]
    assert len(graphs) == compile


def test_train_step_that_would_ignore_priorities_is_refused():
    class Unweighted(DQN):
        def train_step(self, batch):
            return {"loss": value_loss(call(self.qnet, batch.state), batch.reward, self.criterion)}

    agent = Unweighted(identity(), prioritized=True)
    agent.store_transition(transition([0], 0, 1, [0]))
    with pytest.raises(ConfigError, match=r"self\.td_loss"):
        agent.update()


def test_divergence_under_priorities_is_a_training_error():
    agent = DQNPer(identity())
    agent.store_transition(transition([0], 0, 0, [math.nan]))
    with pytest.raises(TrainingError, match="value_loss is nan"):
        agent.update()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"priority_kwargs": {"alpha": 1}}, "needs prioritized=True"),
        ({"prioritized": True, "priority_kwargs": {"alfa": 1}}, "Did you mean alpha"),
        ({"prioritized": True, "replay_buffer": Buffer(5)}, "is a PrioritizedBuffer"),
        ({"reward_future_steps": 0}, "greater than or equal to 1"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ConfigError, match=message):
        DQN(identity(), **options)


def test_on_policy_algorithm_refuses_priorities():
    with pytest.raises(ConfigError, match="has no priorities"):
        PPO(CategoricalActor(), nn.Linear(4, 1), replay_buffer=PrioritizedBuffer(5))
