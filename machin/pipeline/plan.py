"""Reading a pipeline file, and checking all of it before anything runs."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from machin.arguments import Seed, refuse_unknown, validate
from machin.config import load_config_file
from machin.config.references import construct
from machin.errors import ConfigError, located, nearest, suggest
from machin.log import logger
from machin.pipeline import definitions, values
from machin.pipeline.environment import SetEnvironmentTask
from machin.pipeline.storage import Storage
from machin.pipeline.task import Definition, Task
from machin.pipeline.values import Scope

_ENTRY = {"reference": str, "profile": str, "execute": bool, "include": bool, "path": str}
_SETTINGS: dict[str, dict[str, Any]] = {
    "storage": {"reference": Any, "path": str},
    "log": {"level": str | int, "stdout": bool, "file": str},
}


@dataclass(eq=False)
class Step:
    name: str  # unique, and fit to be a directory's
    where: str  # the file and the task, for messages
    reference: str
    task: Task
    table: dict[str, Any]  # as written
    scope: Scope
    require: list[str]
    provide: list[str]
    remove: list[str]

    def resolved(self, scope: Scope) -> dict[str, Any]:
        declared = self.task.define()
        table = values.resolve(definitions.with_defaults(self.table, declared), scope)
        table = definitions.with_defaults(table, declared)  # again, for tables that $P has read
        definitions.check_types(table, declared)
        return table


@dataclass
class Plan:
    steps: list[Step]
    seed: int
    storage: type[Storage]
    storage_path: str | None
    log: dict[str, Any]


def make_task(reference: str, scope: Scope) -> Task:
    with located("reference: "):
        found = values.parse(reference, replace(scope, checking=True), is_reference=True)
        cls, arguments = (found.func, found.args) if isinstance(found, partial) else (found, ())
        if not (isinstance(cls, type) and issubclass(cls, Task)):
            raise ConfigError(f"{reference!r} does not name a subclass of machin.pipeline.Task.")
        if cls.invoke is Task.invoke:
            raise ConfigError(f"{cls.__name__} does not define invoke.")
    task = construct(cls, arguments, {}, "reference")
    if not all(isinstance(item, Definition) for item in task.define()):
        raise ConfigError(f"{cls.__name__}.define must return a list of value(...).")
    return task


def read_plan(file: Path, scope: Scope) -> Plan:
    document = load_config_file(file).data
    with located(f"{file}, "):
        entries = _entries(document)
        if not entries:
            raise ConfigError("__meta__: the file lists no task. Add a [[__meta__]] entry.")
        plan = _settings(document.get("__setting__", {}), scope)
    holders: dict[str, str | None] = {}  # each key so far, and the task that removed it if one did
    promised: frozenset[str] | None = frozenset()
    for number, entry in enumerate(entries, 1):
        label = entry.get("profile") or _class_name(entry.get("reference"))
        where = f"{file}, task {number}" + (f" ({label})" if label else "")
        with located(f"{where}, "):
            if not (fields := _checked(entry, _ENTRY, "")).get("execute", True):
                continue
            step = _step(fields, where, document, scope, plan.steps)
            profile = step.resolved(replace(step.scope, checking=True, promised=promised))
            step.task._check(profile)
            _follow_keys(step, holders)
        shipped = type(step.task).__module__.startswith("machin.")
        for message in definitions.undeclared(profile, step.task.define(), shipped):
            logger.warning("%s, %s", where, message)
        if promised is not None:  # a task of the user's own may set any variable
            sets = step.table if isinstance(step.task, SetEnvironmentTask) else ()
            promised = promised.union(sets) if shipped else None
        plan.steps.append(step)
    return plan


def _entries(document: Mapping[str, Any]) -> list[dict[str, Any]]:
    entries = document.get("__meta__", [])
    if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise ConfigError("__meta__: write each task as [[__meta__]], with two brackets.")
    return entries


def _class_name(reference: Any) -> str:
    return re.split(r"[:$]", str(reference or ""))[0].rpartition(".")[2]


def _checked(table: Any, types: Mapping[str, Any], path: str) -> dict[str, Any]:
    table = validate(path.rstrip("."), table, dict[str, Any])
    refuse_unknown(path, table, types, "key")
    return {key: validate(f"{path}{key}", value, types[key]) for key, value in table.items()}


def _settings(table: Any, scope: Scope) -> Plan:
    table = values.resolve(table, scope, "__setting__")
    table = _checked(table, {"seed": Seed, **dict.fromkeys(_SETTINGS, Any)}, "__setting__.")
    storage, log = (
        _checked(table.get(k, {}), v, f"__setting__.{k}.") for k, v in _SETTINGS.items()
    )
    cls = storage.get("reference", Storage)
    if not (isinstance(cls, type) and issubclass(cls, Storage)):
        raise ConfigError("__setting__.storage.reference: expected a subclass of Storage.")
    return Plan([], table.get("seed", 0), cls, storage.get("path"), log)


def _step(
    entry: dict[str, Any], where: str, document: dict[str, Any], scope: Scope, before: list[Step]
) -> Step:
    if "reference" not in entry:
        raise ConfigError("reference: the entry names no task.")
    task = make_task(entry["reference"], scope)
    scope, table = _profile(entry, document, scope)
    name = re.sub(r"[^\w-]", "_", entry.get("profile") or type(task).__name__)
    while name.casefold() in ("storage", *(step.name.casefold() for step in before)):
        name += "+"
    keys = [
        validate(f"{type(task).__name__}.{method}()", getattr(task, method)() or [], list[str])
        for method in ("require", "provide", "remove")
    ]
    return Step(name, where, entry["reference"], task, table, scope, *keys)


def _profile(
    entry: dict[str, Any], document: dict[str, Any], scope: Scope
) -> tuple[Scope, dict[str, Any]]:
    name = entry.get("profile", "")
    if entry.get("path") and "include" not in entry:
        raise ConfigError("path: it has no effect without include = true.")
    while entry.get("include"):
        if not entry.get("path"):
            raise ConfigError("path: include = true needs the file to read.")
        with located("path: "):
            scope, document = scope.enter(entry["path"])
            entry = next((e for e in _entries(document) if e.get("profile") == name), {})
            entry = _checked(entry, _ENTRY, "")
        tables = [key for key, value in document.items() if isinstance(value, dict)]
        if not (entry or "__meta__" in document or nearest(name, tables, 0.7)):
            return scope, {k: v for k, v in document.items() if not re.fullmatch(r"__.+__", k)}
    if name and not isinstance(document.get(name), dict):
        tables = [k for k, v in document.items() if isinstance(v, dict) and not k.startswith("__")]
        raise ConfigError(
            f"profile: {scope.files[-1]} has no table [{name}].{suggest(name, tables)}"
        )
    return scope, document[name] if name else {}


def _follow_keys(step: Step, holders: dict[str, str | None]) -> None:
    for key in step.require:
        if key not in holders:
            raise ConfigError(
                f"shared[{key!r}]: it is required, but no earlier task that runs provides it."
                f"{suggest(key, holders)}"
            )
        if holders[key] is not None:
            raise ConfigError(f"shared[{key!r}]: it is required, but {holders[key]} removes it.")
    holders.update({key: step.name for key in step.remove if key in holders})
    holders.update(dict.fromkeys(key for key in step.provide if key not in step.remove))
