"""Numbers and truth values, as people type them."""

import re

INTEGER = re.compile(
    r"[-+]?([0-9]+(_[0-9]+)*|0x[0-9a-fA-F]+(_[0-9a-fA-F]+)*|0o[0-7]+|0b[01]+)\Z",
)
_DIGITS = "[0-9]+(_[0-9]+)*"
REAL = re.compile(
    rf"([-+]?(({_DIGITS}(\.({_DIGITS})?)?|\.{_DIGITS})([eE][-+]?[0-9]+)?|(?i:\.?inf|infinity))"
    r"|(?i:\.nan)|NaN)\Z"
)
_THOUSANDS = r"[-+]?[1-9][0-9]{0,2}(,[0-9]{3})+(\.[0-9]+)?"
_DECIMAL = r"[-+]?[0-9]+,[0-9]+([eE][-+]?[0-9]+)?"
WITH_COMMA = re.compile(rf"({_THOUSANDS}|{_DECIMAL})\Z")
TRUTH = dict.fromkeys(("yes", "y", "true", "on", "1"), True)
TRUTH |= dict.fromkeys(("no", "n", "false", "off", "0"), False)
_LONGEST = 1_000  # Python refuses to convert an integer of several thousand digits


def number(text: str) -> int | float | None:
    """What `text` spells, if it is a number. A leading zero does not make it octal."""
    text = text.strip()
    if len(text) > _LONGEST:
        return None
    if INTEGER.match(text):
        return int(text, 0 if re.search("[xob]", text) else 10)
    return float(re.sub(r"\.(?=[iInN])", "", text)) if REAL.match(text) else None


def comma_advice(text: str) -> str:
    """For a number that matches `WITH_COMMA`."""
    if not re.fullmatch(_THOUSANDS, text):
        return f"{text} has a decimal comma. Write {text.replace(',', '.')}"
    decimal = f"{text.replace(',', '.')} or " if re.fullmatch(_DECIMAL, text) else ""
    return f"{text} has a comma. Write {decimal}{text.replace(',', '')}"


def comma_in_list(items: str) -> str | None:
    """The number in `0,9, 0,99` that looks as if it had a decimal comma. `64,64` has none."""
    for line in items.splitlines():
        groups = re.split(r",\s+", line.strip().rstrip(","))
        pairs = [group for group in groups if WITH_COMMA.match(group) and group.count(",") == 1]
        for pair in pairs:
            among_others = len(groups) > 1 and (pairs == groups or re.match("[-+]?0,", pair))
            if among_others or re.search(",0[0-9]", pair):
                return pair
    return None
