"""The names in a run's directory."""

import os
from pathlib import Path

from machin.checkpoint.manifest import STATE
from machin.errors import ConfigError

CHECKPOINTS = "checkpoints"
RUN_FILES = CONFIG, METRICS, CURVE = "config.yaml", "metrics.jsonl", "curve.png"


def run_directory(out: str | os.PathLike[str] | None) -> Path | None:
    if out is not None and "://" in os.fspath(out):
        raise ConfigError(f"out is a local directory, not {out}. Only model_dir can be a URL.")
    return None if out is None else Path(out).expanduser()


def has_versions(run: Path) -> bool:
    return any((run / CHECKPOINTS / STATE).glob("*.json"))


def checkpoints_of(directory: str) -> str:
    """The model directory of a run; any other directory or URL as it is."""
    inner = Path(directory) / CHECKPOINTS
    return str(inner) if "://" not in directory and inner.is_dir() else directory
