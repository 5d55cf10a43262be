"""The training loop."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from machin import rng
from machin.checkpoint.tree import has_state
from machin.checkpoint.whole import refuse_older_sharded_model
from machin.distributed import rank, world_size
from machin.distributed.collectives import broadcast
from machin.engine import ranks, signals
from machin.engine.determinism import deterministic_kernels
from machin.engine.directory import holding, take_over
from machin.engine.dispatcher import Callback, EventDispatcher, plan_handlers, serving
from machin.engine.events import Events, State, is_measured, numbers
from machin.engine.mirror import mirror_of
from machin.engine.resuming import LIMITS, resume_run, save_run, warn_of_going_back
from machin.engine.workload import Workload
from machin.errors import BoundaryError, ConfigError, TrainingError
from machin.frame import TorchFramework
from machin.internals import internals
from machin.log import logger


class Engine:
    def __init__(
        self,
        framework: TorchFramework,
        workload: Workload,
        out: Path | None,
        callbacks: Sequence[Callback],
        defaults: Sequence[Callback] = (),
        initialize: Callable[[], object] | None = None,
        deterministic: bool = False,
        *,
        share_frozen: bool = False,
        monitor: tuple[str, str] | None = None,
        validate: Callable[[State], None] | None = None,
    ) -> None:
        """Each of `defaults` serves unless another callback of its class does.

        `initialize` is called before a new run begins, and not when one is resumed. With
        `deterministic`, each `fit` uses only PyTorch's deterministic kernels. The saves get
        `share_frozen`, and record `monitor`: a metric, and "max" or "min". With `validate`, that is
        called every `state.validate_steps` steps and at the end, and epochs go on across it.
        """
        if share_frozen and out is None:
            raise ConfigError("share_frozen has no use without out.")
        self._share_frozen, self._monitor, self._validate = share_frozen, monitor, validate
        for callback in (*callbacks, *defaults):
            EventDispatcher().unsubscribe(callback)
        self.framework, self.workload = framework, workload
        self._callbacks, self._defaults = list(callbacks), list(defaults)
        self.state = State(framework=framework, out=out, fire=self.fire, save=self.save)
        self.state.handles = self.handles
        self.state.update(interrupted=False, saved_step=None, rank=rank(), world_size=world_size())
        self._agreement: ranks.Agreement | None = None
        self._handlers: dict[Events, list[Any]] = {event: [] for event in Events}
        self._stateful: dict[str, Any] = {}
        self._initialize, self._begun = initialize, False
        self._deterministic = deterministic

    def add(self, callback: Callback) -> None:
        """Make a callback this engine's own, from the next `fit`."""
        EventDispatcher().unsubscribe(callback)
        self._callbacks.append(callback)

    def handles(self, event: Events) -> bool:
        """Whether anything would be called for this event."""
        return bool(self._handlers[event])

    def periods(self) -> list[int]:
        """The `every` of each callback that has one. The library's own act at those steps alone."""
        callbacks = serving(self._callbacks + self._defaults)
        return [every for callback in callbacks if (every := getattr(callback, "every", None))]

    def fire(self, event: Events) -> None:
        for handler in self._handlers[event]:
            handler(self.state)

    def fit(
        self,
        max_steps: float = math.inf,
        max_epochs: float = math.inf,
        max_episodes: float = math.inf,
    ) -> None:
        limits = dict(zip(LIMITS, (max_steps, max_epochs, max_episodes), strict=True))
        state = self.state
        chosen = serving(self._callbacks)
        defaults = [d for d in self._defaults if not any(isinstance(c, type(d)) for c in chosen)]
        plan = plan_handlers(self._callbacks + defaults)
        self._handlers = {
            event: [handler.run for handler in plan[event] if handler.every_rank or not state.rank]
            for event in Events
        }
        present = serving(self._callbacks + defaults)
        self._stateful = _by_name([c for c in present if c.every_rank or not state.rank])
        for name in internals(self.framework).models if state.out is not None else ():
            refuse_older_sharded_model(
                getattr(self.framework, name, None), name
            )  # not after an epoch
        with ExitStack() as stack:
            if self._deterministic:
                stack.enter_context(deterministic_kernels())
            out = None if state.rank else state.out
            if (mirror := mirror_of(out)) and not self._begun:
                mirror.fetch(everything=True)
            state.undo = stack.enter_context(holding(out))
            if state.world_size > 1 and not self._begun:
                lengths = {name.removeprefix("max_"): limit for name, limit in limits.items()}
                own = {**self.workload.settings(), **lengths, "deterministic": self._deterministic}
                ranks.require_one_config(self.framework, self._stateful, own)
                ranks.require_one_directory(state.out)
            saving = internals(self.framework).saving
            origin, goes_on = saving.origin, self._begun
            stack.callback(setattr, saving, "origin", None)
            if not self._begun:
                # A workload reports the settings that its run keeps, in a runner's own terms.
                with saving.passing(hyperparameters="saved"):
                    self._begin(max_steps)
            if origin is not None and out is not None:
                warn_of_going_back(origin, out, state.step, goes_on)
            if out is not None:
                take_over(out, self._begun, state.undo)
            self._begun = True
            # A run that a callback stopped goes on only if it is given more than it had.
            state.stopping &= all(limit <= state[name] for name, limit in limits.items())
            state.update(limits, finishing=False, interrupted=False)
            self._agreement = ranks.Agreement(state) if state.world_size > 1 else None
            stack.enter_context(signals.deferred(self._interrupt))
            stack.enter_context(_followed_by(self.framework.wait_for_save))
            for handler in reversed(self._handlers[Events.CLEANUP]):
                stack.enter_context(_followed_by(partial(handler, state)))
            self.fire(Events.FIT_BEGIN)
            first_step = state.step
            try:
                self._loop()
            except BaseException as error:
                # Half a step may have been taken, so another `fit` returns to the last version.
                self._begun = state.saved_step is None
                if state.step > first_step and not isinstance(error, ConfigError):
                    state.undo.forget()  # it failed, and was not refused
                if not isinstance(error, TrainingError):
                    raise
                kept = "" if state.saved_step is None else f" Version {state.saved_step} is intact."
                kind = BoundaryError if isinstance(error, BoundaryError) else TrainingError
                raise kind(f"training stopped at step {state.step}: {error}{kept}") from error
            state.undo.forget()
            self.framework.wait_for_save()
            self.fire(Events.FIT_END)
            if state.interrupted and self._agreement and not self._agreement.signalled:
                raise TrainingError(f"another rank was interrupted at step {state.step}.")

    def _interrupt(self) -> None:
        if self._agreement is None:
            self.state.interrupted = True
        else:
            self._agreement.signalled = True

    def _loop(self) -> None:
        state, workload, agreement = self.state, self.workload, self._agreement
        every = state.validate_steps
        # Looked up once: hashing an Enum member costs as much as a handler.
        begin, end, save_point = (
            self._handlers[event]
            for event in (Events.TRAIN_BATCH_BEGIN, Events.TRAIN_BATCH_END, Events.SAVE_POINT)
        )
        while not _spent(state) and state.epoch < state.max_epochs:
            if agreement:
                agreement.settle(False)
            if state.stopping or state.interrupted:
                break
            if not state.batch:
                state.metrics = {}
                self.fire(Events.TRAIN_EPOCH_BEGIN)
            if workload.next_batch(state):
                if every and state.batch and is_measured(state):
                    state.metrics = {}
                for handler in begin:
                    handler(state)
                state.previous_step = state.step
                epoch_over = workload.train_batch(state)
                state.batch += 1
                for handler in end:
                    handler(state)
            else:
                state.previous_step, epoch_over = state.step, True
            if agreement:
                agreement.settle(epoch_over or state.batch % workload.sync_every == 0)
            last_epoch = epoch_over and state.epoch + 1 >= state.max_epochs
            state.finishing = state.stopping or _spent(state) or last_epoch
            if epoch_over or state.finishing:
                workload.end_epoch(state)
                self._report(ends_epoch=True)
                state.epoch += epoch_over or not workload.whole_epochs
                state.batch = 0
            elif every and state.crossed(every):
                workload.end_epoch(state)  # its results so far
                self._report(ends_epoch=False)
            for handler in save_point:
                handler(state)
                if agreement:  # or one rank's wish would have it save alone
                    agreement.settle(False)

    def _report(self, ends_epoch: bool) -> None:
        """Complete `state.metrics`, and hand them to the callbacks."""
        state, agreement = self.state, self._agreement
        if ends_epoch:
            self.fire(Events.TRAIN_EPOCH_END)
        if self._validate and (state.crossed(state.validate_steps) or state.finishing):
            self._validate(state)
        if agreement:  # so that every rank takes the same decisions from them
            state.metrics.update(broadcast(numbers(state.metrics)))
        self.fire(Events.EPOCH_END)
        if state.loss is not None:  # it has learnt and logged, so the start is over
            state.undo.forget()
        if agreement:
            state.metrics.update(broadcast(numbers(state.metrics)))
            agreement.settle(True)

    def save(self, blocking: bool = True) -> None:
        """Save the framework with the engine's own state, as the version `state.step`."""
        options: dict[str, Any] = {"blocking": blocking, "share_frozen": self._share_frozen}
        options["monitor"] = self._monitored()
        save_run(self.framework, self.state, self.workload, self._stateful, **options)

    def _monitored(self) -> tuple[str, str] | None:
        """The runner's choice, or else that of a callback that keeps the best versions."""
        keepers: list[Any] = [c for c in self._stateful.values() if hasattr(c, "keep_best")]
        return self._monitor or next(((c.metric, c.mode) for c in keepers if c.metric), None)

    def _begin(self, max_steps: float) -> None:
        if resume_run(self.framework, self.state, self.workload, self._stateful, max_steps):
            return
        if self._initialize is not None:
            with rng.fenced():
                self._initialize()
        self.workload.begin(max_steps, None)


def _spent(state: State) -> bool:
    return state.step >= state.max_steps or state.episode >= state.max_episodes


def _by_name(callbacks: list[Callback]) -> dict[str, Callback]:
    seen: Counter[str] = Counter()
    found = {}
    for callback in filter(has_state, callbacks):
        name = type(callback).__name__
        found[f"{name}.{seen[name]}"] = callback
        seen[name] += 1
    return found


@contextmanager
def _followed_by(action: Callable[[], object]) -> Iterator[None]:
    """Call `action` after a block. If both fail, the block's error is the one that is raised."""
    try:
        yield
    except Exception:
        try:
            action()
        except Exception as error:
            logger.warning("after the run had failed: %s: %s", type(error).__name__, error)
        raise
    except BaseException:  # the user has ended it, and must learn if the last save failed
        action()
        raise
    action()
