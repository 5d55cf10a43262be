"""Several environments stepped as one, giving only real transitions."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np
import torch
from gymnasium import Env, Space
from gymnasium.vector import AutoresetMode, VectorEnv
from torch import Tensor

from machin import rng
from machin.env import spaces
from machin.env.adapters import Team, innermost
from machin.env.resumable import Resumable, fingerprint, savers
from machin.errors import ConfigError
from machin.log import logger

_MAX_LOG_BYTES = 64 << 20

# The environments that a runner steps, by the id of their innermost layer.
in_training: WeakValueDictionary[int, Any] = WeakValueDictionary()


class Step(NamedTuple):
    """What one step did, with a row for each environment."""

    next_state: dict[str, Tensor]  # where each action led: never the start of the next episode
    reward: list[float]
    terminal: list[bool]
    truncated: list[bool]
    real: list[int] | None = None  # the rows that are transitions, unless all are
    fields: dict[str, Tensor] | None = None  # more to store: each agent's part of the outcome
    arrays: list[np.ndarray] | None = None  # the memory of the state before, then of `next_state`


def outcomes(teams: Sequence[Mapping[str, np.ndarray]]) -> dict[str, Tensor]:
    return {key: torch.from_numpy(np.stack([team[key] for team in teams])) for key in teams[0]}


class Environments(ABC):
    count: int
    observation_space: Space[Any]
    action_space: Space[Any]
    state: dict[str, Tensor]
    """The observations to act on next."""

    @abstractmethod
    def reset(self, seeds: list[int]) -> None: ...

    @abstractmethod
    def step(self, actions: Any) -> Step: ...

    @abstractmethod
    def state_dict(self) -> dict[str, Any]: ...

    @abstractmethod
    def load_state_dict(self, state: Mapping[str, Any]) -> list[int]:
        """Returns the environments that had to start a new episode instead."""


class EnvList(Environments):
    """Plain environments in this process. Each is reset as soon as its episode ends."""

    def __init__(self, envs: Sequence[Env[Any, Any]]) -> None:
        self.envs = [env if isinstance(env, Resumable) else Resumable(env) for env in envs]
        in_training.update((id(core), core) for core in map(innermost, envs))
        self._teams = [core for env in envs if isinstance(core := env.unwrapped, Team)]
        self.count = len(envs)
        self.observation_space, self.action_space = envs[0].observation_space, envs[0].action_space

    def _observe(self) -> dict[str, Tensor]:
        state, self._arrays = spaces.with_arrays([env._observation for env in self.envs])
        return state

    def reset(self, seeds: list[int]) -> None:
        for env, seed in zip(self.envs, seeds, strict=True):
            env.reset(seed=seed)
        self.state = self._observe()

    def step(self, actions: Any) -> Step:
        reward, terminal, truncated = [], [], []
        for i, env in enumerate(self.envs):
            result = env.step(actions[i])
            reward.append(float(result[1]))
            terminal.append(bool(result[2]))
            truncated.append(bool(result[3]))
        before = self._arrays
        self.state = next_state = self._observe()
        arrays = before + self._arrays
        if any(terminal) or any(truncated):
            for i, env in enumerate(self.envs):
                if terminal[i] or truncated[i]:
                    env.reset()
            self.state = self._observe()
        fields = outcomes([team.outcome for team in self._teams]) if self._teams else None
        return Step(next_state, reward, terminal, truncated, None, fields, arrays)

    def state_dict(self) -> dict[str, Any]:
        return {"envs": [env.state_dict() for env in self.envs]}

    def load_state_dict(self, state: Mapping[str, Any]) -> list[int]:
        for env, saved in zip(self.envs, state["envs"], strict=True):
            env.load_state_dict(saved)
        self.state = self._observe()
        return [i for i, env in enumerate(self.envs) if env.restarted]


class Vectorized(Environments):
    """A Gymnasium vector environment, in any autoreset mode.

    Its members cannot be stepped one by one, so unless it has a `state_dict` of its own, a
    snapshot is the seed and every action of the run.
    """

    def __init__(self, env: VectorEnv[Any, Any, Any]) -> None:
        self.env = env
        self.count = env.num_envs
        self.observation_space = env.single_observation_space
        self.action_space = env.single_action_space
        # The attribute first: `metadata` can be one dict that all instances of a class share.
        mode = getattr(env.unwrapped, "autoreset_mode", env.metadata.get("autoreset_mode"))
        if mode is None:
            raise ConfigError(f'{env} does not state its metadata["autoreset_mode"].')
        self._mode = AutoresetMode(mode)
        self._saver: Any = env if env is env.unwrapped and savers(env) else None
        self._log: bytearray | None = None

    def reset(self, seeds: list[int]) -> None:
        self._seed = seeds[0]
        self.state = spaces.from_batched(self.env.reset(seed=self._seed)[0])
        self._resetting = np.zeros(self.count, bool)
        self._log = None if self._saver else bytearray()
        self._digest = 0

    def step(self, actions: Any) -> Step:
        actions = np.asarray(actions, self.action_space.dtype)
        if self._log is not None:
            self._log += actions.tobytes()
            if len(self._log) > _MAX_LOG_BYTES:
                self._log = None
                logger.warning(
                    "the vector environment's history is too long to replay, so from here on a "
                    "resume starts new episodes. An id or a function with num_envs has no limit."
                )
        observations, reward, terminal, truncated, info = self.env.step(actions)
        self._digest = fingerprint(self._digest, observations, reward)
        self.state = next_state = spaces.from_batched(observations)
        ended, real = np.logical_or(terminal, truncated), None
        if self._mode is AutoresetMode.NEXT_STEP:
            if self._resetting.any():
                real = np.flatnonzero(~self._resetting).tolist()
            self._resetting = ended
        elif ended.any() and self._mode is AutoresetMode.SAME_STEP:
            rows = np.flatnonzero(ended).tolist()
            final = spaces.from_list([info["final_obs"][row] for row in rows])
            next_state = {key: column.clone() for key, column in next_state.items()}
            for key, column in next_state.items():
                if final[key].shape[1:] != column.shape[1:]:
                    raise ConfigError(f"a wrapper of {self.env} does not transform final_obs.")
                column[rows] = final[key].to(column.dtype)
        elif ended.any():
            self.state = spaces.from_batched(self.env.reset(options={"reset_mask": ended})[0])
        terminal, truncated = (np.asarray(flag, bool).tolist() for flag in (terminal, truncated))
        return Step(next_state, np.asarray(reward, float).tolist(), terminal, truncated, real)

    def state_dict(self) -> dict[str, Any]:
        state = {"seed": self._seed, "digest": self._digest}
        if self._saver is not None:
            own = self._saver.state_dict()
            return state | {"own": own, "state": self.state, "resetting": self._resetting}
        return state | {"actions": None if self._log is None else bytes(self._log)}

    def load_state_dict(self, state: Mapping[str, Any]) -> list[int]:
        with rng.fenced():
            self.reset([state["seed"]])
            if "own" in state and self._saver is not None:
                self._saver.load_state_dict(state["own"])
                self.state, self._resetting = state["state"], state["resetting"]
                return []
            if (log := state.get("actions")) is not None:
                shape = (-1, self.count, *(self.action_space.shape or ()))
                for actions in np.frombuffer(log, self.action_space.dtype).reshape(shape):
                    self.step(actions.copy())
                if self._digest == state["digest"]:
                    return []
            logger.warning(
                "%s could not be replayed, so the resume is not exact and new episodes start.",
                self.env,
            )
            self.reset(rng.derive(state["digest"], rng.Stream.ENVIRONMENTS))
        return list(range(self.count))
