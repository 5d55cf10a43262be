"""On which line each value of a JSON or TOML text stands, which neither parser tells.

This runs before the parser, so that the limits hold for that too. It passes over mistakes of
syntax and leaves them to the parser, which alone decides what the values are.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from machin.config.document import Fault, Keys, check_commas, check_limits

_STRINGS = (
    r'"""(?:[^"\\]|\\[\s\S]|"(?!""))*+"{0,5}',
    r"'''(?:[^']|'(?!''))*+'{0,5}",
    r'"(?:[^"\\\n]|\\.)*+"?',
    r"'[^'\n]*+'?",
)
_TIME = r"(?:\d{4}-\d\d-\d\d[Tt ])?\d\d:\d\d:\d\d[\w.:+-]*"
_TOKEN = re.compile(
    "|".join((*_STRINGS, _TIME, r"#.*", r"[\n\[\]{},:=]", r"""[^\s\[\]{},:="'#]+"""))
)


@dataclass
class _Open:
    """A list or a mapping whose end has not come yet."""

    keys: Keys
    line: int = 1
    start: int = 0
    is_list: bool = False
    only_numbers: bool = True
    length: int = 0
    name: list[str] = field(default_factory=list)  # the parts of the key that is being read
    awaits_value: bool = False
    seen: set[Keys] = field(default_factory=set)

    def next_keys(self, line: int) -> Keys:
        self.length += 1
        if self.is_list:
            return (*self.keys, str(self.length - 1))
        keys, self.name, self.awaits_value = (*self.keys, *self.name), [], False
        if keys in self.seen:
            raise Fault(line, f"the key {'.'.join(keys[len(self.keys) :])} is repeated")
        self.seen.add(keys)
        return keys


def _parts(token: str) -> list[str]:
    if token[0] not in "\"'":
        return [part for part in token.split(".") if part]
    try:
        return [json.loads(token)]
    except ValueError:  # TOML's literal strings, and the escapes that JSON lacks
        return [token[1:-1]]


def _table(name: list[str], repeats: bool, lengths: dict[Keys, int]) -> Keys:
    """The keys of a TOML header. A part that names an array of tables means its last one."""
    keys: Keys = ()
    for position, part in enumerate(name, 1):
        keys = (*keys, part)
        if repeats and position == len(name):
            lengths[keys] = lengths.get(keys, 0) + 1
        if keys in lengths:
            keys = (*keys, str(lengths[keys] - 1))
    return keys


def places(text: str, toml: bool) -> Iterator[tuple[Keys, int, str | None]]:
    """For each value its keys, its line and, if it is a scalar, its text."""
    stack, line, count, brackets = [_Open((), awaits_value=not toml)], 1, 0, 0
    lengths: dict[Keys, int] = {}
    for match in _TOKEN.finditer(text):
        token, inside = match[0], stack[-1]
        outermost = len(stack) == 1
        if token == "\n" and outermost and toml:
            inside.name, inside.awaits_value, brackets = [], False, 0
        elif token[0] in "\n#,":
            pass
        elif token in "]}" and not outermost:
            if stack.pop().is_list and inside.only_numbers:
                check_commas(inside.line, text[inside.start : match.start()])
        elif token in "]}":
            if brackets:
                check_limits(line, len(inside.name), count := count + 1)
                stack[0] = _Open(_table(inside.name, brackets > 1, lengths))
                yield stack[0].keys, line, None
            brackets = 0
        elif token in ":=":
            inside.awaits_value = bool(inside.name)
        elif inside.is_list or inside.awaits_value:
            keys = inside.next_keys(line)
            check_limits(line, len(keys), count := count + 1)
            inside.only_numbers &= token[0] not in "\"'[{"
            yield keys, line, None if token in "[{" else token
            if token in "[{":
                stack.append(_Open(keys, line, match.end(), token == "["))
        elif token == "[":
            brackets += 1
        else:
            inside.name += _parts(token)
            check_limits(line, len(inside.name) if toml else 0, count)
        line += token.count("\n")
