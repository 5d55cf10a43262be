"""Ranks and what they send each other, over `torch.distributed`. See docs/distributed.md."""

from machin.distributed.group import alone, join, rank, world_size

__all__ = ["alone", "join", "rank", "world_size"]
