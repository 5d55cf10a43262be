"""Played episodes in a file: a NumPy archive with one array per field and one row per step."""

import json
import os
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch
from gymnasium import Space

from machin.env.parts import parts_from_plain, parts_of, parts_to_plain, space_of
from machin.env.spaces import from_plain, to_plain
from machin.errors import ConfigError

FINAL, SPACES = "final_state", "spaces"
_STATE = "state/"
_ADVICE = "`machin eval RUN --record FILE` writes one."


def write_demonstrations(
    file: BinaryIO, episodes: Sequence[Sequence[Mapping[str, Any]]], own: tuple[Space[Any], ...]
) -> None:
    """Each step has `state`, a dict, and other fields. An episode's last also has `FINAL`.

    `own` has the spaces of the observations and of the actions.
    """
    steps = [step for episode in episodes for step in episode]
    arrays: Any = {SPACES: np.array(spaces_to_text(*own))}
    for field, rows in (("state", steps), (FINAL, [episode[-1] for episode in episodes])):
        arrays |= {
            f"{field}/{k}": np.stack([row[field][k] for row in rows]) for k in rows[0][field]
        }
    for name in ("action", "reward", "terminal", "truncated"):
        arrays[name] = np.stack([step[name] for step in steps])
    np.savez_compressed(file, **arrays)


def spaces_to_text(observations: Space[Any], actions: Space[Any]) -> str:
    """As JSON. Of an observation it keeps what a state shows: its keys, and their forms."""

    def plain(array: np.ndarray) -> dict[str, Any]:
        return {"array": array.tolist(), "dtype": array.dtype.name}

    parts = [row[:5] for row in parts_to_plain(parts_of(observations))]
    return json.dumps({"observations": parts, "actions": to_plain(actions)}, default=plain)


def spaces_from_text(text: str) -> tuple[Space[Any], Space[Any]]:
    def array(own: dict[str, Any]) -> Any:
        return np.array(own["array"], own["dtype"]) if "array" in own else own

    values = json.loads(text, object_hook=array)
    return space_of(parts_from_plain(values["observations"])), from_plain(values["actions"])


def read_demonstrations(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The `state` and the `action` of all steps, as tensors.

    An array's byte order, memory layout and width of number make no difference.
    """
    try:
        with Path(path).expanduser().open("rb") as file:
            arrays = _arrays_in(file, path)
    except OSError as error:
        raise ConfigError(f"demonstrations: {path} cannot be read ({error.strerror}).") from error
    if (
        "action" not in arrays
        or len(arrays) < 2
        or not all(array.ndim and len(array) for array in arrays.values())
    ):
        raise ConfigError(f"{path} needs rows in action and in {_STATE}<key>. {_ADVICE}")
    fields = {name: _tensor(array, name, path) for name, array in arrays.items()}
    action = fields.pop("action")
    for name, field in fields.items():
        if len(field) != len(action):
            raise ConfigError(
                f"{path} has {len(field):,} rows in {name}, but {len(action):,} in action. Each "
                "step needs one row in both."
            )
    return {"state": {k.removeprefix(_STATE): v for k, v in fields.items()}, "action": action}


def _arrays_in(file: BinaryIO, path: object) -> dict[str, np.ndarray]:
    begins_as_archive = file.read(2) == b"PK"
    try:
        with zipfile.ZipFile(file) as archive:
            # NumPy stops reading where a header says to, which may be before the checksum.
            if (member := archive.testzip()) is not None:
                raise zipfile.BadZipFile(f"the checksum of {member} differs")
    except Exception as error:  # zipfile and its codecs raise a dozen types for damaged bytes
        if not begins_as_archive:
            raise ConfigError(
                f"{path} is no file of demonstrations: it is not a NumPy .npz archive. {_ADVICE}"
            ) from error
        file.seek(max(file.seek(0, os.SEEK_END) - 64, 0))
        ends = b"PK\5\6" in file.read()  # the signature of a zip file's last record
        cause = f"damaged ({error})" if ends else "cut short (the archive has no end)"
        raise ConfigError(f"{path} is {cause}. Copy it again, in binary mode.") from error
    file.seek(0)
    try:
        with np.lib.npyio.NpzFile(file) as archive:
            wanted = (name for name in archive if name == "action" or name.startswith(_STATE))
            # An archiver may have added an entry for the folder.
            return {name: np.asarray(archive[name]) for name in wanted if name[-1] != "/"}
    except (ValueError, TypeError, EOFError) as error:
        raise ConfigError(f"{path} is no file of demonstrations ({error}). {_ADVICE}") from error


def _tensor(array: np.ndarray, name: str, path: object) -> torch.Tensor:
    kind = array.dtype.kind
    if kind not in "fiub":
        raise ConfigError(f"{path}: {name} holds {array.dtype}, and not numbers. {_ADVICE}")
    is_bytes = array.itemsize == 1 and name != "action"  # such as an image, which must stay small
    dtype = np.float32 if kind == "f" else array.dtype if is_bytes or kind == "b" else np.int64
    tensor = torch.from_numpy(np.ascontiguousarray(array, dtype))
    if kind == "f" and not (finite := tensor.isfinite()).all():
        row = int(finite.logical_not().nonzero()[0, 0])
        raise ConfigError(f"{path}: row {row:,} of {name} is not finite. Leave that step out.")
    return tensor
