"""Asynchronous advantage actor-critic (Mnih et al., 2016)."""

import torch
from torch import Tensor
from torch.optim import Optimizer

from machin.distributed import memory, world_size
from machin.frame import persistence
from machin.frame.algorithms.a2c import A2C
from machin.model.normalization import Moments


class A3C(A2C):
    """A2C in several processes that step one set of weights and optimizer state, without locks."""

    @classmethod
    def is_distributed(cls) -> bool:
        return True

    def enable_multiprocessing(self) -> None:
        """Share the models and the optimizers' state with child processes, or between ranks."""
        super().enable_multiprocessing()
        state = [tensor for optimizer in self.optimizers for tensor in _state_of(optimizer)]
        for tensor in state:
            tensor.share_memory_()
        if world_size() > 1:
            memory.share([*persistence.weights(self), *state])

    def _spread(self, fresh: bool) -> None:
        self.enable_multiprocessing()

    def _own_moments(self) -> list[Moments]:
        return []  # the state's are shared, and merging the reward's would make the ranks wait


def _state_of(optimizer: Optimizer) -> list[Tensor]:
    """An optimizer makes its state at its first step, so one that moves nothing is taken here."""
    groups = optimizer.param_groups
    trained = [p for group in groups for p in group["params"] if p.requires_grad]
    if new := [parameter for parameter in trained if not optimizer.state.get(parameter)]:
        settings = [dict(group) for group in groups]
        for group in groups:
            group.update({key: 0.0 for key in ("lr", "weight_decay") if key in group})
        for parameter in trained:
            parameter.grad = None
        for parameter in new:
            parameter.grad = torch.zeros_like(parameter)
        optimizer.step()
        for group, before in zip(groups, settings, strict=True):
            group.update(before)
        for parameter in new:
            optimizer.state[parameter].get("step", torch.empty(0)).zero_()
    values = (value for parameter in trained for value in optimizer.state[parameter].values())
    return [value for value in values if isinstance(value, Tensor)]
