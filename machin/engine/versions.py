"""Choosing and loading one of a run's versions."""

import math
import os
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Annotated

from pydantic import Field

from machin.arguments import Natural
from machin.checkpoint import list_versions
from machin.checkpoint.catalog import Catalog
from machin.checkpoint.naming import monitored, ranked
from machin.checkpoint.storage import open_storage, reporting
from machin.distributed import rank
from machin.engine.layout import checkpoints_of, versions_in
from machin.engine.resuming import saved_stems
from machin.errors import CheckpointError, ConfigError, near_matches
from machin.frame import TorchFramework, Trainable, loading
from machin.internals import internals
from machin.log import logger

Choice = Natural | Annotated[str, Field(pattern=r"[^-+.\d]")]
"""A number, "best", "latest", "default" or a tag."""


def best_or_latest(directory: str) -> int | str:
    """The best version by what the saves monitored, or else -1."""
    with reporting(f"{directory} cannot be read"):
        manifests = Catalog(storage := open_storage(directory)).manifests()
        monitor = monitored(storage, manifests)
    return "best" if monitor and ranked(manifests, *monitor) else -1


def load_version(
    framework: TorchFramework,
    run: str | os.PathLike[str],
    choice: int | str | None,
    metric: str,
    mode: str,
    without: Collection[str] = (),
) -> int | str:
    """Load `best`, `latest`, a number or a tag. By default the best, if any has the metric.

    The models in `without` are left as they are.
    """
    directory = checkpoints_of(os.fspath(run))
    saves = list_versions(directory)
    stems, sign = saved_stems(framework, saves), 1 if mode == "max" else -1
    scored = [info for info in saves if sign * info.metrics.get(metric, math.nan) > -math.inf]
    if tagged := [info.version for info in saves if choice in info.tags]:
        choice = tagged[0]
    if choice == "best" and not scored:
        raise CheckpointError(
            f"no version in {directory} was evaluated by {metric}. Ask for latest."
        )
    if choice in ("best", None) and scored:
        wanted = sorted(scored, key=lambda info: sign * info.metrics[metric])[-1].version
    elif choice in ("latest", None) and without:
        wanted = -1
    elif choice in ("latest", None):
        # The base class's, for its record: an override may return nothing.
        wanted = TorchFramework.load(framework, directory, stems).version
        if type(framework).load is TorchFramework.load:
            return wanted
    elif choice == "default" or str(choice).isdecimal():
        wanted = "default" if choice == "default" else int(str(choice))
    else:
        tags = [name for info in saves for name in info.tags]
        known = near_matches(choice, tags) or f" {directory} has no tags."
        raise ConfigError(f"a version is a number, a tag, latest or best, not {choice}.{known}")
    if without:
        only = [name for name in internals(framework).models if name not in without]
        return loading.load(framework, directory, None, wanted, loading.Options(only=only)).version
    framework.load(directory, stems, wanted)
    return wanted


def starting_point(
    framework: TorchFramework,
    out: Path | None,
    source: str | os.PathLike[str] | None,
    choice: Choice | None,
    metric: str,
    mode: str,
) -> Callable[[], None] | None:
    """An engine's `initialize`, for a runner's `init_from` and `init_version`."""
    if source is None:
        if choice is not None:
            raise ConfigError("init_version has no use without init_from.")
        return None
    where = os.path.expanduser(source)
    if out is not None and Path(where).resolve() in _names_of(out):
        raise ConfigError(
            f"init_from and out are both {source}. Fine-tuning needs a directory of its own. To "
            "go on with that run instead, leave init_from out."
        )

    def initialize() -> None:
        try:
            directory = checkpoints_of(where)
            added = _added_models(framework, directory)
            version = load_version(framework, directory, choice, metric, mode, added)
        except CheckpointError as error:
            is_misfit = "strict=False" in str(error)
            where_to = " For that, leave init_from out, and call load before fit." * is_misfit
            raise CheckpointError(f"init_from: {error}{where_to}") from error
        added = [name for name in added if not _restarted_as_target(framework, name)]
        if not rank():
            logger.info("starting from the weights of version %s in %s.", version, source)
            if added:
                logger.warning("that version has no %s, which starts untrained.", ", ".join(added))

    return initialize


def _names_of(out: Path) -> list[Path]:
    """The paths of a run and of its versions. A URL is taken for a path, which tidies it too."""
    inner = Path(versions_in(out))
    return [inner.resolve(), inner.parent.resolve()]


def _restarted_as_target(framework: TorchFramework, name: str) -> bool:
    """If the model `name` follows another, give it the weights that were loaded into that."""
    if not isinstance(framework, Trainable):
        return False
    pairs, model = internals(framework).target_pairs, getattr(framework, name)
    if model in pairs.online_of:
        pairs.restart(model)
    return model in pairs.online_of


def _added_models(framework: TorchFramework, directory: str) -> list[str]:
    """The networks that a subclass has beyond those of the algorithm that saved there."""
    saves = list_versions(directory)
    held, own = saves[-1].models.keys() if saves else set(), internals(framework).models
    if not held or not held < set(own):
        return []
    added = [name for name in own if name not in held]
    if "state_normalizer" in added:
        raise CheckpointError(
            f"{directory} was trained on raw states. Build the agent with normalize_state=False."
        )
    # A target that starts apart from its network would spoil it.
    followers = [target for name, target in internals(framework).targets.items() if name in held]
    return [] if set(followers) & set(added) else added
