"""Choosing and loading one of a run's versions."""

import math
from pathlib import Path

from machin.checkpoint import list_versions
from machin.engine.layout import checkpoints_of
from machin.engine.loop import saved_stems
from machin.errors import CheckpointError, ConfigError
from machin.frame import TorchFramework


def load_version(
    framework: TorchFramework, run: Path, choice: str | None, metric: str, mode: str
) -> int | str:
    """Load `best`, `latest` or a numbered version. By default the best, if any has the metric."""
    directory = checkpoints_of(str(run))
    saves = list_versions(directory)
    stems, sign = saved_stems(framework, saves), 1 if mode == "max" else -1
    scored = [info for info in saves if sign * info.metrics.get(metric, math.nan) > -math.inf]
    if choice == "best" and not scored:
        raise CheckpointError(f"no version in {directory} was evaluated. Use --version latest.")
    if choice in ("best", None) and scored:
        wanted = sorted(scored, key=lambda info: sign * info.metrics[metric])[-1].version
    elif choice in ("latest", None):
        # The base class's, for its record: an override may return nothing.
        wanted = TorchFramework.load(framework, directory, stems).version
        if type(framework).load is TorchFramework.load:
            return wanted
    elif choice == "default" or (choice is not None and choice.isdecimal()):
        wanted = "default" if choice == "default" else int(choice)
    else:
        raise ConfigError(f"--version is a number, latest or best, not {choice}.")
    framework.load(directory, stems, wanted)
    return wanted
