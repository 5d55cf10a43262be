"""Played episodes in a file: a NumPy archive with one array per field and one row per step."""

import os
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch

from machin.errors import ConfigError

_STATE = "state/"


def write_demonstrations(file: BinaryIO, steps: Sequence[Mapping[str, Any]]) -> None:
    """Each step has `state`, a dict, and other fields."""
    arrays: Any = {_STATE + k: np.stack([s["state"][k] for s in steps]) for k in steps[0]["state"]}
    arrays |= {name: np.stack([s[name] for s in steps]) for name in steps[0] if name != "state"}
    np.savez_compressed(file, **arrays)


def read_demonstrations(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The `state` and the `action` of all steps, as tensors."""
    advice = "`machin eval RUN --record FILE` writes one."
    try:
        with Path(path).expanduser().open("rb") as file, np.lib.npyio.NpzFile(file) as archive:
            wanted = (name for name in archive if name == "action" or name.startswith(_STATE))
            fields = {name: torch.from_numpy(archive[name]) for name in wanted}
    except OSError as error:
        raise ConfigError(f"demonstrations: {path} cannot be read ({error.strerror}).") from error
    except (zipfile.BadZipFile, zlib.error, ValueError, TypeError, EOFError) as error:
        raise ConfigError(f"{path} is no file of demonstrations ({error}). {advice}") from error
    if (
        "action" not in fields
        or len(fields) < 2
        or not all(f.ndim and len(f) for f in fields.values())
    ):
        raise ConfigError(f"{path} needs rows in action and in {_STATE}<key>. {advice}")
    fields = {name: f.float() if f.is_floating_point() else f for name, f in fields.items()}
    action = fields.pop("action")
    return {"state": {k.removeprefix(_STATE): v for k, v in fields.items()}, "action": action}
