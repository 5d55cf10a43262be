"""Metrics for TensorBoard."""

import os
import time
from pathlib import Path
from typing import Any

from machin import rng
from machin.arguments import checked
from machin.engine.dispatcher import Callback
from machin.engine.events import State
from machin.engine.loop import numbers
from machin.errors import ConfigError


class TensorboardCallback(Callback):
    """Writes each epoch's metrics to `log_dir`: by default the run's directory, else under `runs/`.

    From the start of an epoch, `state.writer` is its `SummaryWriter`.
    """

    @checked
    def __init__(self, log_dir: str | os.PathLike[str] | None = None) -> None:
        try:
            with rng.fenced():
                from torch.utils.tensorboard import SummaryWriter
        except ImportError as error:
            raise ConfigError("TensorboardCallback needs: pip install tensorboard") from error
        self.log_dir = log_dir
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

    def on_epoch_end(self, state: State) -> None:
        for name, value in numbers(state.metrics).items():
            self._writer.add_scalar(name, value, state.step)

    def on_cleanup(self, state: State) -> None:
        if self._writer is not None:
            self._writer.close()
            self._writer = None
