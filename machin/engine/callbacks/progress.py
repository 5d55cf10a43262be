"""Showing how a run is going."""

import math
import time
from collections.abc import Sequence

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn
from torch import Tensor

from machin.arguments import checked
from machin.engine.dispatcher import Callback
from machin.engine.events import State
from machin.engine.loop import numbers
from machin.log import logger

_REDRAW_SECONDS, _LINE_SECONDS = 0.2, 10.0


class ProgressCallback(Callback):
    """A bar on stderr with the latest of these `metrics` and the steps per second.

    Where stderr is no terminal, it logs a line every ten seconds instead.
    """

    every_rank = False

    @checked
    def __init__(self, metrics: Sequence[str] = ("loss",)) -> None:
        self._latest: dict[str, float | None] = dict.fromkeys(metrics)
        self._bar: Progress | None = None

    def on_fit_begin(self, state: State) -> None:
        self._start = time.monotonic(), state.step
        self._due = self._start[0] + _LINE_SECONDS
        self._remember(state)
        console = Console(stderr=True)
        total = min(state.max_steps, state.max_epochs * (state.steps_per_epoch or math.inf))
        self._total = None if math.isinf(total) else int(total)
        if console.is_terminal and state.step < total and state.epoch < state.max_epochs:
            self._bar = Progress(
                BarColumn(bar_width=None),
                TextColumn("{task.description}", markup=False),
                TimeRemainingColumn(compact=True, elapsed_when_finished=True),
                console=console,
                auto_refresh=False,
                redirect_stdout=Console().is_terminal,
            )
            self._task = self._bar.add_task("", total=self._total, completed=state.step)
            self._bar.start()
            self._show(state)

    def on_save_point(self, state: State) -> None:
        if not state.batch:
            self._remember(state)
        if time.monotonic() >= self._due or state.finishing or state.stopping:
            self._show(state)

    def on_cleanup(self, state: State) -> None:
        if self._bar is not None:
            self._bar.stop()
            self._bar = None

    def _remember(self, state: State) -> None:
        self._latest.update((k, v) for k, v in numbers(state.metrics).items() if k in self._latest)

    def _show(self, state: State) -> None:
        now = time.monotonic()
        rate = (state.step - self._start[1]) / max(now - self._start[0], 1e-9)
        if state.batch and "train_loss" in self._latest and isinstance(state.loss, Tensor):
            self._latest["train_loss"] = state.loss.item()  # an epoch can take hours
        values = [f"{k} {v:.4g}" for k, v in self._latest.items() if v is not None]
        if math.isfinite(state.max_epochs):
            position = f"epoch {state.epoch + bool(state.batch)}/{state.max_epochs}"
        else:
            position = f"{state.step:,}/{state.max_steps:,}"
        text = "  ".join([position, *values, f"{rate:,.0f} steps/s"])
        if self._bar is None:
            logger.info("%s", text)
        else:
            self._bar.update(self._task, completed=state.step, description=text, refresh=True)
        self._due = now + (_LINE_SECONDS if self._bar is None else _REDRAW_SECONDS)
