"""The eager step of a learner: loss scaling, gradient accumulation and clipping."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import LBFGS, Optimizer

from machin.distributed.collectives import average_gradients
from machin.errors import ConfigError


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


class Stepper:
    """Steps once per group of `accumulate` batches, each weighted by its share of the samples.

    Its state includes the gradients of an unfinished group, so a run can be saved inside one.
    """

    def __init__(self, learner: Any) -> None:
        self._learner = learner
        self.sizes: list[int] = []  # of the group's batches so far
        # With several ranks: the samples of all of them in this batch, and this one's weight.
        self.shared: tuple[int, float] | None = None
        self.reached = False  # whether `optimize` was called for this batch
        self._scaler: torch.amp.GradScaler | None = None
        self.shapes: list[Any] | None = None  # of the first batch: the only ones that are compiled

    @property
    def scaler(self) -> torch.amp.GradScaler | None:
        """Made at its first use, when the model is on its device."""
        if self._learner.mixed_precision != "fp16":
            return None
        self._scaler = self._scaler or torch.amp.GradScaler(self._learner._device.type)
        return self._scaler

    def begin(self, samples: int) -> None:
        self.sizes.append(samples if self.shared is None else self.shared[0])
        self.reached = False

    def optimize(self, loss: Tensor, optimizer: Optimizer, backward: Callable[..., Any]) -> None:
        learner, sizes = self._learner, self.sizes
        self.reached = True
        parameters = parameters_of(optimizer)
        if len(sizes) <= 1:
            for parameter in parameters:
                parameter.grad = None
        elif sizes[-1] != sizes[0] and not learner._sums_losses:
            loss = loss * (sizes[-1] / sizes[0])
        if self.shared is not None:
            loss = loss * self.shared[1]
        if self.scaler is not None:
            loss = self.scaler.scale(loss)
        if backward is torch.autograd.backward and len(learner.optimizers) > 1:
            backward(loss, inputs=[p for p in parameters if p.requires_grad])
        else:
            backward(loss)
        if len(sizes) in (0, learner.accumulate):
            self._step(optimizer, parameters)

    def end(self) -> bool:
        """Returns whether the batch closed its group."""
        if len(self.sizes) < self._learner.accumulate:
            return False
        self.sizes.clear()
        if self.scaler is not None:
            self.scaler.update()
        return True

    def flush(self) -> bool:
        """Step on a group that is not full. Returns whether there was one."""
        if not self.sizes:
            return False
        for optimizer in self._learner.optimizers:
            self._step(optimizer, parameters_of(optimizer))
        self.sizes += [0] * self._learner.accumulate
        return self.end()

    def _step(self, optimizer: Optimizer, parameters: list[Tensor]) -> None:
        if self.shared is not None:
            wrapped = {id(p) for model in self._learner._wrapped() for p in model.parameters()}
            average_gradients([p for p in parameters if id(p) not in wrapped])
        if self.scaler is not None:
            self.scaler.unscale_(optimizer)
        if len(self.sizes) > 1 and not self._learner._sums_losses:
            for parameter in parameters:
                if parameter.grad is not None:
                    parameter.grad.mul_(self.sizes[0] / sum(self.sizes))
        self._learner._clip(parameters)
        if isinstance(optimizer, LBFGS):
            raise ConfigError("LBFGS needs a closure, so a train_step of your own must step it.")
        if self.scaler is None:
            optimizer.step()
        else:
            self.scaler.step(optimizer)

    def _parameters(self) -> list[Tensor]:
        return [p for optimizer in self._learner.optimizers for p in parameters_of(optimizer)]

    def state_dict(self) -> dict[str, Any]:
        return {
            "sizes": list(self.sizes),
            "gradients": [p.grad for p in self._parameters()] if self.sizes else [],
            "scaler": None if self.scaler is None else self.scaler.state_dict(),
            "shapes": self.shapes,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if len(state["sizes"]) >= self._learner.accumulate:
            raise ValueError("it was saved inside a larger group of batches than `accumulate`")
        self.sizes, self.shapes = list(state["sizes"]), state["shapes"]
        if self.sizes:
            for parameter, grad in zip(self._parameters(), state["gradients"], strict=True):
                parameter.grad = None if grad is None else grad.to(parameter.device, copy=True)
        if self.scaler is not None and state["scaler"]:
            self.scaler.load_state_dict(state["scaler"])
