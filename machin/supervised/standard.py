"""`StandardLearner`: a learner with a `train` method, and a hook for each kind of step."""

import copy
import math
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from machin.arguments import Count, Positive, Seed, checked
from machin.engine import Callback, Events, State
from machin.engine.dispatcher import claims_callbacks
from machin.engine.events import numbers
from machin.errors import ConfigError
from machin.frame import nested
from machin.frame.update.optimizers import Interval, WrappedScheduler
from machin.frame.update.rules import Precision, StepRules
from machin.frame.update.weighting import BatchSize
from machin.internals import internals
from machin.supervised import batches, clipping
from machin.supervised.batches import Pair
from machin.supervised.evaluator import Evaluator
from machin.supervised.learner import Criterion, Learner
from machin.supervised.modes import evaluating
from machin.supervised.readout import widest_float
from machin.supervised.runner import Runner
from machin.supervised.tally import by_name

_HOOKS = {"test": "__eval_function__", "val": "__val_function__"}


class StandardLearner(Learner):
    """A learner with its own `train` method, and a hook to override for each kind of step.

    The hooks are `__train_func__`, `__eval_function__`, `__val_function__` and `__predict_func__`.
    The first three get the loader's batch as it is, neither split nor moved to the model's device.

    Args:
        model: The network to train.
        use_cuda_if_available: Whether to move the model to a CUDA device, if there is one.

    Attributes:
        cuda: Whether the model was on a CUDA device once the learner was built.
        clip_grads: The `(low, high)` range that `train` was given for the gradients, or None.
        train_metrics: The metrics that `__train_func__` updates.
        test_metrics: The metrics that `__eval_function__` updates.
        val_metrics: The metrics that `__val_function__` updates.
        train_running_loss: The sum of each batch's loss times its size, in this epoch. On a device
            other than the CPU or CUDA, it starts from 0 inside each step.
    """

    _is_stateful = ["train_running_loss"]
    _state_keys = {"_history": "_history"}

    @checked
    def __init__(self, model: nn.Module, use_cuda_if_available: bool = True) -> None:
        super().__init__(model, None)
        if (
            use_cuda_if_available
            and torch.cuda.is_available()
            and self._device_for_batches().type != "cuda"
        ):
            model.cuda()
        self.cuda = self._device_for_batches().type == "cuda"
        self.clip_grads: tuple[float, float] | None = None
        self.train_metrics: list[Any] = []
        self.test_metrics: list[Any] = []
        self.val_metrics: list[Any] = []
        self._begin_epoch()
        self._history: list[dict[str, float]] = []

    @property
    def loss_fn(self) -> Criterion | None:
        """The loss function that `train` was given. It is another name for `criterion`."""
        return self.criterion

    @loss_fn.setter
    def loss_fn(self, loss_fn: Criterion | None) -> None:
        self.criterion = loss_fn

    def __train_func__(self, data: Any) -> Any:
        """Take a whole training step, from the forward pass to the optimizer's step.

        An override must also update `train_metrics`, and add the loss times the batch size to
        `train_running_loss`.

        Args:
            data: The batch, as the loader gave it.
        """
        pair = super()._split_loader_batch(data)
        size = super()._size_of_batch(*pair)
        inputs, targets = super()._move_to_training_device(*pair)
        result = super()._learn(inputs, targets, size)
        self._took_default_step = True  # which has stepped the schedulers
        loss = result["loss"].float() * (1 if self._step_rules().sums_losses else size.samples)
        # A mean over no target is NaN.
        if isinstance(size.targets, Tensor):
            self.train_running_loss += loss.where(size.targets > 0, 0)
        elif size.targets != 0:
            self.train_running_loss += loss
        for metric in self.train_metrics:
            metric.update(result["outputs"], targets)

    def __eval_function__(self, data: Any) -> Any:
        """Update `test_metrics` with one batch, for `evaluate` and for the test loader of `train`.

        Args:
            data: The batch, as the loader gave it.

        Returns:
            The batch's loss, or None to report no loss.
        """
        return self._measure(data, self.test_metrics)

    def __val_function__(self, data: Any) -> Any:
        """Update `val_metrics` with one batch, for `validate` and for the `val_loader` of `train`.

        Args:
            data: The batch, as the loader gave it.

        Returns:
            The batch's loss, or None to report no loss.
        """
        return self._measure(data, self.val_metrics)

    def __predict_func__(self, inputs: Any) -> Any:
        """Return the model's outputs, for `predict`.

        Args:
            inputs: What `predict` was given, not yet on the model's device.
        """
        return self.predict_step(nested.moved(inputs, self._device_for_batches()))

    @claims_callbacks
    @checked
    def train(
        self,
        train_loader: Any,
        loss_fn: Criterion | None,
        optimizer: Optimizer,
        train_metrics: Any,
        test_loader: Any = None,
        test_metrics: Any = None,
        val_loader: Any = None,
        val_metrics: Any = None,
        num_epochs: Count = 10,
        lr_scheduler: LRScheduler | WrappedScheduler | None = None,
        save_models: Literal["all", "best"] = "all",
        model_dir: str | os.PathLike[str] | None = None,
        clip_grads: tuple[float, float] | None = None,
        *,
        scheduler_interval: Interval | None = None,
        gradient_max: Positive = math.inf,
        accumulate: Count = 1,
        mixed_precision: Precision = False,
        compile: bool = False,
        deterministic: bool = False,
        monitor: str | None = None,
        patience: Count | None = None,
        seed: Seed | None = None,
        checkpoint_every: Count | None = None,
        progress: bool = True,
        callbacks: Sequence[Callback] = (),
    ) -> State:
        """Train for `num_epochs` or, with `model_dir`, until the run there has that many epochs.

        Args:
            train_loader: The training batches.
            loss_fn: The loss function, called as `loss_fn(outputs, targets)`. It may be None if
                your own `__train_func__` needs none.
            optimizer: An optimizer for the model's parameters.
            train_metrics: The metrics of the training batches, in any form that `Runner` takes.
            test_loader: Batches for `__eval_function__` after each epoch, or None. Their results
                are named like "test_loss".
            test_metrics: The metrics of `test_loader`. None computes none.
            val_loader: Batches for `__val_function__` after each epoch, or None. Their results are
                named like "valid_loss".
            val_metrics: The metrics of `val_loader`. None computes none.
            num_epochs: The number of epochs. With `model_dir`, it includes those already done.
            lr_scheduler: A learning rate scheduler for `optimizer`. None keeps the rate constant.
            save_models: "all" keeps every checkpoint. "best" keeps the best one, and the last one
                for resuming; it needs `model_dir`.
            model_dir: The run directory. A run that is there is resumed. None saves nothing.
            clip_grads: The `(low, high)` range to which each element of the gradients is clamped.
                None does not clamp them.
            scheduler_interval: Whether the scheduler steps after each "batch" or each "epoch". None
                means "batch" for `OneCycleLR` and `CyclicLR`, and "epoch" for the others.
            gradient_max: The limit on the norm of the gradients.
            accumulate: The number of batches per step of the optimizer.
            mixed_precision: True or "bf16" runs the steps in bfloat16, and "fp16" in float16 with
                loss scaling.
            compile: Whether to compile the training step.
            deterministic: Whether to use only PyTorch's deterministic kernels.
            monitor: The metric that decides which epoch is the best, as for `Runner`. None means
                the first metric of `val_loader` that knows whether higher is better, or else that
                loader's loss. Failing that, `test_loader` and then the training loss decide.
            patience: Stop early after this many epochs in which the monitored metric has not
                improved. None never stops early.
            seed: The seed of the global random generators for a new run. None leaves them alone.
            checkpoint_every: The number of batches between two checkpoints. None saves each epoch.
            progress: Whether to show the progress of training.
            callbacks: Callbacks that receive the events of this training.

        Returns:
            The `State` at the end of training.

        Raises:
            ConfigError: If `gradient_max`, `accumulate`, `mixed_precision` or `compile` is used
                with an overridden `__train_func__`, which they cannot reach into, or if an argument
                is invalid or would have no effect.
            TrainingError: If the loss is not finite.
        """
        inside = {"gradient_max": gradient_max != math.inf, "accumulate": accumulate > 1}
        inside |= {"mixed_precision": bool(mixed_precision), "compile": compile}
        for name, used in inside.items():
            if used and self._steps_by_hand():
                raise ConfigError(f"{name} cannot reach inside an overridden __train_func__.")
        if isinstance(loss_fn, type):
            raise ConfigError(f"loss_fn is an instance, such as {loss_fn.__name__}().")
        if clip_grads is not None:
            clipping.check_range(*clip_grads)
        if save_models == "best" and model_dir is None:
            raise ConfigError('save_models="best" needs model_dir.')

        metrics = by_name(train_metrics)
        loaders = {"train": train_loader}
        for split, kind, loader, given in (
            ("valid", "val", val_loader, val_metrics),
            ("test", "test", test_loader, test_metrics),
        ):
            if loader is None and given:
                raise ConfigError(f"{kind}_metrics has no use without {kind}_loader.")
            if loader is not None:
                loaders[split] = self._evaluator(kind, loader, given)
        runner = Runner(
            self,
            dataloaders=loaders,
            metrics=metrics,
            monitor=monitor or self._default_monitor(loaders, loss_fn),
            patience=patience,
            out=model_dir,
            seed=seed,
            deterministic=deterministic,
            checkpoint_every=checkpoint_every,
            keep=None if save_models == "all" else 1,
            progress=progress,
            callbacks=callbacks,
        )
        self._optimize_with(optimizer, lr_scheduler, None, scheduler_interval)
        self.criterion, self.clip_grads = loss_fn, clip_grads
        self.gradient_max, self.accumulate = gradient_max, accumulate
        self.mixed_precision, self.compile = mixed_precision, compile
        self.train_metrics = list(metrics.values())
        runner.state.optimizer = optimizer
        if monitor is None:
            internals(runner).monitor.warn_of_test_loader(save_models == "best", "a val_loader")
        runner.on(Events.TRAIN_EPOCH_BEGIN)(lambda state: self._begin_epoch())
        runner.on(Events.EPOCH_END)(lambda state: self._history.append(numbers(state.metrics)))
        return runner.fit(num_epochs)

    def evaluate(self, loader: Any, metrics: Any) -> dict[str, Any]:
        """Evaluate the model by passing each batch to `__eval_function__`.

        Args:
            loader: The batches to evaluate on.
            metrics: The metrics, in any form that `Runner` takes. The hook has them as
                `test_metrics`.

        Returns:
            Each metric's value by name, and "loss" if the hook returns one.
        """
        return self._evaluate("test", loader, metrics)

    def validate(self, loader: Any, metrics: Any) -> dict[str, Any]:
        """Evaluate the model by passing each batch to `__val_function__`.

        Args:
            loader: The batches to evaluate on.
            metrics: The metrics, in any form that `Runner` takes. The hook has them as
                `val_metrics`.

        Returns:
            Each metric's value by name, and "loss" if the hook returns one.
        """
        return self._evaluate("val", loader, metrics)

    def predict(self, inputs: Any) -> Any:
        """Return the outputs of `__predict_func__`, in evaluation mode and without gradients.

        Args:
            inputs: One batch of inputs, without targets.
        """
        with evaluating(*self.top_models), self._step_rules().autocast(self._device_for_batches()):
            return self.__predict_func__(inputs)

    def get_train_history(self) -> dict[str, list[float]]:
        """Return each metric's value in every epoch so far, with NaN where an epoch had none."""
        names = dict.fromkeys(name for row in self._history for name in row)
        return {name: [row.get(name, math.nan) for row in self._history] for name in names}

    def _overrides(self, hook: str) -> bool:
        return getattr(getattr(self, hook), "__func__", None) is not vars(StandardLearner)[hook]

    def _steps_by_hand(self) -> bool:
        return self._overrides("__train_func__")

    def _default_monitor(self, loaders: dict[str, Any], loss_fn: Any) -> str:
        """The first evaluated metric that knows its direction, or else a loss that is there."""
        for split, kind in (("valid", "val"), ("test", "test")):
            if split in loaders:
                for name, metric in internals(loaders[split]).tally.metrics.items():
                    if getattr(metric, "higher_is_better", None) is not None:
                        return f"{split}_{name}"
                if loss_fn is not None and not self._overrides(_HOOKS[kind]):
                    return f"{split}_loss"
        return "train_loss"

    def _evaluator(self, kind: str, loader: Any, metrics: Any) -> Evaluator:
        named = by_name(metrics)
        setattr(self, f"{kind}_metrics", list(named.values()))
        return Evaluator(self, loader, named, step=partial(_call, getattr(self, _HOOKS[kind])))

    def _evaluate(self, kind: str, loader: Any, metrics: Any) -> dict[str, Any]:
        before = getattr(self, f"{kind}_metrics")  # a callback may call this during `train`
        try:
            return self._evaluator(kind, loader, metrics).run()
        finally:
            setattr(self, f"{kind}_metrics", before)

    def _measure(self, data: Any, metrics: list[Any]) -> Tensor | None:
        batch = super()._move_to_training_device(*super()._split_loader_batch(data))
        result = self.eval_step(batch)
        for metric in metrics:
            metric.update(result["outputs"], batch[1])
        return result.get("loss")

    def _begin_epoch(self) -> None:
        device = self._device_for_batches()
        self.train_running_loss = torch.zeros((), dtype=widest_float(device), device=device)

    def _split_loader_batch(self, batch: Any) -> Pair:
        return batch, None

    def _move_to_training_device(self, inputs: Any, targets: Any) -> Pair:
        return inputs, targets

    def _size_of_batch(self, inputs: Any, targets: Any) -> BatchSize:
        """`inputs` is the loader's batch, which a hook may take apart in any way."""
        # A `split_batch` of the user's may draw random numbers, so only the step calls it.
        if type(self).split_batch is Learner.split_batch:
            hooked = any(map(self._overrides, ("__train_func__", *_HOOKS.values())))
            if pair := batches.plain_pair(inputs, is_strict=hooked):
                count = super()._size_of_batch(*pair).targets
                return BatchSize(self._samples_in_batch(inputs, targets), count)
        if self._step_updater.sync.in_step:
            self._warn_of_uncounted_targets(None, inputs)
        return BatchSize(self._samples_in_batch(inputs, targets))

    def _learn(self, inputs: Any, targets: Any, size: BatchSize) -> dict[str, Any]:
        # A step's loss is read as the difference that it makes, which a long sum in single
        # precision would round away. So there the step gets a sum of its own.
        before = self.train_running_loss.clone()
        if adds_apart := widest_float(before.device) is not torch.float64:
            self.train_running_loss = torch.zeros_like(before)
        try:
            self.__train_func__(inputs)
        finally:
            clipping.release(self.model.parameters())
            # A hook that adds a loss as it is would otherwise keep every step's graph alive.
            after = torch.as_tensor(self.train_running_loss).detach()
            self.train_running_loss = before + after if adds_apart else after
        if not vars(self).pop("_took_default_step", False):
            self._step_schedulers("batch")
        loss = (after if adds_apart else after - before).reshape(())
        loss = loss / (1 if self._step_rules().sums_losses else size.samples)
        return {"loss": loss, "outputs": None}

    @contextmanager
    def _without_statistics(self) -> Iterator[None]:
        kept = self.train_metrics, self.train_running_loss
        self.train_metrics, self.train_running_loss = copy.deepcopy(kept)
        with super()._without_statistics():
            yield
        self.train_metrics, self.train_running_loss = kept

    def _step_rules(self) -> StepRules:
        return super()._step_rules()._replace(clamp=self.clip_grads)


def _call(hook: Callable[[Any], Any], batch: Pair) -> dict[str, Any]:
    loss = hook(batch[0])
    is_loss = isinstance(loss, float) or (isinstance(loss, Tensor) and not loss.ndim)
    return {"outputs": None} | ({"loss": loss} if is_loss else {})
