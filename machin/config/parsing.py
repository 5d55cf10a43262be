"""From a text in one of the three formats to its values, or to the cause of its mistake."""

import datetime
import json
import re
import tomllib
import unicodedata
from collections.abc import Iterator
from typing import Any

import yaml

from machin.config import outline, yaml_dialect
from machin.config.document import Fault, Keys, Source
from machin.config.scalars import WITH_COMMA, comma_advice

_QUOTED = re.compile(r""""(?:[^"\\]|\\.)*+"?|'[^']*+'""")
_UNSEEN = re.compile("[\xa0\u2000-\u200d\u202f\u3000\ufeff\u2018\u2019\u201c\u201d\u2212\uff1a]")


def parse(text: str, kind: str, file: str) -> tuple[Any, dict[Keys, Source]]:
    """The values of a `yaml`, `json` or `toml` text, and their sources. Or a `Fault`."""
    try:
        if kind == "yaml":
            values, places = yaml_dialect.load(text)
        else:
            places = list(outline.places(text, kind == "toml"))
            values = _toml(text, places) if kind == "toml" else _json(text)
    except yaml.MarkedYAMLError as error:
        marks = [mark.line + 1 for mark in (error.problem_mark, error.context_mark) if mark]
        opened = f" ({error.context}, from line {marks[-1]})" if marks[0] != marks[-1] else ""
        raise _explained(text, kind, f"{error.problem}{opened}", *marks) from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise Fault(line, f"it holds the control character U+{error.character:04X}") from None
    except json.JSONDecodeError as error:
        # Python 3.13 and later point at such a comma, and earlier versions at the bracket.
        comma = len(text[: error.pos].rstrip()) - 1 if text[error.pos :][:1] != "," else error.pos
        if re.match(r",\s*[]}]", text[comma:]):
            line = text.count("\n", 0, comma) + 1
            raise Fault(line, "JSON allows no comma after the last item") from None
        raise _explained(text, kind, error.msg.removesuffix(" at"), error.lineno) from None
    except tomllib.TOMLDecodeError as error:
        problem, _, place = str(error).rpartition(" (at ")
        found = re.match(r"line (\d+)", place)
        raise _explained(text, kind, problem, int(found[1]) if found else None) from None
    except ValueError as error:  # an integer of thousands of digits
        raise Fault(None, str(error)) from None
    leaves = dict(_leaves(values, ()))
    sources = {}
    for keys, line, typed in places:
        spelled = (typed, leaves[keys]) if keys in leaves else ()
        sources[keys] = Source(file, line, *spelled)
    return values, sources


def _json(text: str) -> Any:
    return json.loads(text) if text.strip() else None


def _toml(text: str, places: list[tuple[Keys, int, str | None]]) -> Any:
    """Of the three formats only TOML has dates. They stay text, as in the other two."""
    typed = {keys: token for keys, _, token in places}

    def undated(value: Any, keys: Keys) -> Any:
        if isinstance(value, dict):
            return {key: undated(item, (*keys, key)) for key, item in value.items()}
        if isinstance(value, list):
            return [undated(item, (*keys, str(i))) for i, item in enumerate(value)]
        is_date = isinstance(value, datetime.date | datetime.time)
        return typed.get(keys, str(value)) if is_date else value

    return undated(tomllib.loads(text), ())


def _leaves(value: Any, keys: Keys) -> Iterator[tuple[Keys, Any]]:
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _leaves(item, (*keys, str(key)))
    elif isinstance(value, int | float):
        yield keys, value


def _explained(text: str, kind: str, problem: str, line: int | None, *others: int) -> Fault:
    """A parser says what it expected. This looks on the line for what was typed instead."""
    lines = text.rstrip().split("\n")
    line = min(line or len(lines), len(lines))
    # YAML takes a line with a no-break space for the start of a text, and fails on the next.
    for number in (line, *others, *([line - 1] if kind == "yaml" and line > 1 else [])):
        if found := _UNSEEN.search(_QUOTED.sub("", lines[min(number, len(lines)) - 1])):
            name = unicodedata.name(found[0]).lower()
            return Fault(number, f"it holds a {name} (U+{ord(found[0]):04X}). Type the plain one")
    return Fault(line, _cause(lines[line - 1].strip()[:1000], kind, problem) or problem)


def _cause(line: str, kind: str, problem: str) -> str | None:
    bare = _QUOTED.sub('""', line)
    if line.startswith("```"):
        return "``` is Markdown's, and no part of the config. Remove it"
    if kind == "yaml" and r"'\t'" in problem:
        return "it holds a tab, where YAML allows only spaces"
    if re.search(r"escape|hex value|Unescaped", problem):
        return "a backslash in double quotes starts an escape. In a path, write / or \\\\"
    if "another document" in problem:
        return "--- starts a second document, and a config is one"
    if kind == "yaml":
        return None
    if re.search("twice|overwrite|Duplicate", problem):
        return f"the key {line.partition('=')[0].strip()} is repeated"
    if kind == "json" and re.search(r"//|/\*|#", bare):
        return "JSON has no comments. YAML and TOML have"
    if kind == "json" and re.search("'.*'", line) and '"' not in line:
        return "JSON needs double quotes"
    for typed in filter(WITH_COMMA.match, re.findall(r"[:=]\s*([-+0-9.,eE]*[0-9])", bare)):
        return comma_advice(typed)
    for word in _WORDS[kind].keys() & re.findall(r"\w+", bare):
        return f"{kind.upper()} has no {word}. {_WORDS[kind][word]}"
    if kind == "json" and (found := re.search(r"\b[0-9]+(_[0-9]+)+", bare)):
        return f'JSON has no _ in numbers. Write {found[0].replace("_", "")} or "{found[0]}"'
    if found := re.search(r"[:=\[,]\s*(-?(0[0-9]+|\.[0-9]+|[0-9]+\.))\s*([,\]}]|$)", bare):
        return f"{found[1]} is no number in {kind.upper()}. Write it in full, or in quotes"
    if re.search(r"[:=]\s*[^\W\d]", bare) and re.search("(Invalid|Expecting) value", problem):
        return "text needs quotes around it"
    return None


_BOOLEANS = {"True": "Write true", "False": "Write false"}
_WORDS = {
    "json": _BOOLEANS | {"None": "Write null", "inf": "Write Infinity", "nan": "Write NaN"},
    "toml": _BOOLEANS
    | dict.fromkeys(("None", "null"), 'Leave the key out, or write "null"')
    | {"Infinity": "Write inf"},
}
