"""Tasks that train a model on the shared loaders."""

import copy
import inspect
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from functools import partial
from logging import Logger
from typing import Any

import torch
from torch import Tensor, nn

from machin import rng
from machin.arguments import Count, Finite, Seed, inherits_settings, validate
from machin.checkpoint import prune
from machin.config.references import as_name
from machin.engine import Events, State
from machin.engine.determinism import deterministic_kernels
from machin.engine.events import numbers
from machin.errors import ConfigError, located, suggest
from machin.frame.calling import describe
from machin.frame.devices import parse_device
from machin.frame.nested import moved
from machin.internals import internals
from machin.pipeline.building import build, recipe, require_reference
from machin.pipeline.definitions import with_defaults
from machin.pipeline.profile import Profile, subtable
from machin.pipeline.storage import Storage
from machin.pipeline.task import Definition, Task, value
from machin.pipeline.values import Pending
from machin.supervised import Evaluator, Learner, Runner, batches
from machin.supervised.batches import Pair
from machin.supervised.tally import adapt, comes_from

_SCHEDULERS = ("lr_scheduler", "scheduler")
_TRANSFORMS = ("train_output_transform", "evaluate_output_transform")
_RANGES = {"seed": Seed, "max_epochs": Count, "checkpoint_every": Count, "loss_display": Finite}
_UNSIZED_EPOCH = 1_000  # the batches that loss_display takes a loader without a length to have


class _HookedLearner(Learner):
    prepare: Callable[[Any], Any]

    def _split_loader_batch(self, batch: Any) -> Pair:
        if not isinstance(pair := self.prepare(batch), tuple | list) or len(pair) != 2:
            raise ConfigError(
                f"a prepare hook must return (inputs, targets), not {describe(pair)}."
            )
        return pair[0], pair[1]

    def _move_to_training_device(self, inputs: Any, targets: Any) -> Pair:
        return inputs, targets  # where they are is the hook's choice


