"""The `machin` logger, whose INFO lines show without any set-up."""

from machin.log import logger as default_logger

__all__ = ["default_logger"]
