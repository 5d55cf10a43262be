"""DDPG, and its variants DDPGPer, HDDPG and TD3."""

import copy

import pytest
import torch
from gymnasium import spaces
from torch import nn
from torch.optim import SGD

from machin import DDPG, HDDPG, TD3, ConfigError, DDPGPer, EnvRunner
from test.frame.algorithms.test_dqn import constant
from test.frame.algorithms.test_sac import Slope
from test.helpers import Critic, mlp, transition, warnings_in

RATES = {"actor_learning_rate": 0.1, "critic_learning_rate": 0.01, "discount": 0.5}
STATE = {"state": torch.ones(1, 1)}


def simple(cls=DDPG, **options):
    """The action is twice the state, and the value is the state plus the action."""
    return cls(constant(2.0), None, Slope(1.0), None, optimizer=SGD, **RATES | options)


def test_losses_and_steps_use_every_sample():
    agent = simple()
    agent.actor_target.weight.data.fill_(3)
    agent.critic_target.slope.data.fill_(2)
    agent.store_episode([transition([1], 1.0, 4, [2]), transition([3], -1.0, 5, [9], True)])
    errors = 4 + 0.5 * (2 + 2 * 3 * 2) - (1 + 1), 5 - (3 - 1)
    slope = 1 + 0.01 * (errors[0] - errors[1])  # the critic after its step
    losses = agent.learn(torch.arange(2))
    assert losses["value_loss"] == (errors[0] ** 2 + errors[1] ** 2) / 2
    assert losses["policy_loss"] == pytest.approx(-(1 + 3) / 2 * (1 + slope * 2))
    assert agent.actor.weight.item() == pytest.approx(2 + 0.1 * slope * (1 + 3) / 2)
    assert agent.critic.slope.item() == pytest.approx(slope)


def test_priority_is_the_error_of_the_stored_action():
    agent = simple(DDPGPer, priority_kwargs={"epsilon": 1, "alpha": 1, "beta": 1})
    agent.store_episode([transition([1], 7.0, 3, [0], True)] * 2)
    agent.learn(torch.tensor([0]))
    assert agent.replay_buffer.weigh(torch.arange(2))[0].item() == pytest.approx(1 / (8 - 3 + 1))


@pytest.mark.parametrize(("reward", "error"), [(6, 4 * 0.5), (-2, -4 * 0.25)])
def test_hysteresis_scales_the_critics_step(reward, error):
    agent = simple(HDDPG, q_increase_rate=0.5, q_decrease_rate=0.25)
    agent.store_transition(transition([1], 1.0, reward, [0], True))
    assert agent.update()[1] == error**2
    assert agent.critic.slope.item() == pytest.approx(1 + 0.01 * 2 * error)


def test_td3_target_is_the_lower_critic_at_a_smoothed_bounded_action():
    agent = simple(TD3, critic2=Slope(3.0), target_noise=0.2, target_noise_clip=0.2, discount=1)
    agent.set_spaces(spaces.Box(0, 9, (1,)), spaces.Box(-7.5, 2.5, (1,)))
    agent.store_episode([transition([0], 0.0, 0, [1]), transition([0], 0.0, 0, [-1])])
    high, low = (
        agent.compute_target(agent.replay_buffer.gather(torch.full((20_000,), row)))
        for row in (0, 1)
    )
    # Half the range is 5, so the noise has deviation 1 and is clipped at 1.
    assert (high.min(), high.max()) == (1 + (2 - 1), 1 + 2.5)
    assert (low.min(), low.max()) == (-1 + 3 * (-2 - 1), -1 + 3 * (-2 + 1))
    assert (low == low.min()).float().mean().item() == pytest.approx(0.1587, abs=0.01)


def moved_by(agent, **flags):
    before = copy.deepcopy(agent)
    agent.update(**flags)
    pairs = zip(agent.get_top_model_names(), agent.top_models, before.top_models, strict=True)
    return {n for n, a, b in pairs if not all(map(torch.equal, a.parameters(), b.parameters()))}


def test_td3_delays_the_actor_and_the_targets():
    agent = simple(TD3, critic2=Slope(3.0), policy_delay=3)
    agent.store_transition(transition([1], 1.0, 9, [1]))
    critics, everything = {"critic", "critic2"}, set(agent.get_top_model_names())
    assert [moved_by(agent) for _ in range(6)] == [critics, critics, everything] * 2


@pytest.mark.parametrize(
    ("flag", "still"),
    [
        ("update_value", {"critic", "critic2"}),
        ("update_policy", {"actor"}),
        ("update_target", {"actor_target", "critic_target", "critic2_target"}),
    ],
)
def test_flags_freeze_exactly_their_models(flag, still):
    agent = simple(TD3, critic2=Slope(3.0), policy_delay=1)
    assert agent.update() == (0, 0)
    agent.store_transition(transition([1], 1.0, 9, [1]))
    agent.update()
    assert moved_by(agent, **{flag: False}) == set(agent.get_top_model_names()) - still


