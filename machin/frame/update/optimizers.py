"""A framework's optimizers with their schedulers."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, Literal, NamedTuple, Protocol, overload, runtime_checkable

import torch
from torch import Tensor, nn, optim
from torch.optim.lr_scheduler import CyclicLR, LRScheduler, OneCycleLR, ReduceLROnPlateau

from machin.errors import ConfigError

OptimizerClass = Callable[..., optim.Optimizer]
Interval = Literal["batch", "epoch"]
SchedulerKwargs = Sequence[Mapping[str, Any]] | Mapping[str, Any]


@runtime_checkable
class WrappedScheduler(Protocol):
    """What Accelerate's `prepare` makes of a scheduler."""

    scheduler: LRScheduler
    optimizers: Sequence[optim.Optimizer]


def bare_scheduler(scheduler: Any) -> Any:
    """The scheduler itself, whose kind says when it steps."""
    is_wrapped = not isinstance(scheduler, LRScheduler) and hasattr(scheduler, "scheduler")
    return scheduler.scheduler if is_wrapped else scheduler


def is_scheduler_of(scheduler: Any, optimizer: Any) -> bool:
    """Either may be wrapped, but a wrapper has the groups of the optimizer inside."""
    own = bare_scheduler(scheduler).optimizer
    return own is optimizer or own.param_groups is getattr(optimizer, "param_groups", None)


