"""Over random spaces and dtypes, one observation gives one action on every way to an agent."""

import re

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces

import machin
from machin import DQN, PPO, SAC, EnvRunner
from machin.model.formats import format_of
from machin.rl import evaluate, export
from test.helpers import warnings_in

STEPS = 6
FLOATS = ["float16", "float32", "float64"]
WHOLE = ["int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"]


def random_space(random, kind, shapes):
    shape, whole = shapes[random.integers(len(shapes))], np.dtype(random.choice(WHOLE))
    start = random.integers(0 if whole.kind == "u" else -4, 5)
    if kind == "floats":
        return spaces.Box(start, start + 6, shape, np.dtype(random.choice(FLOATS)))
    if kind == "whole":
        return spaces.Box(start, start + 6, shape, whole)
    if kind == "flags":
        return spaces.Box(0, 1, shape, bool)
    if kind == "bits":
        return spaces.MultiBinary(3)
    if kind == "index":
        return spaces.Discrete(4, start=start, dtype=whole)
    return spaces.MultiDiscrete([3, 2], whole, start=[start, 1])


def disguised(random, value):
    """The same numbers, as an environment that is careless of types might give them."""
    if isinstance(value, dict):
        return {key: disguised(random, value[key]) for key in reversed(value)}
    value = np.asarray(value)
    forms = [value, value.tolist(), value.astype(">f8"), np.array(value, order="F")]
    if (value == value.astype(np.int64)).all():
        forms.append(value.astype(np.int64))
    return forms[random.integers(len(forms))]


class Playback(gymnasium.Env):
    """Shows the same observations in every episode, and notes the actions."""

    def __init__(self, seed):
        random = np.random.default_rng(seed)
        kinds = ["floats", "whole", "flags", "bits", "index", "indices"]
        shapes = [(), (1,), (3,), (2, 2), (5, 5, 2)]
        parts = {k: random_space(random, k, shapes) for k in random.choice(kinds, 3).tolist()}
        lone = random_space(random, kinds[seed % 6], shapes)
        self.observation_space = spaces.Dict(parts) if random.random() < 0.3 else lone
        kind = ["floats", "whole", "index", "indices", "flags"][seed % 5]
        self.action_space = random_space(random, kind, shapes[:4])
        self.observation_space.seed(seed)
        self.clean = [self.observation_space.sample() for _ in range(STEPS + 1)]
        self.given = [disguised(random, observation) for observation in self.clean]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.last, self.taken = getattr(self, "taken", None), []
        return self.given[0], {}

    def step(self, action):
        assert self.action_space.contains(np.asarray(action, self.action_space.dtype)[()]) or (
            self.action_space.contains(action)
        )
        self.taken.append(action)
        return self.given[len(self.taken)], 0.0, len(self.taken) == STEPS, False, {}


def agent_for(env, seed):
    """It explores with its greedy actions, which vary with the observation."""
    bases = [SAC, PPO] if isinstance(env.action_space, spaces.Box) else [DQN, PPO]
    base = bases[seed // 5 % 2]

    class Unexploring(base):
        def policy(self, state, explore):
            if not explore:
                return super().policy(state, False)
            with machin.model.greedy.Greedy():
                return super().policy(state, False)

    machin.seed(seed)
    agent = Unexploring.init_from_config({"env": env, "frame_config": {"normalize_state": True}})
    for name, parameter in agent.top_models[0].named_parameters():
        if "log_std" not in name:
            torch.nn.init.normal_(parameter, std=1.5 / parameter.shape[-1] ** 0.5)
    for moments in agent.state_normalizer.children():  # so that six more rows do not move them
        moments.count.fill_(1e30)
        moments.mean.fill_(2)
        moments.variance.fill_(3)
    return agent


def batch_of(observations, space):
    if isinstance(space, spaces.Dict):
        return {key: batch_of([own[key] for own in observations], space[key]) for key in space}
    return np.array(observations, space.dtype)


@pytest.mark.parametrize("seed", range(60))
def test_training_predict_evaluation_recording_and_export_agree(seed, tmp_path, caplog):
    env = Playback(seed)
    agent, space = agent_for(env, seed), env.action_space
    expected = np.array([agent.predict(observation) for observation in env.clean[:STEPS]])
    found = {"predict": [agent.predict(observation) for observation in env.given[:STEPS]]}

    EnvRunner(agent, env, warmup_steps=0, updates=0, progress=False).fit(STEPS)
    found["training"] = env.last
    evaluate(agent, other := Playback(seed), 1, record=tmp_path / "played.npz")
    found["evaluation"] = other.taken
    recorded = np.load(tmp_path / "played.npz")["action"].reshape(expected.shape)
    found["recording"] = recorded + np.asarray(getattr(space, "start", 0), np.int64)
    if seed < 12:  # each kind of observation twice. An export takes about a second.
        both = f"{env.clean[0]!r} {space.dtype}"
        lacks_dtype = torch.__version__ < "2.13" and re.search("uint(32|64)", both)
        name = "policy.pt2" if seed % 4 and not lacks_dtype else "policy.onnx"
        export(agent, path := tmp_path / name, env)
        run = format_of(path).load(path.read_bytes())
        (found["export"],) = run(batch_of(env.clean[:STEPS], env.observation_space))
        assert found["export"].dtype == space.dtype

    for way, actions in found.items():
        close = 2e-3 if space.dtype == np.float16 else 1e-5
        tolerance = close if way in ("export", "recording") and space.dtype.kind == "f" else 0
        difference = np.array(actions, np.float64) - expected
        assert np.abs(difference).max() <= tolerance * 10, way
    assert not warnings_in(caplog)


def test_the_agents_of_those_cases_heed_their_observations():
    varied = 0
    for seed in range(30):
        agent = agent_for(env := Playback(seed), seed)
        varied += len({np.asarray(agent.predict(seen)).tobytes() for seen in env.clean}) > 1
    assert varied >= 20
