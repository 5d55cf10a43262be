"""Algorithms that installed packages offer through entry points.

An entry point is imported only when it is named or listed, so a broken one stops nothing else.
"""

from importlib import metadata
from typing import Any

from machin.config.references import resolve
from machin.errors import ConfigError
from machin.frame import Algorithm

GROUP = "machin.algorithms"


def offered() -> list[metadata.EntryPoint]:
    try:
        found = list(metadata.entry_points(group=GROUP))
    except Exception as error:  # any package's entry_points.txt may be damaged
        raise ConfigError(f"the installed entry points cannot be read ({error!r}).") from error
    return sorted(found, key=lambda point: point.name.lower())


def describe(point: metadata.EntryPoint) -> str:
    package = f" of the package {point.dist.name}" if point.dist else ""
    return f"the entry point {point.name} = {point.value}{package}"


def load(point: metadata.EntryPoint) -> Any:
    try:
        found = point.load()
    except (Exception, SystemExit) as error:  # an import may raise anything
        raise ConfigError(
            f"{describe(point)} cannot be loaded ({type(error).__name__}: {error})."
        ) from error
    return resolve(found, Algorithm, describe(point))


def named(name: str) -> Any:
    """The algorithm that is offered under this name, in any letter case; or None."""
    points = {point.value: point for point in offered() if point.name.lower() == name.lower()}
    if len(points) > 1:
        raise ConfigError(
            f"{name} is {' and '.join(map(describe, points.values()))}. Use an import path."
        )
    return load(*points.values()) if points else None
