"""The part of training that differs between the runners."""

from collections.abc import Mapping
from typing import Any, Protocol

from machin.engine.events import State


class Workload(Protocol):
    """What a runner gives the loop."""

    whole_epochs: bool
    """If true, an epoch that the end of a run cuts short is not counted, and goes on later."""
    sync_every: int
    """The most batches after which several ranks agree on whether to stop."""

    def settings(self) -> Mapping[str, Any]:
        """What must be the same on every rank."""

    def begin(self, max_steps: Any, saved: Mapping[str, Any] | None) -> None:
        """Start afresh or, given what `state_dict` returned, continue from there."""

    def next_batch(self, state: State) -> bool:
        """Fetch what the next step needs. False if the epoch turns out to be over."""

    def train_batch(self, state: State) -> bool:
        """Take one step and advance `state.step`. Returns whether that ends the epoch."""

    def end_epoch(self, state: State) -> None:
        """Put the epoch's results into `state.metrics`."""

    def state_dict(self) -> dict[str, Any]: ...
