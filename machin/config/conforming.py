"""Giving a config's values the types that their receiver declares.

A file cannot say whether `2024` is a count or a directory, nor whether `"0.9"` is text. The
annotation of the argument decides that, or else the type of its default.
"""

import inspect
import os
import re
import types
import typing
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Annotated, Any, Literal

from machin.arguments import Argument, Count, arguments_of, validate
from machin.config import scalars
from machin.config.sources import Spelled, unspelled
from machin.errors import ConfigError

_NONE = type(None)
_UNDECLARED = Argument(inspect.Parameter.empty, Any, False)
COUNTS = dict.fromkeys(
    ("steps", "epochs", "episodes", "workers"), Argument(None, Count | None, False)
)
"""The keys of a run's `train` that are no keywords of its runner."""


def conform(value: Any, annotation: Any, where: str) -> Any:
    """`value` with no `Spelled` left in it, converted as far as its meaning is certain.

    Ranges are left to the receiver. Text where only a number can serve is refused.
    """
    options = list(_options(annotation))
    kinds = {typing.get_origin(option) or option for option in options}
    if kinds & {Any, object}:
        return unspelled(value)
    if type(value) in (list, tuple):
        listed = next((o for o in options if _is(o, Sequence) and not _is(o, str)), None)
        items = [item for item in typing.get_args(listed) if item is not ...] or [Any]
        if len(items) > 1 and len(items) != len(value):
            return unspelled(value)
        return type(value)(
            _item(item, items[i % len(items)], f"{where}[{i}]") for i, item in enumerate(value)
        )
    if type(value) is dict:
        table = next((option for option in options if _is(option, Mapping)), None)
        kind = (typing.get_args(table) or [Any])[-1]
        return {key: conform(item, kind, f"{where}.{key}") for key, item in value.items()}
    choices = [c for o in options if typing.get_origin(o) is Literal for c in typing.get_args(o)]
    if int in kinds and float not in kinds and not _takes_text(kinds):
        _refuse_grouping(value.text if isinstance(value, Spelled) else value, where)
    if isinstance(value, Spelled):
        value = _value_or_text(value, kinds, choices, where)
    if type(value) is str:
        value = _from_text(value, kinds, choices, where)
    if type(value) is float and value.is_integer() and int in kinds and float not in kinds:
        return int(value)
    return value


def _options(annotation: Any) -> Iterator[Any]:
    origin = typing.get_origin(annotation)
    if origin is Annotated:
        yield from _options(typing.get_args(annotation)[0])
    elif origin in (typing.Union, types.UnionType):
        for option in typing.get_args(annotation):
            yield from _options(option)
    else:
        yield annotation if isinstance(origin or annotation, type) or origin else Any


def _is(option: Any, kind: type) -> bool:
    cls = typing.get_origin(option) or option
    return isinstance(cls, type) and issubclass(cls, kind)


def _takes_text(kinds: set[Any]) -> bool:
    return str in kinds or any(_is(kind, os.PathLike) for kind in kinds)


def _refuse_grouping(text: Any, where: str) -> None:
    """Where thousands are set off by points, the count 10.000 is not ten."""
    if isinstance(text, str) and re.fullmatch(r"[1-9][0-9]{0,2}\.000", text):
        raise ConfigError(f"{where}: {text} is ambiguous. Write {text[:-4]} or {text[:-4]}000.")


def _item(value: Any, annotation: Any, where: str) -> Any:
    if value is None and {int, float} & (kinds := set(_options(annotation))) and _NONE not in kinds:
        raise ConfigError(f"{where}: it is empty, and a number is needed.")
    return conform(value, annotation, where)


def _value_or_text(scalar: Spelled, kinds: set[Any], choices: list[Any], where: str) -> Any:
    is_truth = isinstance(scalar.value, bool)
    if kinds & ({bool} if is_truth else {int, float}):
        return scalar.value
    if _takes_text(kinds) or scalar.text in choices:
        return scalar.text
    if is_truth and kinds & {int, float}:
        raise ConfigError(f"{where}: {scalar.text} is not valid. A number is needed.")
    return scalar.value


def _from_text(text: str, kinds: set[Any], choices: list[Any], where: str) -> Any:
    if any(_is(kind, os.PathLike) for kind in kinds) and re.search(r"[\x00-\x1f]", text.rstrip()):
        raise ConfigError(
            f"{where}: {text!r} holds a control character. A backslash in double quotes starts "
            "an escape, so write / or \\\\ in a path."
        )
    if _takes_text(kinds) or text in choices:
        return text
    word = text.strip().lower()
    for choice in choices:
        if isinstance(choice, str) and choice.lower() == word:
            return choice
    if kinds & {int, float} and (number := scalars.number(text)) is not None:
        return number
    if bool in kinds and word in scalars.TRUTH:
        return scalars.TRUTH[word]
    if _NONE in kinds and word in ("none", "null"):
        return None
    if kinds & {int, float} and scalars.WITH_COMMA.match(word):
        raise ConfigError(f"{where}: {scalars.comma_advice(word)}.")
    others = {kind for kind in kinds if getattr(kind, "__name__", "") != "Tensor"} - {_NONE}
    if others <= {int, float, bool, tuple, list} and others:
        plain = (kind for kind in (int, float, bool, list) if kind in others)
        validate(where, text, next(plain, list))
    return text


def _implied(default: Any) -> Any:
    """What a default says of an argument without an annotation."""
    if type(default) in (list, tuple) and len({type(item) for item in default}) == 1:
        return list[_implied(default[0])]  # type: ignore[misc]
    return type(default) if type(default) in (bool, int, float, str) else Any


def _is_usual(scalar: Spelled) -> bool:
    """Whether it is spelled as Python prints it, or as `save_config` writes it."""
    text = scalar.text.lower().replace(".0e", "e").replace(".inf", "inf")
    return text == repr(scalar.value).lower()


def _argument(value: Any, argument: Argument, where: str) -> Any:
    if argument.annotation is not Any:
        return conform(value, argument.annotation, where)
    if isinstance(argument.default, str):
        # padding="same" may take a number too, so only a spelling that it would lose is text.
        lost = isinstance(value, Spelled) and not _is_usual(value)
        return value.text if lost else unspelled(value)
    try:
        return conform(value, _implied(argument.default), where)
    except ConfigError:  # a default is no promise that other types are wrong
        return unspelled(value)


def conform_table(table: Any, arguments: Mapping[str, Argument], where: str) -> Any:
    """A mapping of keywords, each by its argument. `where` ends in a dot or a comma."""
    if not isinstance(table, Mapping):
        return unspelled(table)
    return {
        name: _argument(value, arguments.get(name, _UNDECLARED), f"{where}{name}")
        for name, value in table.items()
    }


def conform_keywords(keywords: Any, target: Any, where: str) -> Any:
    """The keywords for a class or a function, or for None if that is not known."""
    return conform_table(keywords, arguments_of(target), where)


def conform_positional(values: Any, target: Any, where: str, skip: int = 0) -> Any:
    """The arguments for a class or a function that follow its first `skip`."""
    if type(values) not in (list, tuple):
        return unspelled(values)
    skip += len(target.args) if isinstance(target, partial) else 0
    arguments = [item for item in arguments_of(target).values() if item.positional][skip:]
    arguments += [_UNDECLARED] * len(values)
    return type(values)(_argument(v, arguments[i], f"{where}[{i}]") for i, v in enumerate(values))
