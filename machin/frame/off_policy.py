"""`OffPolicyAlgorithm`: target networks, n-step returns and prioritised replay."""

import copy
from collections.abc import Callable, Collection, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.optim import Adam, Optimizer

from machin.arguments import Count, Fraction, checked
from machin.capture.optimizers import blend
from machin.checkpoint.wrappers import bare_state_dict, load_bare_state_dict
from machin.errors import ConfigError
from machin.frame.algorithm import Algorithm, Criterion, OptimizerClass
from machin.frame.buffers import Batch, PrioritizedBuffer
from machin.frame.calling import require_action_input
from machin.frame.losses import value_loss

_RATE = 0.005
_ERRORS = "errors for the buffer"  # they leave the captured step beside the losses


@dataclass
class _Sample:
    """What the options add to the batch that `train_step` is working on."""

    agent: object
    discount: Tensor | None
    weight: Tensor | None
    errors: list[Tensor] = field(default_factory=list)


_sample: ContextVar[_Sample | None] = ContextVar("sample", default=None)


class OffPolicyAlgorithm(Algorithm):
    """Adds target networks, which follow their online networks after each update.

    They move by `update_rate` every time or, if `update_steps` is set, are copied that seldom.
    With `reward_future_steps`, a row of a batch spans up to that many steps. With `prioritized`,
    rows are sampled by the errors that `td_loss` last saw for them.
    """

    _is_stateful = ["_target_count"]

    _sets_priorities = True
    # The fields that come from the last of n steps.
    _outcome_fields: ClassVar[tuple[str, ...]] = ("next_state", "terminal", "truncated")

    @checked
    def __init__(
        self,
        optimizer: OptimizerClass = Adam,
        criterion: Criterion | None = None,
        *,
        update_rate: Fraction | None = _RATE,
        update_steps: Count | None = None,
        reward_future_steps: Count = 1,
        prioritized: bool = False,
        priority_kwargs: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        super().__init__(optimizer, criterion, **options)
        if update_rate is None and update_steps is None:
            raise ConfigError("update_rate and update_steps cannot both be None.")
        if update_steps is not None and update_rate not in (None, _RATE):
            raise ConfigError("update_rate has no effect beside update_steps. Set one to None.")
        buffer, own = self.replay_buffer, options.get("replay_buffer") is not None
        if priority_kwargs and (own or not prioritized):
            raise ConfigError("priority_kwargs needs prioritized=True, and no replay_buffer.")
        if prioritized and not isinstance(buffer, PrioritizedBuffer):
            if own:
                raise ConfigError("with prioritized=True, replay_buffer is a PrioritizedBuffer.")
            self.replay_buffer = PrioritizedBuffer(
                buffer.buffer_size, buffer.buffer_device, **(priority_kwargs or {})
            )
        self.update_rate = update_rate
        self.update_steps = update_steps
        self.reward_future_steps = reward_future_steps
        self._target_count = 0
        self._online_weights: list[Tensor] = []
        self._target_weights: list[Tensor] = []
        self._layers_with_buffers: list[tuple[nn.Module, nn.Module]] = []

    @property
    def discount(self) -> Any:
        """A float. In a `train_step` on n-step rows, its power for each row's steps, `[B, 1]`.

        So a target that is written for one step holds for any number.
        """
        sample = _sample.get()
        if sample is None or sample.agent is not self or sample.discount is None:
            return self._discount
        return sample.discount

    @discount.setter
    def discount(self, discount: float) -> None:
        self._discount = discount

    def _variables(self) -> list[str]:
        changes = "discount" in (*self._state_names(), *self._schedules)
        return super()._variables() + ["_discount"] * changes

    def td_loss(self, value: Tensor, target: Tensor) -> Tensor:
        """The criterion's loss. Under prioritised replay it is weighted, and sets priorities."""
        weight = self._importance()
        loss = value_loss(value, target, self.criterion, weight)
        if weight is not None:
            self._report_errors(value - target)
        return loss

    def _importance(self) -> Tensor | None:
        sample = _sample.get()
        return sample.weight if sample is not None and sample.agent is self else None

    def _report_errors(self, errors: Tensor) -> None:
        sample = _sample.get()
        assert sample is not None
        sample.errors.append(errors.detach().abs())

    def add_target(self, online: nn.Module, target: nn.Module | None = None) -> nn.Module:
        """A target for `online`, in evaluation mode: a copy, or `target` with the same weights."""
        if any(map(nn.parameter.is_lazy, online.parameters())):
            raise ConfigError(
                f"run {type(online).__name__} once, so that its lazy layers have sizes."
            )
        if target is None:
            target = copy.deepcopy(online)
        elif target is online:
            raise ConfigError("a target must be another module than its online network, or None.")
        else:
            weights, own = bare_state_dict(online), bare_state_dict(target)
            for key in {**weights, **own}:
                shapes = [getattr(state.get(key), "shape", None) for state in (weights, own)]
                if shapes[0] != shapes[1]:
                    raise ConfigError(
                        f"a target differs from its online network in {key}: it is a "
                        f"{type(target).__name__}, for a {type(online).__name__}. Targets have "
                        "places of their own among the arguments, and in a config's lists. Leave "
                        "None there."
                    )
            load_bare_state_dict(target, weights)
        if len(list(online.parameters())) != len(list(target.parameters())):
            raise ConfigError("a target must share weights in the same way as its online network.")
        self._online_weights += online.parameters()
        self._target_weights += target.parameters()
        layers = ([m for m in net.modules() if list(m.buffers(False))] for net in (online, target))
        self._layers_with_buffers += zip(*layers, strict=True)
        return target.eval()

    def learn(
        self,
        rows: Tensor | None = None,
        skip: Collection[Optimizer] = (),
        update_target: bool = True,
    ) -> dict[str, float]:
        losses = super().learn(rows, skip, update_target)
        if update_target and self.update_steps is not None:
            self._target_count += 1
            if self._target_count % self.update_steps == 0:
                self._follow(1.0)
        return losses

    def store_transition(self, transition: Mapping[str, Any]) -> None:
        super().store_transition(transition)
        self._expect_truncated(transition)

    def _expect_truncated(self, transition: Mapping[str, Any]) -> None:
        if self.reward_future_steps > 1 and "truncated" not in transition:
            self._saving.warn_once(
                "a transition has no truncated, so n-step returns cannot see where a time limit "
                "ends an episode. Add it, or use store_episode."
            )

    def _run(self, step: Callable[..., Any], rows: Tensor, *static: Any) -> dict[str, Tensor]:
        buffer = self.replay_buffer
        if self.reward_future_steps > 1 and buffer._links is None:
            buffer._link()
        if not isinstance(buffer, PrioritizedBuffer):
            return step(self, {"rows": rows}, *static)
        losses = step(self, {"rows": rows, "weight": buffer.weigh(rows)}, *static)
        errors = losses.pop(_ERRORS)
        if errors.isfinite().all():  # else the loss is not either, which `learn` reports
            buffer.update_priority(errors, rows)
        return losses

    def _train(self, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        rows, weight = inputs["rows"], inputs.get("weight")
        if self.reward_future_steps > 1:
            batch, discount = self._gather_steps(rows)
        elif weight is not None:
            batch, discount = self._gather(rows), None
        else:
            return self._losses_of(self._gather(rows))
        sample = _Sample(self, discount, None if weight is None else weight.to(batch.reward.device))
        token = _sample.set(sample)
        try:
            losses = self._losses_of(batch)
        finally:
            _sample.reset(token)
        if weight is None:
            return losses
        if not sample.errors:
            raise ConfigError(
                f"prioritised replay needs {type(self).__name__}.train_step to take its value "
                "loss from self.td_loss(value, target)."
            )
        return losses | {_ERRORS: torch.cat(sample.errors, 1).mean(1)}

    def _gather_steps(self, rows: Tensor) -> tuple[Batch, Tensor]:
        """Rows with their discounted rewards and the state after those, and what discounts that."""
        buffer = self.replay_buffer
        path, taken = buffer._follow(rows, self.reward_future_steps)
        batch, last = buffer.gather(rows), buffer.gather(path[:, -1])
        batch.update((name, last[name]) for name in self._outcome_fields)
        batch = self._prepare(batch)
        rewards = self._rewards_along(path, batch)
        if self.reward_normalizer is not None:
            rewards = self.reward_normalizer(rewards)
        powers = self._discount ** torch.arange(path.shape[1] + 1, device=path.device).float()
        batch.reward = (rewards * (taken * powers[:-1])[:, :, None]).sum(1).to(batch.reward.device)
        return batch, powers[taken.sum(1, keepdim=True)].to(batch.reward.device)

    def _rewards_along(self, path: Tensor, batch: Batch) -> Tensor:
        return self.replay_buffer._columns["reward",][path]

    def _after_step(self, update_target: bool) -> None:
        if update_target and self.update_steps is None and self.update_rate is not None:
            self._follow(self.update_rate)

    def _follow(self, rate: float) -> None:
        blend(self._target_weights, self._online_weights, rate)
        with torch.no_grad():
            for online, target in self._layers_with_buffers:  # such as batch statistics
                for name, buffer in online._buffers.items():
                    if buffer is not None:
                        getattr(target, name).copy_(buffer)


def twin_of(critic: nn.Module, given: nn.Module | None) -> nn.Module:
    """`critic2`: the one given, or a copy."""
    if given is critic:
        raise ConfigError("critic2 must be another module than critic, or None.")
    twin = _fresh_copy(critic) if given is None else given
    require_action_input(twin, "critic2")
    return twin


def _fresh_copy(critic: nn.Module) -> nn.Module:
    """Twin critics help only if they start apart. Frozen layers, such as an encoder, are kept."""
    twin = copy.deepcopy(critic)
    for layer in reversed(list(twin.modules())):  # children first, so a parent's scheme wins
        if hasattr(layer, "reset_parameters") and all(p.requires_grad for p in layer.parameters()):
            layer.reset_parameters()  # type: ignore[operator]
    if all(map(torch.equal, critic.parameters(), twin.parameters())):
        raise ConfigError(
            f"{type(critic).__name__} has no layer with reset_parameters, so a copy would not "
            "differ from it. Pass critic2."
        )
    return twin
