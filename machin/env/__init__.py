"""Environments as batches of named tensors, adapters for other kinds, and snapshots."""

from machin.env.adapters import ActionMask
from machin.env.resumable import Resumable

__all__ = ["ActionMask", "Resumable"]
