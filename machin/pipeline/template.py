"""A task's entry and table, as TOML to fill in."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from machin.config.files import writable
from machin.pipeline.plan import make_task
from machin.pipeline.task import Definition
from machin.pipeline.values import Scope

_BLANKS = {int: 0, float: 0.0, bool: False, tuple: []}


def template(reference: str) -> str:
    """Several of these, one after another, make a pipeline file."""
    task = make_task(reference, Scope((Path(),)))
    words = re.findall(r"\w+", " ".join(re.split(r":|\$[TR]", reference)[1:]))
    stem = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", type(task).__name__).lower()
    name = "_".join([*words, stem.removeprefix("simple_").removesuffix("_task")])
    lines = ["[[__meta__]]", f"reference = {_toml(reference)}", f"profile = {_toml(name)}"]
    lines.append("execute = true")
    for method in ("require", "provide", "remove"):
        if keys := getattr(task, method)():
            lines.append(f"# {method}s: {', '.join(keys)}")
    return "\n".join([*lines, *_table(_key(name), task.define(), False)]) + "\n\n"


def _table(path: str, definitions: Sequence[Definition], optional: bool) -> Iterator[str]:
    yield ""
    yield "# " * optional + f"[{path}]"
    tables = [item for item in definitions if item.is_table and not item.default]
    for item in definitions:
        if item not in tables:
            shown = _BLANKS.get(item.kind, "") if item.default is None else item.default
            yield "# " * (optional or item.optional) + f"{_key(item.name)} = {_toml(shown)}"
    for item in tables:
        yield from _table(f"{path}.{_key(item.name)}", item.children, optional or item.optional)


def _key(name: str) -> str:
    return name if re.fullmatch(r"[A-Za-z0-9_-]+", name) else _toml(name)


def _toml(value: Any) -> str:
    if isinstance(value, type):
        return _toml(f"{writable(value)}$R")
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{_key(k)} = {_toml(v)}" for k, v in value.items()) + "}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_toml, value))}]"
    return repr(value) if type(value) is float else json.dumps(writable(value), ensure_ascii=False)