def parameters_of(optimizer: optim.Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def in_common(first: Iterable[Tensor], second: Iterable[Tensor]) -> bool:
    """Whether a parameter that is not frozen is among both of these."""
    return not {id(p) for p in first if p.requires_grad}.isdisjoint(map(id, second))


class Share(NamedTuple):
    """An optimizer's part in one step of several optimizers."""

    optimizer: optim.Optimizer
    parameters: list[Tensor]
    """Those that it steps."""
    left_alone: Sequence[Tensor] = ()
    """Its other parameters, which belong to an optimizer before it."""

    def alone(self) -> AbstractContextManager[None]:
        """A block in which the optimizer sees only the gradients that are its own."""
        return self._hiding() if self.left_alone else nullcontext()

    @contextmanager
    def _hiding(self) -> Iterator[None]:
        hidden = [(parameter, parameter.grad) for parameter in self.left_alone]
        for parameter, _ in hidden:
            parameter.grad = None
        try:
            yield
        finally:
            for parameter, grad in hidden:
                parameter.grad = grad


def shares_of(
    optimizers: Sequence[optim.Optimizer], skipped: Collection[optim.Optimizer] = ()
) -> list[Share]:
    """Give each parameter to the first of `optimizers` that has it, and drop the `skipped`."""
    for item in optimizers:
        if not hasattr(item, "param_groups"):
            raise ConfigError(f"optimize takes a loss and optimizers, not a {type(item).__name__}.")
    if len(optimizers) == 1:
        return [] if (only := optimizers[0]) in skipped else [Share(only, parameters_of(only))]
    shares, taken = [], set[int]()
    for optimizer in dict.fromkeys(optimizers):
        parameters = parameters_of(optimizer)
        own = [p for p in parameters if id(p) not in taken]
        if optimizer not in skipped and own:
            shares.append(Share(optimizer, own, [p for p in parameters if id(p) in taken]))
        taken.update(map(id, own))
    return shares


def build_optimizer(
    cls: OptimizerClass,
    parameters: Iterable[Any],
    learning_rate: float,
    kwargs: Mapping[str, Any],
    name: str,
) -> optim.Optimizer:
    """An optimizer for the parameters of the model `name`. Adam and AdamW are fused by default."""
    parameters = [_listed(item) for item in parameters]
    tensors = [
        p for item in parameters for p in (item["params"] if isinstance(item, dict) else [item])
    ]
    if not tensors:
        raise ConfigError(f"{name} has no parameters to train.")
    fusable = all(p.is_floating_point() and p.device.type in ("cpu", "cuda") for p in tensors)
    chosen = kwargs.keys() & {"fused", "foreach", "differentiable"}
    if cls in (optim.Adam, optim.AdamW) and fusable and not chosen:
        kwargs = {**kwargs, "fused": True}
    try:
        return cls(parameters, lr=learning_rate, **kwargs)
    except (TypeError, ValueError) as error:
        raise ConfigError(f"the optimizer cannot be built: {error}") from error


def parameters_in(trained: Any) -> list[Any]:
    """The parameters of a model, a tensor, or several of those. Parameter groups stay as such."""
    if isinstance(trained, nn.Module):
        return list(trained.parameters())
    if isinstance(trained, Tensor | dict):
        return [trained]
    if isinstance(trained, str) or not isinstance(trained, Iterable):
        raise ConfigError(
            f"an optimizer trains models or parameters, not a {type(trained).__name__}."
        )
    found = [item for part in trained for item in parameters_in(part)]
    return list({id(item): item for item in found}.values())  # models may share layers


def _listed(item: Any) -> Any:
    """A parameter group whose parameters can be read more than once."""
    return item | {"params": parameters_in(item["params"])} if isinstance(item, dict) else item


def build_scheduler(
    cls: Callable[..., Any], optimizer: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> LRScheduler:
    try:
        return cls(optimizer, *args, **kwargs)
    except (TypeError, ValueError) as error:
        raise ConfigError(f"the lr_scheduler cannot be built: {error}") from error


def interval_of(scheduler: Any, chosen: Interval | None) -> Interval:
    """When a scheduler steps: as the user chose, or else as its kind is meant to."""
    scheduler = bare_scheduler(scheduler)
    if chosen == "batch" and isinstance(scheduler, ReduceLROnPlateau):
        raise ConfigError("ReduceLROnPlateau follows an epoch's metric, not each batch.")
    return chosen or ("batch" if isinstance(scheduler, OneCycleLR | CyclicLR) else "epoch")


def step_scheduler(scheduler: Any) -> None:
    """Step it, and explain the error of a `OneCycleLR` whose run is longer than its schedule."""
    try:
        scheduler.step()
    except ValueError as error:
        bare = bare_scheduler(scheduler)
        if not (isinstance(bare, OneCycleLR) and bare.last_epoch > bare.total_steps):
            raise
        raise ConfigError(
            f"training goes on past the {bare.total_steps:,} steps of its OneCycleLR. A resumed "
            "run keeps the schedule that it began with, so start a new run with a longer one. "
            "With init_from, that begins from this run's weights."
        ) from error


class Optimizers:
    """Builds optimizers of one class, each with its scheduler, and keeps them in order.

    Args:
        cls: The optimizers' class.
        kwargs: The keywords of each, apart from its learning rate.
        scheduler: The schedulers' class, if they have any.
        scheduler_args: The arguments of each optimizer's scheduler.
        scheduler_kwargs: The keywords of each optimizer's scheduler, or one mapping for all.
    """

    def __init__(
        self,
        cls: OptimizerClass,
        kwargs: Mapping[str, Any],
        scheduler: Callable[..., LRScheduler] | None = None,
        scheduler_args: Sequence[Sequence[Any]] | None = None,
        scheduler_kwargs: SchedulerKwargs | None = None,
    ) -> None:
        if scheduler is None and (any(scheduler_args or ()) or any(scheduler_kwargs or ())):
            raise ConfigError("lr_scheduler_args and lr_scheduler_kwargs need an lr_scheduler.")
        if "lr" in kwargs:
            raise ConfigError("optimizer_kwargs, lr: use the learning rate keywords instead.")
        self.items: tuple[optim.Optimizer, ...] = ()
        self.names: list[str] = []
        self.schedulers: list[LRScheduler] = []
        self._first: Tensor | None = None
        self._has_built = False
        self._cls, self._kwargs, self._scheduler = cls, dict(kwargs), scheduler
        self._for_all = scheduler_kwargs if isinstance(scheduler_kwargs, Mapping) else {}
        self._entries: dict[str, Any] = {
            "args": scheduler_args,
            "kwargs": None if self._for_all else scheduler_kwargs,
        }

    def unused_keyword(self) -> str | None:
        """A keyword that was given, but that no optimizer has been built or scheduled with."""
        if self._scheduler is not None and not self.schedulers:
            return "lr_scheduler"
        if self._has_built:
            return None
        return (
            "optimizer_kwargs" if self._kwargs else None if self._cls is optim.Adam else "optimizer"
        )

    @property
    def device(self) -> torch.device | None:
        """Where the first model that is trained lives."""
        return None if self._first is None else self._first.device

    def add(self, trained: Any, learning_rate: float | None, name: str) -> optim.Optimizer:
        """Build the next optimizer, for the model `name`, or take one that is built already."""
        if isinstance(trained, optim.Optimizer) != (learning_rate is None):
            raise ConfigError(
                "add_optimizer takes a model or parameters with a learning rate, or an optimizer "
                "without one."
            )
        optimizer = trained
        if learning_rate is not None:
            parameters = parameters_in(trained)
            optimizer = build_optimizer(self._cls, parameters, learning_rate, self._kwargs, name)
            self._has_built = True
        if self._scheduler is not None:
            self.schedulers.append(self._schedule(self._scheduler, optimizer, len(self.items)))
        self.items += (optimizer,)
        self.names.append(name)
        self._first = parameters_of(optimizer)[0] if self._first is None else self._first
        return optimizer

    def _schedule(self, cls: Callable[..., Any], optimizer: optim.Optimizer, index: int) -> Any:
        for kind, entries in self._entries.items():
            if entries and index >= len(entries):
                raise ConfigError(
                    f"lr_scheduler_{kind} needs one entry per optimizer; it is short."
                )
        args: Any
        kwargs: Any
        args, kwargs = (entries[index] if entries else {} for entries in self._entries.values())
        return build_scheduler(cls, optimizer, args, kwargs or self._for_all)

    def check_complete(self) -> None:
        """Refuse the schedulers' settings that no optimizer has taken."""
        for kind, entries in self._entries.items():
            if entries and any(entries[len(self.items) :]):
                raise ConfigError(
                    f"lr_scheduler_{kind} has {len(entries)} entries, but the optimizers are "
                    f"those of {', '.join(self.names)}."
                )

    def replace(self, optimizers: Sequence[optim.Optimizer]) -> None:
        """Take other optimizers. Each one that is new gets a new scheduler."""
        if optimizers and not self.items:
            raise ConfigError("optimizers: there is none to replace. Pass each to add_optimizer.")
        if len(optimizers) != len(self.items) or not all(
            isinstance(item, optim.Optimizer) for item in optimizers
        ):
            raise ConfigError(f"optimizers: expected one each for {', '.join(self.names)}.")
        if self._scheduler is not None:
            self.schedulers = [
                old if old.optimizer is new else self._schedule(self._scheduler, new, index)
                for index, (old, new) in enumerate(zip(self.schedulers, optimizers, strict=True))
            ]
        self.items = tuple(optimizers)


class LearningRate:
    """A class attribute that exposes the current learning rate of some optimizers.

    With `learning_rate = LearningRate("qnet")` in a class, `agent.learning_rate` can be read, set,
    and moved by `schedules`. Setting it changes every parameter group of those optimizers, and
    reading it gives the rate of the first.

    Args:
        names: The names that `add_optimizer` gave those optimizers.
    """

    def __init__(self, *names: str) -> None:
        self._names = names

    def _groups(self, framework: Any) -> list[dict[str, Any]]:
        owned: Optimizers = framework.__machin_optimizers__
        pairs = zip(owned.names, owned.items, strict=True)
        return [group for name, item in pairs if name in self._names for group in item.param_groups]

    @overload
    def __get__(self, framework: None, cls: type) -> "LearningRate": ...
    @overload
    def __get__(self, framework: object, cls: type) -> float: ...
    def __get__(self, framework: object, cls: type) -> Any:
        if framework is None:
            return self
        if not (groups := self._groups(framework)):
            raise AttributeError(f"{cls.__name__} has no optimizer for {self._names[0]}")
        return groups[0]["lr"]

    def __set__(self, framework: object, rate: float) -> None:
        for group in self._groups(framework):
            group["lr"] = rate
