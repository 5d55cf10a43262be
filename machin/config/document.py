"""What reading any format yields beside the values, and the limits that it is held to."""

from typing import Any, NamedTuple

from machin.config.scalars import comma_advice, comma_in_list

MAX_BYTES = 1_000_000
MAX_DEPTH = 50
MAX_VALUES = 50_000
MAX_FILES = 100

Keys = tuple[str, ...]
"""The way to a value. A position in a list is text too."""


class Source(NamedTuple):
    """Where a value was typed, and how."""

    file: str
    line: int | None
    text: str | None = None  # of a number or a truth value
    value: Any = None  # what that text was read as


class Fault(Exception):
    """A mistake in a text, before it is known which file holds that."""

    def __init__(self, line: int | None, problem: str) -> None:
        self.line, self.problem = line, problem


def check_limits(line: int, depth: int, count: int) -> None:
    if depth > MAX_DEPTH:
        raise Fault(line, f"it is nested more than {MAX_DEPTH} levels deep, which is the limit")
    if count > MAX_VALUES:
        raise Fault(
            line,
            f"it holds more than {MAX_VALUES:,} values, which is the limit. "
            "A YAML alias counts as all that it stands for",
        )


def check_commas(line: int, items: str) -> None:
    """`items` is what stands between the brackets of a list."""
    if pair := comma_in_list(items):
        line += items[: items.index(pair)].count("\n")
        raise Fault(line, f"{comma_advice(pair)}, or a space after each comma of the list")
