"""From a name in a config to the class that it means, and back."""

import inspect
import pkgutil
import sys
from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import Any

from machin.arguments import refuse_unknown
from machin.errors import ConfigError, suggest


def dotted_path(cls: type) -> str:
    """The shortest import path of a class: `torch.optim.Adam`, not its defining module's."""
    parts = cls.__module__.split(".")
    for length in range(1, len(parts)):
        package = ".".join(parts[:length])
        if vars(sys.modules.get(package, sys)).get(cls.__qualname__) is cls:
            return f"{package}.{cls.__qualname__}"
    return f"{cls.__module__}.{cls.__qualname__}"


def classes_in(module: ModuleType, kind: type) -> dict[str, type]:
    """The public subclasses of `kind` in a module, by name."""
    return {
        name: value
        for name, value in vars(module).items()
        if _is_kind(value, kind) and value is not kind and not name.startswith("_")
    }


def caller_classes(kind: type) -> dict[str, type]:
    """The subclasses of `kind` among the globals of the calling code. The nearest caller wins."""
    found: dict[str, type] = {}
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_globals.get("__name__", "").partition(".")[0] != "machin":
            names = list(frame.f_globals.items())
            found = {name: value for name, value in names if _is_kind(value, kind)} | found
        frame = frame.f_back
    return found


def import_object(path: str, where: str) -> Any:
    """Whatever a dotted path names."""
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError) as error:
        raise ConfigError(f"{where}: cannot import {path} ({error}).") from error


def resolve(reference: Any, kind: type, where: str, named: Mapping[str, type] | None = None) -> Any:
    """The subclass of `kind` that a class, a dotted path or one of `named` refers to.

    A dotted path is imported. Nothing is called.
    """
    found = reference
    if isinstance(reference, str) and ("." in reference or ":" in reference):
        found = import_object(reference, where)
    elif isinstance(reference, str):
        named = named or {}
        by_lower = {name.lower(): cls for name, cls in named.items()}
        found = named.get(reference, by_lower.get(reference.lower()))
        if found is None:
            raise ConfigError(f"{where}: unknown name {reference}.{suggest(reference, named)}")
    if not _is_kind(found, kind):
        shown = reference if isinstance(reference, str | type) else f"a {type(found).__name__}"
        raise ConfigError(f"{where}: {shown} is not a subclass of {kind.__name__}.")
    return found


def construct(target: Any, args: Sequence[Any], kwargs: Mapping[str, Any], where: str) -> Any:
    """Call a class or a function with a config's arguments, once they are known to fit."""
    if not callable(target):
        raise ConfigError(f"{where}: a {type(target).__name__} cannot be called.")
    name = getattr(target, "__name__", type(target).__name__)
    try:
        signature = inspect.signature(target)
    except ValueError:  # some built-ins have none
        return target(*args, **kwargs)
    if not any(p.kind is p.VAR_KEYWORD for p in signature.parameters.values()):
        refuse_unknown(f"{where}, ", kwargs, signature.parameters, f"keyword of {name}")
    try:
        signature.bind(*args, **kwargs)
    except TypeError as error:
        raise ConfigError(f"{where}: {name}: {error}.") from None
    return target(*args, **kwargs)


def _is_kind(value: Any, kind: type) -> bool:
    # type(value), because isinstance would wake lazy proxies among a caller's globals.
    return issubclass(type(value), type) and issubclass(value, kind)
