"""Holding a profile to its task's definitions."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from machin.arguments import arguments_of
from machin.config import scalars
from machin.config.conforming import conform, conform_keywords
from machin.config.sources import Spelled, unspelled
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


def conformed(value: Any, definitions: Sequence[Definition] = (), path: str = "") -> Any:
    """A resolved table with each `Spelled` as its definition, or its `reference`, needs it."""
    if type(value) is list:
        return [conformed(item, (), f"{path[:-1]}[{i}].") for i, item in enumerate(value)]
    if type(value) is not dict:
        return unspelled(value)
    declared, table = {item.name: item for item in definitions}, {}
    for key, inner in value.items():
        item = declared.get(key)
        if key == "kwargs" and callable(value.get("reference")):
            table[key] = conform_keywords(inner, value["reference"], f"{path}kwargs.")
        elif item and isinstance(inner, Spelled) and _may_convert(inner, item):
            table[key] = conform(inner, item.kind, f"{path}{key}")
        else:
            table[key] = conformed(inner, item.children if item else (), f"{path}{key}.")
    return table


def _may_convert(scalar: Spelled, item: Definition) -> bool:
    """Only between text and the rest. `check_types` names any other mismatch."""
    if item.kind in (bool, list, dict, tuple):
        return False
    return item.kind is str or not isinstance(scalar.value, bool)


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
        return not issubclass(kind, int | float | list | Mapping | None)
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
            kind: Any = value.kind if isinstance(value, Pending) else type(value)
            wanted = "a table" if item.is_table else getattr(item.kind, "__name__", item.kind)
            found = {dict: "a table", type(None): "empty"}.get(kind) or kind.__name__
            raise ConfigError(f"{path}{item.name}: expected {wanted}, but it is {found}.")
        if isinstance(value, Mapping):
            check_types(value, item.children, f"{path}{item.name}.")


def left_as_text(written: Any, checked: Any, path: str = "") -> Iterator[str]:
    """The quoted numbers among `kwargs` of which nothing tells whether they are meant as text."""
    if not (isinstance(written, dict) and isinstance(checked, dict)):
        return
    for key, inner in written.items():
        yield from left_as_text(inner, checked[key], f"{path}{key}.")
    if callable(checked.get("reference")) and isinstance(written.get("kwargs"), dict):
        arguments = arguments_of(checked["reference"])
        for name, text in written["kwargs"].items():
            if not isinstance(text, str) or text != checked["kwargs"][name]:
                continue
            known = arguments.get(name)
            is_told = known and (known.annotation is not Any or isinstance(known.default, str))
            if not is_told and scalars.number(text) is not None:
                yield (
                    f'{path}kwargs.{name}: "{text}" is passed as text, because that argument has '
                    f'no annotation. Write {text} for a number, or "{text}$S" for text.'
                )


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
