"""Checks for a user's own subclass."""

from machin.testing.checker import check_framework

__all__ = ["check_framework"]
