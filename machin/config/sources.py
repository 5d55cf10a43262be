"""Using what a `Config` remembers of its files: each value's text, and its line."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from machin.config.document import Keys, Source
from machin.config.mapping import sources_of
from machin.errors import ConfigError

# How a message names a key: `frame_config.models[0] (qnet), hidden: …`
_NAMED = re.compile(r"([^\s,:]+)(?: \(\w+\))?(?:, (\w+))?: ")


@dataclass(frozen=True)
class Spelled:
    """A scalar of a file, until it is known whether its key takes the value or the text."""

    value: Any
    text: str


def spelled(config: Mapping[str, Any]) -> dict[str, Any]:
    """A copy in which each number and truth value that came from a file is `Spelled`."""
    sources = sources_of(config)

    def copy(value: Any, keys: Keys) -> Any:
        if isinstance(value, Mapping):
            return {key: copy(item, (*keys, str(key))) for key, item in value.items()}
        if type(value) in (list, tuple):
            return type(value)(copy(item, (*keys, str(i))) for i, item in enumerate(value))
        source = sources.get(keys)
        if source is None or source.text is None or type(source.value) is not type(value):
            return value
        return Spelled(value, source.text) if repr(source.value) == repr(value) else value

    return copy(config, ())


def unspelled(value: Any) -> Any:
    if type(value) is dict:
        return {key: unspelled(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(unspelled, value))
    return value.value if isinstance(value, Spelled) else value


def source_named(message: str, config: Any, table: Keys = ()) -> Source | None:
    """Where the key of `table` that a message begins with was typed.

    For a key that is missing, that is the place of the mapping that lacks it.
    """
    found, sources = _NAMED.match(message), sources_of(config)
    keys = table + tuple(re.findall(r"[^.\[\]]+", f"{found[1]}.{found[2] or ''}") if found else ())
    ways = (keys[:length] for length in range(len(keys), 0, -1))
    return next((sources[way] for way in ways if way in sources), None)


@contextmanager
def located_in(file: object, config: Any = None) -> Iterator[None]:
    """Add to a block's mistakes the file, which may be a parent of `file`, and the line."""
    try:
        yield
    except ConfigError as error:
        source = source_named(str(error), config)
        where = source.file if source else file
        line = f" (line {source.line})" if source and source.line else ""
        raise ConfigError(f"{where}, " * bool(where) + f"{error}{line}") from error.__cause__


@contextmanager
def with_line(file: object, config: Any, table: Keys) -> Iterator[None]:
    """The line alone, for the mistakes in a table whose caller names `file` and the table."""
    try:
        yield
    except ConfigError as error:
        if (source := source_named(str(error), config, table)) is None:
            raise
        other = f"{source.file}, " * (source.file != str(file))
        raise ConfigError(f"{error} ({other}line {source.line})") from error.__cause__
