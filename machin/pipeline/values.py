"""Typed strings, such as `3$I`. docs/pipelines.md has the grammar."""

import ast
import math
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from machin.config import Config, load_config_file, scalars
from machin.config.document import MAX_FILES
from machin.config.files import named_file, same_file
from machin.config.references import import_class
from machin.config.sources import Spelled, spelled, unspelled
from machin.errors import ConfigError, located
from machin.pipeline.references import DOTTED, find

_PLAIN: dict[str, type] = {"I": int, "F": float, "B": bool, "S": str}
_SINGLE = (*_PLAIN, "E", "R", "P", "X", "L")  # the types of one piece of text
_LETTERS = (*_SINGLE, "M", "T")


@dataclass(frozen=True)
class Pending:
    """Stands, while a file is checked, for a value that exists only once its task runs."""

    kind: type | None = None


@dataclass
class Inputs:
    """What one task's values have read from outside its table."""

    variables: dict[str, str] = field(default_factory=dict)
    files: dict[str, Any] = field(default_factory=dict)
    reads: int = 0  # of files


@dataclass(frozen=True)
class Scope:
    files: tuple[Path, ...]  # from the pipeline to the file that holds the value
    allow_eval: bool = False
    checking: bool = False  # import, but call and evaluate nothing
    promised: frozenset[str] | None = frozenset()  # variables that earlier tasks set; None: any
    secrets: set[str] = field(default_factory=set)  # the environment's values that were read
    inputs: Inputs = field(default_factory=Inputs)

    def enter(self, name: str) -> tuple["Scope", Config]:
        """Read a file that the current one names."""
        path = named_file(name, self.files[-1])
        if any(same_file(path, other) for other in self.files):
            chain = " -> ".join(map(str, (*self.files, path)))
            raise ConfigError(f"the files include each other ({chain}).")
        self.inputs.reads += 1
        if self.inputs.reads > MAX_FILES:
            raise ConfigError(f"the task reads more than {MAX_FILES} files, which is the limit.")
        return replace(self, files=(*self.files, path)), load_config_file(path)


def resolve(value: Any, scope: Scope, where: str = "") -> Any:
    """A copy of a table or a value, with each typed string replaced by what it means.

    A quoted number becomes `Spelled`, which tells it from text that was asked for with `$S`.
    """
    if isinstance(value, Mapping):
        return {k: resolve(v, scope, f"{where}.{k}" if where else str(k)) for k, v in value.items()}
    if isinstance(value, list):
        return [resolve(item, scope, f"{where}[{i}]") for i, item in enumerate(value)]
    if not isinstance(value, str):
        return value
    if scalars.number(value) is not None or scalars.WITH_COMMA.match(value):
        return Spelled(value, value)
    with located(f"{where}: "):
        return parse(value, scope, is_reference=where.rpartition(".")[2] == "reference")


def parse(text: str, scope: Scope, is_reference: bool = False) -> Any:
    """A string's value, or a ConfigError. A reference with arguments is a `partial`."""
    try:
        return _parse(text, scope, is_reference)
    except ConfigError:
        raise
    except Exception as error:  # an import, a call or an expression may raise anything
        raise ConfigError(f"{text!r} failed with {type(error).__name__}: {error}") from error


def _split(text: str, mark: str) -> list[str]:
    return re.split(rf"(?<!\\){re.escape(mark)}", text)


def _unescape(text: str) -> str:
    return re.sub(r"\\([$,])", r"\1", text)


def _parse(text: str, scope: Scope, is_reference: bool) -> Any:
    parts = _split(text, "$")
    at = next((i for i, part in enumerate(parts) if i and part in _LETTERS), None)
    if at is None:
        path, *arguments = text.split(":")
        if is_reference and DOTTED.fullmatch(path.strip()):
            return _bound(path, arguments)
        return _unescape(text)
    body, letter, rest = "$".join(parts[:at]), parts[at], parts[at + 1 :]
    if letter == "T":
        bound = _bound(body, _split("$".join(rest), ",") if any(rest) else [])
        return bound if is_reference else Pending() if scope.checking else bound()
    if letter == "M" and len(rest) in (1, 2):
        return _call(body, rest[0], "".join(rest[1:]), scope)
    if letter == "E" and len(rest) == 1 and rest[0] in _PLAIN:
        return _variable(_unescape(body), rest[0], scope)
    if letter == "M" or rest:
        forms = {"M": "arguments$M$package.function$types", "E": "NAME$E, or NAME$E$I, F, B or S"}
        raise ConfigError(
            f"{text!r} is not of the form {forms.get(letter, f'text${letter}')}. "
            "Write \\$ for a plain dollar sign."
        )
    return _single(_unescape(body), letter, scope)


def _bound(path: str, arguments: list[str]) -> Any:
    found = find(path, import_class)
    return partial(found, *map(_unescape, arguments)) if arguments else found


def _call(body: str, path: str, types: str, scope: Scope) -> Any:
    arguments = _split(body, ",") if body or types else []
    letters = [item.strip() for item in types.split(",")] if types else ["S"] * len(arguments)
    if len(letters) != len(arguments) or not set(letters).issubset(_SINGLE):
        raise ConfigError(
            f"the call of {path} has {len(arguments)} argument(s), so it needs as many of the "
            f"types {', '.join(_SINGLE)}; not {types!r}."
        )
    if not callable(function := find(path)):
        raise ConfigError(f"{path} cannot be called.")
    values = [_single(_unescape(a), t, scope) for a, t in zip(arguments, letters, strict=True)]
    return Pending() if scope.checking else function(*unspelled(values))


def _single(text: str, letter: str, scope: Scope) -> Any:
    if letter in _PLAIN:
        return _convert(text, letter, repr(text))
    if letter == "E":
        return _variable(text, "S", scope)
    if letter == "R":
        return find(text)
    if letter == "P":
        inner, table = scope.enter(text)
        scope.inputs.files[os.path.relpath(inner.files[-1], scope.files[0].parent)] = table.data
        with located(f"{inner.files[-1]}, "):
            return resolve(spelled(table), inner)
    if not scope.allow_eval:
        raise ConfigError(f"${letter} evaluates Python, which needs --allow-eval.")
    tree = ast.parse(text.strip(), mode="eval")
    if letter == "L" and not isinstance(tree.body, ast.Lambda):
        raise ConfigError(f"$L needs a lambda, not {text!r}.")
    code = compile(tree, str(scope.files[-1]), "eval")
    return Pending() if scope.checking else eval(code, {"math": math, "torch": torch})


def _convert(text: str, letter: str, shown: str) -> Any:
    try:
        if letter == "I" and (number := scalars.number(text)) is not None and number % 1 == 0:
            return int(number)
        return scalars.TRUTH[text.strip().lower()] if letter == "B" else _PLAIN[letter](text)
    except (KeyError, ValueError):
        raise ConfigError(f"{shown} cannot be read as {_PLAIN[letter].__name__}.") from None


def _variable(name: str, letter: str, scope: Scope) -> Any:
    if scope.checking and (scope.promised is None or name in scope.promised):
        return Pending(_PLAIN[letter])
    if name not in os.environ:
        raise ConfigError(f"the environment variable {name} is not set.")
    scope.secrets.add(os.environ[name])
    scope.inputs.variables[name] = os.environ[name]
    return _convert(os.environ[name], letter, f"the value of {name}")
