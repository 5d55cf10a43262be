"""An agent's greedy policy as a file that runs without this library."""

import copy
import os
import re
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium import Space, spaces
from gymnasium.vector import VectorEnv

from machin import rng
from machin.arguments import checked
from machin.capture.exporting import export_program, quietly, unvalidated
from machin.config.environments import factory
from machin.env import teams
from machin.env.actions import MASK, option_counts
from machin.env.adapters import adapt
from machin.env.files import replacing, writing
from machin.env.resumable import layers
from machin.errors import ConfigError
from machin.frame import Algorithm
from machin.log import logger
from machin.rl.formats import Arrays, as_tensors, format_of
from machin.rl.portable import Portable, input_spaces, modules_in_use, stand_in

_ROWS, _SINGLE_ROWS = 64, 8
_TOLERANCE = 1e-3  # of the largest action. Rounding in another order stays far below it.
_UNBOUNDED = 1e6  # environments write float32's limit where they mean infinity
_LIBRARIES = tuple(f"{Path(path).parent}{os.sep}" for path in (torch.__file__, rng.__file__))
_TRANSFORMING = (
    gymnasium.ObservationWrapper,
    gymnasium.ActionWrapper,
    gymnasium.vector.VectorObservationWrapper,
    gymnasium.vector.VectorActionWrapper,
)


@checked
def export(agent: Algorithm, path: str | os.PathLike[str], env: Any) -> None:
    """Write the greedy policy to an `.onnx` or a `.pt2` file, which acts as `agent.predict` does.

    `env` gives the spaces, and is never stepped: anything that a runner takes, or the observation
    space itself. The file is checked against the agent before it replaces an older one.
    """
    path = Path(path).expanduser()
    file_format = format_of(path)
    with rng.fenced():
        observation_space, action_space = _spaces(agent, env)
        with replacing(path) as file:
            with quietly(), unvalidated(), _explained(agent):
                twin, modules = stand_in(agent)
                if twin.action_space is None:
                    twin.set_spaces(observation_space, action_space)
                trial = _Trial(twin, observation_space, action_space)
                models = modules_in_use(modules, trial.require_repeatable)
                module = Portable(twin, models, trial.names)
                program = export_program(module, as_tensors(trial.batch(slice(2))))
                data = file_format.encode(program, trial.inputs, trial.agents)
                trial.check(file_format.load(data))
            with writing(path):
                file.write(data)


def _spaces(agent: Algorithm, env: Any) -> tuple[Space[Any], Space[Any]]:
    if isinstance(env, Space):
        if agent.action_space is None:
            raise ConfigError(
                "the agent does not know its action space. Call its set_spaces, or give export "
                "the environment."
            )
        return env, agent.action_space
    with ExitStack() as stack:
        if not isinstance(env := adapt(env), gymnasium.Env | VectorEnv):
            env = stack.enter_context(factory(env)())
        prefix = "single_" if isinstance(env, VectorEnv) else ""
        observations, actions = (
            getattr(env, f"{prefix}{n}_space") for n in ("observation", "action")
        )
        outside = [type(layer).__name__ for layer in layers(env) if _transforms(layer)]
    if agent.action_space is not None and agent.action_space != actions:
        raise ConfigError(f"the agent acts in {agent.action_space}, but env in {actions}.")
    if outside:
        logger.warning(
            "the environment's wrappers are no part of the file. Its user must apply: %s.",
            ", ".join(reversed(outside)),
        )
    return observations, actions


def _transforms(layer: Any) -> bool:
    if not isinstance(layer, gymnasium.Wrapper | gymnasium.vector.VectorWrapper):
        return False
    same = (layer.observation_space, layer.action_space) == (
        layer.env.observation_space,
        layer.env.action_space,
    )
    return isinstance(layer, _TRANSFORMING) or not same


class _Trial:
    """Observations drawn from the spaces, and what `predict` makes of each."""

    def __init__(self, agent: Algorithm, observations: Space[Any], actions: Space[Any]) -> None:
        self._agent, self._team = agent, actions if isinstance(actions, spaces.Dict) else None
        parts = input_spaces(observations, actions)
        self.names = {key: name for key, (name, _) in parts.items()}
        self.inputs = list(self.names.values()) if isinstance(observations, spaces.Dict) else []
        self.agents = [str(name) for name in self._team or ()]
        self._columns = {
            key: _masks(part, actions) if key == MASK else _samples(part, seed)
            for seed, (key, (_, part)) in enumerate(parts.items())
        }
        self._expected = self._predict(0)

    def batch(self, rows: slice) -> Arrays:
        named = {self.names[key]: column[rows] for key, column in self._columns.items()}
        return named if self.inputs else named["state"]

    def _predict(self, seed: int) -> list[np.ndarray]:
        """Each agent's actions."""
        rng.seed(seed)
        rows = []
        for i in range(_ROWS):
            state = {key: column[i] for key, column in self._columns.items()}
            if self._team is None:
                rows.append([self._agent.predict(state if self.inputs else state["state"])])
            else:
                own = teams.split_state(state, len(self._team))
                actions = self._agent.predict(dict(zip(self._team, own, strict=True)))
                rows.append([actions[name] for name in self._team])
        return [np.array(column) for column in zip(*rows, strict=True)]

    def require_repeatable(self) -> None:
        for first, second in zip(self._expected, self._predict(1), strict=True):
            if not np.isfinite(first).any():
                raise ConfigError("its actions are not finite.")
            if not np.array_equal(first, second, equal_nan=True):
                raise ConfigError(
                    "its greedy actions differ from call to call. It samples in a way that has no "
                    "known centre, or keeps state between calls. Have the model return the best "
                    "action while self.training is false."
                )

    def check(self, run: Callable[[Arrays], list[np.ndarray]]) -> None:
        whole = run(self.batch(slice(_ROWS)))
        singly = zip(*(run(self.batch(slice(i, i + 1))) for i in range(_SINGLE_ROWS)), strict=True)
        for expected, together, single in zip(self._expected, whole, singly, strict=True):
            _compare(np.concatenate(single), expected[:_SINGLE_ROWS], "single observations")
            _compare(together, expected, "observations in a batch")


