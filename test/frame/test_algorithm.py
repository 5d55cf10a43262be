import copy
import functools
import math

import gymnasium
import numpy as np
import pytest
import torch
from torch import nn

from machin import DQN, CheckpointError, ConfigError, TrainingError
from test.helpers import fill, make, mlp, same_weights, transition, warnings_in, weights

ALL = pytest.mark.parametrize("name", ["dqn", "ppo", "sac"])


@ALL
def test_empty_buffer_changes_nothing(name):
    agent = make(name)
    before = weights(agent)
    assert agent.update() == (0.0 if name == "dqn" else (0.0, 0.0))
    assert torch.equal(before, weights(agent))


@ALL
def test_every_network_is_declared_and_loads_into_its_own_place(name, tmp_path, caplog):
    saved, other = fill(make(name)), make(name)
    saved.update()
    saved.save(tmp_path)
    other.load(tmp_path)
    assert saved.get_top_model_names() == saved.get_restorable_model_names()
    assert same_weights(saved, other)
    assert not warnings_in(caplog)


@pytest.mark.parametrize(
    ("name", "flag", "frozen"),
    [
        ("dqn", "update_value", {"qnet"}),
        ("dqn", "update_target", {"qnet_target"}),
        ("ppo", "update_value", {"critic"}),
        ("ppo", "update_policy", {"actor"}),
        ("sac", "update_value", {"critic", "critic2"}),
        ("sac", "update_policy", {"actor"}),
        ("sac", "update_target", {"critic_target", "critic2_target"}),
    ],
)
def test_update_flags_freeze_exactly_their_models(name, flag, frozen):
    agent = fill(make(name))
    agent.update()  # parts the targets from their online networks
    before = copy.deepcopy(fill(agent))
    agent.update(**{flag: False})
    unchanged = {
        key
        for key in agent.get_top_model_names()
        if all(
            map(torch.equal, getattr(agent, key).parameters(), getattr(before, key).parameters())
        )
    }
    assert unchanged == frozen


def test_soft_and_hard_targets():
    soft = fill(make("dqn", update_rate=0.25))
    old = soft.qnet_target[0].weight.clone()
    soft.update()
    torch.testing.assert_close(soft.qnet_target[0].weight, 0.75 * old + 0.25 * soft.qnet[0].weight)
    hard, copied = fill(make("dqn", update_steps=3)), []
    for _ in range(6):
        hard.update()
        copied.append(torch.equal(hard.qnet_target[0].weight, hard.qnet[0].weight))
    assert copied == [False, False, True] * 2


def test_target_passed_in_receives_the_online_weights():
    online, target = mlp(4, 2), mlp(4, 2)
    assert DQN(online, target).qnet_target is target
    assert torch.equal(online[0].weight, target[0].weight)
    with pytest.raises(ConfigError, match="differs from its online network in 2.weight"):
        DQN(online, mlp(4, 3))


def test_gradients_are_clipped_by_their_norm():
    agent = fill(make("dqn", optimizer=torch.optim.SGD, learning_rate=1, gradient_max=0.01))
    before = nn.utils.parameters_to_vector(agent.qnet.parameters()).clone()
    agent.update()
    moved = nn.utils.parameters_to_vector(agent.qnet.parameters()) - before
    assert moved.norm().item() == pytest.approx(0.01, rel=1e-3)


def test_replaced_optimizer_is_the_one_that_steps():
    agent = fill(make("dqn"))
    agent.optimizers = [torch.optim.SGD(agent.qnet.parameters(), lr=0.0)]
    before = weights(agent)
    agent.update()
    assert torch.equal(before, weights(agent))
    assert agent.learning_rate == 0


def test_schedules_move_with_progress_and_survive_a_resume(tmp_path):
    schedules = {"epsilon": {"end": 0.2, "fraction": 0.5}, "learning_rate": {"start": 2, "end": 0}}
    agent = make("dqn", schedules=schedules)
    agent.advance(10, 0.25)
    assert (agent.epsilon, agent.optimizers[0].param_groups[0]["lr"]) == (0.6, 1.5)
    agent.save(tmp_path)
    agent.advance(10, 0.75)
    assert (agent.epsilon, agent.learning_rate) == (0.2, 0.5)
    agent.resume(tmp_path)
    assert (agent.epsilon, agent.learning_rate) == (0.6, 1.5)


def test_loaded_agent_normalises_as_the_saved_one_did(tmp_path):
    class Spy(nn.Linear):
        def forward(self, state):
            self.seen = state
            return super().forward(state)

    saved, loaded = (DQN(Spy(1, 2), normalize_state=True) for _ in range(2))
    for value in (10, 30):  # mean 20, deviation 10
        saved.store_transition(transition([value], 0, 0, [0]))
    saved.save(tmp_path)
    loaded.load(tmp_path)
    state = {"state": torch.tensor([[40.0]])}
    for act in (
        loaded.act_discrete,
        lambda s: loaded.policy(s, True),
        lambda _: loaded.predict([40.0]),
    ):
        loaded.qnet.seen = None
        act(state)
        assert loaded.qnet.seen.item() == pytest.approx(2)
    loaded.resume(tmp_path)
    loaded.update()
    assert set(loaded.qnet.seen.flatten().round().tolist()) == {-1, 1}
    with pytest.raises(CheckpointError, match="normalize_state=True"):
        DQN(Spy(1, 2)).load(tmp_path)


