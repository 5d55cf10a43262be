"""The most likely action of an actor that only knows how to sample."""

import functools
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from machin.log import logger


@functools.cache
def _warn_of_sampling() -> None:
    logger.warning(
        "the actor samples in a way that has no known centre, so its greedy actions are random. "
        "Have it return the best action while self.training is false."
    )


class Greedy(TorchFunctionMode):
    """Within this block, a random draw gives the centre of its distribution.

    That covers categorical and Bernoulli draws (the mode) and normal, Beta and Dirichlet ones
    (the mean), whether they come from `torch.distributions` or are written by hand.
    """

    def __enter__(self) -> "Greedy":
        self._generator = torch.get_rng_state()
        return super().__enter__()

    def __exit__(self, *exception: Any) -> None:
        super().__exit__(*exception)
        if not torch.equal(self._generator, torch.get_rng_state()):
            _warn_of_sampling()

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        if name not in _DRAWS:
            return func(*args, **kwargs)
        state = torch.get_rng_state()
        sample = func(*args, **kwargs)  # for its shape, type and device
        torch.set_rng_state(state)
        first = args[0] if args else kwargs.get("input", kwargs.get("mean", 0.0))
        if name == "multinomial":
            return first.topk(sample.shape[-1]).indices
        if name == "bernoulli":
            return (first > 0.5).to(sample.dtype)
        if name == "_sample_dirichlet":
            return first / first.sum(-1, keepdim=True)
        if name == "normal_":
            return sample.fill_(args[1] if len(args) > 1 else kwargs.get("mean", 0.0))
        return torch.zeros_like(sample) + (first if name == "normal" else 0)


_DRAWS = {
    "multinomial",
    "bernoulli",
    "_sample_dirichlet",
    "normal",
    "normal_",
    "randn",
    "randn_like",
}


@contextmanager
def evaluating(layers: Iterable[nn.Module]) -> Iterator[None]:
    """Put exactly these layers in evaluation mode for a block."""
    switched = [layer for layer in layers if layer.training]
    for layer in switched:
        vars(layer)["training"] = False  # nn.Module.__setattr__ costs more than a small layer
    try:
        yield
    finally:
        for layer in switched:
            vars(layer)["training"] = True


def batch_norms(models: Iterable[nn.Module]) -> list[nn.Module]:
    """The layers that cannot act on a single state in training mode."""
    return [
        layer
        for model in models
        for layer in model.modules()
        if isinstance(getattr(layer, "running_mean", None), Tensor)
    ]
