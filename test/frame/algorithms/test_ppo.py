import math

import pytest
import torch
from torch import nn

from machin import PPO, ConfigError
from test.helpers import CategoricalActor, fill, make, transition


class Coin(nn.Module):
    def __init__(self):
        super().__init__()
        self.logits = nn.Parameter(torch.zeros(2))

    def forward(self, state, action=None):
        coin = torch.distributions.Categorical(logits=self.logits.expand(len(state), 2))
        action = coin.sample() if action is None else action.flatten()
        return action, coin.log_prob(action), coin.entropy()


def simple(**options):
    """A fair coin, and a critic whose value is the state itself."""
    critic = nn.Linear(1, 1, bias=False)
    nn.init.ones_(critic.weight)
    options = {"discount": 0.9, "epochs": 1, "normalize_advantage": False} | options
    return PPO(Coin(), critic, torch.optim.SGD, **options)


@pytest.mark.parametrize("entropy", [{"entropy_bonus": 0.1}, {"entropy_weight": -0.1}])
def test_losses_and_step_match_the_arithmetic(entropy):
    agent = simple(gae_lambda=0.5, actor_learning_rate=1, **entropy)
    agent.store_episode([transition([1], 0, 1, [2]), transition([2], 1, 5, [9], terminal=True)])
    last = 5 - 2
    first = (1 + 0.9 * 2 - 1) + 0.9 * 0.5 * last
    objective, value_loss = agent.update()
    assert objective == pytest.approx((first + last) / 2 + 0.1 * math.log(2))
    assert value_loss == pytest.approx(0.5 * (first**2 + last**2) / 2)
    step = (first - last) / 4  # the gradient of the mean of advantage times log-probability
    assert agent.actor.logits.tolist() == pytest.approx([step, -step], abs=1e-6)
    assert agent.replay_buffer.size() == 0


@pytest.mark.parametrize(
    ("terminal", "truncated", "target"), [(False, True, 10), (True, False, 1), (True, True, 1)]
)
def test_nothing_flows_in_from_the_next_episode(terminal, truncated, target):
    agent = simple()
    agent.store_transition(transition([0], 0, 1, [10], terminal, truncated=truncated))
    agent.store_transition(transition([0], 0, 100, [0], True, truncated=False))
    assert agent.update()[0] == pytest.approx((target + 100) / 2)


def test_each_network_gets_its_own_number_of_minibatches():
    agent = fill(make("ppo", epochs=None))
    agent.update()
    steps = [next(iter(optimizer.state.values()))["step"] for optimizer in agent.optimizers]
    assert steps == [5, 10]


def test_epochs_visit_every_row_once_each():
    seen = []

    class Recording(PPO):
        def train_step(self, batch):
            seen.append(batch.reward.flatten().tolist())
            return super().train_step(batch)

    agent = Recording(Coin(), nn.Linear(1, 1), epochs=2, batch_size=2)
    agent.store_episode([transition([0], 0, reward, [0]) for reward in range(5)])
    agent.update()
    assert list(map(len, seen)) == [2, 2, 1] * 2
    assert sorted(reward for batch in seen[:3] for reward in batch) == [0, 1, 2, 3, 4]


def test_actor_that_cannot_score_an_action_is_refused():
    with pytest.raises(ConfigError, match="needs an argument named action"):
        PPO(nn.Linear(1, 2), nn.Linear(1, 1))


def test_batch_norm_leaves_every_ratio_at_one_before_a_step():
    actor = CategoricalActor()
    actor.net.insert(1, nn.BatchNorm1d(16))
    agent = PPO(actor, nn.Linear(4, 1), epochs=1, batch_size=4, actor_learning_rate=0)
    agent.normalize_advantage, ratios, step = False, [], agent.train_step

    def recording(batch):
        log_prob = actor(batch.state["state"], batch.action)[1]
        ratios.extend((log_prob - batch.old_log_prob.flatten()).exp().tolist())
        return step(batch)

    agent.train_step = recording
    fill(agent, 9).update()  # the last minibatch has one row
    assert ratios == pytest.approx([1] * 9, abs=1e-5)
    assert actor.net[1].num_batches_tracked == 1
