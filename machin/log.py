"""The `machin` logger."""

import logging
import sys
import unicodedata

__all__ = ["logger"]


class _UntilConfigured(logging.Handler):
    """Prints to stderr unless the program has set up logging, so no line shows twice."""

    def emit(self, record: logging.LogRecord) -> None:
        if logging.getLogger().handlers or len(logger.handlers) > 1:
            return
        level = f"{record.levelname.lower()}: " if record.levelno > logging.INFO else ""
        # sys.stderr is looked up for each line because a progress display replaces it.
        print(f"machin: {level}{self.format(record)}", file=sys.stderr)


logger = logging.getLogger("machin")
logger.addHandler(_UntilConfigured())
if logger.level == logging.NOTSET:
    logger.setLevel(logging.INFO)


def printable(text: str) -> str:
    """A user's name with its control characters, such as a newline or an escape, spelt out."""
    return "".join(
        repr(c)[1:-1] if unicodedata.category(c) in ("Cc", "Cs", "Zl", "Zp") else c for c in text
    )
