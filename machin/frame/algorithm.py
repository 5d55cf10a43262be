"""`Algorithm`: the base of the shipped algorithms, and the short way to write one."""

import functools
import math
import os
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar

import torch
from gymnasium import Space, spaces
from pydantic import Field
from torch import Tensor, nn
from torch.optim import Adam, Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from machin.arguments import Count, Fraction, Positive, checked
from machin.capture import watch
from machin.capture.captured import Captured
from machin.data.dataset import Dataset
from machin.data.dataset import load as load_dataset
from machin.distributed import collectives, world_size
from machin.env import spaces as conversion
from machin.env.parts import parts_of
from machin.errors import CheckpointError, ConfigError
from machin.frame import persistence
from machin.frame.acting import Acting, taking_raw_states
from machin.frame.action_spaces import check_spaces, has_other_bounds
from machin.frame.buffers import Batch, Buffer, PrioritizedBuffer, View, trajectories
from machin.frame.buffers.batch import as_batch, as_episode, unflattened
from machin.frame.buffers.dataset_ring import DatasetRing
from machin.frame.buffers.replay import Draw, Flat, Replay
from machin.frame.buffers.sequences import Sequences
from machin.frame.calling import is_shipped
from machin.frame.devices import CPU, sent
from machin.frame.diagnostics import Diagnostics
from machin.frame.factory.schema import FactoryHooks
from machin.frame.inputs import Inputs, boundary_of_predict
from machin.frame.losses import reduce_losses, value_loss
from machin.frame.persistence import Place
from machin.frame.player import Player
from machin.frame.recurrence import Recurrence, takes_rows_for_steps
from machin.frame.scope import Scope, scope_of
from machin.frame.trainable import Trainable, TrainableInternals
from machin.frame.unread import UnreadLosses, as_numbers, require_finite_losses
from machin.frame.update.optimizers import (
    OptimizerClass,
    Optimizers,
    SchedulerKwargs,
    step_scheduler,
)
from machin.frame.update.rules import Precision, StepRules
from machin.frame.update.schedules import Schedules
from machin.frame.update.shortcut import shortcut_to
from machin.frame.update.sync import AllReduce
from machin.frame.update.updater import PER_ROW, Step, Updater
from machin.model.features import observation_parts
from machin.model.noise import ColoredNoise
from machin.model.normalization import Moments, RewardNormalizer, StateNormalizer
from machin.model.recurrent import MEMORY, memory_size_of

Criterion = Callable[..., Tensor]

_MACHINS_HOOKS = ("reward_function", "action_get_function")
_SEQUENCE_LENGTH, _BURN_IN = 16, 4
SequenceSteps = Annotated[int, Field(ge=1, le=10_000)]


def require_concatenated(concatenate_samples: bool) -> None:
    """Check the keyword of `update` that programs written for the original Machin pass."""
    if not concatenate_samples:
        raise ConfigError(
            f"update, concatenate_samples: {concatenate_samples!r} is not supported, because "
            "batches are always concatenated tensors: the buffer keeps one tensor per field. Leave "
            "the keyword out, and pad states that differ in size to one shape."
        )


def _members(model: nn.Module) -> Iterable[nn.Module]:
    return model if isinstance(model, nn.ModuleList) else [model]


@dataclass(frozen=True)
class AlgorithmInternals(TrainableInternals):
    """What a runner needs in order to train on environments. Each function is a method's."""

    make_replay: Callable[[], Replay]
    warn_of_unused_options: Callable[[], None]
    schedules: Schedules
    acting: Acting
    inputs: Inputs
    steps_per_update: Callable[[int], int]
    default_update_every: Callable[[int], int]
    end_episodes: Callable[[list[int] | None], None]
    join_ranks: Callable[[bool], None]
    own_moments: Callable[[], list[Moments]]
    warn_of_lost_rows: Callable[[], None]
    unread_losses: UnreadLosses
    diagnostics: Diagnostics
    moving_settings: Callable[[], dict[str, float]]
    prepare_for_run: Callable[[Callable[[], Any] | None], None]
    is_for_datasets: bool


