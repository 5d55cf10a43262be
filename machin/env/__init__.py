"""Environments as batches of named tensors, and snapshots of them."""

from machin.env.resumable import Resumable

__all__ = ["Resumable"]
