"""`Learner`: the framework for a model, an optimizer and a loss."""

import math
from collections.abc import Callable, Mapping
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.optim import Adam, Optimizer
from torch.optim.lr_scheduler import LRScheduler

from machin.arguments import Count, NonNegative, Positive, checked
from machin.distributed.shards import has_shards
from machin.errors import ConfigError
from machin.frame import Trainable, nested
from machin.frame.calling import describe
from machin.frame.factory.schema import FactoryHooks
from machin.frame.losses import check_same_shape
from machin.frame.persistence import Place
from machin.frame.properties import settable_by
from machin.frame.update.optimizers import (
    Interval,
    WrappedScheduler,
    build_optimizer,
    build_scheduler,
    interval_of,
    is_scheduler_of,
)
from machin.frame.update.rules import Precision, StepRules
from machin.frame.update.weighting import BatchSize
from machin.supervised import batches, criteria, models, own_loss
from machin.supervised.batches import Pair
from machin.supervised.modes import evaluating

Criterion = Callable[..., Tensor]

_BROADCASTING = (nn.MSELoss, nn.L1Loss, nn.SmoothL1Loss, nn.HuberLoss)


class Learner(Trainable):
    """A `Trainable` that trains one model to minimise `criterion(outputs, targets)`.

    `Runner` builds one for you. Subclass it to change how a batch is split, or what a step does.

    Args:
        model: The network to train.
        optimizer: The optimizer, as an instance or as a class that is built for the model.
            `add_optimizer` builds further ones of that class. None makes a learner that can only
            evaluate and predict.
        criterion: The loss function, called as `criterion(outputs, targets)`. With "model", a dict
            batch goes whole into the model, and the loss is the `loss` of its output. With None,
            training needs a `train_step` of your own.
        learning_rate: The learning rate of the optimizer, where that is given as a class. None
            means 1e-3.
        optimizer_kwargs: Keywords for the optimizer's class, apart from the learning rate. None
            passes no others.
        lr_scheduler: The learning rate scheduler, as an instance or as a class. A class is built
            for `optimizer`, and for each optimizer that `add_optimizer` builds. None keeps the rate
            constant.
        lr_scheduler_kwargs: Keywords for the scheduler's class. None passes no keywords.
        compile: Whether to compile `train_step`, for batches with the shape of the first one.

    Attributes:
        model: The network.
        criterion: The loss function, "model" or None.
        optimizer: The optimizer instance, or None.
        lr_scheduler: The scheduler instance, or None.

    Raises:
        ConfigError: If `criterion` is a class, if keywords are given for an optimizer or a
            scheduler that is already built, or if the scheduler belongs to another optimizer.

    Example:
        >>> import torch
        >>> from machin.supervised import Learner
        >>> model, criterion = torch.nn.Linear(2, 1), torch.nn.MSELoss()
        >>> learner = Learner(model, torch.optim.SGD, criterion, learning_rate=0.1)
        >>> batch = torch.ones(4, 2), torch.full((4, 1), 5.0)
        >>> first, second = (learner.learn(batch)["loss"].item() for _ in range(2))
        >>> second < first
        True
        >>> learner.predict(torch.ones(3, 2)).shape
        torch.Size([3, 1])
    """

    _is_top = ["model"]
    _is_restorable = ["model"]

    _names_its_losses = False

    @checked
    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer | Callable[..., Optimizer] | None = Adam,
        criterion: Criterion | Literal["model"] | None = None,
        *,
        learning_rate: NonNegative | None = None,
        optimizer_kwargs: Mapping[str, Any] | None = None,
        lr_scheduler: LRScheduler | WrappedScheduler | Callable[..., LRScheduler] | None = None,
        lr_scheduler_kwargs: Mapping[str, Any] | None = None,
        scheduler_interval: Interval | None = None,
        gradient_max: Positive = math.inf,
        accumulate: Count = 1,
        mixed_precision: Precision = False,
        compile: bool = False,
    ) -> None:
        if isinstance(criterion, type):
            raise ConfigError(f"criterion is an instance, such as {criterion.__name__}().")
        if not callable(optimizer) and (learning_rate is not None or optimizer_kwargs):
            raise ConfigError("learning_rate and optimizer_kwargs go with an optimizer's class.")
        kind: Any = optimizer if callable(optimizer) else type(optimizer) if optimizer else Adam
        super().__init__(
            kind,
            optimizer_kwargs=optimizer_kwargs,
            lr_scheduler=lr_scheduler if callable(lr_scheduler) else None,
            lr_scheduler_kwargs=lr_scheduler_kwargs if callable(lr_scheduler) else None,
            gradient_max=gradient_max,
            accumulate=accumulate,
            mixed_precision=mixed_precision,
            compile=compile,
        )
        self.model = model
        self.criterion: Any = criterion
        self._shifts_its_labels: bool | None = None  # unknown until a batch has shown it
        if callable(optimizer):
            rate, kwargs = 1e-3 if learning_rate is None else learning_rate, optimizer_kwargs or {}
            optimizer = build_optimizer(optimizer, model.parameters(), rate, kwargs, "the model")
        self._optimize_with(optimizer, lr_scheduler, lr_scheduler_kwargs, scheduler_interval)

    def _optimize_with(
        self, optimizer: Any, scheduler: Any, kwargs: Any, interval: Interval | None
    ) -> None:
        if callable(scheduler):
            scheduler = build_scheduler(scheduler, optimizer, (), kwargs or {})
        elif kwargs or (interval and scheduler is None):
            raise ConfigError(
                "lr_scheduler_kwargs needs a scheduler's class, and scheduler_interval a scheduler."
            )
        if scheduler is not None and not is_scheduler_of(scheduler, optimizer):
            raise ConfigError("lr_scheduler belongs to another optimizer.")
        self.scheduler_interval = interval_of(scheduler, interval)
        self.optimizer, self.lr_scheduler = optimizer, scheduler

    # What a subclass may override.

    def split_batch(self, batch: Any) -> Pair:
        """Split a loader's batch into its inputs and targets. Override it for other forms.

        Args:
            batch: A sequence whose last entry is the targets, or a dict that has them under one of
                "targets", "target", "labels", "label" and "y". With the criterion "model", a dict
                of the model's keywords.

        Returns:
            `(inputs, targets)`, which is what `train_step` and `eval_step` get.

        Raises:
            ConfigError: If the batch has another form.
        """
        return (own_loss if own_loss.is_chosen(self.criterion) else batches).split(batch)

    def predict_step(self, inputs: Any) -> Any:
        """Run the model and return its outputs. `train_step` and `eval_step` both call this.

        Args:
            inputs: The inputs, on the model's device. A tuple or list that holds tensors is passed
                as positional arguments, and a dict is passed by name.
        """
        if own_loss.is_chosen(self.criterion) and isinstance(inputs, Mapping):
            return own_loss.forward(self.model, inputs)
        return batches.forward(self.model, inputs)

    def eval_step(self, batch: Pair) -> dict[str, Any]:
        """Compute the loss and the outputs of one validation batch.

        Args:
            batch: `(inputs, targets)`, on the model's device.

        Returns:
            A dict with "outputs", which the metrics get, and "loss" if there is a criterion. If it
            has "targets", the metrics get those in place of the batch's. An override may add
            one-element tensors, which are averaged over the batches.
        """
        if self.criterion is None:
            return {"outputs": self.predict_step(batch[0])}
        return self._loss_and_outputs(*batch)

    def train_step(self, batch: Pair) -> dict[str, Any]:
        """Train on one batch: compute the loss, and pass it to `optimize`.

        An override should be a function of tensors alone, so that it can be compiled.

        Args:
            batch: `(inputs, targets)`, on the model's device.

        Returns:
            A dict like that of `eval_step`.

        Raises:
            ConfigError: If there is no criterion or no optimizer.
        """
        result = self._loss_and_outputs(*batch)
        self.optimize(result["loss"])
        return result

    def count_targets(self, batch: Pair) -> float | Tensor | None:
        """Count what the loss of a batch is divided by, such as its tokens that are not padding.

        The count is the batch's weight when gradients are accumulated or averaged over ranks, and
        in the mean loss of an epoch. It is known for PyTorch's cross-entropy and NLL losses. With
        the criterion "model", it is the number of labels other than -100 that the model uses.
        Override it for a criterion of your own that leaves out padding or weights classes.

        Args:
            batch: `(inputs, targets)`, perhaps not yet on the model's device.

        Returns:
            One number, or None to weight the batch by its samples.
        """
        if not own_loss.is_chosen(self.criterion):
            return criteria.count_targets(self.criterion, batch[1])
        return own_loss.count_targets(batch[1], bool(self._shifts_its_labels))

    def _size_of_batch(self, inputs: Any, targets: Any) -> BatchSize:
        is_open = self._shifts_its_labels is None and own_loss.is_chosen(self.criterion)
        if is_open and own_loss.has_token_labels(targets) and own_loss.target_key(inputs):
            self._shifts_its_labels = own_loss.shifts_labels(self.predict, inputs, targets)
            self._check_count_of_labels(inputs, targets)
        return super()._size_of_batch(inputs, targets)

    def _check_count_of_labels(self, inputs: Any, targets: Any) -> None:
        # The ranks of a sharded model would have to agree on how often they run it.
        if type(self).count_targets is not Learner.count_targets or has_shards(self.model):
            return
        is_shifted = bool(self._shifts_its_labels)
        if not own_loss.is_mean_over_labels(self.predict, inputs, targets, is_shifted):
            self._saving.warn_once(
                "the model's loss is no mean over its labels, by which batches are weighted. So "
                "an epoch's loss, and an update with accumulate or several ranks, are not those of "
                "one large batch. Define count_targets(batch) in a Learner; None counts samples."
            )

    def _loss_and_outputs(self, inputs: Any, targets: Any) -> dict[str, Any]:
        if not own_loss.is_chosen(self.criterion):
            outputs = self.predict_step(inputs)
            return {"loss": self._loss(outputs, targets), "outputs": outputs}
        output = self.predict_step(own_loss.with_targets(inputs, targets))
        loss, outputs = own_loss.loss_of(output), own_loss.outputs_of(output)
        if (
            self._shifts_its_labels
            and isinstance(outputs, Tensor)
            and outputs.shape[:2] == targets.shape
        ):
            return {"loss": loss, "outputs": outputs[:, :-1], "targets": targets[:, 1:]}
        return {"loss": loss, "outputs": outputs}

    def _loss(self, outputs: Any, targets: Any) -> Tensor:
        if self.criterion is None:
            raise ConfigError(f"{type(self).__name__} needs a criterion, or its own train_step.")
        if type(self.criterion) in _BROADCASTING and isinstance(outputs, Tensor):
            check_same_shape(outputs, targets)
        loss = self.criterion(outputs, targets)
        if not isinstance(loss, Tensor):
            raise ConfigError(f"the criterion must return a tensor, not {describe(loss)}.")
        return loss.mean() if loss.ndim else loss

    # What a subclass, or a loop of the user's own, calls.

    def optimize(
        self,
        loss: Tensor,
        optimizer: Optimizer | None = None,
        *more: Optimizer,
        return_norm: bool = False,
    ) -> Tensor | None:
        """Backpropagate a loss and take a step, as `Trainable.optimize` does.

        Args:
            loss: The loss, a tensor with one element.
            optimizer: The optimizer that takes the step. None means the learner's own `optimizer`.
            *more: Other optimizers that take the step too.
            return_norm: Whether to compute the gradients' norm even if they are not clipped.

        Returns:
            The gradients' norm before clipping, if they are clipped or `return_norm` is set. None
            otherwise, and also while gradients are only being accumulated.

        Raises:
            ConfigError: If no optimizer is given and the learner has none.
        """
        if (optimizer := optimizer or self.optimizer) is None:
            raise ConfigError(f"{type(self).__name__} has no optimizer.")
        return super().optimize(loss, optimizer, *more, return_norm=return_norm)

    def predict(self, inputs: Any) -> Any:
        """Return the outputs of `predict_step`, in evaluation mode and without gradients.

        Args:
            inputs: One batch of inputs, without targets. They are moved to the model's device.
        """
        device = self._device_for_batches()
        with evaluating(*self.top_models), self._step_rules().autocast(device):
            return self.predict_step(nested.moved(inputs, device))

    # Where it differs from any Trainable.

    def _device_for_batches(self) -> torch.device:
        for tensor in self.model.parameters():
            return tensor.device
        return torch.device("cpu")

    def _split_loader_batch(self, batch: Any) -> Pair:
        inputs, targets = self.split_batch(batch)
        return inputs, targets

    def _may_weigh_targets_unevenly(self, inputs: Any, targets: Any) -> bool:
        return criteria.may_weigh_unevenly(self.criterion, targets)

    def _samples_in_batch(self, inputs: Any, targets: Any) -> int:
        return batches.count_samples(inputs, targets)

    def _step_argument(self, inputs: Any, targets: Any) -> Pair:
        return inputs, targets

    def _step_rules(self) -> StepRules:
        """With one optimizer, the backward pass is that of a plain PyTorch loop."""
        return StepRules(  # it is built several times a step, and `_replace` is slow
            self.gradient_max,
            self._backward,
            self.accumulate,
            self.mixed_precision,
            sums_losses=criteria.setting(self.criterion, "reduction") == "sum",
            all_leaves=len(self.optimizers) <= 1,
        )

    def _replace_all_optimizers(self, optimizers: list[Optimizer]) -> None:
        count = 1 + len(super().optimizers)
        if len(optimizers) != count or not isinstance(optimizers[0], Optimizer):
            wanted = "one optimizer" if count == 1 else f"{count} optimizers"
            raise ConfigError(f"optimizers: expected a list of {wanted}.")
        if self.lr_scheduler is not None and not is_scheduler_of(self.lr_scheduler, optimizers[0]):
            raise ConfigError("optimizers: first set lr_scheduler to None, or to the new one's.")
        self._replace_optimizers(optimizers[1:])
        self.optimizer = optimizers[0]

    @settable_by(_replace_all_optimizers)
    def optimizers(self) -> list[Optimizer]:
        """`optimizer`, and then those of `add_optimizer`. Assign a list to replace them."""
        return [*([] if self.optimizer is None else [self.optimizer]), *super().optimizers]

    @property
    def lr_schedulers(self) -> list[LRScheduler]:
        """`lr_scheduler`, and then those of the optimizers that `add_optimizer` built."""
        return [*([] if self.lr_scheduler is None else [self.lr_scheduler]), *super().lr_schedulers]

    @classmethod
    def __machin_factory__(cls) -> FactoryHooks:
        return FactoryHooks(networks=models, takes_own_loss=True)

    def _state_table(self) -> dict[str, Place]:
        learned = isinstance(self.criterion, nn.Module) and self.criterion.state_dict()
        table = super()._state_table()
        if own_loss.is_chosen(self.criterion):
            table["_shifts"] = Place(self, "_shifts_its_labels", absent=None)
        return table | ({"criterion": Place(self, "criterion")} if learned else {})
