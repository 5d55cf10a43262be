"""What follows the monitored metric: the best epoch, early stopping and the schedulers."""

import copy
import math
from collections.abc import Mapping
from typing import Any, Literal

from torch.optim.lr_scheduler import ReduceLROnPlateau

from machin.distributed import rank
from machin.engine import Callback, State
from machin.engine.events import numbers
from machin.errors import ConfigError, nearest, suggest
from machin.frame.update.optimizers import bare_scheduler
from machin.log import logger
from machin.supervised.fitting import Fitting

Mode = Literal["max", "min"]


def parse_monitor(
    text: str, split: str, known: Mapping[str, bool | None], any_step_result: bool = False
) -> tuple[str, Mode]:
    """A metric's full name and direction.

    Args:
        text: The metric. `+name` and `-name` set the direction, and may name what only a step or
            a callback adds.
        split: The loader that a name without a prefix is measured on.
        known: For each metric that is known in advance, whether higher is better.
        any_step_result: Whether the steps name their own losses, so that none is known in advance.
            For a name that ends in "loss", lower is then better.
    """
    sign = text[:1] if text[:1] in ("+", "-") else ""
    name = text[len(sign) :]
    name = f"{split}_{name}" if f"{split}_{name}" in known else name
    if any_step_result and name not in known:
        name = name if name.startswith(("train_", "valid_", "test_")) else f"{split}_{name}"
        known = {name: False if name.endswith("loss") else None}
    likely = nearest(name, known, 0.85) or nearest(f"{split}_{name}", known, 0.9)
    if name not in known and (not sign or likely):
        raise ConfigError(f"monitor: there is no metric {name}.{suggest(likely or name, known)}")
    if not sign and known[name] is None:
        raise ConfigError(
            f"monitor: write +{text} if higher is better, or -{text} if lower is; the metric "
            "does not say."
        )
    return name, "max" if (sign == "+" if sign else known[name]) else "min"


class Monitor(Callback):
    """Of equal epochs the later is the best, as in retention. Only a better one renews patience."""

    def __init__(
        self,
        fitting: Fitting,
        metric: str,
        mode: Mode,
        loss: str,
        patience: int | None,
        every: int,
        hold: bool,
    ) -> None:
        self.metric, self.mode = metric, mode
        self._fitting, self._loss, self._patience, self._hold = fitting, loss, patience, hold
        # Where steps name their losses, a bare name was taken for one of those, and got a prefix.
        self._bare = metric.partition("_")[2] if fitting.parts.names_its_losses else metric
        self._every = 1 if metric.startswith("train_") else every
        self.best: dict[str, Any] | None = None
        self.weights: list[Any] | None = None  # of the best epoch, where no version holds them
        self._record, self._waited = -math.inf, 0
        self._measured = False

    def _plateaus(self) -> list[tuple[ReduceLROnPlateau, str]]:
        """Each such scheduler with the metric that fits its mode."""
        found = []
        for scheduler in map(bare_scheduler, self._fitting.learner.lr_schedulers):
            if isinstance(scheduler, ReduceLROnPlateau):
                if (scheduler.mode, self.mode) == ("max", "min"):
                    raise ConfigError(
                        f'ReduceLROnPlateau has mode="max", but lower is better for {self.metric}.'
                    )
                found.append(
                    (scheduler, self.metric if scheduler.mode == self.mode else self._loss)
                )
        return found

    def warn_of_test_loader(self, is_best_used: bool, instead: str) -> None:
        """For a metric that the user has not chosen: say so if the test data decide anything.

        Args:
            is_best_used: Whether the best epoch is kept, or asked for.
            instead: How to give a loader for validation.
        """
        decides = is_best_used or self._patience is not None or self._plateaus()
        if decides and self.metric.startswith("test_") and not rank():
            self._fitting.parts.saving.warn_once(
                f"the test loader chooses the best epoch, by {self.metric}, so its results flatter "
                f'the model. Give {instead} to choose by, or pass monitor="{self.metric}" if you '
                "mean that."
            )

    def on_fit_begin(self, state: State) -> None:
        self._plateaus()

    def on_valid_epoch_end(self, state: State) -> None:
        self._measured = True

    def on_epoch_end(self, state: State) -> None:
        measured = self._measured or self._loss == "train_loss"
        self._measured, metrics = False, numbers(state.metrics)
        if self.metric not in metrics and self._bare in metrics:  # a callback has added it
            state.metrics[self.metric] = metrics[self.metric] = metrics[self._bare]
        plateaus = self._plateaus()
        # The default metric may be absent, as for a step without a loss, unless something needs it.
        needed = [name for _, name in plateaus]
        needed += [self.metric] if self.metric != self._loss or self._patience else []
        for name in needed if measured and state.batch else ():
            if name not in metrics:
                raise ConfigError(
                    f"monitor: the epoch has no number {name}.{suggest(name, metrics)}"
                )
        # The end of a `fit` adds a result, which must not change how a longer run goes on.
        regular = self._fitting.complete and (state.epoch + 1) % self._every == 0
        if state.validate_steps:
            regular = state.crossed(state.validate_steps)
        if self.metric in metrics:
            self._compare(state, metrics, regular)
        if self._fitting.complete:
            self._fitting.parts.step_schedulers("epoch")
        for scheduler, name in plateaus:
            if regular and name in metrics:
                scheduler.step(metrics[name])

    def _compare(self, state: State, metrics: dict[str, Any], regular: bool) -> None:
        sign, learner = 1 if self.mode == "max" else -1, self._fitting.learner
        score = sign * metrics[self.metric]
        if score >= (-math.inf if self.best is None else sign * self.best[self.metric]):
            self.best = {"step": state.step, **metrics}
            if self._hold:
                self.weights = [copy.deepcopy(m.state_dict()) for m in learner.restorable_models]
        if not regular:
            return
        self._waited = 0 if score > self._record else self._waited + 1
        self._record = max(self._record, score)
        if self._patience is not None and self._waited >= self._patience and not state.finishing:
            logger.info(
                "stopping early: %s has not improved in %d checks.", self.metric, self._waited
            )
            state.stop()

    def state_dict(self) -> dict[str, Any]:
        patience = [self._record, self._waited]
        return {"by": [self.metric, self.mode], "best": self.best, "patience": patience}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state["by"] == [self.metric, self.mode]:
            self.best, (self._record, self._waited) = state["best"], state["patience"]