def _compare(found: np.ndarray, expected: np.ndarray, what: str) -> None:
    if found.shape != expected.shape:
        raise ConfigError(
            f"for {len(expected)} {what}, the file's actions have shape {list(found.shape)}, and "
            f"those of predict {list(expected.shape)}."
        )
    continuous = expected.dtype.kind == "f"
    size = np.abs(expected[np.isfinite(expected)]).max(initial=0) if continuous else 0
    close = np.isclose(found, expected, 0, _TOLERANCE * size, equal_nan=True)
    wrong = (~close).reshape(len(close), -1).any(1).sum()
    if wrong > (0 if continuous else 1):  # rounding may tip one near tie between two options
        raise ConfigError(
            f"the file's actions differ from those of predict for {wrong} of {len(expected)} "
            f"{what}. The file holds only the tensor operations of policy, whose rows must not "
            "depend on each other."
        )


def _samples(space: Any, seed: int) -> np.ndarray:
    floats = isinstance(space, spaces.Box) and space.dtype.kind == "f"
    if floats:
        low = np.where(space.low < -_UNBOUNDED, -np.inf, space.low)
        high = np.where(space.high > _UNBOUNDED, np.inf, space.high)
        space = spaces.Box(low, high, space.shape, space.dtype)
    space = copy.deepcopy(space)
    space.seed(seed)
    rows = np.array([space.sample() for _ in range(_ROWS)], space.dtype)
    if floats:  # real observations are often far inside the bounds, where fewer units saturate
        rows[::2] = np.clip(rows[::2] / 10, space.low, space.high)
    return rows


def _masks(space: Any, actions: Space[Any]) -> np.ndarray:
    """Each allows at least one option of each choice."""
    counts = option_counts(actions)
    if space.shape != (sum(counts),):
        return _samples(space, 0)  # the policy refuses it, or has another use for it
    generator = np.random.default_rng(0)
    scores = [generator.random((_ROWS, count)) for count in counts]
    return np.hstack([s >= s.max(1, keepdims=True) / 2 for s in scores]).astype(space.dtype)


@contextmanager
def _explained(agent: Algorithm) -> Iterator[None]:
    """The exporters raise many types, with pages of text. One line names the cause and place."""
    subject = f"{type(agent).__name__}'s policy cannot be exported"
    try:
        yield
    except ConfigError as error:
        raise ConfigError(f"{subject}: {error}") from error.__cause__
    except Exception as error:
        raise ConfigError(f"{subject}: {_cause(error)}") from error


def _cause(error: BaseException) -> str:
    chain = [error]
    while (cause := chain[-1].__cause__) is not None and cause not in chain:
        chain.append(cause)
    text = " ".join(f"{type(link).__name__}: {link}" for link in chain)
    frames = [frame for link in chain for frame in traceback.extract_tb(link.__traceback__)]
    own = [frame for frame in frames if _is_users(frame.filename)]
    place = f" ({own[-1].filename}, line {own[-1].lineno}: {own[-1].line})" if own else ""
    if "GuardOnDataDependent" in text or "DataDependentOutput" in text:
        return f"it branches on a tensor's value{place}. Use torch.where."
    if ".numpy() is not supported" in text:
        return f"it computes in NumPy{place}. Use tensors throughout."
    if "Constraints violated" in text:
        return "it works for some batch sizes only, as a loop over the rows of a batch does."
    if found := re.search(r"No ONNX function found for <OpOverload\(op='([\w.]+)'", text):
        return f"ONNX has no operator for {found[1]}. A .pt2 file can hold it."
    first = next(iter(str(chain[-1]).strip().splitlines()), "")
    return f"{type(chain[-1]).__name__}: {first[:300].rstrip('.')}{place}."


def _is_users(filename: str) -> bool:
    library = filename.startswith((*_LIBRARIES, os.path.dirname(os.__file__), "<"))
    return not library and "site-packages" not in filename
