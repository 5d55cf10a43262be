"""The run's `metrics.jsonl`."""

import json
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

from machin.checkpoint.storage import reporting
from machin.engine.dispatcher import Callback
from machin.engine.events import State
from machin.engine.layout import METRICS
from machin.engine.loop import numbers
from machin.errors import ConfigError
from machin.log import logger


class MetricsCallback(Callback):
    """Appends a row to `metrics.jsonl` after each epoch: `step`, and the numbers in `metrics`.

    A resumed run first drops the rows written after its checkpoint, so each stands once.
    """

    every_rank = False

    def __init__(self) -> None:
        self._file: IO[bytes] | None = None
        self._size = 0

    def on_fit_begin(self, state: State) -> None:
        if state.out is None:
            raise ConfigError("MetricsCallback writes in the run's directory, so give `out`.")
        path = state.out / METRICS
        with reporting(f"{path} cannot be written"):
            self._file = path.open("ab", buffering=0)
            if not self._size and state.step:  # added to a run that began without it
                self._size = path.stat().st_size
            if path.stat().st_size < self._size:
                logger.warning("%s has lost rows. New ones are appended to the rest.", path)
                self._size = path.read_bytes().rfind(b"\n") + 1
            self._file.truncate(self._size)

    def on_epoch_end(self, state: State) -> None:
        assert self._file is not None
        # JSON has no NaN or infinity.
        row = {k: v if math.isfinite(v) else None for k, v in numbers(state.metrics).items()}
        line = json.dumps({"step": state.step, **row}).encode() + b"\n"
        with reporting(f"{self._file.name} cannot be written"):
            while line:
                written = self._file.write(line)
                self._size, line = self._size + written, line[written:]

    def on_cleanup(self, state: State) -> None:
        if self._file is not None:
            self._file.close()
            self._file = None

    def state_dict(self) -> dict[str, Any]:
        if self._file is not None:
            os.fsync(self._file.fileno())  # a checkpoint must not outlive the rows that it counts
        return {"size": self._size}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._size = state["size"]


def read_metrics(run: Path) -> list[dict[str, Any]]:
    """The complete rows of a run's file."""
    lines = (run / METRICS).read_text(encoding="utf-8").splitlines(keepends=True)
    return [json.loads(line) for line in lines if line.endswith("\n")]
