"""Noticing what a step changes without an operator, which its graph would therefore lack."""

from collections.abc import Callable
from contextlib import AbstractContextManager

import torch
from torch import Tensor

from machin.capture.refusal import Uncapturable

Paused = Callable[[], AbstractContextManager[None]]
"""Gives a block that is not traced, as `Watch.paused` does."""


class Seeds:
    """Notices that PyTorch's generator is seeded or set back, as `checkpoint` does for its draws.

    Fake draws leave the generator as it is, so here each one gives it a seed of its own. The
    caller restores the generator afterwards.
    """

    def __init__(self) -> None:
        self._seed = int(torch.randint(1 << 62, (), device="cpu"))
        torch.default_generator.manual_seed(self._seed)

    def note_draw(self) -> None:
        self.check()
        self._seed += 1
        torch.default_generator.manual_seed(self._seed)

    def check(self) -> None:
        """Refuse the step unless the generator is where the latest draw has left it."""
        if torch.default_generator.initial_seed() != self._seed:
            raise Uncapturable(
                "it sets the state of PyTorch's random generator, as checkpoint does for dropout"
            )


class SharedArrays:
    """The tensors that a step makes on NumPy's memory. A graph copies them, so none may change."""

    def __init__(self, paused: Paused) -> None:
        self._paused = paused
        self._contents: list[tuple[Tensor, bytes]] = []
        self._fakes: list[Tensor] = []

    def note(self, tensor: Tensor, fake: Tensor) -> None:
        """The step has made `tensor` from Python's data, and goes on with `fake` in its place."""
        with self._paused():
            if not tensor.untyped_storage().resizable():  # so PyTorch does not own the memory
                self._contents.append((tensor, tensor.numpy().tobytes()))
                self._fakes.append(fake)

    def note_write(self, written: Tensor) -> None:
        """An operator is about to change this tensor in place."""
        for fake in self._fakes:
            with self._paused():
                if written.untyped_storage() is fake.untyped_storage():
                    raise Uncapturable("it changes a NumPy array through a tensor")

    def check(self) -> None:
        with self._paused():
            if any(tensor.numpy().tobytes() != before for tensor, before in self._contents):
                raise Uncapturable("it changes a NumPy array after making a tensor from it")
