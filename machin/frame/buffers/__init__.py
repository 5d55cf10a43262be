"""Storage for transitions, one tensor per field."""

from machin.frame.buffers.batch import Batch
from machin.frame.buffers.buffer import Buffer

__all__ = ["Batch", "Buffer"]
