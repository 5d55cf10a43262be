"""Checking a device before anything is put on it."""

import torch

from machin.errors import ConfigError


def parse_device(device: str | torch.device) -> torch.device:
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        reason = str(error).splitlines()[0][:120]
        raise ConfigError(f"the device {device} cannot be used ({reason}).") from error
