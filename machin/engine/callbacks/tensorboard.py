"""Metrics for TensorBoard."""

import functools
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import Tensor

from machin import rng
from machin.arguments import Count, checked
from machin.engine.dispatcher import Callback
from machin.engine.events import State, numbers
from machin.errors import needs_extra
from machin.log import logger

_EVENT_FILES = "events.out.tfevents.*"


class TensorboardCallback(Callback):
    """Logs each epoch's metrics for TensorBoard. It needs the extra `tensorboard`.

    From the start of an epoch, `state.writer` is the `SummaryWriter`. If its file cannot be
    written, it warns once and drops the rest of that `fit`.

    Args:
        log_dir: Where the event files go. None is the run's directory or, without one, a new folder
            under `runs/`.
        every: The steps between two values of `batch_loss`, which a supervised run also gets.
    """

    every_rank = False

    @checked
    def __init__(self, log_dir: str | os.PathLike[str] | None = None, *, every: Count = 50) -> None:
        with needs_extra("tensorboard", "TensorBoard"), rng.fenced():
            from torch.utils.tensorboard import SummaryWriter
        self.log_dir, self.every = log_dir, every
        self._make_writer = _forgiving(SummaryWriter)
        self._writer: Any = None

    def on_fit_begin(self, state: State) -> None:
        """Open the writer, and hide what an earlier process logged after the run's step."""
        if self.log_dir is None and state.out is None:
            self.log_dir = Path("runs") / time.strftime("%Y-%m-%d_%H-%M-%S")
        directory = str(self.log_dir or state.out)
        state.undo.keep_directory(folder := Path(directory))
        earlier = _event_files(folder)
        # purge_step hides what a killed process logged after its last checkpoint.
        state.writer = self._writer = self._make_writer(directory, purge_step=state.step + 1)
        for path in _event_files(folder) - earlier:
            if f".{os.getpid()}." in path.name:  # other runs may log there too
                state.undo.add(path.unlink)

    def on_train_epoch_begin(self, state: State) -> None:
        """Put the writer into `state.writer`, and log the epoch's number."""
        state.writer = self._writer
        self._writer.add_scalar("epoch", state.epoch, state.step + 1)

    def on_train_batch_end(self, state: State) -> None:
        """Log `batch_loss` at each multiple of `every` steps, if the loss is a tensor."""
        if isinstance(state.loss, Tensor) and state.crossed(self.every):
            self._writer.add_scalar("batch_loss", state.loss.item(), state.step)

    def on_epoch_end(self, state: State) -> None:
        """Log each number in `state.metrics`."""
        for name, value in numbers(state.metrics).items():
            self._writer.add_scalar(name, value, state.step)

    def on_cleanup(self, state: State) -> None:
        """Close the writer."""
        if self._writer is not None:
            self._writer.close()
            self._writer = None


def _event_files(folder: Path) -> set[Path]:
    return set(folder.glob(_EVENT_FILES)) if os.path.isdir(folder) else set()


@functools.cache
def _forgiving(writer: type) -> type:
    """A subclass that stops at an OSError, which a handler of the user's would otherwise get."""

    def guarded(method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def call(self: Any, *args: Any, **kwargs: Any) -> Any:
            try:
                return None if self.has_failed else method(self, *args, **kwargs)
            except OSError as error:
                self.has_failed = True
                logger.warning(
                    "TensorBoard's log in %s cannot be written (%s). The run goes on without it.",
                    self.log_dir,
                    error.strerror or error,
                )

        return call

    names = ["__init__", "flush", "close", *(n for n in dir(writer) if n.startswith("add_"))]
    members = {name: guarded(getattr(writer, name)) for name in names}
    return type(writer.__name__, (writer,), {"has_failed": False, **members})
