"""The `machin` logger."""

import logging
import sys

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
