"""The events of a run, and the state that their handlers share."""

import math
from collections.abc import Callable, Mapping
from enum import Enum, auto
from pathlib import Path
from typing import TYPE_CHECKING, Any

from machin.engine.undo import Undo
from machin.errors import suggest


class Events(Enum):
    """The moments of a run at which callbacks are called. docs/events.md gives the order.

    On environments, a batch is one step of every environment, and an epoch ends at each multiple of
    the runner's `log_every` or `eval_every`.

    Attributes:
        FIT_BEGIN: `fit` has started or resumed the run, and has not taken a step yet.
        FIT_END: `fit` is about to return: the run has reached its limit, or was stopped or
            interrupted.
        TRAIN_EPOCH_BEGIN: An epoch begins, and `state.metrics` has been emptied.
        TRAIN_EPOCH_END: The training of an epoch is over, and its results are in `state.metrics`.
        TRAIN_BATCH_BEGIN: A batch is about to be trained on.
        TRAIN_BATCH_END: A batch is done, and `state.step` counts it.
        VALID_EPOCH_BEGIN: A validation or an evaluation begins.
        VALID_EPOCH_END: That is over, and its results are in `state.metrics`.
        VALID_BATCH_BEGIN: A validation batch, or a step of the evaluation's episodes, begins.
        VALID_BATCH_END: That batch or step is done.
        EPISODE_BEGIN: A training episode begins in the environment whose index is `state.env`.
        EPISODE_END: A training episode has ended. `state.episode_return` and `state.episode_length`
            are its totals.
        EPOCH_END: Training and validation of an epoch are over, and `state.metrics` is complete.
        SAVE_POINT: Every other event of a step is over, so the run can be saved and resumed from
            here.
        CLEANUP: `fit` is returning or raising. Release files and displays here.
    """

    FIT_BEGIN = auto()
    FIT_END = auto()
    TRAIN_EPOCH_BEGIN = auto()
    TRAIN_EPOCH_END = auto()
    TRAIN_BATCH_BEGIN = auto()
    TRAIN_BATCH_END = auto()
    VALID_EPOCH_BEGIN = auto()
    VALID_EPOCH_END = auto()
    VALID_BATCH_BEGIN = auto()
    VALID_BATCH_END = auto()
    EPISODE_BEGIN = auto()
    EPISODE_END = auto()
    EPOCH_END = auto()
    SAVE_POINT = auto()
    CLEANUP = auto()


class State(dict[str, Any]):
    """The state of a run, which callbacks read and write: a mapping whose keys are attributes too.

    docs/events.md lists every entry. Only the counters and the metrics are saved with the run.

    Args:
        values: Entries to add, or to put in place of the first values.

    Attributes:
        framework: The agent or the learner that is trained.
        out: The run's directory, or None.
        step: The steps that are done.
        epoch: The epochs that are done.
        batch: The batches that are done within this epoch.
        episode: The episodes that have ended in this process.
        metrics: This epoch's results. Numbers that a callback adds are logged.
        finishing: Whether the last batch is over.
    """

    framework: Any
    out: Path | None
    step: int
    previous_step: int
    max_steps: float
    max_epochs: float
    max_episodes: float
    epoch: int
    episode: int
    batch: int
    metrics: dict[str, Any]
    stopping: bool
    finishing: bool
    fire: Callable[[Events], None]
    handles: Callable[[Events], bool]
    undo: Undo

    def __init__(self, **values: Any) -> None:
        super().__init__(model=None, optimizer=None, loss=None, inputs=None, targets=None)
        self.update(outputs=None, framework=None, out=None, metrics={}, max_steps=0)
        self.update(step=0, previous_step=0, epoch=0, batch=0, stopping=False, finishing=False)
        self.update(max_epochs=math.inf, steps_per_epoch=None, rank=0, world_size=1)
        self.update(info=None, validate_steps=None, episode=0, max_episodes=math.inf, undo=Undo())
        self.update(values)
        self.__dict__ = self  # attributes at the speed of a plain object's

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"the state has no entry {name}.{suggest(name, self)}")

    if TYPE_CHECKING:

        def __setattr__(self, name: str, value: Any) -> None: ...

    def stop(self) -> None:
        """End the run after this step, as if it had reached its last."""
        self.stopping = True

    def crossed(self, every: int | None) -> bool:
        """Return whether the latest batch took `step` to or past a multiple of `every`.

        Use it in place of `step % every == 0`, because one batch may take several steps.

        Args:
            every: The period, in steps. With None the result is false.
        """
        return every is not None and self.step // every > self.previous_step // every


def is_measured(state: State) -> bool:
    """At a save point, whether `state.metrics` describes the weights as they are."""
    every = state.validate_steps
    return not state.batch or (every is not None and not state.step % every)


def numbers(metrics: Mapping[str, Any]) -> dict[str, Any]:
    """The entries that are one number each, as Python numbers."""
    found = {}
    for name, value in metrics.items():
        if hasattr(value, "item") and all(size == 1 for size in value.shape):
            value = value.item()
        if isinstance(value, int | float):
            found[name] = value
    return found
