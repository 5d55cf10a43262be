"""What led to a task's training, so that it is continued only after the same."""

import hashlib
import os
import secrets
from pathlib import Path
from typing import Any

from machin.config import load_config_file, save_config
from machin.config.files import writable
from machin.config.mapping import differences
from machin.config.sources import unspelled
from machin.engine.layout import has_versions
from machin.errors import ConfigError
from machin.pipeline.environment import SetEnvironmentTask
from machin.pipeline.plan import Plan, Step

_FILE = "pipeline.yaml"
_INPUTS = "__inputs__"


def require_same(directory: Path, plan: Plan) -> None:
    """The check that needs no task to have run: of the tasks as they are written."""
    for step in plan.steps:
        if old := _stored(directory / step.name):
            old.pop(_INPUTS, None)
            _refuse(directory / step.name, differences(old, _written(step, plan)))


def update(folder: Path, last: Step, plan: Plan) -> None:
    """Before `last` trains: check what `$E` and `$P` have read so far, and record it all."""
    old = _stored(folder).get(_INPUTS)
    salt = old["salt"] if old else secrets.token_hex(16)
    steps = _leading_to(last, plan)
    variables = {name: text for step in steps for name, text in step.inputs.variables.items()}
    new = {
        "salt": salt,
        "variables": {name: _digest(text, salt) for name, text in variables.items()},
        "files": writable({name: table for s in steps for name, table in s.inputs.files.items()}),
    }
    if old:
        changed = [
            name for name in variables if old["variables"].get(name) != new["variables"][name]
        ]
        lines = [f"the environment variable {name} has another value" for name in changed]
        _refuse(folder, differences(old["files"], new["files"]) + lines)
    save_config(_written(last, plan) | {_INPUTS: new}, folder / _FILE)


def _digest(text: str, salt: str) -> str:
    """Salted and slow, because a variable may hold a password."""
    return hashlib.scrypt(os.fsencode(text), salt=salt.encode(), n=2**14, r=8, p=1, dklen=16).hex()


def _stored(folder: Path) -> dict[str, Any]:
    begun = (folder / _FILE).exists() and has_versions(folder)
    return load_config_file(folder / _FILE).data if begun else {}


def _leading_to(last: Step, plan: Plan) -> list[Step]:
    steps = plan.steps[: plan.steps.index(last) + 1]
    return [step for step in steps if not isinstance(step.task, SetEnvironmentTask)]


def _written(last: Step, plan: Plan) -> dict[str, Any]:
    tasks = {
        step.name: {"reference": step.reference}
        | {k: _meant(v, step.checked[k]) for k, v in step.table.items() if k != Step.LENGTH}
        for step in _leading_to(last, plan)
    }
    return writable({"__setting__": {"seed": plan.seed, "order": list(tasks)}, **tasks})


def _meant(written: Any, checked: Any) -> Any:
    """A value as it is written, but in its declared type, so that "64" and 64 are the same."""
    if isinstance(written, dict):
        return {key: _meant(item, checked[key]) for key, item in written.items()}
    if isinstance(written, list):
        return list(map(_meant, written, checked))
    is_plain = isinstance(checked, int | float | str) and "$" not in str(written)
    return checked if is_plain else unspelled(written)


def _refuse(folder: Path, lines: list[str]) -> None:
    if lines:
        raise ConfigError(
            f"{folder} was trained with another pipeline:\n  " + "\n  ".join(lines) + "\n"
            "Use another --out, or leave these as they were. If they do not bear on training, "
            f"delete {folder / _FILE}."
        )
