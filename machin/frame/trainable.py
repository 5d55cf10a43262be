"""`Trainable`: a framework that is a list of models and one `train_step`."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import reduce
from types import SimpleNamespace
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn
from torch.optim import Adam, Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from machin.arguments import Count, Fraction, Positive, PostInitMeta, checked, validate
from machin.capture import watch
from machin.capture.captured import Captured
from machin.errors import ConfigError
from machin.frame import nested, persistence
from machin.frame.base import TorchFramework
from machin.frame.calling import describe
from machin.frame.factory import builder
from machin.frame.factory.schema import FactoryHooks
from machin.frame.persistence import FrameworkInternals, Place, note_first_settings
from machin.frame.properties import settable_by
from machin.frame.update.optimizers import (
    Interval,
    OptimizerClass,
    Optimizers,
    SchedulerKwargs,
    bare_scheduler,
    interval_of,
    parameters_of,
    step_scheduler,
)
from machin.frame.update.rules import Precision, StepRules
from machin.frame.update.targets import DEFAULT_RATE, Targets
from machin.frame.update.updater import Updater, UpdaterState
from machin.frame.update.weighting import (
    PADDING,
    BatchSize,
    checked_count,
    holds_class,
    zeroing_gradients,
)

Pair = tuple[Any, Any]  # inputs and targets


@dataclass(frozen=True)
class TrainableInternals(FrameworkInternals):
    """What a runner needs in order to train on a loader. Each function is a method's."""

    updater: Updater
    captures: Callable[[], list[Captured]]
    names_its_losses: bool
    target_pairs: Targets
    training_device: Callable[[], torch.device]
    step_rules: Callable[[], StepRules]
    split: Callable[[Any], Pair]
    move: Callable[[Any, Any], Pair]
    size_of: Callable[[Any, Any], BatchSize]
    step_argument: Callable[[Any, Any], Any]
    learn: Callable[[Any, Any, BatchSize], dict[str, Any]]
    without_gradients: Callable[[], AbstractContextManager[None]]
    end_group: Callable[[], None]
    step_schedulers: Callable[[Interval], None]
    steps_by_hand: Callable[[], bool]
    without_statistics: Callable[[], AbstractContextManager[None]]