class Algorithm(Trainable):
    """The base class of reinforcement learning algorithms, which learn from stored transitions.

    A subclass declares its models, calls `add_optimizer`, and writes `policy` and `train_step`. A
    training loop, such as `EnvRunner`, acts with `policy`, stores what happened with one of the
    `store_` methods, and calls `update`. docs/writing-an-algorithm.md is the guide.

    A state is a dict of tensors whose first dimension is the batch, written `B` in shapes. Its
    entries are passed to a model's `forward` by name.

    Args:
        optimizer: The class of the optimizers that `add_optimizer` builds.
        criterion: The loss between a value estimate and its target. It is an instance or a
            function, and None means `MSELoss()`.
        batch_size: The number of transitions in each batch that is trained on.
        discount: The discount factor (gamma) on rewards that come one step later.
        gradient_max: The limit to which the gradients' norm is clipped in each optimizer step. It
            applies to each call of `optimize`, and infinity means no clipping.
        replay_size: The most transitions that the replay buffer holds.
        replay_device: The device on which the replay buffer keeps its transitions.
        replay_buffer: A `Buffer` of your own, in place of `replay_size` and `replay_device`. None
            builds one from those.
        optimizer_kwargs: Keyword arguments for every optimizer, apart from the learning rate.
        lr_scheduler: The class of the learning rate scheduler that each optimizer gets. None means
            no scheduler.
        lr_scheduler_args: The schedulers' positional arguments, as a list with an entry for each
            optimizer.
        lr_scheduler_kwargs: The schedulers' keyword arguments: one mapping for all, or a list with
            an entry for each optimizer.
        schedules: Linear schedules for float attributes and learning rates, as
            `{name: {"start", "end", "fraction"}}`. Each moves from `start` (by default its own
            value) to `end` over that fraction of the run (by default all of it). In a loop of your
            own, `advance` moves them.
        normalize_state: Standardise float states by their running mean and standard deviation.
        normalize_reward: Divide rewards by the running standard deviation of the discounted return.
        visualize: Draw each loss's autograd graph once.
        visualize_dir: The directory for the drawings of `visualize`.
        compile: Compile the update and the exploring policy.
        accumulate: The number of batches whose gradients are averaged for one optimizer step.
        mixed_precision: True or "bf16" runs the updates in bfloat16, and "fp16" in float16 with
            loss scaling. Acting keeps the models' own precision.
        sequence_length: For recurrent models, the most steps of an episode that are trained on as
            one sequence. None means 16.

    Attributes:
        on_policy: Whether `update` trains on the whole buffer and clears it, instead of sampling
            from it.
        action_spaces: The classes of Gymnasium action space that the algorithm can act in.
        action_space: The space that `set_spaces`, a runner or a loaded version gave, or None.
        state_normalizer: The running statistics of the states. None without `normalize_state`.
        reward_normalizer: The running statistics of the returns. None without `normalize_reward`.
        update_count: The number of training steps so far. An `update` that trains on several
            minibatches counts each.
        losses: The losses of the latest `update`, as floats by name.

    Example:
        >>> import torch
        >>> from torch import nn
        >>> from machin import Algorithm
        >>> from machin.frame import call
        >>> class Bandit(Algorithm):
        ...     _is_top = _is_restorable = ["qnet"]
        ...
        ...     def __init__(self, qnet: nn.Module, **options):
        ...         super().__init__(**options)
        ...         self.qnet = qnet
        ...         self.qnet_optim = self.add_optimizer(qnet, 1e-2)
        ...
        ...     def policy(self, state, explore):
        ...         values = call(self.qnet, state)
        ...         best = values.argmax(1, keepdim=True)
        ...         return {"action": values.softmax(1).multinomial(1) if explore else best}
        ...
        ...     def train_step(self, batch):
        ...         value = call(self.qnet, batch.state).gather(1, batch.action)
        ...         loss = self.td_loss(value, batch.reward)
        ...         self.optimize(loss, self.qnet_optim)
        ...         return {"value_loss": loss}
        >>> agent, state = Bandit(nn.Linear(4, 2)), {"state": torch.randn(1, 4)}
        >>> step = dict(state=state, next_state=state, reward=1.0, terminal=True)
        >>> agent.store_transition(step | agent.policy(state, explore=True))
        >>> loss = agent.update()
        >>> agent.losses == {"value_loss": loss}
        True
    """

    _is_stateful = ["replay_buffer", "update_count"]
    _state_keys = {"_progress": "_progress"}

    on_policy: ClassVar[bool] = False
    action_spaces: ClassVar[tuple[type, ...]] = (spaces.Discrete, spaces.Box)
    _sets_priorities: ClassVar[bool] = False
    _takes_recurrent_models: ClassVar[bool] = True
    _burn_in_steps: int | None = None
    _added_views: tuple[View, ...] = ()
    _colored_noise: ColoredNoise | None = None
    _is_for_datasets: ClassVar[bool] = False
    _empty_update: ClassVar[float | tuple[float, ...]] = 0.0  # what `update` gives with no data

    @checked
    def __init__(
        self,
        optimizer: OptimizerClass = Adam,
        criterion: Criterion | None = None,
        *,
        batch_size: Count = 100,
        discount: Fraction = 0.99,
        gradient_max: Positive = math.inf,
        replay_size: Count = 500_000,
        replay_device: str | torch.device = "cpu",
        replay_buffer: Buffer | None = None,
        optimizer_kwargs: Mapping[str, Any] | None = None,
        lr_scheduler: Callable[..., LRScheduler] | None = None,
        lr_scheduler_args: Sequence[Sequence[Any]] | None = None,
        lr_scheduler_kwargs: SchedulerKwargs | None = None,
        schedules: Mapping[str, Mapping[str, Any]] | None = None,
        normalize_state: bool = False,
        normalize_reward: bool = False,
        visualize: bool = False,
        visualize_dir: str | os.PathLike[str] = "",
        compile: bool = False,
        accumulate: Count = 1,
        mixed_precision: Precision = False,
        sequence_length: SequenceSteps | None = None,
    ) -> None:
        if isinstance(criterion, type):
            raise ConfigError(f"criterion is an instance, such as {criterion.__name__}().")
        if ReduceLROnPlateau in getattr(lr_scheduler, "__mro__", ()):
            raise ConfigError("lr_scheduler: ReduceLROnPlateau needs a metric, and gets none here.")
        super().__init__(
            optimizer,
            optimizer_kwargs=optimizer_kwargs,
            lr_scheduler=lr_scheduler,
            lr_scheduler_args=lr_scheduler_args,
            lr_scheduler_kwargs=lr_scheduler_kwargs,
            gradient_max=gradient_max,
            accumulate=accumulate,
            mixed_precision=mixed_precision,
            compile=compile,
        )
        self.replay_buffer = (
            Buffer(replay_size, replay_device) if replay_buffer is None else replay_buffer
        )
        self.state_normalizer = StateNormalizer() if normalize_state else None
        self.reward_normalizer = RewardNormalizer() if normalize_reward else None
        self._update_diagnostics, self._sequence_steps = Diagnostics(), sequence_length
        self._unread_losses = UnreadLosses(self._update_diagnostics)
        self._schedules = Schedules(schedules or {})
        self._acting = Acting(f"{type(self).__name__}'s acting")
        self._known_inputs = Inputs()
        self.criterion = nn.MSELoss() if criterion is None else criterion
        self.batch_size, self.discount = batch_size, discount
        self.visualize, self.visualize_dir = visualize, visualize_dir
        self.action_space: Space[Any] | None = None
        self.update_count = 0
        self.losses: dict[str, float] = {}

    def _make_updater(self, optimizers: Optimizers) -> Updater:
        name = f"{type(self).__name__}'s update"
        return Updater(optimizers, name, self._saving.warn_once, direct_kernels=True)

    def _keep_step_options(self, accumulate: int, precision: Precision, interval: object) -> None:
        # Not as attributes of those names, which a subclass may be using for its own ends.
        self._first_rules = StepRules(self.gradient_max, self._backward, accumulate, precision)

    def __init_subclass__(cls, **kwargs: Any) -> None:
        """Make the subclass's `policy` take raw states from outside, whoever wrote it."""
        super().__init_subclass__(**kwargs)
        if not getattr(body := cls.policy, "takes_raw_states", False):
            cls.policy = taking_raw_states(body, cls.__name__)  # type: ignore[method-assign]

    def __machin_post_init__(self) -> None:
        super().__machin_post_init__()
        name = type(self).__name__
        if isinstance(self.replay_buffer, PrioritizedBuffer) and not self._sets_priorities:
            raise ConfigError(
                f"replay_buffer: {name} is no OffPolicyAlgorithm, so has no priorities."
            )
        for hook in filter(functools.partial(hasattr, self), _MACHINS_HOOKS):
            self._saving.warn_once(
                f"the library never calls {name}.{hook}, as the original Machin did. To change "
                "the target, override compute_target."
            )
        self._schedules.start(self)
        self._acting = Acting(f"{name}'s acting", self._floats_that_change(), self.top_models)
        self._acting.noise = self._colored_noise
        models = dict(zip(self._is_top, self.top_models, strict=True))
        if any(map(memory_size_of, (layer for m in models.values() for layer in _members(m)))):
            self._require_memory_can_apply()
            self._acting.recurrence = Recurrence(models, self._target_pairs.online_of)
        elif self._sequence_steps is not None or self._burn_in_steps is not None:
            raise ConfigError("sequence_length and burn_in have no use without a recurrent model.")

    def _require_memory_can_apply(self) -> None:
        if not self._takes_recurrent_models:
            raise ConfigError(
                f"{type(self).__name__} takes no recurrent model. PPO, A2C, DQN, RAINBOW, PQN, "
                "DDPG, TD3, SAC, DiscreteSAC and TQC do."
            )
        others = {
            "accumulate": self._first_rules.accumulate > 1,
            "a replay_device other than the CPU": self._make_replay().ring.device != CPU,
            **dict.fromkeys(self._options_of_replay(), True),
            "add_view": self._added_views,
        }
        for name in filter(others.get, others):
            raise ConfigError(f"a recurrent model does not go together with {name}.")

    # What an author writes.

    def policy(self, state: Mapping[str, Tensor], explore: bool) -> dict[str, Tensor]:
        """Choose an action for each state of a batch.

        Args:
            state: Tensors `[B, ...]` by name. Callers pass raw states. The body sees them
                normalised, and runs without gradients.
            explore: True while training, and false for the greedy action.

        Returns:
            `action`, and whatever else should be stored with it, each `[B, ...]`. With recurrent
            models, callers also pass `state["memory"]`, and get `next_memory`. The body sees
            neither.
        """
        raise NotImplementedError(f"{type(self).__name__} does not define policy.")

    def train_step(self, batch: Batch) -> dict[str, Tensor]:
        """Train on one batch of transitions: compute each loss, and pass it to `optimize`.

        This is what `compile` compiles. Call it through `update` or `learn`.

        Args:
            batch: The transitions, normalised and on the models' device.

        Returns:
            The losses, and any other numbers to log, as one-element tensors by name.
        """
        raise NotImplementedError(f"{type(self).__name__} does not define train_step.")

    def compute_target(self, batch: Batch) -> Tensor:
        """Compute the value that each of a batch's estimates is trained towards.

        Override it to change the target of an algorithm that has one.

        Args:
            batch: The transitions, normalised and on the models' device.

        Returns:
            The target of each transition, `[B, 1]`.
        """
        raise NotImplementedError(f"{type(self).__name__} does not define compute_target.")

    # An update, from the buffer to the new weights.

    def update(self, *, concatenate_samples: bool = True) -> Any:
        """Train on one sampled batch. If `on_policy`, train on the whole buffer and clear it.

        Args:
            concatenate_samples: Accepted for programs written for the original Machin. It must be
                true, because batches are always concatenated tensors.

        Returns:
            What `train_step` returned, in its order: one float, or a tuple of several. An empty
            buffer changes nothing, and gives 0.0, or a tuple of zeros in a shipped algorithm that
            returns several.

        Raises:
            ConfigError: If `concatenate_samples` is false.
            TrainingError: If a loss is not finite.
        """
        require_concatenated(concatenate_samples)
        if not self.replay_buffer.size():
            return self._empty_update
        self._warn_of_lost_rows()
        losses = self.learn(self.replay_buffer.all_rows() if self.on_policy else None)
        if self.on_policy:
            self.replay_buffer.clear()
        return next(iter(losses.values())) if len(losses) == 1 else tuple(losses.values())

    def learn(
        self,
        rows: Tensor | None = None,
        skip: Collection[Optimizer] = (),
        update_target: bool = True,
    ) -> dict[str, float]:
        """Take one update: draw a batch, run `train_step` on it, and move the target networks.

        Args:
            rows: The row numbers in the buffer to train on, `[B]`. None draws a sample.
            skip: The optimizers for which `optimize` does nothing in this update.
            update_target: Whether the target networks move towards the trained ones.

        Returns:
            The losses by name, which are also in `losses`.

        Raises:
            TrainingError: If a loss is not finite.
        """
        shortcuts, skip = self._step_updater.captured.shortcuts, tuple(skip)
        shortcut = shortcuts.get((skip, update_target)) if shortcuts and rows is None else None
        if shortcut is None or (losses := shortcut()) is None:
            losses = self._draw_and_train(rows, skip, update_target)
        self.update_count += 1
        self.losses = losses = self._update_diagnostics.take(losses)
        require_finite_losses(losses, self.update_count)
        if update_target:
            self._copy_target_pairs_if_due()
        return losses

    def _draw_and_train(
        self, rows: Tensor | None, skip: Collection[Optimizer], update_target: bool
    ) -> dict[str, float]:
        replay, captured = self._make_replay(), self._step_updater.captured
        draw = replay.draw(self.batch_size * self._first_rules.accumulate, rows)
        ring, device = replay.ring, self._step_updater.optimizers.device
        if ring.trajectories.is_suspected:
            self._warn_of_trajectories()
        if (recurrence := self._acting.recurrence) is not None and not recurrence.is_checked:
            recurrence.check(self, self._sample_for_models(draw["rows"][:8]))
        if device is None or device == CPU == ring.device:
            if self.compile:
                ring.prepare_to_compile(self.on_policy)
            losses = self._run_update(Algorithm._train_on_draw, draw, skip, update_target)
            if rows is None and len(draw) == 1 and (graph := captured.latest) is not None:
                captured.shortcuts[skip, update_target] = shortcut_to(graph, self, replay)
        else:  # the batch is read out here, so that all of it crosses in one transfer
            batch = replay.fetch(draw, self._discount, device)
            losses = self._run_update(Algorithm._train_on_fetched, batch, skip, update_target)
            losses = sent({name: loss.detach() for name, loss in losses.items()}, CPU)
        if PER_ROW in losses:
            replay.report(draw, losses.pop(PER_ROW))
        return as_numbers(losses)

    def _sample_for_models(self, rows: Tensor) -> Batch:
        """These rows with their states and actions as the models are given them in an update."""
        return self._gather(rows)

    def _learn_without_reading(self, batch: Flat, skip: Collection[Optimizer]) -> dict[str, float]:
        """As `learn`, on a part of a rollout. `_unread_losses.read` fills in the result."""
        losses = self._run_update(Algorithm._train_on_fetched, batch, skip, True)
        self.update_count += 1
        return self._unread_losses.add(losses, self.update_count)

    def _has_own_learn(self) -> bool:
        """Whether the user has replaced `learn`, which then has to see every step."""
        return getattr(self.learn, "__func__", None) is not Algorithm.learn

    def _run_update(
        self, step: Step, inputs: Any, skip: Collection[Optimizer], update_target: bool
    ) -> dict[str, Tensor]:
        if self._schedules.names and self._schedules.progress is None:
            self._saving.warn_once("schedules stand still until advance(progress=...) is called.")
        return self._step_updater.run_in_parts(
            step,
            self,
            inputs,
            update_target,
            rules=self._step_rules(),
            skip=skip,
            numbers=step is Algorithm._train_on_draw,
            batch_size=self.batch_size,
            compile=self.compile,
        )

    def _train_on_draw(self, draw: Draw, update_target: bool) -> dict[str, Tensor]:
        """From row numbers to losses, as a function of tensors. It runs as it is, or compiled."""
        if not torch.is_grad_enabled():  # an update works inside a caller's `no_grad` too
            with torch.enable_grad():
                return Algorithm._train_on_draw(self, draw, update_target)
        replay = self._make_replay()
        # A compiled step depends on every attribute that it reads, so this is read only if needed.
        discount = self.discount if replay.steps > 1 else 1.0
        batch = replay.read(draw, discount, self._step_updater.optimizers.device)
        return self._train_on_batch(batch, "weight" in draw, update_target)

    def _train_on_fetched(self, batch: Flat, update_target: bool) -> dict[str, Tensor]:
        """The same, from the tensors of a batch that has been read already."""
        has_priorities = isinstance(self.replay_buffer, PrioritizedBuffer)
        with torch.enable_grad():
            return self._train_on_batch(unflattened(batch), has_priorities, update_target)

    def _train_on_batch(
        self, batch: Batch, has_priorities: bool, update_target: bool
    ) -> dict[str, Tensor]:
        if (recurrence := self._acting.recurrence) is not None:
            batch = recurrence.join(self, batch)
        with Scope(self, batch.sample_info) as scope:
            losses = self._call_train_step(batch, batch["reward"].device, update_target)
        losses = self._checked_losses(losses)
        if scope.is_weighted and not scope.errors:
            cause = "prioritised replay" if has_priorities else "a view's weight or mask"
            raise ConfigError(
                f"{cause} needs {type(self).__name__}.train_step to take its value loss from "
                "self.td_loss(value, target)."
            )
        if has_priorities:  # the errors leave the step beside the losses, to become priorities
            losses[PER_ROW] = torch.cat(scope.errors, 1).mean(1)
        return losses | scope.notes  # type: ignore[return-value]

    def _make_replay(self) -> Replay:
        """The buffer with all that is done to its batches, as the attributes are at present."""
        normalizers = self.state_normalizer, self.reward_normalizer
        return Replay(self.replay_buffer, *normalizers, sequences=self._sequences_in_batches())

    def _sequences_in_batches(self) -> Sequences | None:
        if self._acting.recurrence is None:
            return None
        burn_in = _BURN_IN if self._burn_in_steps is None else self._burn_in_steps
        length = self._sequence_steps or _SEQUENCE_LENGTH
        return Sequences(length, burn_in, self.on_policy, self.compile)

    def _checked_losses(self, losses: Any) -> dict[str, Tensor]:
        """Without the entries that are None, as the norm from an `optimize` that was skipped is."""
        if isinstance(losses, dict):
            losses = {name: loss for name, loss in losses.items() if loss is not None}
            if all(isinstance(loss, Tensor) and loss.numel() == 1 for loss in losses.values()):
                return losses
        raise ConfigError(
            f"{type(self).__name__}.train_step must return a dict of one-element tensors, "
            'such as {"loss": loss}.'
        )

    @property
    def discount(self) -> Any:
        """The discount factor, a float.

        Inside a `train_step` on n-step returns it is a tensor, `[B, 1]`: the factor to the power of
        each row's number of steps. So a target that is written for one step holds for any number.
        """
        own = scope_of(self).sample_info.discount
        return self._discount if own is None else own

    @discount.setter
    def discount(self, discount: float) -> None:
        self._discount = discount

    def td_loss(self, value: Tensor, target: Tensor) -> Tensor:
        """Compute the criterion's loss between value estimates and their targets.

        It takes the weight and the mask of the batch's `sample_info` into account. Under
        prioritised replay, its errors become the rows' priorities.

        Args:
            value: The estimates that are trained, `[B, 1]`.
            target: What they are trained towards, `[B, 1]`.

        Returns:
            The loss, a scalar.

        Raises:
            ConfigError: If the two shapes differ.
        """
        scope = scope_of(self)
        _, weight, mask = scope.sample_info
        loss = value_loss(value, target, self.criterion, weight, mask)
        if scope.is_weighted:
            scope.note_errors(value - target)
        if not self.on_policy:
            scope.note_mean("q_value", value)
        return loss

    def _mean_value_loss(self, losses: Tensor, errors: Tensor, value: Tensor) -> Tensor:
        """As `td_loss`, for a loss of each row that no criterion gives. All are `[B, 1]`."""
        scope = scope_of(self)
        if scope.is_weighted:
            scope.note_errors(errors)
        scope.note_mean("q_value", value)
        return reduce_losses(losses, scope.sample_info.weight, scope.sample_info.mask)

    def optimize(
        self, loss: Tensor, optimizer: Optimizer, *more: Optimizer, return_norm: bool = False
    ) -> Tensor | None:
        """Backpropagate a loss once, average over the ranks, clip to `gradient_max`, and step.

        It is `Trainable.optimize`, but leaves out the optimizers that `learn` was told to skip.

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
        if self.visualize and not watch.current() and not self._step_updater.is_skipped(optimizer):
            self.visualize_model(loss, self._step_updater.name_of(optimizer), self.visualize_dir)
        norm = super().optimize(loss, optimizer, *more, return_norm=True)
        if norm is not None:
            scope_of(self).note(f"{self._step_updater.name_of(optimizer)}_gradient_norm", norm)
        return norm if return_norm or math.isfinite(self.gradient_max) else None

    def _moving_settings(self) -> dict[str, float]:
        """The settings that are logged as they stand at the end of each epoch."""
        owned = self._step_updater.optimizers
        pairs = zip(owned.names, owned.items, strict=True)
        return {f"{name}_learning_rate": float(item.param_groups[0]["lr"]) for name, item in pairs}

    def _step_rules(self) -> StepRules:
        rules = self._first_rules  # asked for several times in each update, and seldom changed
        if rules.max_norm is not self.gradient_max or rules.backward is not self._backward:
            rules = rules._replace(max_norm=self.gradient_max, backward=self._backward)
        return rules._replace(obstacle="visualize is on") if self.visualize else rules

    def _copy_target_pairs_if_due(self) -> None:
        """The end of an update. It runs in Python, so it may count the updates."""

    def _option_of_optimize(self, rules: StepRules) -> str | None:
        # A train_step that steps by hand may well clip and average the gradients by hand too.
        if rules.accumulate > 1:
            return "accumulate"
        return 'mixed_precision="fp16"' if rules.precision == "fp16" else None

    def _options_of_learn(self) -> list[str]:
        used = {
            "accumulate": self._first_rules.accumulate > 1,
            "mixed_precision": self._first_rules.precision,
        }
        views = (type(view).__name__ for view in self._added_views if not is_shipped(type(view)))
        return [*filter(used.get, used), *self._options_of_replay(), *views]

    def _options_of_replay(self) -> list[str]:
        """The names of the keywords that are on, and that change what a batch is made of."""
        return []

    def _gather(self, rows: Tensor) -> Batch:
        """Rows of the buffer as single steps, normalised and on the models' device."""
        batch = self._make_replay().gather(rows, self._step_updater.optimizers.device)
        return (
            batch
            if (recurrence := self._acting.recurrence) is None
            else recurrence.join(self, batch)
        )

    def _captures(self) -> list[Captured]:
        return [*super()._captures(), self._acting.captured]

    def _floats_that_change(self) -> list[str]:
        changing = [*super()._floats_that_change(), *self._schedules.names]
        return changing + ["_discount"] * ("discount" in (*changing, *self._state_table()))

    # Storing transitions.

    def store_batch(self, batch: Mapping[str, Any]) -> None:
        """Store one step of several environments. Every other `store_` method calls this one.

        Override it to change what is stored, such as the rewards. The states are still raw here.

        Args:
            batch: A dict with the fields of a transition, in which every tensor is `[N, ...]`. Row
                i is a step of environment i, unless the field `env` gives each row's environment.

        Raises:
            ConfigError: If a field is missing or malformed, or a reward is not finite.
        """
        rows = batch if isinstance(batch, Batch) and "env" in batch else as_batch(batch)
        (replay := self._make_replay()).add(rows, self.discount)
        if "env" not in batch:
            replay.ring.trajectories.observe(rows)
            self._warn_of_trajectories()

    def store_transition(self, transition: Mapping[str, Any]) -> None:
        """Store one transition in the replay buffer.

        Args:
            transition: A dict with `state`, `action`, `next_state`, `reward` and `terminal`, and
                optionally `truncated` and fields of your own. The states are dicts of tensors, and
                every tensor has a first dimension of 1.

        Raises:
            ConfigError: If a field is missing or malformed, or a reward is not finite.
        """
        self.store_batch(as_batch(transition, 1))

    def store_episode(self, episode: Iterable[Mapping[str, Any]]) -> None:
        """Store all the transitions of an episode, or after an error none.

        Args:
            episode: The transitions in the order in which they happened, each as for
                `store_transition`. The last one is marked as `truncated` unless it is `terminal`.

        Raises:
            ConfigError: If a field is missing or malformed, or a reward is not finite.
        """
        batches = as_episode(episode)
        if type(self).store_batch is Algorithm.store_batch:  # an override may add fields
            self._make_replay().check(batches)
        for batch in batches:
            self.store_batch(batch)

    def use_dataset(self, dataset: Any) -> None:
        """Have `update` sample from a data set, which is checked first. `OfflineRunner` calls this.

        Spaces and normalisation statistics that the agent does not have yet come from the data.

        Args:
            dataset: A file from `machin eval --record`; a Minari data set, or its id or folder; or
                arrays with D4RL's keys, as a mapping or in an .npz or .hdf5 file.

        Raises:
            ConfigError: If the algorithm is on-policy or recurrent, or its buffer already holds
                transitions of its own.
        """
        name, replay = type(self).__name__, self._make_replay()
        if self.on_policy:
            raise ConfigError(
                f"{name} learns only from its own latest actions, so not from a data set. BC, IQL "
                "and TD3BC are made for one."
            )
        if self._acting.recurrence is not None:
            raise ConfigError("a recurrent model does not go together with a data set.")
        if self.replay_buffer.size() and not isinstance(replay.ring, DatasetRing):
            raise ConfigError("the buffer has transitions of its own. Clear it, or use prior_data.")
        data, inputs = self._read_dataset(dataset), self._known_inputs
        if self.action_space is None or not inputs.parts:
            own = self.action_space
            self.set_spaces(data.spaces[0], data.spaces[1] if own is None else own)
        if not (is_shipped(self.store_batch) and is_shipped(self.replay_buffer.store_batch)):
            self._saving.warn_once("a data set does not pass through your store_batch.")
        self.replay_buffer.use_dataset(data)
        if not any(moments.count for moments in replay.moments()):
            replay.observe_dataset(self.replay_buffer, self.discount)

    def _read_dataset(self, source: Any) -> Dataset:
        return load_dataset(source, self._known_inputs.parts or {}, self.action_space)

    def _prepare_for_run(self, one_env: Callable[[], Any] | None) -> None:
        """Get what the options need, so that a mistake shows before a run begins."""

    def _warn_of_trajectories(self) -> None:
        """Say so if a trajectory was stored as a step of many environments, where that matters."""
        replay = self._make_replay()
        in_order = (
            self.on_policy or replay.steps > 1 or self._added_views or replay.reward_normalizer
        ) or replay.sequences
        if in_order and replay.ring.trajectories.is_suspected:
            self._saving.warn_once(trajectories.ADVICE)

    def _warn_of_lost_rows(self) -> None:
        """Before an update that uses up a rollout, say what it will not learn from."""
        if self.on_policy and (ring := self._make_replay().ring).stored > ring.capacity:
            self._saving.warn_once(
                "a rollout is longer than replay_size, so its start is lost. Raise replay_size, or "
                "update more often."
            )

    # What a training loop calls.

    def predict(self, observation: Any) -> Any:
        """Return the greedy action for one observation, in the form that the environment accepts.

        The observation is converted and checked as in training, once the spaces are known from a
        config, a runner, `set_spaces` or a loaded version. The models run in evaluation mode.

        Args:
            observation: What the environment's `reset` or `step` returned, without a batch
                dimension.

        Raises:
            ConfigError: If the agent is recurrent, and so needs `player`.
        """
        if self._acting.recurrence is not None:
            raise ConfigError(
                f"this {type(self).__name__} is recurrent, so an action depends on the episode so "
                "far, which predict does not know. Make player = agent.player(), call "
                "player(observation), and player.reset() when an episode begins."
            )
        boundary = boundary_of_predict(self, self._known_inputs)
        state = conversion.as_tensors(boundary.observations.stacked([observation]))
        return boundary.actions(self.policy(state, False)["action"].cpu(), 1)[0]

    def player(self) -> Player:
        """Return a `Player`, which acts greedily and keeps a recurrent agent's memory for it."""
        return Player(self)

    def initial_memory(self, count: int = 1) -> Tensor:
        """Return what a recurrent agent's `policy` takes as `state["memory"]` when episodes begin.

        Args:
            count: The number of episodes that begin.

        Returns:
            A blank memory for each, `[count, size]`.

        Raises:
            ConfigError: If the agent has no recurrent model.
        """
        if self._acting.recurrence is None:
            raise ConfigError(f"this {type(self).__name__} has no recurrent model, so no memory.")
        return self._acting.recurrence.blank(count)

    def set_spaces(self, observation_space: Space[Any], action_space: Space[Any]) -> None:
        """Tell the algorithm an environment's spaces, so that its actions keep to their bounds.

        `predict` also converts observations by them. A runner calls this, and so does
        `init_from_config` for a config that has an `env`.

        Args:
            observation_space: The Gymnasium space of one environment's observations.
            action_space: The Gymnasium space of its actions.

        Raises:
            ConfigError: If the spaces do not suit the algorithm or its settings.
        """
        check_spaces(type(self), observation_space, action_space)
        parts = observation_parts(observation_space)
        if self._acting.recurrence is not None and MEMORY in parts:
            raise ConfigError(f"a recurrent agent needs the key {MEMORY} for itself. Rename yours.")
        if self._colored_noise is not None and not isinstance(action_space, spaces.Box):
            raise ConfigError(f"noise_color needs a Box of actions, but they are {action_space}.")
        if has_other_bounds(self.action_space, action_space):
            self._saving.warn_once(
                f"the agent was built for actions in {self.action_space}, and now acts in "
                f"{action_space}. A default network keeps to the former. To build it for the "
                "latter, name that environment as env in its config."
            )
        self.action_space = action_space
        self._known_inputs.parts = parts_of(observation_space)
        for name in self._is_top:  # a constructor may call this before it has built its models
            if takes_rows_for_steps(getattr(self, name, None), self._known_inputs.parts):
                self._saving.warn_once(
                    f"{name} runs a recurrent layer along the rows of a batch, which are unrelated "
                    "steps, so it has no memory. Derive it from machin.model.Recurrent."
                )
                break
        if self.state_normalizer is not None:
            self.state_normalizer.prepare_for(parts)

    def advance(self, steps: int = 0, progress: float | None = None) -> None:
        """Tell the algorithm how far training has come. A runner calls this after each step.

        Args:
            steps: The number of environment steps since the last call. DQN decays its `epsilon`
                once for each.
            progress: The fraction of the run that is done, from 0 to 1, which the `schedules` move
                to. None leaves them where they are.
        """
        if progress is not None:
            self._schedules.move(self, progress)

    @property
    def _progress(self) -> float | None:
        """Where the schedules are. Restoring it moves them there."""
        return self._schedules.progress

    @_progress.setter
    def _progress(self, progress: float | None) -> None:
        self._schedules.move(self, progress)

    def update_lr_scheduler(self) -> None:
        """Step every learning rate scheduler. A runner calls this after each `update`."""
        for scheduler in self.lr_schedulers:
            step_scheduler(scheduler)

    def enable_data_parallel(self) -> None:
        """Take rank 0's weights, and from now on average gradients. Every rank calls this.

        `batch_size` is that of all ranks together, and becomes this rank's share.
        """
        if world_size() > 1:
            collectives.broadcast_tensors(persistence.weights(self))
            self._start_all_reduce()

    def enable_multiprocessing(self) -> None:
        """Move the top models and the state normaliser to memory that child processes share."""
        if self.state_normalizer is not None:
            if not list(self.state_normalizer.buffers()):
                raise ConfigError(
                    "the state normaliser has no shape to share yet. Call set_spaces, or store a "
                    "transition, before enable_multiprocessing."
                )
            self.state_normalizer.share_memory()
        super().enable_multiprocessing()

    # What a runner asks, through `__machin__`. Some algorithms have other answers.

    def _steps_per_update(self, collected: int) -> int:
        """How often an `update` of `collected` new steps calls `train_step`."""
        return 1

    def _default_update_every(self, envs: int) -> int:
        """The steps between two updates, for a run on `envs` environments."""
        return 2_048 if self.on_policy else 1

    def _end_episodes(self, envs: list[int] | None) -> None:
        """These environments (None: all) start anew, and leave their episodes unfinished."""
        self._make_replay().end_episodes(envs)

    def _join_ranks(self, fresh: bool) -> None:
        """Train with the other ranks. Unless the run is `fresh`, they have the same weights."""
        if fresh:
            self.enable_data_parallel()
        self._start_all_reduce()

    def _start_all_reduce(self) -> None:
        if not self._step_updater.sync.in_step:
            self._step_updater.sync = AllReduce(has_equal_shares=True)
            self.batch_size = math.ceil(self.batch_size / world_size())

    def _own_moments(self) -> list[Moments]:
        """The statistics that each rank feeds with its own transitions, and that are merged."""
        return self._make_replay().moments() if self._step_updater.sync.in_step else []

    @property
    def __machin__(self) -> AlgorithmInternals:
        return AlgorithmInternals(
            **vars(super().__machin__),
            make_replay=self._make_replay,
            warn_of_unused_options=self._warn_of_unused_options,
            schedules=self._schedules,
            acting=self._acting,
            inputs=self._known_inputs,
            steps_per_update=self._steps_per_update,
            default_update_every=self._default_update_every,
            end_episodes=self._end_episodes,
            join_ranks=self._join_ranks,
            own_moments=self._own_moments,
            warn_of_lost_rows=self._warn_of_lost_rows,
            unread_losses=self._unread_losses,
            diagnostics=self._update_diagnostics,
            moving_settings=self._moving_settings,
            prepare_for_run=self._prepare_for_run,
            is_for_datasets=self._is_for_datasets,
        )

    @classmethod
    def __machin_factory__(cls) -> FactoryHooks:
        return FactoryHooks(takes_env=True)

    # What is saved.

    def _model_files(self) -> list[str]:
        extra = [] if self.state_normalizer is None else ["state_normalizer"]
        return [*self._is_restorable, *extra]

    def _state_table(self) -> dict[str, Place]:
        table = super()._state_table()
        updater = table.pop("_stepper")
        if self._first_rules.precision == "fp16":  # between updates it holds only that scale
            table["_stepper"] = updater._replace(absent=None)
        if self._colored_noise is not None:
            table["_colored_noise"] = Place(self, "_colored_noise")
        if self.reward_normalizer is not None:
            table["reward_normalizer"] = Place(self, "reward_normalizer")
        return table

    def _saved_metadata(self) -> dict[str, Any]:
        return {
            "action_space": conversion.to_plain(self.action_space),
            "inputs": self._known_inputs.to_plain(),
        }

    def _restore_metadata(self, metadata: Mapping[str, Any]) -> None:
        self._known_inputs.restore(metadata.get("inputs"))
        saved = conversion.from_plain(metadata.get("action_space"))
        if self.action_space is None:
            self.action_space = saved
        elif saved not in (None, conversion.from_plain(conversion.to_plain(self.action_space))):
            self._saving.warn_once(
                f"the weights were trained on actions in {saved}, and now act in "
                f"{self.action_space}. A default network keeps to the former."
            )

    def _check_saved_models(self, attributes: list[str], source: str) -> None:
        if "state_normalizer" in attributes and self.state_normalizer is None:
            raise CheckpointError(
                f"{source} was trained on normalised states. Build the agent with "
                "normalize_state=True."
            )
