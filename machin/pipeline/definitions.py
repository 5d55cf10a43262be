"""Holding a profile to its task's definitions."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from machin.errors import ConfigError, nearest, suggest
from machin.pipeline.task import Definition
from machin.pipeline.values import Pending


def with_defaults(table: Mapping[str, Any], definitions: Sequence[Definition]) -> dict[str, Any]:
    filled = dict(table)
    for item in definitions:
        if item.name not in filled and item.default is not None:
            filled[item.name] = item.default
        inner = filled.get(item.name, None if item.optional else {})
        if isinstance(inner, Mapping) and (inner := with_defaults(inner, item.children)):
            filled[item.name] = inner
    return filled


def _fits(value: Any, item: Definition) -> bool:
    if isinstance(value, Pending) and value.kind is None:
        return True
    kind = value.kind if isinstance(value, Pending) else type(value)
    assert kind is not None
    if item.kind in (list, dict, tuple):
        tables = () if item.kind is tuple else Mapping
        return issubclass(
            kind, (tables, () if item.children or item.kind is dict else list | tuple)
        )
    if item.kind is str:  # a reference, or a typed string, is text in the file
        return not issubclass(kind, int | float | list | Mapping)
    if kind is bool and item.kind in (int, float):
        return False
    return issubclass(kind, int | float if item.kind is float else item.kind)


def check_types(
    table: Mapping[str, Any], definitions: Sequence[Definition], path: str = ""
) -> None:
    """A message names types and never values, which may come from the environment."""
    for item in definitions:
        if item.name not in table:
            continue
        if not _fits(value := table[item.name], item):
            kind = value.kind if isinstance(value, Pending) else type(value)
            wanted = "a table" if item.is_table else getattr(item.kind, "__name__", item.kind)
            found = "a table" if kind is dict else getattr(kind, "__name__", "")
            raise ConfigError(f"{path}{item.name}: expected {wanted}, but it is {found}.")
        if isinstance(value, Mapping):
            check_types(value, item.children, f"{path}{item.name}.")


def undeclared(
    table: Mapping[str, Any], definitions: Sequence[Definition], closed: bool, path: str = ""
) -> Iterator[str]:
    """Unless `closed`, a task may read more than it declares, so only likely typos are named."""
    by_name = {item.name: item for item in definitions}
    for key, value in table.items() if definitions else ():
        if key not in by_name and (closed or nearest(key, by_name, 0.85)):
            yield f"{path}{key}: the task does not declare this key.{suggest(key, by_name)}"
        elif key in by_name and not by_name[key].open and isinstance(value, Mapping):
            yield from undeclared(value, by_name[key].children, closed, f"{path}{key}.")
