"""Deep Q-learning (Mnih et al., 2015), with double targets (van Hasselt et al., 2016)."""

from collections.abc import Mapping
from typing import Any, Literal

import torch
from gymnasium import spaces
from torch import Tensor, nn
from torch.optim import Adam

from machin.arguments import Fraction, NonNegative, checked
from machin.errors import ConfigError
from machin.frame.acting import act
from machin.frame.algorithm import Criterion, OptimizerClass
from machin.frame.buffers import Batch
from machin.frame.calling import call, describe, first, rows_of
from machin.frame.losses import td_target, value_loss
from machin.frame.off_policy import OffPolicyAlgorithm
from machin.frame.optimizers import LearningRate
from machin.model import QNetwork

__all__ = ["DQN"]

_DECAY = 0.9999


class DQN(OffPolicyAlgorithm):
    """`qnet` maps a state to the value of each action, `[B, actions]`.

    `mode` says what values the next state: the target network at the online network's choice
    ("double"), the target network's maximum ("fixed_target"), or the online one's ("vanilla").
    """

    _is_top = ["qnet", "qnet_target"]
    _is_restorable = ["qnet", "qnet_target"]
    _is_stateful = ["epsilon"]

    action_spaces = (spaces.Discrete,)
    default_models = {"qnet": QNetwork}
    learning_rate = LearningRate("qnet")

    @checked
    def __init__(
        self,
        qnet: nn.Module,
        qnet_target: nn.Module | None = None,
        optimizer: OptimizerClass = Adam,
        criterion: Criterion | None = None,
        *,
        learning_rate: NonNegative = 1e-3,
        epsilon_decay: Fraction = _DECAY,
        mode: Literal["double", "fixed_target", "vanilla"] = "double",
        **options: Any,
    ) -> None:
        super().__init__(optimizer, criterion, **options)
        if epsilon_decay != _DECAY and "epsilon" in self._schedule_specs:
            raise ConfigError("epsilon_decay has no effect beside schedules.epsilon. Drop one.")
        self.mode = mode
        self.epsilon = 1.0
        self.epsilon_decay = epsilon_decay
        self.qnet = qnet
        unused = mode == "vanilla" and qnet_target is qnet
        self.qnet_target = self.add_target(qnet, None if unused else qnet_target)
        self.qnet_optim = self.add_optimizer(qnet, learning_rate, "qnet")

    def compute_target(self, batch: Batch) -> Tensor:
        judge = self.qnet if self.mode == "vanilla" else self.qnet_target
        values = self._values(judge, batch.next_state)[0]
        chooser = self._values(self.qnet, batch.next_state)[0] if self.mode == "double" else values
        next_value = values.gather(1, chooser.argmax(1, keepdim=True))
        return td_target(batch.reward, next_value, batch.terminal, self.discount)

    def train_step(self, batch: Batch) -> dict[str, Tensor]:
        if batch.action.numel() != len(batch.action):
            raise ConfigError(f"DQN stores an action's index, not {describe(batch.action[:1])}.")
        batch.action = batch.action.reshape(-1, 1).long()
        with torch.no_grad():
            target = self.compute_target(batch)
        value = self._values(self.qnet, batch.state)[0].gather(1, batch.action)
        loss = value_loss(value, target, self.criterion)
        self.optimize(loss, self.qnet_optim)
        return {"value_loss": loss}

    def update(self, update_value: bool = True, update_target: bool = True) -> float:
        """Train on one sampled batch, and return the loss. An empty buffer changes nothing."""
        if not self.replay_buffer.size():
            return 0.0
        losses = self.learn(None, [] if update_value else [self.qnet_optim], update_target)
        return losses["value_loss"] if "value_loss" in losses else next(iter(losses.values()))

    def policy(self, state: Mapping[str, Tensor], explore: bool) -> dict[str, Tensor]:
        return {"action": first(self._choose(state, explore, False))}

    def act_discrete(self, state: Mapping[str, Tensor], use_target: bool = False) -> Any:
        """The best action of each state, long `[B, 1]`, and the model's extra outputs if any."""
        return act(self, state, DQN._choose, False, use_target)

    def act_discrete_with_noise(
        self, state: Mapping[str, Tensor], use_target: bool = False, decay_epsilon: bool = True
    ) -> Any:
        """As `act_discrete`, but each row is a random action with probability `epsilon`."""
        output = act(self, state, DQN._choose, True, use_target)
        if decay_epsilon:
            self._decay(1)
        return output

    def advance(self, steps: int = 0, progress: float | None = None) -> None:
        super().advance(steps, progress)
        self._decay(steps)

    def _decay(self, steps: int) -> None:
        if "epsilon" not in self._schedules:
            self.epsilon *= self.epsilon_decay**steps

    def _choose(self, state: Mapping[str, Tensor], explore: bool, use_target: bool) -> Any:
        values, *extras = self._values(self.qnet_target if use_target else self.qnet, state)
        action = values.argmax(1, keepdim=True)
        if explore:
            # One draw decides whether to explore, and another which action.
            whether, which = torch.rand(2, len(values), 1, device=values.device)
            count = values.shape[1]
            action = torch.where(whether < self.epsilon, (which * count).long() % count, action)
        return (action, *extras) if extras else action

    def _values(self, model: nn.Module, state: Mapping[str, Tensor]) -> tuple[Any, ...]:
        output = call(model, state)
        values, rows = first(output), rows_of(state)
        count = getattr(self.action_space, "n", None)
        fits = isinstance(values, Tensor) and values.ndim == 2 and len(values) == rows
        if not fits or count not in (None, values.shape[1]):
            raise ConfigError(
                f"qnet must return one value per action, shape [{rows}, {count or 'actions'}], "
                f"but returns {describe(values)}."
            )
        return (values,) if values is output else tuple(output)
