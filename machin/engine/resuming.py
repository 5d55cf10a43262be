"""Saving a whole run as a version, and resuming it from there."""

from collections.abc import Mapping
from itertools import chain
from pathlib import Path
from typing import Any

import torch

from machin import rng
from machin.checkpoint import VersionInfo, list_versions
from machin.distributed.collectives import exchange
from machin.distributed.shards import local
from machin.engine.directory import note_saved
from machin.engine.events import State, is_measured, numbers
from machin.engine.layout import has_versions, versions_in
from machin.engine.mirror import mirror_of
from machin.engine.workload import Workload
from machin.errors import CheckpointError, ConfigError, TrainingError
from machin.frame import TorchFramework
from machin.frame.persistence import Origin
from machin.internals import internals
from machin.log import logger

_COUNTERS = ("step", "previous_step", "epoch", "episode", "batch", "metrics", "stopping")
LIMITS = ("max_steps", "max_epochs", "max_episodes")


def save_run(
    framework: TorchFramework,
    state: State,
    workload: Workload,
    stateful: Mapping[str, Any],
    **options: Any,
) -> None:
    """Save the framework, the counters, the workload and the callbacks as version `state.step`.

    `stateful` has the callbacks by name, and `options` are keywords of `TorchFramework.save`.
    """
    if state.out is None:
        raise ConfigError("a run is saved in its directory, so the runner needs `out`.")
    own, position = internals(framework), workload.state_dict()
    exchange()  # from here, no rank changes weights that they share
    spoilt = [name for name in own.models if not _is_finite(getattr(framework, name))]
    for name in chain(*exchange(spoilt)):  # a rank may see it only in its own shards
        raise TrainingError(f'the weights of "{name}" are no longer finite.')
    extra = {
        "counters": {name: state[name] for name in _COUNTERS + LIMITS},
        "workload": position,
        "callbacks": {name: callback.state_dict() for name, callback in stateful.items()},
        "threads": torch.get_num_threads(),
        "ranks": state.world_size,
    }
    # Metrics describe a version only if it is the one that they were measured on.
    metrics = numbers(state.metrics) if is_measured(state) else {}
    directory = versions_in(state.out)
    if not state.rank and (mirror := mirror_of(state.out)):
        mirror.send()  # a version must not outlive the rows that it counts
    state.undo.forget()
    with rng.fenced(), own.saving.passing(extra={"engine": extra}, metrics=metrics, **options):
        framework.save(str(directory), None, state.step)
        if not own.saving.reached:  # an override that writes only files of its own
            stems = {name: f"engine.{name}" for name in own.models}
            TorchFramework.save(framework, directory, stems, state.step)
    if state.saved_step is None and not state.rank:
        note_saved(state.out)
    state.saved_step = state.step


def resume_run(
    framework: TorchFramework,
    state: State,
    workload: Workload,
    stateful: Mapping[str, Any],
    max_steps: float,
) -> bool:
    """Restore all that `save_run` saved last. Returns whether there was such a version."""
    record = None
    if state.out is not None:
        directory = versions_in(state.out)
        saves = list_versions(directory) if has_versions(state.out) else []
        stems = saved_stems(framework, saves)
        record = framework.resume(directory, stems)
        # A rank whose own part is damaged has gone back further than the others.
        while len(set(found := exchange(record and record.version))) > 1:
            record = framework.resume(directory, stems, min(found))
    if record is None:
        return False
    if not isinstance(record.extra, Mapping) or "engine" not in record.extra:
        raise CheckpointError(
            f"version {record.version} in {directory} was not saved by a runner, so the run "
            "cannot continue from it. Use another `out`, and load that version first."
        )
    saved = record.extra["engine"]
    if (before := saved.get("ranks", 1)) != state.world_size and not state.rank:
        logger.warning(
            "the run was saved by %d rank(s) and goes on with %d, so the resume is not exact.",
            before,
            state.world_size,
        )
    with rng.fenced():
        if type(framework).load is not TorchFramework.load:
            # It may read files of its own. What is declared is then restored again, exactly.
            framework.load(str(directory), None, record.version)
            framework.resume(directory, stems, record.version)
        state.update(saved["counters"], saved_step=record.version)
        workload.begin(max_steps, {**saved["workload"], "ranks": before})
        for name, callback in stateful.items():
            if name in saved["callbacks"]:
                callback.load_state_dict(saved["callbacks"][name])
    if before != state.world_size:
        rng.reseed_for_rank(state.rank)  # all have the generators of rank 0
    if not state.rank:
        logger.info("resumed %s at step %s.", state.out, f"{state.step:,}")
    if saved["threads"] != torch.get_num_threads():
        logger.warning("the run used %d threads, so the resume may not be exact.", saved["threads"])
    return True


def warn_of_going_back(origin: Origin, out: Path, step: int, goes_on: bool) -> None:
    """Say what becomes of one of the run's own versions that the user has restored before `fit`.

    With `goes_on`, this runner has trained before, and has not just resumed the run at `step`.
    """
    is_own = Path(origin.directory).resolve() == Path(versions_in(out)).resolve()
    if not is_own or origin.version == step or (goes_on and not origin.with_training_state):
        return
    outcome = (
        f"the run's steps, epochs and data go on from step {step:,}"
        if goes_on
        else f"the runner has replaced it with the run's last version, {step}"
    )
    logger.warning(
        "version %s of this run was restored before fit, but %s. A run never goes back. To train "
        "on from that version, use a new runner with another `out`.",
        origin.version,
        outcome,
    )


def saved_stems(framework: TorchFramework, saves: list[VersionInfo]) -> dict[str, str] | None:
    """The `network_map` of the latest save, which an override of `save` may have chosen."""
    stems = saves[-1].models if saves else {}
    return stems if stems.keys() == set(internals(framework).models) else None


def _is_finite(model: Any) -> bool:
    """A finite loss can still have a gradient that is not, and that must not become a version."""
    return not isinstance(model, torch.nn.Module) or (
        all(local(parameter).isfinite().all() for parameter in model.parameters())
        and not any(local(buffer).isnan().any() for buffer in model.buffers())
    )
