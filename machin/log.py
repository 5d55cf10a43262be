"""The `machin` logger."""

import logging
import os
import sys
import textwrap
import unicodedata


class _UntilConfigured(logging.Handler):
    """Prints to stderr unless the program has set up logging, so no line shows twice."""

    def emit(self, record: logging.LogRecord) -> None:
        if logging.getLogger().handlers or len(logger.handlers) > 1:
            return
        level = f"{record.levelname.lower()}: " if record.levelno > logging.INFO else ""
        # sys.stderr is looked up for each line because a progress display replaces it.
        print(fitted(f"machin: {level}{self.format(record)}"), file=sys.stderr)


def fitted(line: str) -> str:
    """A terminal would break a long line inside a word. A file or a pipe gets it whole."""
    try:
        width = os.get_terminal_size(sys.stderr.fileno()).columns
    except (OSError, ValueError, AttributeError):  # no terminal
        return line
    if "\n" in line or not 0 < width < len(line):
        return line
    return textwrap.fill(
        line, width, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False
    )


logger = logging.getLogger("machin")
logger.addHandler(_UntilConfigured())
if logger.level == logging.NOTSET:
    logger.setLevel(logging.INFO)


def printable(text: str) -> str:
    """A user's name with its control characters, such as a newline or an escape, spelt out."""
    return "".join(
        repr(c)[1:-1] if unicodedata.category(c) in ("Cc", "Cs", "Zl", "Zp") else c for c in text
    )
