"""From the ways to name an environment to a function that makes one."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import gymnasium
from gymnasium.vector import VectorEnv

from machin.arguments import refuse_unknown, validate
from machin.config.references import classes_in, resolve
from machin.errors import ConfigError, suggest

Env = gymnasium.Env[Any, Any]


def factory(env: Any) -> Callable[[], Env]:
    """`env` is an id, a mapping with `id`, `kwargs` and `wrappers`, or a function."""
    if isinstance(env, str):
        env = {"id": env}
    if isinstance(env, Mapping):
        refuse_unknown("env.", env, ("id", "kwargs", "wrappers"), "key")
        name = validate("env.id", env.get("id"), str)
        kwargs = validate("env.kwargs", env.get("kwargs") or {}, dict[str, Any])
        entries = validate("env.wrappers", env.get("wrappers") or [], list[Any])
        wrappers = [_wrapper(entry, f"env.wrappers[{i}]") for i, entry in enumerate(entries)]
        return partial(_make, name, kwargs, wrappers)
    if callable(env):
        return partial(_call, env)
    raise ConfigError(
        "env is an id, a Gymnasium environment or vector environment, or a function that makes "
        f"one; not {env!r}."
    )


def _wrapper(entry: Any, where: str) -> tuple[type, dict[str, Any]]:
    entry = entry if isinstance(entry, Mapping) else {"class": entry}
    refuse_unknown(f"{where}.", entry, ("class", "kwargs"), "key")
    named = classes_in(gymnasium.wrappers, gymnasium.Wrapper)
    kwargs = validate(f"{where}.kwargs", entry.get("kwargs") or {}, dict[str, Any])
    return resolve(entry.get("class"), gymnasium.Wrapper, where, named), kwargs


def _make(name: str, kwargs: dict[str, Any], wrappers: list[tuple[type, dict[str, Any]]]) -> Env:
    try:
        env = gymnasium.make(name, **kwargs)
        for wrapper, options in wrappers:
            env = wrapper(env, **options)
    except gymnasium.error.UnregisteredEnv:
        raise ConfigError(
            f"unknown environment {name}.{suggest(name, gymnasium.registry)}"
        ) from None
    except Exception as error:  # an environment refuses its kwargs with any type
        raise ConfigError(f"the environment {name} cannot be made: {error!r}") from error
    return env


def _call(function: Callable[[], Any]) -> Env:
    env = function()
    if not isinstance(env, gymnasium.Env):
        hint = " Pass a vector environment itself." if isinstance(env, VectorEnv) else ""
        raise ConfigError(f"the env function returned {env!r}, not a gymnasium.Env.{hint}")
    return env


def describe(env: Any) -> Any:
    """What a config holds for an environment; None unless that would make the same one."""
    if isinstance(env, str | Mapping):
        return env
    spec = env.spec if isinstance(env, gymnasium.Env) else None
    if spec is None or (registered := gymnasium.registry.get(spec.id)) is None:
        return None
    fields = ("kwargs", "max_episode_steps", "additional_wrappers")
    same = all(repr(getattr(spec, name)) == repr(getattr(registered, name)) for name in fields)
    return spec.id if same else None
