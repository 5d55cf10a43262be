"""`train` on several ranks."""

import os
import sys

from machin.errors import ConfigError, TrainingError


def start_workers(count: int, max_restarts: int) -> None:
    """Run this same command on each rank."""
    from machin.distributed.launching import WorkerFailed, run_workers

    try:
        run_workers(sys.executable, ["-m", "machin", *sys.argv[1:]], count, max_restarts)
    except WorkerFailed as error:
        if 2 in error.statuses:  # a mistake in the input, which the rank has described
            raise SystemExit(2) from None
        raise TrainingError(str(error)) from None
    except KeyboardInterrupt:
        raise SystemExit(130) from None


def require_launchers(workers: int | None, max_restarts: int | None) -> None:
    for flag, given, variable in (
        ("--workers", workers, "WORLD_SIZE"),
        ("--max-restarts", max_restarts, "TORCHELASTIC_MAX_RESTARTS"),
    ):
        if given is not None and str(given) != os.environ.get(variable):
            raise ConfigError(f"{flag}: under torchrun, it is torchrun's own flags that decide.")
