"""What a trace knows of a tensor, which is all but its values."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(slots=True)
class Form:
    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, tensor: Tensor) -> "Form":
        strides = tensor.stride() if tensor.layout == torch.strided else ()
        return cls(tensor.shape, strides, tensor.dtype, tensor.device)

    def empty(self, device: str | None = None) -> Tensor:
        """A new tensor of this form, on its own device unless another is named."""
        place = device or self.device
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=place)
