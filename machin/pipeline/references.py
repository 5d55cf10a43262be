"""References in a pipeline file, in either dialect."""

import re
from collections.abc import Callable
from importlib import import_module
from typing import Any

from machin.config.references import import_object
from machin.errors import ConfigError, suggest

DOTTED = re.compile(r"[^\W\d]\w*(\.[^\W\d]\w*)+")
_FOREIGN = ("tasker.", "waterch.tasker.")


def find(path: str, load: Callable[[str, str], Any] = import_object) -> Any:
    """What a dotted path names. The paths of waterch-tasker mean the classes here."""
    path = path.strip()
    if not DOTTED.fullmatch(path):
        raise ConfigError(f"{path!r} is no import path such as package.module.Name.")
    if not path.startswith(_FOREIGN):
        return load(path, "unknown reference")
    homes = [import_module(f"machin.{name}") for name in ("supervised", "pipeline")]
    known = {name: getattr(home, name) for home in homes for name in home.__all__}
    name = path.rpartition(".")[2]
    name = "Storage" if name.endswith("Storage") else name  # one class serves for all of its kinds
    if name not in known:
        raise ConfigError(f"{path} has no counterpart in machin.{suggest(name, known)}")
    return known[name]
