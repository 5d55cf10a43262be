"""A restored environment goes on as the unbroken one does, or one warning says why it may not."""

import itertools
import logging
import random
import re
import threading
from collections import defaultdict, deque

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces, wrappers

from machin.checkpoint.decoding import snapshot
from machin.config.environments import factory
from machin.env import ActionMask, Resumable
from machin.env.resume_check import resume_problems
from test.env.test_resumable import Drifting
from test.helpers import Counting, limited, warnings_in


class Walk(gymnasium.Env):
    """A random walk that may end at any step."""

    def __init__(self):
        self.observation_space = spaces.Box(-np.inf, np.inf, (2,))
        self.action_space = spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = self.np_random.normal(size=2)
        return self.place.astype(np.float32), {}

    def step(self, action):
        self.place = self.place + action + self.np_random.normal(size=2)
        return self.place.astype(np.float32), 1.0, self.np_random.random() < 0.15, False, {}


class SavedWalk(Walk):
    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


class Curriculum(Walk):
    """Its count shows only from the sixth episode on, so an earlier replay passes without it."""

    episodes = 0

    def reset(self, **options):
        self.episodes += 1
        return super().reset(**options)

    def step(self, action):
        return super().step(action + self.episodes // 6)


class Levels:
    def __init__(self):
        self.recent, self.level = deque(maxlen=3), 0


class NestedCurriculum(gymnasium.RewardWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.levels = Levels()
        self.visits = self.same_visits = defaultdict(int)

    def reward(self, reward):
        self.levels.recent.append(self.levels.level)
        self.levels.level += 1
        self.visits[self.levels.level % 4] += 1
        return reward + sum(self.levels.recent) + self.same_visits[0]


class OwnGenerators(gymnasium.ObservationWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.generators = np.random.default_rng(), np.random.RandomState(), random.Random()
        self.torch = torch.Generator()
        self.torch.seed()

    def observation(self, observation):
        noise = sum(g.random() for g in self.generators) + torch.rand((), generator=self.torch)
        return observation + np.float32(noise)


class SamplesItsSpace(Walk):
    def __init__(self):
        super().__init__()
        self.observation_space.seed(3)

    def step(self, action):
        self.place = self.place + self.observation_space.sample()
        return super().step(action)


class Timed(Walk):
    """Holds what ordinary classes hold, and what differs from one start to the next."""

    def __init__(self):
        super().__init__()
        self.log, self.lock = logging.getLogger("walk"), threading.Lock()
        self.folder, self.returns = f"/logs/{random.SystemRandom().random()}", []
        self.table = np.arange(100_000)
        self.moves = {0: self.step, 1: np.sin, 2: lambda x: x, 3: re.compile("north").match}

    def reset(self, **options):
        self.began = random.SystemRandom().random()
        self.returns.append(len(self.returns))
        return super().reset(**options)


class Lives(gymnasium.Wrapper):
    """Makes an episode of each life, and skips frames, as Atari agents usually see a game."""

    over = True

    def __init__(self, env):
        super().__init__(env)
        self.lives = 0

    def reset(self, **options):
        result = self.env.reset(**options) if self.over else self.env.step(0)[::4]
        self.lives = self.unwrapped.ale.lives()
        return result

    def step(self, action):
        observation, reward, terminal, truncated, info = self.env.step(action)
        self.over = terminal or truncated
        return observation, reward, terminal or info["lives"] < self.lives, truncated, info


def breakout(**options):
    return gymnasium.make("ale_py:ALE/Breakout-v5", **options)


def play(env, actions):
    trail = []
    for action in actions:
        observation, reward, terminal, truncated, _ = env.step(action)
        trail.append((hashed(observation), float(reward), terminal, truncated))
        if terminal or truncated:
            trail[-1] += (hashed(env.reset()[0]),)
    return trail


def hashed(observation):
    parts = observation.values() if isinstance(observation, dict) else [observation]
    return hash(tuple(np.asarray(part).tobytes() for part in parts))


def continuations(make, cuts, steps):
    """For each cut, what followed in the unbroken run and what follows in a new environment."""
    env, space = Resumable(make()), make().action_space
    space.seed(0)
    actions = [space.sample() for _ in range(steps)]
    env.reset(seed=1)
    trail, saved = [], {}
    for start, end in itertools.pairwise([0, *cuts, steps]):
        saved[start] = snapshot(env, "env").state
        trail += play(env, actions[start:end])
    assert any(len(step) == 5 for step in trail[: cuts[-1]]), "no cut is in a later episode"
    for cut in cuts:
        other = Resumable(make())
        other.load_state_dict(saved[cut])
        yield trail[cut:], play(other, actions[cut:])


WRAPPERS = {
    "delay": lambda env: wrappers.DelayObservation(env, 3),
    "sticky": lambda env: wrappers.StickyAction(env, 0.6),
    "stack": lambda env: wrappers.FrameStackObservation(env, 3),
    "skip": lambda env: wrappers.MaxAndSkipObservation(env, 4),
    "clock": lambda env: wrappers.TimeAwareObservation(wrappers.TimeLimit(env, 5)),
    "normalised": lambda env: wrappers.NormalizeReward(wrappers.NormalizeObservation(env)),
    "statistics": wrappers.RecordEpisodeStatistics,
    "autoreset": wrappers.Autoreset,
    "transformed": lambda env: wrappers.ClipReward(wrappers.FlattenObservation(env), 0, 0.5),
    "nested objects": NestedCurriculum,
    "own generators": OwnGenerators,
    "inner resumable": lambda env: wrappers.DelayObservation(Resumable(env), 2),
}


@pytest.mark.parametrize("core", [Walk, SavedWalk])
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_stateful_wrapper_goes_on_exactly(wrapper, core, caplog):
    for unbroken, resumed in continuations(lambda: WRAPPERS[wrapper](core()), range(1, 30, 2), 50):
        assert resumed == unbroken
    assert not warnings_in(caplog)


@pytest.mark.parametrize("make", [Curriculum, SamplesItsSpace, Timed])
def test_state_that_outlives_an_episode_is_restored(make, caplog):
    for unbroken, resumed in continuations(make, range(0, 90, 5), 120):
        assert resumed == unbroken
    assert not warnings_in(caplog)


SIMULATORS = {
    "walker": (lambda: gymnasium.make("BipedalWalker-v3", max_episode_steps=90), [100, 185], 450),
    "lander": (lambda: gymnasium.make("LunarLander-v3", enable_wind=True), [150], 300),
    "car": (lambda: gymnasium.make("CarRacing-v3", max_episode_steps=6), [8], 16),
    "atari": (lambda: breakout(max_episode_steps=50), [70], 130),
    "atari by lives": (
        lambda: wrappers.FrameStackObservation(
            Lives(wrappers.MaxAndSkipObservation(breakout(frameskip=1))), 4
        ),
        [100, 260],
        300,
    ),
    "team": (factory("mpe2.simple_spread_v4"), [25, 30], 60),
}


@pytest.mark.parametrize("name", SIMULATORS)
def test_simulator_goes_on_exactly_in_a_later_episode(name, caplog):
    for unbroken, resumed in continuations(*SIMULATORS[name]):
        assert resumed == unbroken
    assert not warnings_in(caplog)


def test_walker_plays_each_episode_as_a_new_walker_of_gymnasium_would():
    env = Resumable(gymnasium.make("BipedalWalker-v3", max_episode_steps=90))
    actions = np.random.default_rng(0).uniform(-1, 1, (60, 4)).astype(np.float32)
    for seed in range(4):
        new = gymnasium.make("BipedalWalker-v3")
        assert (env.reset(seed=seed)[0] == new.reset(seed=seed)[0]).all()
        assert all((env.step(action)[0] == new.step(action)[0]).all() for action in actions)


def test_body_that_was_put_into_a_world_for_good_stays_and_is_warned_of(caplog):
    def make():
        env = gymnasium.make("BipedalWalker-v3")
        env.unwrapped.world.CreateStaticBody()
        return Resumable(env)

    env, other = make(), make()
    world = env.unwrapped.world
    env.reset(seed=0)
    assert env.unwrapped.world is world
    other.load_state_dict(env.state_dict())
    assert "BipedalWalker may keep state in world (Swig" in warnings_in(caplog)[0]


class Opaque(Walk):
    def __init__(self):
        super().__init__()
        self.levels = (level // 50 for level in itertools.count())

    def reset(self, **options):
        self.level = next(self.levels)
        return super().reset(**options)


class Large(Walk):
    def __init__(self):
        super().__init__()
        self.visits = np.zeros(100_000)

    def reset(self, **options):
        self.visits[0] += 1
        return super().reset(**options)


class Global(Walk):
    def step(self, action):
        return super().step(action + np.random.random())


def counted_outside(where):
    """A new class, as a new process has, whose count of episodes is in no instance."""
    source = f"""
episodes = 0
class Outside(Walk):
    episodes = 0
    def reset(self, **options):
        global episodes
        {where} += 1
        return super().reset(**options)
"""
    exec(source, module := {"Walk": Walk})
    return module["Outside"]()


def closure():
    count = iter([0.0] * 1_000)
    return wrappers.TransformReward(Walk(), lambda reward: reward + next(count, 1.0))


@pytest.mark.parametrize(
    ("make", "cause", "restarted"),
    [
        (Opaque, "Opaque may keep state in levels (generator)", False),
        (Large, "Large differs from the saved one in visits", False),
        (closure, "TransformReward differs from the saved one in func", False),
        (lambda: counted_outside("episodes"), "differs from the saved one in episodes", False),
        (lambda: counted_outside("Outside.episodes"), "saved one in Outside.episodes", False),
        (Global, "draws from the global generators", True),
    ],
)
def test_state_that_is_not_known_to_be_restored_is_named_once(make, cause, restarted, caplog):
    env = Resumable(make())
    env.reset(seed=1)
    play(env, [1] * 30)
    env.reset(seed=2)
    env.step(1)
    others = [Resumable(make()) for _ in range(8)]
    for other in others:
        other.load_state_dict(snapshot(env, "env").state)
    (warning,) = warnings_in(caplog)
    assert "not exact" in warning
    assert cause in warning
    assert "state_dict and load_state_dict" in warning
    assert [other.restarted for other in others] == [restarted] * 8
    assert any(cause in problem for problem in resume_problems(make))


def test_setting_that_the_program_changed_is_kept_and_named(caplog):
    env, other = Resumable(limited(10)), Resumable(limited(4))
    env.reset()
    env.step(0)
    other.load_state_dict(env.state_dict())
    assert [other.step(0)[3] for _ in range(3)] == [False, False, True]
    assert "TimeLimit differs from the saved one in _max_episode_steps" in warnings_in(caplog)[0]


def test_numbers_beside_an_unreadable_object_are_not_brought_into_another_process():
    class Connected(Opaque):
        def reset(self, **options):
            self.handle = id(self)
            return super().reset(**options)

    env, other = Resumable(Connected()), Resumable(Connected())
    env.reset(seed=0)
    other.load_state_dict(env.state_dict())
    assert other.unwrapped.handle == id(other.unwrapped)


def test_object_that_raises_when_it_is_read_does_not_stop_a_run(caplog):
    class Touchy:
        def __getattribute__(self, name):
            raise OSError("not connected")

    def make():
        env = Walk()
        env.link = Touchy()
        return Resumable(env)

    env = make()
    env.reset(seed=0)
    make().load_state_dict(env.state_dict())
    assert "link (reading it raised OSError('not connected'))" in warnings_in(caplog)[0]


def test_action_that_is_illegal_in_another_episode_starts_a_new_one(caplog):
    class Strict(Counting):
        legal = 1

        def step(self, action):
            if action != Strict.legal:
                raise ValueError("illegal")
            return super().step(action)

    env, other = Resumable(Strict()), Resumable(Strict())
    env.reset()
    env.step(1)
    Strict.legal = 0
    assert other.load_state_dict(env.state_dict()) == [0]
    assert other.restarted
    assert "a step raised ValueError('illegal')" in warnings_in(caplog)[0]


def test_environment_can_go_back_to_its_own_earlier_snapshot(caplog):
    env = Resumable(NestedCurriculum(Curriculum()))
    env.reset(seed=1)
    saved = env.state_dict()
    first = play(env, [1] * 80)
    env.load_state_dict(saved)
    assert play(env, [1] * 80) == first
    assert not warnings_in(caplog)


def as_the_first_release_saved(env):
    keys = ("start", "actions", "digest", "generator", "sampler", "own", "observation", "wrappers")
    state = {key: env.state_dict()[key] for key in keys}
    return state | {"start": {k: v for k, v in state["start"].items() if k != "simulator"}}


def test_old_snapshot_that_lacks_a_wrapper_says_so(caplog):
    env, other = (Resumable(wrappers.DelayObservation(SavedWalk(), 2)) for _ in range(2))
    env.reset(seed=1)
    env.step(0)
    other.load_state_dict(as_the_first_release_saved(env))
    assert "left out DelayObservation" in warnings_in(caplog)[0]


@pytest.mark.parametrize(("sticking", "warnings"), [(0.0, 0), (0.25, 1)])
def test_old_snapshot_that_lacks_the_generator_of_sticky_actions_says_so(
    sticking, warnings, caplog
):
    env, other = (Resumable(breakout(repeat_action_probability=sticking)) for _ in range(2))
    env.reset(seed=1)
    env.reset()
    other.load_state_dict(as_the_first_release_saved(env))
    assert ["left out the simulator" in line for line in warnings_in(caplog)] == [True] * warnings


class Forgetful(SavedWalk):
    """Its `state_dict` leaves out a count."""

    steps = 0

    def step(self, action):
        self.steps += 1
        return super().step(action + self.steps)


class Masked(Counting):
    action_space = spaces.Discrete(5, start=2)

    def reset(self, **options):
        return super().reset(**options)[0], {"action_mask": np.eye(5)[0]}

    def step(self, action):
        assert action == 2 + self.time % 5
        return *super().step(action)[:4], {"action_mask": np.eye(5)[self.time % 5]}


@pytest.mark.parametrize(
    "make",
    [
        *map(factory, ["CartPole-v1", "Blackjack-v1", "Hopper-v5", "mpe2.simple_v3"]),
        Curriculum,
        Masked,
        lambda: ActionMask(Masked()),
        lambda: Resumable(Walk()),
    ],
)
def test_check_finds_nothing_in_an_exact_environment_or_its_instance(make):
    assert resume_problems(make) == resume_problems(make()) == []


@pytest.mark.parametrize(
    ("make", "cause"),
    [(Forgetful, "Forgetful goes on differently"), (Drifting, "Drifting did not replay")],
)
def test_check_finds_a_problem_without_logging_or_moving_the_generators(make, cause, caplog):
    before = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
    for given in (make, make()):
        (problem,) = resume_problems(given)
        assert cause in problem
    after = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
    assert after == before
    assert not caplog.records
