import random

import gymnasium
import numpy as np
import pytest
from gymnasium import wrappers

from machin.env import Resumable
from test.helpers import Counting, Pair, warnings_in


def play(env, steps):
    trail = []
    for _ in range(steps):
        observation, reward, terminal, truncated, _ = env.step(env.action_space.sample())
        trail.append((np.ravel(observation).tolist(), float(reward), terminal, truncated))
        if terminal or truncated:
            env.reset()
    return trail


class Drifting(Counting):
    """Draws from a generator that a replay cannot know."""

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, random.SystemRandom().random(), *rest


class SelfSaving(Counting):
    def step(self, action):
        assert not getattr(self, "fresh", False), "it was replayed"
        return super().step(action)

    def state_dict(self):
        return {"time": self.time}

    def load_state_dict(self, state):
        self.time, self.fresh = state["time"], False


class Replayable(SelfSaving):
    step = Counting.step


class Bonus(gymnasium.RewardWrapper):
    """Saves its own counter, and nothing of the environment inside."""

    count = 0

    def reward(self, reward):
        self.count += 1
        return reward + self.count

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


@pytest.mark.parametrize(
    "make",
    [
        lambda: gymnasium.make("CartPole-v1"),
        lambda: gymnasium.make("FrozenLake-v1"),
        lambda: gymnasium.make("Hopper-v5"),
        lambda: wrappers.NormalizeReward(
            wrappers.NormalizeObservation(gymnasium.make("CartPole-v1"))
        ),
        lambda: wrappers.TimeLimit(SelfSaving(), 30),
        lambda: Bonus(gymnasium.make("CartPole-v1")),
        lambda: wrappers.FrameStackObservation(wrappers.TimeLimit(Replayable(), 30), 3),
    ],
)
@pytest.mark.parametrize("before", [0, 3, 70])
def test_environment_in_extra_continues_exactly(make, before, tmp_path, caplog):
    env, other = Resumable(make()), Resumable(make())
    other.unwrapped.fresh = True
    env.reset(seed=1)
    play(env, before)
    Pair().save(tmp_path, extra={"env": env})
    observation = other.load_state_dict(Pair().resume(tmp_path).extra["env"])
    assert np.array_equal(observation, env._observation)
    assert play(other, 60) == play(env, 60)
    assert not warnings_in(caplog)


def test_replay_that_differs_warns_and_starts_a_new_episode(caplog):
    env, other = Resumable(Drifting()), Resumable(Drifting())
    env.reset()
    play(env, 3)
    assert other.load_state_dict(env.state_dict()) == [0]
    assert other.restarted
    assert "not exact" in warnings_in(caplog)[0]
