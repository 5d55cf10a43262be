"""The error that ends a trace."""

import torch

NOT_DENSE = "it uses a sparse or nested tensor"


class Uncapturable(BaseException):
    """Why a function must run eagerly. Not an Exception, so that traced code cannot swallow it."""


def is_dense(tensor: torch.Tensor) -> bool:
    """A graph's inputs must be. PyTorch's guard may end the process at one without strides."""
    return tensor.layout is torch.strided and not tensor.is_nested