class TrainTask(Task):
    """A task that trains a model on the shared `train_loader` and `validate_loader`.

    It provides a copy of the model from the best epoch, in evaluation mode. A subclass may override
    the methods that build each part. docs/pipelines.md lists the keys of its profile.

    Args:
        prefix: The model is shared under the key `<prefix>_model`, or `model` if this is None.
    """

    def __init__(self, prefix: str | None = None) -> None:
        self._key = f"{prefix}_model" if prefix else "model"

    def require(self) -> list[str]:
        return ["train_loader", "validate_loader"]

    def provide(self) -> list[str]:
        return [self._key]

    @classmethod
    def define(cls) -> list[Definition]:
        schedulers = [Definition(name, list, recipe(), optional=True) for name in _SCHEDULERS]
        return [
            value("compare_by", str, default="-loss"),
            value("seed", int, default=0x3A4E),
            value("device", str, default="cpu"),
            value("non_blocking", bool, default=False),
            value("deterministic", bool, default=False),
            value("max_epochs", int, default=100),
            value("loss_display", float, default=0.1),
            Definition("checkpoint_every", int, optional=True),
            value("compile", bool, default=False),
            *(Definition(name, Callable, optional=True) for name in _TRANSFORMS),
            value("model", list, recipe()),
            value("loss_function", list, recipe()),
            value("optimizer", list, [*recipe(), *schedulers]),
            value("metrics", list),
        ]

    def create_model(self, profile: Profile, shared: Storage, logger: Logger) -> nn.Module:
        """Build and return the model, by default as `reference(**kwargs)`.

        Args:
            profile: The table `model` of the task's profile.
            shared: The values that tasks hand to each other.
            logger: The task's own logger.
        """
        return build(profile)

    def create_loss_function(self, profile: Profile, shared: Storage, logger: Logger) -> Any:
        """Build and return the loss function, by default as `reference(**kwargs)`.

        A `reference` that is a function of the outputs and targets is the loss itself, and gets
        `kwargs` at each call.

        Args:
            profile: The table `loss_function` of the task's profile.
            shared: The values that tasks hand to each other.
            logger: The task's own logger.
        """
        if isinstance(getattr(profile.reference, "func", profile.reference), type | nn.Module):
            return build(profile)
        loss = partial(profile.reference, **subtable(profile, "kwargs").data)
        try:
            inspect.signature(loss).bind(None, None)
        except TypeError:
            return build(profile)
        except ValueError:  # a built-in without a signature
            return loss
        return loss

    def create_optimizer(
        self, profile: Profile, shared: Storage, logger: Logger, model: nn.Module
    ) -> tuple[Any, Any]:
        """Build the optimizer and its learning rate scheduler.

        Args:
            profile: The table `optimizer` of the task's profile.
            shared: The values that tasks hand to each other.
            logger: The task's own logger.
            model: The model, already on its device.

        Returns:
            The optimizer, and its scheduler or None.
        """
        optimizer = build(profile, model.parameters())
        name = next(filter(profile.__contains__, _SCHEDULERS), None)
        return optimizer, None if name is None else build(profile[name], optimizer)

    def create_trainer(
        self,
        profile: Profile,
        shared: Storage,
        logger: Logger,
        model: nn.Module,
        loss_function: Any,
        optimizer: Any,
        lr_scheduler: Any,
        output_transform: Callable[..., Any],
        **kwargs: Any,
    ) -> Runner:
        """Build and return the `Runner` that trains the model.

        Args:
            profile: The task's whole profile.
            shared: The values that tasks hand to each other.
            logger: The task's own logger.
            model: The model, already on its device.
            loss_function: What `create_loss_function` returned.
            optimizer: The optimizer that `create_optimizer` returned.
            lr_scheduler: The scheduler that `create_optimizer` returned, or None.
            output_transform: A function of `(x, y, y_pred, loss)`. Its result for each training
                batch becomes the runner's `state.output`.
            **kwargs: The loaders and other settings, which must be passed on to the `Runner`.
        """
        learner = _HookedLearner(model, optimizer, loss_function, lr_scheduler=lr_scheduler)
        learner.prepare = _preparing(self.prepare_train_batch, profile, shared, logger)
        trainer = Runner(learner, **kwargs)

        @trainer.on(Events.TRAIN_BATCH_END)
        def transform_output(state: State) -> None:
            if output_transform is _loss_as_number:  # which spares a transfer from the device
                state.output = state.loss_on_host
            else:
                parts = state.inputs, state.targets, state.outputs, state.loss
                state.output = output_transform(*parts)

        return trainer

    def create_evaluator(
        self,
        profile: Profile,
        shared: Storage,
        logger: Logger,
        model: nn.Module,
        loss_function: Any,
        optimizer: Any,
        lr_scheduler: Any,
        output_transform: Callable[..., Any],
        **kwargs: Any,
    ) -> Evaluator:
        """Build and return the `Evaluator` that validates the model.

        Args:
            profile: The task's whole profile.
            shared: The values that tasks hand to each other.
            logger: The task's own logger.
            model: The model, already on its device.
            loss_function: What `create_loss_function` returned.
            optimizer: The optimizer that `create_optimizer` returned.
            lr_scheduler: The scheduler that `create_optimizer` returned, or None.
            output_transform: A function of `(x, y, y_pred)` that returns the `(y_pred, y)` that the
                metrics get.
            **kwargs: The loader and the metrics, which must be passed on to the `Evaluator`.
        """
        learner = _HookedLearner(model, None, loss_function)
        learner.prepare = _preparing(self.prepare_validate_batch, profile, shared, logger)

        def step(batch: Pair) -> dict[str, Any]:
            result = learner.eval_step(batch)
            pair = output_transform(*batch, result["outputs"])
            if isinstance(pair, Mapping) and pair.keys() >= {"y_pred", "y"}:
                pair = pair["y_pred"], pair["y"]
            if not isinstance(pair, tuple | list) or len(pair) != 2:
                raise ConfigError(f"{_TRANSFORMS[1]}: expected (y_pred, y), not {describe(pair)}.")
            return result | {"outputs": pair[0], "targets": pair[1]}

        return Evaluator(learner, step=step, **kwargs)

    def prepare_train_batch(
        self,
        profile: Profile,
        shared: Storage,
        logger: Logger,
        batch: Any,
        device: torch.device,
        non_blocking: bool,
    ) -> Pair:
        """Split a batch into `(inputs, targets)`, and return those on the device.

        `prepare_train_batch` gets the training batches, and `prepare_validate_batch` the validation
        batches. Overriding one does not change the other.

        Args:
            profile: The task's whole profile.
            shared: The values that tasks hand to each other.
            logger: The task's own logger.
            batch: The batch, as the loader gave it.
            device: The model's device.
            non_blocking: Whether the copy to the device may be asynchronous.
        """
        return moved(batches.split(batch), device, non_blocking)

    prepare_validate_batch = prepare_train_batch

    def register_metrics(
        self, profile: Profile, shared: Storage, logger: Logger, metrics: dict[str, Any]
    ) -> dict[str, Any] | None:
        """Add validation metrics of your own. By default it adds none.

        Args:
            profile: The task's whole profile.
            shared: The values that tasks hand to each other.
            logger: The task's own logger.
            metrics: The metrics of the profile, by name. You may add to this dict.

        Returns:
            None to use `metrics`, or a dict of metrics to use in its place.
        """
        return None

    def register_handlers(
        self,
        profile: Profile,
        shared: Storage,
        logger: Logger,
        model: nn.Module,
        trainer: Runner,
        evaluator: Evaluator,
        context: dict[str, Any],
    ) -> None:
        """Add event handlers with `trainer.on(event)`, before training. By default it adds none.

        Args:
            profile: The task's whole profile.
            shared: The values that tasks hand to each other.
            logger: The task's own logger.
            model: The model, already on its device.
            trainer: What `create_trainer` returned.
            evaluator: What `create_evaluator` returned.
            context: A dict with "loss_function", "optimizer", "lr_scheduler" and "metrics". You may
                keep values of your own in it.
        """

    def invoke(self, profile: Profile, shared: Storage, logger: Logger) -> None:
        profile = Profile(with_defaults(profile.data, TrainTask.define()))
        self._check(profile)
        rng.seed(profile.seed)
        with deterministic_kernels() if profile.deterministic else nullcontext():
            trainer = self._assemble(profile, shared, logger)
            trainer.fit(profile.max_epochs)
        best = trainer.load_best()
        logger.info("epoch %d is the best.", best["epoch"])
        if self.out is not None:
            trainer.learner.save(
                self.out / "best", None, best["step"], metrics=best, models_only=True
            )
            prune(self.out / "best", last=1)
        shared[self._key] = _copy(trainer.learner.model).eval()

    def _assemble(self, profile: Profile, shared: Storage, logger: Logger) -> Runner:
        hook, device = (profile, shared, logger), parse_device(profile.device)
        model = self.create_model(subtable(profile, "model"), shared, logger)
        model = validate("model", model, nn.Module).to(device)
        loss = self.create_loss_function(subtable(profile, "loss_function"), shared, logger)
        if isinstance(loss, nn.Module):
            loss.to(device)
        made = self.create_optimizer(subtable(profile, "optimizer"), shared, logger, model)
        optimizer, scheduler = validate("create_optimizer()", made, tuple[Any, Any])
        parts = model, loss, optimizer, scheduler
        metrics = {name: _metric(name, item) for name, item in subtable(profile, "metrics").items()}
        metrics = self.register_metrics(*hook, metrics) or metrics

        transform = profile.get(_TRANSFORMS[1], lambda x, y, y_pred: (y_pred, y))
        keywords = {"loader": shared["validate_loader"], "metrics": metrics}
        evaluator = self.create_evaluator(*hook, *parts, transform, **keywords)
        _require(evaluator, Evaluator, "create_evaluator")
        transform = profile.get(_TRANSFORMS[0], _loss_as_number)
        keywords = {"dataloaders": {"train": shared["train_loader"], "valid": evaluator}}
        keywords["monitor"] = _monitor(profile.compare_by, ["loss", *metrics], logger)
        keywords |= {"out": self.out, "compile": profile.compile, "progress": False}
        keywords["checkpoint_every"] = self.out and profile.get("checkpoint_every")
        trainer = self.create_trainer(*hook, *parts, transform, **keywords)
        _require(trainer, Runner, "create_trainer")
        valid = internals(trainer).evaluators.get("valid")
        if valid is not evaluator or trainer.state.out != self.out:
            raise ConfigError("create_trainer: pass its **kwargs on to the Runner.")

        trainer.on(Events.TRAIN_BATCH_END, share=profile.loss_display, logger=logger)(log_loss)
        trainer.on(Events.EPOCH_END, logger=logger)(log_epoch)
        context = {"loss_function": loss, "optimizer": optimizer, "lr_scheduler": scheduler}
        self.register_handlers(*hook, model, trainer, evaluator, context | {"metrics": metrics})
        return trainer

    def _check(self, profile: Mapping[str, Any]) -> None:
        for name in ("model", "loss_function", "optimizer"):
            if self._inherits(f"create_{name}"):
                require_reference(profile.get(name), name)
        if isinstance(optimizer := profile.get("optimizer"), Mapping):
            names = [name for name in _SCHEDULERS if name in optimizer]
            if len(names) > 1:
                raise ConfigError("optimizer.scheduler: it is another name for lr_scheduler.")
            for name in names if self._inherits("create_optimizer") else ():
                require_reference(optimizer[name], f"optimizer.{name}")
        for name, kind in _RANGES.items():
            if name in profile and not isinstance(profile[name], Pending):
                validate(name, profile[name], kind)
        if isinstance(profile.get("device"), str):
            with located("device: "):
                parse_device(profile["device"])
        metrics = profile.get("metrics")
        for name, entry in metrics.items() if isinstance(metrics, Mapping) else ():
            if isinstance(entry, Mapping):
                require_reference(entry, f"metrics.{name}")
            elif isinstance(entry, str | int | float | list | None):
                _metric(name, entry)