class Trainable(TorchFramework, metaclass=PostInitMeta):
    """The base class of anything that learns from batches, such as a GAN or an autoencoder.

    A subclass lists its models in `_is_top` and `_is_restorable`, calls `add_optimizer`, and writes
    `train_step`. It then has `generate_config` and `init_from_config`, versions and exact resume,
    and `Runner` or `machin train` trains it, compiled or on several processes. Its `_is_stateful`
    adds to those of its parents. docs/trainable.md is the guide.

    Args:
        optimizer: The class of the optimizers that `add_optimizer` builds.
        optimizer_kwargs: Keyword arguments for every optimizer, apart from the learning rate.
        lr_scheduler: The class of the learning rate scheduler that each optimizer gets. None means
            no scheduler.
        lr_scheduler_args: The schedulers' positional arguments, as a list with an entry for each
            optimizer.
        lr_scheduler_kwargs: The schedulers' keyword arguments: one mapping for all, or a list with
            an entry for each optimizer.
        scheduler_interval: Whether schedulers step after each "batch" (or group of accumulated
            ones), or after each "epoch". None means "batch" for `OneCycleLR` and `CyclicLR`, and
            "epoch" for any other.
        gradient_max: The limit to which the gradients' norm is clipped in each optimizer step. It
            applies to each call of `optimize`, and infinity means no clipping.
        accumulate: The number of batches whose gradients are accumulated for one optimizer step.
            Each is weighted by its samples, or by `count_targets`, so a loss should be a mean over
            those.
        mixed_precision: True or "bf16" runs the steps in bfloat16, and "fp16" in float16 with loss
            scaling.
        compile: Compile the training step. If that cannot be done, one log line says why.

    Attributes:
        default_models: Maps a constructor argument to the class of the network that is built for it
            when a config names none.

    Example:
        >>> import torch
        >>> from torch import nn
        >>> from machin import Trainable
        >>> class Autoencoder(Trainable):
        ...     _is_top = _is_restorable = ["net"]
        ...
        ...     def __init__(self, net: nn.Module, **options):
        ...         super().__init__(**options)
        ...         self.net = net
        ...         self.net_optim = self.add_optimizer(net, 1e-2)
        ...
        ...     def train_step(self, batch):
        ...         loss = (self.net(batch) - batch).square().mean()
        ...         self.optimize(loss, self.net_optim)
        ...         return {"loss": loss}
        >>> model = Autoencoder(nn.Sequential(nn.Linear(8, 2), nn.Linear(2, 8)), gradient_max=1.0)
        >>> model.learn(torch.randn(16, 8))
        {'loss': tensor(...)}
    """

    default_models: ClassVar[Mapping[str, type[nn.Module]]] = {}

    # The library's own state: each key on disk, which never changes, and the attribute it holds.
    _state_keys: ClassVar[Mapping[str, str]] = {}

    # Whether the losses have names that a step chooses, and are not one `loss` from a criterion.
    _names_its_losses: ClassVar[bool] = True

    @checked
    def __init__(
        self,
        optimizer: OptimizerClass = Adam,
        *,
        optimizer_kwargs: Mapping[str, Any] | None = None,
        lr_scheduler: Callable[..., LRScheduler] | None = None,
        lr_scheduler_args: Sequence[Sequence[Any]] | None = None,
        lr_scheduler_kwargs: SchedulerKwargs | None = None,
        scheduler_interval: Interval | None = None,
        gradient_max: Positive = math.inf,
        accumulate: Count = 1,
        mixed_precision: Precision = False,
        compile: bool = False,
    ) -> None:
        super().__init__()
        if scheduler_interval is not None and lr_scheduler is None:
            raise ConfigError("scheduler_interval needs an lr_scheduler.")
        optimizers = Optimizers(
            optimizer, optimizer_kwargs or {}, lr_scheduler, lr_scheduler_args, lr_scheduler_kwargs
        )
        self._step_updater = self._make_updater(optimizers)
        self._target_pairs = Targets()
        self.gradient_max, self.compile = gradient_max, compile
        self._keep_step_options(accumulate, mixed_precision, scheduler_interval)

    def _make_updater(self, optimizers: Optimizers) -> Updater:
        return Updater(optimizers, f"{type(self).__name__}'s step", self._saving.warn_once)

    def _keep_step_options(
        self, accumulate: int, precision: Precision, interval: Interval | None
    ) -> None:
        self.accumulate, self.mixed_precision = accumulate, precision
        self.scheduler_interval = interval

    def __machin_post_init__(self) -> None:
        """The checks and the set-up that need the subclass's constructor to have run."""
        if "_step_updater" not in vars(self):
            raise ConfigError(f"{type(self).__name__}.__init__ must call super().__init__().")
        self._step_updater.optimizers.check_complete()
        self._step_updater.declare_variables(self._floats_that_change())
        note_first_settings(self)

    def _floats_that_change(self) -> list[str]:
        """The float attributes that change during a run, so enter a compiled step as tensors."""
        own = (place.attribute for place in self._state_table().values() if place.owner is self)
        return [name for name in own if type(vars(self).get(name)) is float]

    # What a subclass writes.

    def train_step(self, batch: Any) -> dict[str, Any]:
        """Train on one batch: work out each loss, and pass it to `optimize`.

        Args:
            batch: What the loader gave, on the models' device.

        Returns:
            The losses, and any other single numbers to log, by name.
        """
        raise NotImplementedError(f"{type(self).__name__} does not define train_step.")

    def eval_step(self, batch: Any) -> dict[str, Any]:
        """Measure one validation batch. It runs in evaluation mode, and without gradients.

        Args:
            batch: What the loader gave, on the models' device.

        Returns:
            Single numbers by name, each a mean over the batch. `monitor` may name one.
        """
        raise NotImplementedError(f"{type(self).__name__} does not define eval_step.")

    def count_targets(self, batch: Any) -> float | Tensor | None:
        """What the loss of a batch is divided by, such as its tokens that are not padding.

        It is the batch's weight when gradients are accumulated or averaged over ranks, and in the
        means of an epoch. A batch whose count is 0 adds nothing to those.

        Args:
            batch: What the step is about to get, but perhaps not yet on the models' device.

        Returns:
            One number, or None if the loss is a mean over the batch's samples.
        """
        return None

    # What a subclass calls.

    def add_optimizer(
        self,
        trained: nn.Module | Tensor | Iterable[Any] | Optimizer,
        learning_rate: float | None = None,
        name: str | None = None,
    ) -> Optimizer:
        """Build an optimizer and its scheduler, which are saved with the framework from now on.

        Args:
            trained: A model, a parameter, a list of those, or PyTorch's parameter groups. It may
                also be an optimizer that you have built, which is then used as it is.
            learning_rate: The initial learning rate. Leave it None if `trained` is an optimizer.
            name: What `LearningRate` and messages call the optimizer. None means the name of the
                attribute that holds `trained`.

        Returns:
            The optimizer, to be passed to `optimize`.
        """
        name = name or next((key for key, value in vars(self).items() if value is trained), None)
        name = name or f"loss{len(self.optimizers)}"
        return self._step_updater.optimizers.add(trained, learning_rate, name)

    def add_target(
        self,
        online: nn.Module,
        target: nn.Module | None = None,
        *,
        update_rate: float | None = None,
    ) -> nn.Module:
        """Add a network that follows `online` after each step: a target, or a moving average.

        List the attribute that holds it in `_is_top` and `_is_restorable`, as for any model.

        Args:
            online: The network that is trained.
            target: A network of the same form, which is given the weights of `online`. None means a
                copy of `online`.
            update_rate: The fraction of the way that it moves towards `online` each time, which is
                one minus a moving average's decay. None means 0.005, or what an off-policy
                algorithm's own `update_rate` and `update_steps` say.

        Returns:
            The target, in evaluation mode.

        Raises:
            ConfigError: If `target` is `online` itself, or has weights of other names or shapes.
        """
        rate = validate("add_target, update_rate", update_rate, Fraction | None)
        return self._target_pairs.add(online, target, rate)

    def optimize(
        self, loss: Tensor, optimizer: Optimizer, *more: Optimizer, return_norm: bool = False
    ) -> Tensor | None:
        """Backpropagate a loss once, average over the ranks, clip to `gradient_max`, and step.

        Only the parameters of these optimizers get gradients, and they are clipped together.

        Args:
            loss: The loss to minimise, a tensor with one element.
            optimizer: The optimizer that takes the step.
            more: Other optimizers that take a step on the same loss. A parameter that several of
                them hold is stepped once, by the first.
            return_norm: Compute and return the gradients' norm even if they are not clipped.

        Returns:
            The norm before clipping, as a tensor, if the gradients are clipped or it is asked for.
            None otherwise, and if no step is taken, as while gradients are being accumulated.
        """
        rules = self._step_rules()
        if not (watch.current() or self._step_updater.is_running):
            self._warn_of_unused_options()
        return self._step_updater.optimize(loss, (optimizer, *more), rules, return_norm)

    def _warn_of_unused_options(self) -> None:
        """For a step that has not come through `learn`, which is where these options act."""
        for name in self._options_of_learn():
            self._saving.warn_once(
                f"{type(self).__name__} takes a step without calling learn, so {name} has no "
                "effect on it."
            )

    def _options_of_learn(self) -> list[str]:
        rules = self._step_rules()
        used = {"accumulate": rules.accumulate > 1, "mixed_precision": rules.precision}
        return [*filter(used.get, used), *["add_target"] * bool(self._target_pairs.online_of)]

    def learn(self, batch: Any) -> dict[str, Any]:
        """Take one training step on a batch, in a loop of your own.

        Unlike a direct call of `train_step`, this applies every option, such as `accumulate` and
        `mixed_precision`, moves the target networks, and steps the schedulers whose interval is
        "batch".

        Args:
            batch: What a loader gave. It is moved to the models' device.

        Returns:
            What `train_step` returned, detached from the autograd graph.

        Raises:
            ConfigError: If `train_step` does not return a dict.
        """
        pair = self._split_loader_batch(batch)
        return self._learn(*self._move_to_training_device(*pair), self._size_of_batch(*pair))

    # One step on a loader's batch.

    def _split_loader_batch(self, batch: Any) -> Pair:
        """A loader's batch as the inputs and targets of a runner's state."""
        return batch, None

    def _move_to_training_device(self, inputs: Any, targets: Any) -> Pair:
        device = self._device_for_batches()
        return nested.moved(inputs, device), nested.moved(targets, device)

    def _size_of_batch(self, inputs: Any, targets: Any) -> BatchSize:
        """Asked before the batch is moved, it costs no transfer from the device."""
        count = checked_count(self.count_targets(self._step_argument(inputs, targets)))
        if count is None and torch.is_grad_enabled():  # an evaluation has no update to get wrong
            self._warn_of_uncounted_targets(inputs, targets)
        return BatchSize(self._samples_in_batch(inputs, targets), count)

    def _warn_of_uncounted_targets(self, inputs: Any, targets: Any) -> None:
        rules = self._step_rules()
        if rules.sums_losses or not (rules.accumulate > 1 or self._step_updater.sync.in_step):
            return
        message = (
            "the targets are padded or their classes weighted, but what the loss divides by is "
            "not known. So batches and ranks are weighted by their samples, and the update may not "
            "be that of one large batch. Define count_targets(batch) in your Learner or Trainable."
        )
        if message not in self._saving.warned and self._may_weigh_targets_unevenly(inputs, targets):
            self._saving.warn_once(message)

    def _may_weigh_targets_unevenly(self, inputs: Any, targets: Any) -> bool:
        return holds_class(inputs, [PADDING])

    def _samples_in_batch(self, inputs: Any, targets: Any) -> int:
        """A batch's weight: the length of its first tensor, or of a list of texts, or else 1."""
        for leaf in nested.leaves(inputs):
            if getattr(leaf, "ndim", 0):
                return len(leaf)
        return len(inputs) if isinstance(inputs, list) and inputs else 1

    def _step_argument(self, inputs: Any, targets: Any) -> Any:
        """What `train_step` and `eval_step` get of a prepared batch."""
        return inputs

    def _learn(self, inputs: Any, targets: Any, size: BatchSize) -> dict[str, Any]:
        """Take one step on a batch that is on the models' device."""
        updater, rules = self._step_updater, self._step_rules()
        if self._names_its_losses and (keyword := updater.optimizers.unused_keyword()):
            raise ConfigError(
                f"{keyword} has no effect, because {type(self).__name__} builds no optimizer with "
                "add_optimizer."
            )
        step, batch = Trainable._run_train_step, self._step_argument(inputs, targets)
        weight: float = size.samples
        if rules.accumulate > 1 and not rules.sums_losses:
            weight = updater.stepper.group.admit(updater.whole_batch or size)
        with nullcontext() if weight else self._without_gradients():
            result = updater.run_nested(
                step, self, batch, rules=rules, samples=weight, compile=self.compile
            )
        if updater.closes_group(rules):
            self._step_schedulers("batch")
        return result

    def _run_train_step(self, batch: Any) -> dict[str, Any]:
        """The whole step, as a function of tensors. It runs as it is, or is compiled."""
        result = checked_result(self._call_train_step(batch), self, "train_step")
        return {name: nested.map_tensors(Tensor.detach, value) for name, value in result.items()}

    def _call_train_step(
        self, batch: Any, device: torch.device | None = None, update_target: bool = True
    ) -> Any:
        """Call `train_step` in the mixed precision, and then move the target networks."""
        updater, rules = self._step_updater, self._step_rules()
        is_mixed = rules.precision  # only then is the device worth the search
        with rules.autocast(device or self._device_for_batches()) if is_mixed else nullcontext():
            if watch.current() or not (option := self._option_of_optimize(rules)):
                result = self.train_step(batch)
            else:
                has_optimizers = updater.optimizers.items or self._saved_optimizers()
                strict = not (self._names_its_losses and has_optimizers)
                with updater.requiring_optimize(option, self._saved_optimizers, strict):
                    result = self.train_step(batch)
        if update_target and updater.closes_group(rules):
            self._blend_target_pairs()
        return result

    def _option_of_optimize(self, rules: StepRules) -> str | None:
        """A setting that is on, and that would not act on an optimizer that is stepped by hand."""
        if rules.accumulate > 1:
            return "accumulate"
        if math.isfinite(rules.max_norm):
            return "gradient_max"
        if rules.precision == "fp16":
            return 'mixed_precision="fp16"'
        if self._step_updater.stepper.screen:
            return "skip_nonfinite"
        return "a run on several ranks" if self._step_updater.sync.needs_optimize else None

    def _end_accumulation_group(self) -> None:
        """Step on the gradients that an epoch's last batches have left."""
        if self._step_updater.end_group(self._step_rules()):
            self._blend_target_pairs()
            self._step_schedulers("batch")

    def _blend_target_pairs(self) -> None:
        self._target_pairs.update(DEFAULT_RATE)

    def _step_schedulers(self, interval: Interval) -> None:
        """Step the schedulers of this interval. `ReduceLROnPlateau` is left to the monitor."""
        for scheduler in self.lr_schedulers:
            is_due = interval_of(scheduler, self.scheduler_interval) == interval
            if is_due and not isinstance(bare_scheduler(scheduler), ReduceLROnPlateau):
                step_scheduler(scheduler)

    def _step_rules(self) -> StepRules:
        return StepRules(self.gradient_max, self._backward, self.accumulate, self.mixed_precision)

    def _device_for_batches(self) -> torch.device:
        """Where batches go: to the first model that is trained."""
        if (device := self._step_updater.optimizers.device) is not None:
            return device
        for model in self.top_models:
            for parameter in model.parameters():
                return parameter.device
        return torch.device("cpu")

    def _steps_by_hand(self) -> bool:
        """Whether a hook takes the whole step, without `optimize`."""
        return False

    def _without_gradients(self) -> AbstractContextManager[None]:
        """A block whose batch adds nothing to the gradients, even if its loss is not finite."""
        trained = (p for item in self._saved_optimizers() for p in parameters_of(item))
        return zeroing_gradients(trained, self.top_models)

    @contextmanager
    def _without_statistics(self) -> Iterator[None]:
        """A block whose batch leaves no trace in the models' buffers, or in any other statistic."""
        before = [(buffer, buffer.clone()) for buffer in persistence.buffers(self)]
        yield
        for buffer, value in before:
            buffer.detach().copy_(value)

    # TorchFramework's members.

    def _replace_optimizers(self, optimizers: Sequence[Optimizer]) -> None:
        """The attributes that held the old optimizers hold the new ones afterwards."""
        old = self._step_updater.optimizers.items
        self._step_updater.optimizers.replace(optimizers)
        successors = dict(zip(map(id, old), optimizers, strict=True))
        vars(self).update(
            {k: successors[id(v)] for k, v in vars(self).items() if id(v) in successors}
        )

    @settable_by(_replace_optimizers)
    def optimizers(self) -> list[Optimizer]:
        """The optimizers from `add_optimizer`, in that order. Assign a list to replace them."""
        return list(self._step_updater.optimizers.items)

    @property
    def lr_schedulers(self) -> list[LRScheduler]:
        """The scheduler of each optimizer, if there is an `lr_scheduler`."""
        return list(self._step_updater.optimizers.schedulers)

    @classmethod
    def generate_config(cls, config: Any) -> Any:
        """Return a copy of a config with `frame` and every default of the constructor filled in.

        Args:
            config: A dict or a `Config`, which may be empty. Its `frame_config` holds the
                constructor's arguments, and the values that it has are kept.

        Raises:
            ConfigError: If `frame_config` has an unknown key.
        """
        return builder.generate(cls, config)

    @classmethod
    def init_from_config(cls, config: Any, model_device: str | torch.device = "cpu") -> Self:
        """Build the framework that a config describes, and its models.

        Args:
            config: A dict or a `Config` whose `frame_config` holds the constructor's arguments.
                What it leaves out has its default. An algorithm's config may have an `env`, whose
                spaces then give the sizes of the default networks.
            model_device: The device to put the models on.

        Raises:
            ConfigError: If a key is unknown, a value is not valid, or `frame` names another class.
        """
        return builder.build(cls, config, model_device)

    def _state_table(self) -> dict[str, Place]:
        paths = {name: name for name in self._is_top}
        for cls in reversed(type(self).__mro__):
            paths |= {name: name for name in vars(cls).get("_is_stateful", ())}
            paths |= vars(cls).get("_state_keys", {})
        table = {}
        for key, path in paths.items():
            *owners, attribute = path.split(".")
            table[key] = Place(reduce(getattr, owners, self), attribute)
        needs = self._saved_optimizers, self._step_rules, self._device_for_batches
        state = UpdaterState(self._step_updater, *needs)
        table["_stepper"] = Place(SimpleNamespace(updater=state), "updater")
        return table | {"_compiled": Place(self, "_compiled_modes", absent=None)}

    def _captures(self) -> list[Captured]:
        """The parts that may be compiled, the step first."""
        return [self._step_updater.captured]

    @property
    def _compiled_modes(self) -> tuple[bool | None, ...] | None:
        """Whether each of those runs compiled. A resume in which that changes is not exact."""
        modes = tuple(part.is_compiled for part in self._captures())
        return None if set(modes) == {None} else modes

    @_compiled_modes.setter
    def _compiled_modes(self, modes: Sequence[bool | None] | None) -> None:
        for i, part in enumerate(self._captures()):
            part.was_compiled = modes[i] if modes and i < len(modes) else None

    def _saved_optimizers(self) -> list[Optimizer]:
        """`optimizers`, and then any that a subclass holds in its `_is_stateful`."""
        values = (getattr(p.owner, p.attribute, None) for p in self._state_table().values())
        held = (item for value in values for item in persistence.holders_in(value))
        return list(
            dict.fromkeys([*self.optimizers, *(i for i in held if isinstance(i, Optimizer))])
        )

    # What the rest of the library uses.

    @property
    def __machin__(self) -> TrainableInternals:
        return TrainableInternals(
            **vars(super().__machin__),
            updater=self._step_updater,
            captures=self._captures,
            names_its_losses=self._names_its_losses,
            target_pairs=self._target_pairs,
            training_device=self._device_for_batches,
            step_rules=self._step_rules,
            split=self._split_loader_batch,
            move=self._move_to_training_device,
            size_of=self._size_of_batch,
            step_argument=self._step_argument,
            learn=self._learn,
            without_gradients=self._without_gradients,
            end_group=self._end_accumulation_group,
            step_schedulers=self._step_schedulers,
            steps_by_hand=self._steps_by_hand,
            without_statistics=self._without_statistics,
        )

    @property
    def __machin_optimizers__(self) -> Optimizers:
        """For `LearningRate`, which a schedule sets too often to build `__machin__` each time."""
        return self._step_updater.optimizers

    @classmethod
    def __machin_factory__(cls) -> FactoryHooks:
        return FactoryHooks(names_its_models=True)


def checked_result(result: Any, trainable: Trainable, step: str) -> dict[str, Any]:
    """`result`, once it is known to be what the method `step` should return."""
    if not isinstance(result, dict):
        raise ConfigError(
            f'{type(trainable).__name__}.{step} must return a dict such as {{"loss": loss}}, '
            f"not {describe(result)}."
        )
    return result
