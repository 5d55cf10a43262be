"""Metrics for TensorBoard."""

import os
import time
from pathlib import Path
from typing import Any

from torch import Tensor

from machin import rng
from machin.arguments import Count, checked
from machin.engine.dispatcher import Callback
from machin.engine.events import State
from machin.engine.loop import numbers
from machin.errors import needs_extra


class TensorboardCallback(Callback):
    """Writes each epoch's metrics to `log_dir`: by default the run's directory, else under `runs/`.

    A supervised run also gets `batch_loss` `every` so many steps. From the start of an epoch,
    `state.writer` is the `SummaryWriter`.
    """

    every_rank = False

    @checked
    def __init__(self, log_dir: str | os.PathLike[str] | None = None, *, every: Count = 50) -> None:
        with needs_extra("tensorboard", "TensorBoard"), rng.fenced():
            from torch.utils.tensorboard import SummaryWriter
        self.log_dir, self.every = log_dir, every
        self._make_writer = SummaryWriter
        self._writer: Any = None

    def on_fit_begin(self, state: State) -> None:
        if self.log_dir is None and state.out is None:
            self.log_dir = Path("runs") / time.strftime("%Y-%m-%d_%H-%M-%S")
        # purge_step hides what a killed process logged after its last checkpoint.
        directory = str(self.log_dir or state.out)
        state.writer = self._writer = self._make_writer(directory, purge_step=state.step + 1)

    def on_train_epoch_begin(self, state: State) -> None:
        state.writer = self._writer
        self._writer.add_scalar("epoch", state.epoch, state.step + 1)

    def on_train_batch_end(self, state: State) -> None:
        if isinstance(state.loss, Tensor) and state.crossed(self.every):
            self._writer.add_scalar("batch_loss", state.loss.item(), state.step)

    def on_epoch_end(self, state: State) -> None:
        for name, value in numbers(state.metrics).items():
            self._writer.add_scalar(name, value, state.step)

    def on_cleanup(self, state: State) -> None:
        if self._writer is not None:
            self._writer.close()
            self._writer = None