def test_acting_with_each_noise_and_with_the_target():
    agent = simple()
    agent.actor_target.weight.data.fill_(3)
    assert (agent.act(STATE), agent.act(STATE, use_target=True)) == (2, 3)
    assert agent.act_with_noise(STATE, (4, 4), 0.5) == 4
    assert agent.act_with_noise(STATE, (4, 0), mode="normal", use_target=True) == 7
    assert agent.act_with_noise(STATE, (4, 0, -1, 1), mode="clipped_normal") == 3
    drift = {"mu": 8, "sigma": 0, "theta": 0.5}
    assert [agent.act_with_noise(STATE, drift, mode="ou") for _ in "ab"] == [2 + 4, 2 + 6]


def test_exploring_policy_scales_its_noise_to_asymmetric_bounds():
    agent = simple(exploration_noise=0.25)
    agent.set_spaces(spaces.Box(0, 9, (1,)), spaces.Box(1, 9, (1,)))
    actions = agent.policy({"state": torch.ones(20_000, 1)}, True)["action"]
    assert actions.min() == 1  # one deviation below the action 2
    assert (actions == 1).float().mean().item() == pytest.approx(0.1587, abs=0.01)


class Dot(nn.Linear):
    def forward(self, state, action):
        return super().forward(action)


@pytest.mark.parametrize(
    ("stored", "value", "next_value"), [([0], 10, 20), ([0.5, 0.5], 15, 0.25 * 10 + 0.75 * 20)]
)
def test_discrete_actions_reach_the_critic_one_hot_or_as_stored(stored, value, next_value):
    critic = Dot(2, 1, bias=False)
    critic.weight.data = torch.tensor([[10.0, 20.0]])
    agent = DDPG(constant(0.25, 0.75), critic=critic, discount=0.5)
    index, probs = agent.act_discrete(STATE)
    assert (index.tolist(), probs.tolist()) == ([[1]], [[0.25, 0.75]])
    drawn = agent.act_discrete_with_noise({"state": torch.ones(20_000, 1)})[0]
    assert drawn.float().mean().item() == pytest.approx(0.75, abs=0.01)
    agent.store_transition(transition([1], 0, 1, [1]) | {"action": torch.tensor([stored])})
    assert agent.update()[1] == (1 + 0.5 * next_value - value) ** 2


@pytest.mark.filterwarnings("error")
def test_td3_schedules_every_rate_although_its_actor_waits():
    agent = simple(
        TD3,
        critic2=Slope(3.0),
        lr_scheduler=torch.optim.lr_scheduler.ExponentialLR,
        lr_scheduler_args=[[0.5]] * 3,
    )
    agent.store_transition(transition([1], 1.0, 9, [1]))
    for _ in range(2):
        agent.update()
        agent.update_lr_scheduler()
    assert [item.param_groups[0]["lr"] for item in agent.optimizers] == [0.025, 0.0025, 0.0025]


def test_mask_that_is_not_kept_to_is_warned_of(caplog):
    observations = spaces.Dict(state=spaces.Box(0, 1, (1,)), action_mask=spaces.MultiBinary(2))
    simple().set_spaces(observations, spaces.Discrete(2))
    assert warnings_in(caplog) == ["DDPG does not keep to action_mask."]


def test_mistakes_are_named():
    with pytest.raises(ConfigError, match="DDPG needs critic. Pass it by keyword"):
        DDPG(mlp(4, 1), Critic())
    with pytest.raises(ConfigError, match="needs an argument named action"):
        TD3(mlp(4, 1), critic=mlp(5, 1))
    with pytest.raises(ConfigError, match="Did you mean q_increase_rate"):
        simple(HDDPG, q_increase=2)
    with pytest.raises(ConfigError, match="whose rows do not fit Box"):
        EnvRunner(DDPG(mlp(3, 2), critic=Critic(3)), "Pendulum-v1", progress=False).fit(1)
    with pytest.raises(ConfigError, match="returns probabilities"):
        DDPG(constant(-1.0, 2.0), critic=Slope(1.0)).act_discrete(STATE)


@pytest.mark.parametrize("phase", [0, 1])
def test_td3_moves_its_actor_under_a_callers_own_delay(phase):
    agent = simple(TD3, critic2=Slope(3.0))
    agent.store_transition(transition([1], 1.0, 9, [1]))
    allowed = [i % 2 == phase for i in range(6)]
    moves = [moved_by(agent, update_policy=flag, update_target=flag) for flag in allowed]
    assert [{"actor", "actor_target"} <= moved for moved in moves[1:]] == allowed[1:]


def test_discrete_use_is_checked_at_the_first_update_and_tells_predict():
    def agent_with(index, *end):
        agent = DDPG(nn.Sequential(constant(-1.0, 2.0), *end), critic=Critic(2))
        agent.store_transition(transition([1], index, 0, [1]))
        return agent

    with pytest.raises(ConfigError, match="returns probabilities"):
        agent_with(0).update()
    with pytest.raises(ConfigError, match="no index below 2"):
        agent_with(7, nn.Softmax(1)).update()
    agent = agent_with(0, nn.Softmax(1))
    agent.update()
    assert agent.predict([1.0]) == 1
