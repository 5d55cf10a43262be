"""Showing how a run is going."""

import math
import os
import sys
import time
from collections.abc import Iterable, Sequence
from datetime import timedelta
from typing import Any

from rich.cells import cell_len
from rich.console import Console, RenderableType
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn
from rich.text import Text
from torch import Tensor

from machin.arguments import checked
from machin.engine.dispatcher import Callback
from machin.engine.events import State, is_measured, numbers
from machin.log import Forgiving, logger, printable

_REDRAW_SECONDS, _LINE_SECONDS = 0.2, 10.0
_GAP = "  "


class _Display(Progress):
    """A bar, and under it as many lines as `facts` need, so that none is cut off."""

    facts: Sequence[str] = ()

    def get_renderables(self) -> Iterable[RenderableType]:
        yield from super().get_renderables()
        lines: list[str] = []
        for fact in self.facts:
            if lines and cell_len(lines[-1] + _GAP + fact) <= self.console.width:
                lines[-1] += _GAP + fact
            else:
                lines.append(fact)
        yield Text("\n".join(lines), overflow="fold")


class ProgressCallback(Callback):
    """Shows a progress bar on stderr, with the latest metrics, the speed and the time left.

    Where stderr is no terminal, it logs a line every ten seconds instead.

    Args:
        metrics: The names of the entries of `state.metrics` to show. The name "*" stands for every
            metric.
    """

    every_rank = False

    @checked
    def __init__(self, metrics: Sequence[str] = ("loss",)) -> None:
        self._latest: dict[str, float | None] = dict.fromkeys(m for m in metrics if m != "*")
        self._shows_all = "*" in metrics
        self._display: _Display | None = None

    def on_fit_begin(self, state: State) -> None:
        """Start the clock and, on a terminal, the bar."""
        self._start = time.monotonic(), state.step, share_done(state)
        self._due = self._start[0] + _LINE_SECONDS
        self._remember(state)
        # What a program prints passes through this console while the bar is up, and is no markup.
        stderr: Any = Forgiving(sys.stderr, "stderr")
        console = Console(file=stderr, markup=False, emoji=False, highlight=False)
        redraws = not console.is_dumb_terminal or os.environ.get("TTY_COMPATIBLE") == "1"
        idle = share_done(state) >= 1 or state.stopping
        self._display = _Display(
            BarColumn(bar_width=None),
            TaskProgressColumn(),
            TextColumn("{task.description}", markup=False),
            console=console,
            auto_refresh=False,
            redirect_stdout=Console().is_terminal,
            disable=idle or not (console.is_terminal and redraws),  # it still estimates the time
        )
        self._task = self._display.add_task("", total=1, completed=share_done(state))  # type: ignore[arg-type]
        if not self._display.disable:
            self._show(state)
            self._display.start()

    def on_save_point(self, state: State) -> None:
        """Note the latest metrics, and redraw the bar or log a line if that is due."""
        if is_measured(state):
            self._remember(state)
        if time.monotonic() >= self._due or _ends(state):
            self._show(state)

    def on_cleanup(self, state: State) -> None:
        """Stop the bar."""
        if self._display is not None and not self._display.disable:
            self._display.stop()
        self._display = None

    def _remember(self, state: State) -> None:
        for name, value in numbers(state.metrics).items():
            if name in self._latest or (self._shows_all and name != "epoch"):
                self._latest[name] = value

    def _show(self, state: State) -> None:
        display, now = self._display, time.monotonic()
        assert display is not None
        if state.batch and "train_loss" in self._latest and isinstance(state.loss, Tensor):
            self._latest["train_loss"] = state.loss.item()  # an epoch can take hours
        facts = position(state)
        facts += [f"{printable(k)} {rounded(v)}" for k, v in self._latest.items() if v is not None]
        display.update(self._task, completed=share_done(state))
        pace = self._pace(state, now, display.tasks[0].time_remaining)
        if display.disable:
            logger.info("%s", _GAP.join(facts + pace))
        else:
            display.facts = facts
            # A constant width, or the bar would change its length with every figure.
            display.update(self._task, description=_GAP.join(pace).rjust(30), refresh=True)
        self._due = now + (_LINE_SECONDS if display.disable else _REDRAW_SECONDS)

    def _pace(self, state: State, now: float, left: float | None) -> list[str]:
        seconds, steps = now - self._start[0], state.step - self._start[1]
        if not steps:
            return []
        rate = steps / max(seconds, 1e-9)
        pace = [f"{rate:,.0f} steps/s" if rate >= 10 else f"{rate:.2g} steps/s"]
        if _ends(state):
            return [*pace, f"took {_duration(seconds)}"]
        if left is None and (gained := share_done(state) - self._start[2]) > 0:
            left = seconds * (1 - share_done(state)) / gained  # too few recent readings
        return pace if left is None else [*pace, f"{_duration(left)} left"]


def _ends(state: State) -> bool:
    return state.finishing or state.stopping or state.interrupted


def share_done(state: State) -> float:
    """Of the limit that is nearest."""
    within = min(1, state.batch / state.steps_per_epoch) if state.steps_per_epoch else 0
    epochs = (state.epoch + within) / state.max_epochs
    return min(1, max(state.step / state.max_steps, epochs, state.episode / state.max_episodes))


def position(state: State) -> list[str]:
    """Each count that has a limit, and the step where those alone could stand still for long."""
    counts = (
        ("epoch", min(state.epoch + bool(state.batch), state.max_epochs) or 1, state.max_epochs),
        ("episode", state.episode, state.max_episodes),
        ("step", state.step, state.max_steps),
    )
    facts = [f"{name} {count:,}/{limit:,}" for name, count, limit in counts if limit < math.inf]
    if math.isinf(state.max_steps) and not state.steps_per_epoch:
        facts.append(f"step {state.step:,}")
    return facts


def rounded(value: float) -> str:
    """With about four digits."""
    return f"{value:,.0f}" if 1e3 <= abs(value) < 1e9 else f"{value:.4g}"


def _duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds))).removeprefix("0:")