@inherits_settings
class SimpleTrainTask(TrainTask):
    """A `TrainTask` that builds the model, the loss and the optimizer from its profile alone."""


def _loss_as_number(x: Any, y: Any, y_pred: Any, loss: Tensor) -> float:
    return loss.item()


def log_loss(state: State, share: float, logger: Logger) -> None:
    if share > 0 and state.crossed(
        max(1, round(share * (state.steps_per_epoch or _UNSIZED_EPOCH)))
    ):
        logger.info(
            "epoch %d, batch %d: loss %.4g", state.epoch + 1, state.batch, state.loss_on_host
        )


def log_epoch(state: State, logger: Logger) -> None:
    values = [f"{k} {v:.4g}" for k, v in numbers(state.metrics).items() if k != "epoch"]
    logger.info("epoch %d: %s", state.epoch + 1, ", ".join(values))


def _copy(model: nn.Module) -> nn.Module:
    """deepcopy refuses a computed tensor, such as the one that `weight_norm` leaves on a layer."""
    held = [value for layer in model.modules() for value in vars(layer).values()]
    computed = [value for value in held if isinstance(value, Tensor) and not value.is_leaf]
    return copy.deepcopy(model, {id(value): value.detach().clone() for value in computed})


def _preparing(hook: Any, profile: Profile, shared: Storage, logger: Logger) -> Any:
    device, non_blocking = parse_device(profile.device), profile.non_blocking
    return lambda batch: hook(profile, shared, logger, batch, device, non_blocking)


def _metric(name: str, entry: Any) -> Any:
    """An instance, a class, a name, or a table with `reference` and `kwargs`."""
    with located(f"metrics.{name}: "):
        entry = as_name(entry) if isinstance(entry, str) else entry
        entry = build(entry) if isinstance(entry, Profile) else entry
        adapt(entry := entry() if isinstance(entry, type) else entry)
    return entry


def _monitor(compare_by: str, known: list[str], logger: Logger) -> str:
    name = compare_by.removeprefix("-").removeprefix("+")
    if name not in known:
        logger.warning("compare_by: no metric %s, so -loss is used.%s", name, suggest(name, known))
        return "-valid_loss"
    return f"{'-' if compare_by.startswith('-') else '+'}valid_{name}"


def _require(made: Any, kind: type, hook: str) -> None:
    if comes_from(made, "ignite"):
        raise ConfigError(
            f"{hook}: an Ignite engine cannot be saved or resumed here. Return a "
            f'machin.supervised.{kind.__name__}: see "Porting from Ignite" in docs/pipelines.md.'
        )
    if not isinstance(made, kind):
        raise ConfigError(f"{hook}: expected a {kind.__name__}, not {describe(made)}.")
