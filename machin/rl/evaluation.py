"""The returns of an agent's greedy policy."""

import copy
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import gymnasium

from machin import rng
from machin.arguments import Count, Seed, checked
from machin.config.environments import Env, factory
from machin.engine import Events
from machin.env.batch import in_training
from machin.env.resumable import layers
from machin.env.spaces import from_list, to_actions
from machin.errors import ConfigError
from machin.frame import Algorithm
from machin.log import logger

_SIDE_BY_SIDE = 20
_MAX_EPISODE_STEPS = 100_000


def open_envs(env: Any, episodes: int, stack: ExitStack) -> list[Env]:
    """Environments for playing `episodes`. Those made here are closed with `stack`."""
    if isinstance(env, gymnasium.vector.VectorEnv):
        raise ConfigError("a vector environment cannot be evaluated on. It needs eval_env: an id.")
    if isinstance(env, gymnasium.Env):
        envs = [_copy(env) if id(env.unwrapped) in in_training else env]
    else:
        make = factory(env)
        envs = [stack.enter_context(make()) for _ in range(min(episodes, _SIDE_BY_SIDE))]
        if len(set(map(id, envs))) < len(envs):
            raise ConfigError("the env function must make a new environment at each call.")
    if envs[0] is not env and any("obs_rms" in vars(layer) for layer in layers(envs[0])):
        logger.warning(
            "evaluation makes a NormalizeObservation wrapper without the statistics of training, "
            "so its returns mislead. Use the algorithm's normalize_state instead."
        )
    return envs


def _copy(env: Env) -> Env:
    """A runner's environment is in the middle of an episode, which must go on undisturbed."""
    try:
        return copy.deepcopy(env)
    except (TypeError, RuntimeError, copy.Error) as error:
        raise ConfigError(
            f"env cannot be copied for evaluation ({error}). Pass another."
        ) from error


def play(
    agent: Algorithm,
    envs: Sequence[Env],
    seeds: Sequence[int],
    fire: Callable[[Events], None] = lambda event: None,
) -> list[float]:
    """The return of one episode for each seed."""
    returns = [0.0] * len(seeds)
    for first in range(0, len(seeds), len(envs)):
        playing = dict(zip(range(first, len(seeds)), envs, strict=False))
        observations = {i: env.reset(seed=seeds[i])[0] for i, env in playing.items()}
        for _ in range(_MAX_EPISODE_STEPS):
            fire(Events.VALID_BATCH_BEGIN)
            chosen = agent.policy(from_list([observations[i] for i in playing]), False)["action"]
            actions = to_actions(chosen, envs[0].action_space, len(playing))
            for (i, env), action in zip(list(playing.items()), actions, strict=True):
                observations[i], reward, terminal, truncated, _ = env.step(action)
                returns[i] += float(reward)
                if terminal or truncated:
                    del playing[i]
            fire(Events.VALID_BATCH_END)
            if not playing:
                break
        else:
            logger.warning(
                "an evaluation episode was cut off after %d steps. Give the environment a time "
                "limit (gymnasium.wrappers.TimeLimit).",
                _MAX_EPISODE_STEPS,
            )
    return returns


@checked
def evaluate(agent: Algorithm, env: Any, episodes: Count = 10, seed: Seed = 0) -> list[float]:
    """The greedy policy's return in each episode. The global generators are left as they were.

    `env` is an id, a mapping, an instance or a function. No `seed` gives the episodes that a run
    trained on, or chose its best version by.
    """
    with rng.fenced(), ExitStack() as stack:
        rng.seed(seed)
        envs = open_envs(env, episodes, stack)
        return play(agent, envs, rng.derive(seed, rng.Stream.TEST, episodes))
