"""`Evaluator`: a learner's loss and metrics over a loader."""

from collections.abc import Callable
from typing import Any

from machin.arguments import checked
from machin.engine import Events, State
from machin.supervised import feed
from machin.supervised.batches import Pair, count_samples
from machin.supervised.learner import Learner, checked_result
from machin.supervised.tally import Tally

__all__ = ["Evaluator"]


class Evaluator:
    """Runs `step`, by default the learner's `eval_step`, in evaluation mode. No generator moves."""

    @checked
    def __init__(
        self,
        learner: Learner,
        loader: Any,
        metrics: Any = None,
        *,
        step: Callable[[Pair], dict[str, Any]] | None = None,
    ) -> None:
        feed.require_loader(loader, "evaluation")
        self.learner, self.loader = learner, loader
        self._tally, self._step = Tally(metrics), step or learner.eval_step

    def run(self, state: State | None = None) -> dict[str, Any]:
        """The loss and each metric, by name. A runner passes its state, for the batches' events."""
        learner, tally, batches = self.learner, self._tally, 0
        state = State(fire=lambda event: None) if state is None else state
        tally.reset(learner._device)
        with feed.fenced(self.loader), learner._evaluating():
            for batch in self.loader:
                state.inputs, state.targets = learner._prepare(batch)
                state.fire(Events.VALID_BATCH_BEGIN)
                pair = state.inputs, state.targets
                result = checked_result(self._step(pair), learner, "eval_step")
                state.loss, state.outputs = result.get("loss"), result.get("outputs")
                tally.add(result, state.targets, count_samples(*pair), learner._sums_losses)
                state.fire(Events.VALID_BATCH_END)
                batches += 1
        if not batches:
            raise feed.no_batches(self.loader, "evaluation")
        return tally.results()
