"""Storage for transitions, one tensor per field."""

from machin.frame.buffers.batch import Batch
from machin.frame.buffers.buffer import Buffer
from machin.frame.buffers.prioritized import PrioritizedBuffer

__all__ = ["Batch", "Buffer", "PrioritizedBuffer"]
