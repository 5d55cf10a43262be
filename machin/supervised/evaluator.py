"""`Evaluator`: a learner's loss and metrics over a loader."""

from collections.abc import Callable
from typing import Any

from machin.arguments import checked
from machin.distributed import alone, world_size
from machin.distributed.collectives import exchange
from machin.engine import Events, State
from machin.supervised import feed
from machin.supervised.batches import Pair, count_samples
from machin.supervised.learner import Learner, checked_result
from machin.supervised.sharding import shard
from machin.supervised.tally import Tally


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
        self._learner, self._loader = learner, loader
        self._tally, self._step = Tally(metrics), step or learner.eval_step
        self._own_part: Any = None

    def run(self) -> dict[str, Any]:
        """The loss and each metric, by name. Other ranks take no part."""
        with alone():
            return self._run(self._loader, State(fire=lambda event: None))

    def _run_in(self, state: State) -> dict[str, Any]:
        """A runner's validation: the batches fire events, and the ranks share them."""
        if self._own_part is None:
            self._own_part = shard(self._loader) if world_size() > 1 else self._loader
        return self._run(self._own_part, state)

    def _run(self, loader: Any, state: State) -> dict[str, Any]:
        learner, tally = self._learner, self._tally
        tally.reset(learner._device)
        with feed.fenced(loader), learner._evaluating():
            for batch in loader:
                state.inputs, state.targets = learner._prepare(batch)
                state.fire(Events.VALID_BATCH_BEGIN)
                pair = state.inputs, state.targets
                result = checked_result(self._step(pair), learner, "eval_step")
                state.loss, state.outputs = result.get("loss"), result.get("outputs")
                tally.add(result, state.targets, count_samples(*pair), learner._sums_losses)
                state.fire(Events.VALID_BATCH_END)
        if not sum(exchange(tally.samples)):
            raise feed.no_batches(self._loader, "evaluation")
        return tally.results()
