"""The import path that programs written for Machin use."""

from machin.frame.base import TorchFramework

__all__ = ["TorchFramework"]
