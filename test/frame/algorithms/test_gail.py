import math

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim import SGD

from machin import GAIL, PPO, TRPO, CheckpointError, ConfigError
from test.frame.algorithms.test_dqn import constant
from test.frame.algorithms.test_ppo import Coin
from test.helpers import transition, weights


class Judge(nn.Module):
    """The logit that the policy acted is the weight times the state."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.tensor(1.0))

    def forward(self, state, action):
        return (self.weight * state).sigmoid()


def sigmoid(x):
    return 1 / (1 + math.exp(-x))


def simple(reward=1000, expert=(-2,), **options):
    ppo = PPO(Coin(), constant(0.0), SGD, epochs=1, normalize_advantage=False)
    agent = GAIL(Judge(), ppo, SGD, discriminator_learning_rate=1, **options)
    if expert:
        agent.store_expert_episode(
            [{"state": {"state": torch.tensor([expert]).float()}, "action": 1}]
        )
    agent.store_episode([transition([1], 0, reward, [0], True)])
    return agent


def test_losses_and_reward_match_the_arithmetic():
    agent = simple()
    weight = 1 + sigmoid(-1) + 2 * sigmoid(-2)  # the discriminator after its step
    reward = -math.log(sigmoid(weight))
    expected = reward, 0.5 * reward**2, -math.log(sigmoid(1)) - math.log(1 - sigmoid(-2))
    assert agent.update() == pytest.approx(expected, rel=1e-5)
    assert agent.discriminator.weight.item() == pytest.approx(weight)
    assert agent.update() == (0, 0, 0)


def test_true_reward_changes_nothing_even_through_its_normaliser():
    results = []
    for reward in (0, 1000):
        agent = simple(reward, normalize_reward=True)
        agent.store_episode([transition([-3], 1, -reward, [0], True)])
        torch.manual_seed(0)
        results.append((agent.update(), weights(agent).tolist()))
    assert results[0] == results[1]


@pytest.mark.parametrize("moving", ["actor", "critic", "discriminator"])
def test_each_optimizer_holds_its_own_model(moving):
    agent = simple()
    for model, optimizer in zip(agent.top_models, agent.optimizers, strict=True):
        assert set(optimizer.param_groups[0]["params"]) == set(model.parameters())
    before, names = weights(agent), ["actor", "actor", "critic", "discriminator"]
    agent.update(moving == "critic", moving == "actor", moving == "discriminator")
    assert (weights(agent) != before).tolist() == [name == moving for name in names]


def test_backward_function_reaches_the_inner_algorithm():
    agent, seen = simple(), []
    agent.set_backward_function(lambda loss: seen.append(loss.backward()))
    agent.update()
    assert len(seen) == 3


def test_inner_algorithm_and_the_expert_see_states_normalised_once():
    agent, seen = simple(normalize_state=True, batch_size=1, expert=(5,)), []
    agent.store_transition(transition([3], 0, 0, [0]))  # mean 2, deviation 1
    for model in (agent.actor, agent.discriminator):
        model.register_forward_pre_hook(
            lambda _, __, k: seen.append(k["state"][0].item()), with_kwargs=True
        )
    agent.act({"state": torch.tensor([[6.0]])})
    agent.predict([7.0])
    agent.learn(torch.tensor([0]))
    assert seen == pytest.approx([4, 5, -1, 3])


def test_missing_or_unfitting_expert_is_named_and_keeps_the_rollout():
    for expert, message in (((), "has no expert"), ((1, 2), r"expert has states \{'state': \[2\]")):
        agent = simple(expert=expert)
        with pytest.raises(ConfigError, match=message):
            agent.update()
        assert agent.replay_buffer.size() == 1
    with pytest.raises(ConfigError, match="action is missing"):
        agent.store_expert_episode([{"state": {"state": torch.ones(1, 2)}}])


def test_bad_file_is_named(tmp_path):
    (tmp_path / "text.npz").write_text("no archive")
    np.savez(tmp_path / "other.npz", action=np.ones(2))
    np.savez(tmp_path / "pickled.npz", action=np.array([{}]))
    messages = {"absent": "cannot be read", "text": "no file of demonstrations"}
    for name, message in (messages | {"other": "needs rows", "pickled": "allow_pickle"}).items():
        with pytest.raises(ConfigError, match=message):
            simple(demonstrations=tmp_path / f"{name}.npz").update()


def test_keyword_of_the_inner_algorithm_is_refused():
    with pytest.raises(ConfigError, match="discount: give it to constrained_policy_optimization"):
        simple(discount=0.5)


@pytest.mark.parametrize(
    ("inner", "message"),
    [
        ("TRPO", "is a mapping with frame"),
        ({"frame": "DQN"}, "DQN is not a subclass of A2C"),
        ({"frame_config": {"epoch": 1}}, "optimization.frame_config.epoch: unknown key"),
    ],
)
def test_bad_inner_config_is_named(inner, message):
    with pytest.raises(ConfigError, match=message):
        GAIL.generate_config({"frame_config": {"constrained_policy_optimization": inner}})


def test_resume_into_another_inner_algorithm_changes_nothing(tmp_path):
    (saved := simple()).update()
    saved.save(tmp_path)
    other = GAIL(Judge(), TRPO(Coin(), constant(0.0), SGD), SGD)
    with pytest.raises(CheckpointError, match="has 3 optimizers"):
        other.resume(tmp_path)
    assert other.constrained_policy_optimization.update_count == 0
    assert other.discriminator.weight == 1


def test_discriminator_that_returns_logits_is_refused_before_it_trains():
    agent = simple()
    agent.discriminator.forward = lambda state, action: 5 * state
    with pytest.raises(ConfigError, match="must return probabilities"):
        agent.update()


def test_discount_cannot_be_scheduled_past_the_inner_algorithm():
    with pytest.raises(ConfigError, match="schedules.discount: give it to"):
        simple(schedules={"discount": {"end": 0.5}})
