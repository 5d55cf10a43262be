"""The run's `metrics.jsonl`."""

import json
import math
import os
from collections.abc import Mapping
from itertools import accumulate, takewhile
from pathlib import Path
from typing import Any

from machin.engine.dispatcher import Callback
from machin.engine.events import State, numbers
from machin.engine.layout import METRICS
from machin.engine.rows import parse_row, read_lines
from machin.engine.rows import read_metrics as read_metrics
from machin.env.files import replacing, writing
from machin.errors import ConfigError
from machin.log import logger


class MetricsCallback(Callback):
    """Appends a row to `metrics.jsonl` after each epoch: `step`, and the numbers in `metrics`.

    A resumed run first drops the rows written after its checkpoint, so each stands once. Rows that
    cannot be written get one warning. They are kept, in the run's saves too, until they can be.
    """

    every_rank = False

    def __init__(self) -> None:
        self._path: Path | None = None
        self._size = 0  # of the rows that are written, as this class writes them
        self._last: str | None = None  # the last of those
        self._unwritten: list[str] = []
        self._step = 0  # no written row is later than this
        self._reached = 0  # nor any row at all than this
        self._aligned = self._warned = False

    def on_fit_begin(self, state: State) -> None:
        """Drop the rows after the run's step. Raise a ConfigError if it has no directory."""
        if state.out is None:
            raise ConfigError("MetricsCallback writes in the run's directory, so give `out`.")
        self._path, self._aligned = state.out.absolute() / METRICS, False
        self._step = self._reached = state.step
        if self._size and self._last is None and not state.batch:  # an older save lacks it
            self._last = _line(state)
        self._write()

    def on_epoch_end(self, state: State) -> None:
        """Append the epoch's row."""
        self._unwritten.append(_line(state))
        self._reached = state.step
        self._write()

    def on_cleanup(self, state: State) -> None:
        """Try once more to write the rows that could not be written."""
        if self._unwritten:
            self._write()
        self._path = None

    def _write(self, durably: bool = False) -> None:
        """Append the rows that wait, if that is possible."""
        if (path := self._path) is None:
            return
        try:
            if not (self._aligned and path.is_file() and path.stat().st_size == self._size):
                self._align(path)
            with path.open("ab") as file:
                size = file.write(_joined(self._unwritten))
                if durably:
                    file.flush()
                    os.fsync(file.fileno())
        except (OSError, ConfigError) as error:
            if not self._warned:
                cause = error.__cause__ if isinstance(error.__cause__, OSError) else error
                logger.warning(
                    "%s cannot be written (%s). The run goes on, and keeps the rows until it can.",
                    path,
                    getattr(cause, "strerror", None) or cause,
                )
            self._warned = True
            return
        if self._unwritten:
            self._size, self._last, self._unwritten = self._size + size, self._unwritten[-1], []
            self._step = self._reached

    def _align(self, path: Path) -> None:
        """Leave in the file the rows that this run has written, spelt as it wrote them."""
        lines = self._own(read_lines(path) if path.exists() else [], path)
        content = _joined(lines)
        with path.open("a+b") as file:
            file.seek(0)
            is_same = file.read(len(content)) == content
            if is_same and file.read(1):
                file.truncate(len(content))
        if not is_same:
            with replacing(path.resolve()) as draft, writing(path):
                draft.write(content)
        self._size, self._last, self._aligned = len(content), lines[-1] if lines else None, True

    def _own(self, lines: list[str], path: Path) -> list[str]:
        """The lines up to the last that this run knows it has written."""

        def is_due(line: str) -> bool:
            return (row := parse_row(line)) is None or row["step"] <= self._step

        # The size tells apart two rows of one step, which their steps cannot.
        for count, size in enumerate(accumulate(len(line.encode()) + 1 for line in lines), 1):
            last = lines[count - 1]
            if size == self._size and (last == self._last if self._last else is_due(last)):
                return lines[:count]
        kept = [line if (row := parse_row(line)) is None else json.dumps(row) for line in lines]
        if self._last in kept:
            del kept[len(kept) - kept[::-1].index(self._last) :]
        else:
            waiting = set(self._unwritten)
            kept = list(takewhile(lambda line: is_due(line) and line not in waiting, kept))
            if self._last is not None and not _has_step_of(self._last, kept):
                kept.append(self._last)
        if len(_joined([line for line in kept if parse_row(line)])) < self._size:
            logger.warning("%s has lost rows. New ones are appended to the rest.", path)
        return kept

    def state_dict(self) -> dict[str, Any]:
        """Flush the file to disk, and return where it ends and the rows that are unwritten."""
        self._write(durably=True)  # a checkpoint must not outlive the rows that it counts
        return {"size": self._size, "last": self._last, "unwritten": list(self._unwritten)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore where the file ended at the save, and the rows that were unwritten.

        Args:
            state: What `state_dict` returned.
        """
        self._size, self._last = state["size"], state.get("last")
        self._unwritten = list(state.get("unwritten", ()))


def row_of(state: State) -> dict[str, Any]:
    """The step and the metrics. JSON has no NaN or infinity, so those are None."""
    row = {k: v if math.isfinite(v) else None for k, v in numbers(state.metrics).items()}
    return {"step": state.step, **row}


def _line(state: State) -> str:
    return json.dumps(row_of(state))


def _joined(lines: list[str]) -> bytes:
    return "".join(f"{line}\n" for line in lines).encode()


def _has_step_of(line: str, lines: list[str]) -> bool:
    """Whether the last of `lines` stands for `line`, though someone has edited it."""
    row, last = parse_row(line), parse_row(lines[-1]) if lines else None
    return row is not None and last is not None and last["step"] == row["step"]
