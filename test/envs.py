"""Tiny environments whose optimum is known. Each checks the actions that it is given."""

import gymnasium
import numpy as np
import pettingzoo
from gymnasium import spaces

ACTIONS = {
    "discrete": lambda: spaces.Discrete(3, start=5),
    "multi": lambda: spaces.MultiDiscrete([3, 2], start=[5, 1]),
    "box": lambda: spaces.Box(np.float32([2, -1]), np.float32([5, 0])),
}
OBSERVATIONS = {
    "vector": lambda: spaces.Box(-9, 9, (3,)),
    "discrete": lambda: spaces.Discrete(6, start=2),
    "image": lambda: spaces.Box(0, 255, (6, 6, 3), np.uint8),
    "dict": lambda: spaces.Dict(
        {kind: OBSERVATIONS[kind]() for kind in ("vector", "discrete", "image")}
    ),
}


class Delayed(gymnasium.Env):
    """The first action should follow a hint, 0 or 1. Its error is charged one step later.

    So the best return is 0, and only an algorithm that looks ahead finds it. A random policy gets
    -0.6 or less. With `steps` above 2 the rounds go on, until an ending or a time limit.
    """

    def __init__(self, observations="vector", actions="discrete", masked=False, steps=2):
        self.kind, self.masked, self.steps = observations, masked, steps
        self.action_space, space = ACTIONS[actions](), OBSERVATIONS[observations]()
        if masked:
            parts = dict(space) if observations == "dict" else {"observation": space}
            options = spaces.flatdim(self.action_space)
            space = spaces.Dict(parts | {"action_mask": spaces.Box(0, 1, (options,))})
        self.observation_space = space

    def observe(self):
        vector = np.float32([self.hint, self.time % 2, self.error])
        views = {
            "vector": vector,
            "discrete": 2 + self.hint + 2 * (self.time % 2) * (1 + (self.error > 0.3)),
            "image": np.tile((40 * vector).astype(np.uint8), (6, 6, 1)),
        }
        view = views if self.kind == "dict" else views[self.kind]
        if not self.masked:
            return view
        self.forbidden = self.np_random.integers(3)
        mask = np.float32(np.arange(spaces.flatdim(self.action_space)) != self.forbidden)
        return (view if self.kind == "dict" else {"observation": view}) | {"action_mask": mask}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.hint, self.time, self.error = int(self.np_random.integers(2)), 0, 0.0
        return self.observe(), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        first = np.ravel(action)[0]
        assert not self.masked or first - 5 != self.forbidden
        reward, self.time = -self.error, self.time + 1
        best = self.hint + (3 if isinstance(self.action_space, spaces.Box) else 5)
        self.error = float(abs(first - best)) * (self.time % 2)
        over = self.time == self.steps
        terminal = over and (self.steps == 2 or self.hint == 1)
        return self.observe(), reward, terminal, over and not terminal, {}


class Pairs(pettingzoo.ParallelEnv):
    """Two agents play `Delayed`, and each also pays half of the other's error."""

    possible_agents = ["right", "left"]  # not in sorted order
    metadata = {}

    def __init__(self, observations="vector", actions="discrete", steps=2):
        kinds = ("box", "discrete") if actions == "mixed" else (actions, actions)
        games = [Delayed(observations, kind, steps=steps) for kind in kinds]
        self.games = dict(zip(self.possible_agents, games, strict=True))

    def observation_space(self, agent):
        return self.games[agent].observation_space

    def action_space(self, agent):
        return self.games[agent].action_space

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        games = enumerate(self.games.items())
        return {name: game.reset(seed=seed + i)[0] for i, (name, game) in games}, {}

    def step(self, actions):
        results = [game.step(actions[name]) for name, game in self.games.items()]
        columns = [list(column) for column in zip(*results, strict=True)]
        columns[1] = np.array(columns[1]) + 0.5 * np.flip(columns[1])
        if any(results[0][2:4]):
            self.agents = []
        return tuple(dict(zip(self.possible_agents, column, strict=True)) for column in columns)


def env_for(algorithm, **kwargs):
    return {"id": f"test.envs.{'Pairs' if algorithm == 'MADDPG' else 'Delayed'}", "kwargs": kwargs}
