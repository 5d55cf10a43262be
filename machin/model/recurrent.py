"""What makes a model recurrent, and the layer that the default networks use for it."""

from typing import Any, Literal

import torch
from torch import Tensor, nn

from machin.arguments import Count, checked
from machin.wrapped import unwrap

Cell = Literal["gru", "lstm"]
MEMORY, NEXT_MEMORY = "memory", "next_memory"
WITHOUT_MEMORY = (
    "it needs its memory. Inside policy and train_step, pass it to machin.frame.call with the "
    "state just as it was given, which brings that."
)


class Recurrent(nn.Module):
    """The base of a model that remembers the earlier steps of an episode.

    Its `forward` takes one more argument, `memory`, and returns the new memory after its usual
    outputs. Both are `[B, memory_size]`, and an episode starts from zeros. The other inputs, and
    the outputs, have `T * B` rows: the first step of each of the B sequences, then the second, and
    so on. So `x.unflatten(0, (-1, len(memory)))` is what `nn.GRU` takes. An `action` may only be
    used after the recurrent layer. docs/memory.md has an example.

    Args:
        memory_size: The number of floats that it carries from one step to the next.
    """

    @checked
    def __init__(self, memory_size: Count) -> None:
        super().__init__()
        self.memory_size = memory_size

    @property
    def __machin_memory__(self) -> int:
        return self.memory_size


def memory_size_of(model: Any) -> int:
    """0 unless the model is recurrent."""
    return getattr(unwrap(model), "__machin_memory__", 0)


class Core(nn.Module):
    """A layer that narrows the features, and a GRU or an LSTM. It gives the outputs of both."""

    def __init__(self, inputs: int, cell: Cell, width: int) -> None:
        super().__init__()
        self.embedding = nn.Sequential(nn.Linear(inputs, narrow := max(width // 2, 1)), nn.ReLU())
        self.rnn = (nn.LSTM if cell == "lstm" else nn.GRU)(narrow, width)
        self.size, self.memory_size = narrow + width, width * (2 if cell == "lstm" else 1)

    def forward(self, features: Tensor, memory: Tensor) -> tuple[Tensor, Tensor]:
        steps = (embedded := self.embedding(features)).unflatten(0, (-1, memory.shape[0]))
        if isinstance(self.rnn, nn.LSTM):
            outputs, after = self.rnn(
                steps, [part.contiguous() for part in memory[None].chunk(2, 2)]
            )
            after = torch.cat(after, -1)
        else:
            outputs, after = self.rnn(steps, memory[None].contiguous())
        # Not `after[0]`: in an export, torch 2.10 gives an LSTM's state one more dimension.
        return torch.cat([embedded, outputs.flatten(0, 1)], 1), after.flatten(0, -2)
