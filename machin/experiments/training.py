"""One run from its command: for `machin train`, and as a job of a study."""

import math
import time
from typing import Any

from machin.engine import Callback, ProgressCallback, State
from machin.engine.callbacks.progress import position, rounded, share_done
from machin.engine.events import is_measured, numbers
from machin.engine.rows import read_metrics
from machin.errors import ConfigError
from machin.experiments.command import Command, located_in, runs_of
from machin.experiments.continuing import settings_of
from machin.experiments.processes import Link
from machin.log import logger, printable

_SEND_SECONDS = 0.2
_SHOWN = ("return", "eval_return", "train_loss", "valid_loss", "test_loss")


def mention_kept(kept: list[str]) -> None:
    """Log the second result of `settings_of`."""
    if kept:
        logger.info(
            "where the command says nothing, the run keeps its own settings (a new run's -> "
            "its own):\n  %s",
            "\n  ".join(kept),
        )


def fit(runner: Any, settings: Any) -> State:
    """Train for as long as the complete config says, and close the runner."""
    if "data" in settings:
        return runner.fit(settings.train.epochs, max_steps=settings.train.steps)
    with runner:
        limits = {} if "dataset" in settings else {"max_episodes": settings.train.episodes}
        return runner.fit(settings.train.steps, **limits)


def require_one_process(settings: Any) -> None:
    if settings.train.workers > 1:
        raise ConfigError(
            "each run of a study has one process, so it cannot have workers. Use --jobs to train "
            "several runs at a time."
        )


def train(
    link: Link, command: Command, device: str, asks_about: str | None = None
) -> dict[str, Any]:
    """Train or continue a run. Returns the last value of each of its metrics.

    Args:
        link: Gets the progress.
        command: It names the run's directory and its seed.
        device: Where the models live.
        asks_about: After each value of this metric, the parent is asked whether to stop.
    """
    settings, kept = settings_of(command)
    require_one_process(settings)
    _Relay(link)  # a callback that is made serves every runner of the process
    if asks_about is not None:
        _Asking(link, asks_about)
    with located_in(command.file, settings):
        runner = runs_of(settings).build_runner(settings, device)
    mention_kept(kept)
    return {name: value for row in _rows(fit(runner, settings)) for name, value in row.items()}


def _rows(state: State) -> list[dict[str, Any]]:
    assert state.out is not None
    return read_metrics(state.out, quiet=True)


class _Relay(ProgressCallback):
    """Takes the place of the run's own display."""

    def __init__(self, link: Link) -> None:
        super().__init__()
        self._link, self._next, self._values = link, 0.0, dict[str, float]()

    def on_fit_begin(self, state: State) -> None:
        self.on_save_point(state)

    def on_save_point(self, state: State) -> None:
        if is_measured(state):
            self._values |= numbers(state.metrics)
        if (now := time.monotonic()) >= self._next:
            self._next, values = now + _SEND_SECONDS, self._values
            facts = [f"{printable(k)} {rounded(values[k])}" for k in _SHOWN if k in values]
            self._link.send("progress", share_done(state), "  ".join(position(state) + facts))


class _Asking(Callback):
    """Tells the parent each value of a metric with its number, and stops the run if told to."""

    def __init__(self, link: Link, metric: str) -> None:
        self._link, self._metric, self._count = link, metric, -1

    def on_save_point(self, state: State) -> None:
        if not is_measured(state) or self._metric not in state.metrics or state.finishing:
            return
        if self._count < 0:  # the run may have been resumed
            earlier = [row for row in _rows(state) if row["step"] < state.step]
            self._count = sum(self._metric in row for row in earlier)
        value = numbers(state.metrics).get(self._metric, math.nan)
        if self._link.ask((self._count, value, share_done(state))):
            state.stop()
        self._count += 1