def test_states_are_normalised_once_however_a_policy_is_composed():
    class Nested(DQN):
        def policy(self, state, explore):
            if explore:
                return self.policy(state, False)
            return super().policy(state, False) | {"seen": state["state"]}

    agent = Nested(nn.Linear(1, 2), normalize_state=True)
    for value in (10, 30):
        agent.store_transition(transition([value], 0, 0, [0]))
    assert agent.policy({"state": torch.tensor([[40.0]])}, True)["seen"].item() == pytest.approx(2)


def test_rewards_are_scaled_by_the_deviation_of_the_return():
    agent = make("dqn", inputs=1, normalize_reward=True, discount=0.5)
    for reward, terminal in ((2, False), (5, True), (1, False)):  # returns 2, 6 and 1
        agent.store_transition(transition([0], 0, reward, [0], terminal))
    rewards = agent._gather(torch.arange(3)).reward.flatten().numpy()
    np.testing.assert_allclose(rewards, np.array([2, 5, 1]) / np.std([2, 6, 1]), rtol=1e-6)


@pytest.mark.parametrize(
    ("name", "env"), [("dqn", "CartPole-v1"), ("ppo", "CartPole-v1"), ("sac", "Pendulum-v1")]
)
def test_predict_is_greedy_and_fits_the_environment(name, env):
    env = gymnasium.make(env)
    agent = make(name, inputs=env.observation_space.shape[0])
    observation, generator = env.reset(seed=0)[0], torch.get_rng_state()
    action = agent.predict(observation)
    assert torch.equal(generator, torch.get_rng_state())
    output = getattr(agent.top_models[0], "net", agent.top_models[0])(torch.tensor(observation))
    expected = output[0].tanh() if name == "sac" else output.argmax()
    assert np.ravel(action)[0] == pytest.approx(expected.item())
    assert env.action_space.contains(action)


def test_batch_norm_acts_on_one_state_and_trains_on_batches():
    agent = fill(DQN(mlp(4, 2, nn.BatchNorm1d(16)), batch_size=8))
    agent.act_discrete_with_noise({"state": torch.ones(1, 4)})
    assert agent.qnet[1].num_batches_tracked == 0
    agent.update()
    assert agent.qnet[1].num_batches_tracked > 0
    assert torch.equal(agent.qnet[1].running_mean, agent.qnet_target[1].running_mean)


def test_nan_loss_raises():
    agent = make("dqn", inputs=1)
    agent.store_transition(transition([0], 0, 0, [math.nan]))
    with pytest.raises(TrainingError, match="value_loss is nan in update 1"):
        agent.update()


@pytest.mark.parametrize(
    ("name", "model", "message"),
    [
        ("dqn", "qnet", r"qnet must return one value per action, shape \[16, actions\]"),
        ("ppo", "critic", r"the critic's output must be one number per sample"),
        ("sac", "critic2", r"a critic's output must be one number per sample"),
    ],
)
def test_wrong_shape_is_named_and_changes_nothing(name, model, message):
    agent = fill(make(name))
    for network in (getattr(agent, model), getattr(agent, f"{model}_target", nn.Sequential())):
        getattr(network, "net", network).append(nn.Unflatten(1, (1, -1)))
    before = weights(agent)
    with pytest.raises(ConfigError, match=message):
        agent.update()
    assert torch.equal(before, weights(agent))


def test_lone_state_has_one_set_of_statistics_whatever_its_key():
    agent = make("dqn", inputs=1, normalize_state=True)
    agent.set_spaces(gymnasium.spaces.Box(0, 200, (1,)), gymnasium.spaces.Discrete(2))
    for value in (99.0, 101.0):
        state = {"obs": torch.tensor([[value]])}
        agent.store_transition(transition([0], 0, 0, [0]) | {"state": state, "next_state": state})
    normalized = agent.state_normalizer({"state": torch.tensor([[102.0]])})
    assert normalized["state"].item() == pytest.approx(2)


@pytest.mark.parametrize(("state", "reward"), [(math.inf, 0), (0, math.nan)])
def test_transition_that_is_not_finite_is_refused_and_changes_nothing(state, reward):
    agent = make("dqn", inputs=1, normalize_state=True)
    with pytest.raises(ConfigError, match="NaN or infinity"):
        agent.store_transition(transition([state], 0, reward, [0]))
    assert (agent.replay_buffer.size(), agent.state_normalizer.state_dict()) == (0, {})


def test_first_transition_may_be_stored_in_inference_mode():
    agent = make("dqn")
    with torch.inference_mode():
        fill(agent, 1)
    assert fill(agent, 1).update() > 0


def test_partial_criterion_keeps_its_sum_under_priorities():
    losses = []
    for prioritized in (False, True):
        torch.manual_seed(0)
        criterion = functools.partial(torch.nn.functional.mse_loss, reduction="sum")
        agent = fill(make("dqn", criterion=criterion, prioritized=prioritized))
        losses.append(agent.learn(torch.arange(16))["value_loss"])
    assert losses[0] == pytest.approx(losses[1])
