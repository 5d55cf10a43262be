"""Recognising images among observations, and the default network for them."""

import math
from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces
from torch import Tensor, nn

_SMALLEST_SIDE = 5
# (channels, kernel, stride, padding). The first needs sides of 36 and is from Mnih et al. (2015).
_LARGE = ((32, 8, 4, 0), (64, 4, 2, 0), (64, 3, 1, 0))
_SMALL = ((16, 3, 1, 1), (32, 3, 2, 1))


def as_floats(value: Tensor) -> Tensor:
    """Bytes are scaled to 1."""
    return value / 255 if value.dtype == torch.uint8 else value.float()


def _channels_last(shape: tuple[int, ...]) -> bool:
    """Two equal sides are height and width. Failing that, the channels are the shorter end."""
    if len(shape) == 2 or shape[-2] == shape[-1]:
        return False
    return shape[-3] == shape[-2] or shape[-1] < shape[-3]


def _sides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return shape[-3:-1] if _channels_last(shape) else shape[-2:]


def is_image(space: Space[Any]) -> bool:
    if not isinstance(space, spaces.Box):
        return False
    enough_axes = len(space.shape) >= (2 if space.dtype == np.uint8 else 3)
    return enough_axes and min(_sides(space.shape)) >= _SMALLEST_SIDE


class ImageEncoder(nn.Module):
    """Convolutions from an image to a row of `size` floats. Stacked frames count as channels."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self._channels_last, self._sides = _channels_last(shape), _sides(shape)
        sides, channels = self._sides, math.prod(shape) // math.prod(self._sides)
        self.layers = nn.Sequential()
        for width, kernel, stride, padding in _LARGE if min(sides) >= 36 else _SMALL:
            self.layers.append(nn.Conv2d(channels, width, kernel, stride, padding))
            self.layers.append(nn.ReLU())
            sides = tuple((side + 2 * padding - kernel) // stride + 1 for side in sides)
            channels = width
        self.size = channels * math.prod(sides)

    def forward(self, image: Tensor) -> Tensor:
        image = image.movedim(-1, -3) if self._channels_last else image
        image = image.reshape(len(image), -1, *self._sides)
        return self.layers(as_floats(image)).flatten(1)
