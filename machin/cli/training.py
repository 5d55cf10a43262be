"""`train`, `eval` and `config`."""

import json
import shlex
import sys
from contextlib import AbstractContextManager, redirect_stdout
from importlib import import_module
from pathlib import Path
from statistics import fmean, pstdev
from typing import Annotated, Any

from typer import Option

from machin.cli import options
from machin.cli.workers import require_launchers, start_workers
from machin.errors import ConfigError, located


def _assemble(
    file: Path | None,
    algo: str | None,
    env: str | None,
    assignments: list[str] | None,
    **train: Any,
) -> Any:
    """The complete config: the file or the recipe, then the flags, then `--set`."""
    from machin.config import load_config_file, merge_config
    from machin.config.files import assign
    from machin.rl import runs

    base: Any = {} if file is None else load_config_file(file)
    flags: dict[str, Any] = {"train": {k: v for k, v in train.items() if v is not None}}
    if "data" in base and flags["train"].keys() & {"steps", "epochs"}:  # it replaces either limit
        flags["train"] = {"steps": None, "epochs": None} | flags["train"]
    if algo is not None:
        flags["frame"] = algo
    if env is not None:
        flags["env"] = {"id": env} if isinstance(base.get("env"), dict) else env
    assignments = assignments or []
    name = flags.get("env", base.get("env"))
    if isinstance(name, str) and any(text.startswith("env.") for text in assignments):
        flags["env"] = {"id": name}
    if file is None:
        choosing = [text for text in assignments if text.startswith(("frame=", "env"))]
        base = runs.recipe_for(assign(flags, choosing))
    with _located(file):
        config = assign(merge_config(base, flags), assignments)
        return _runs_of(config).complete(config)


def _runs_of(config: Any) -> Any:
    """The module for this kind of run. A supervised one has `data` in place of `env`."""
    supervised = "data" in config or str(config.get("frame")).lower() == "learner"
    return import_module(f"machin.{'supervised' if supervised else 'rl'}.runs")


def _located(file: Path | None) -> AbstractContextManager[None]:
    return located(f"{file}, " if file else "")


def train(
    config: options.ConfigFile = None,
    algo: options.Algo = None,
    env: options.Env = None,
    steps: Annotated[str | None, Option(metavar="N", help="Steps or batches in all.")] = None,
    epochs: Annotated[int | None, Option(help="Epochs in all, for a supervised config.")] = None,
    seed: Annotated[int | None, Option(help="0 unless the config has one.")] = None,
    out: Annotated[Path | None, Option(help="By default runs/ALGO-ENV-SEED.")] = None,
    checkpoint_every: Annotated[
        str | None, Option(metavar="N", help="Steps between saves.")
    ] = None,
    compile: Annotated[
        bool | None, Option("--compile/--no-compile", help="By default, only long runs compile.")
    ] = None,
    assignments: options.Assignments = None,
    device: options.Device = "cpu",
    threads: Annotated[int, Option(min=1, help="One is fastest for small networks.")] = 1,
    workers: Annotated[int | None, Option(min=1, help="Processes on this machine.")] = None,
    max_restarts: Annotated[
        int | None, Option(min=0, help="How often the workers go on after one has failed.")
    ] = None,
    timeout: Annotated[
        float | None, Option(min=1, help="Seconds until a silent rank is given up; 300.")
    ] = None,
) -> None:
    """Train an agent or a model. The same command again resumes, and more --steps extend it."""
    import torch

    from machin import distributed
    from machin.distributed.group import launched

    torch.set_num_threads(threads)
    flags = {
        "seed": seed,
        "epochs": epochs,
        "workers": workers,
        "compile": compile,
        "out": out and str(out),
    }
    flags |= {"steps": _number(steps), "checkpoint_every": _number(checkpoint_every)}
    settings = _assemble(config, algo, env, assignments, **flags)
    runs = _runs_of(settings)
    run = settings["train"]["out"] = settings.train.out or str(runs.default_directory(settings))
    if launched():
        require_launchers(workers, max_restarts)
        distributed.join(timeout)
    elif settings.train.workers > 1:
        _check(settings, config)
        start_workers(settings.train.workers, max_restarts or 0)
        return
    elif max_restarts or timeout:
        raise ConfigError("--max-restarts and --timeout need --workers, with 2 or more.")
    with _located(config):
        runner = runs.build_runner(settings, device)
    try:
        if "data" in settings:
            state = runner.fit(settings.train.epochs, max_steps=settings.train.steps)
        else:
            with runner:
                state = runner.fit(settings.train.steps)
    except KeyboardInterrupt:
        raise SystemExit(130) from None
    if state.rank:
        return
    print(
        f"Trained for {state.step:,} steps. The checkpoints and metrics are in {run}. "
        f"Next: machin eval {shlex.quote(run)}"
    )


def _check(settings: Any, file: Path | None) -> None:
    """Build what a config describes, to find its mistakes."""
    with _located(file):
        if "data" in settings:
            _runs_of(settings).learner_of(settings).init_from_config(settings)
        elif settings["env"] is not None:
            _runs_of(settings).build_agent(settings)


def _number(text: str | None) -> Any:
    """So that a count may be written 1e6. The config's own check reports anything else."""
    try:
        return text and (float(text) if "e" in text.lower() else int(text))
    except ValueError:
        return text


def evaluate(
    run: options.Run,
    episodes: Annotated[int, Option(min=1)] = 100,
    seed: Annotated[int, Option(min=0, help="Never gives the episodes of training.")] = 0,
    version: Annotated[
        str | None, Option(metavar="N|latest|best", help="By default best, if the run evaluated.")
    ] = None,
    as_json: options.Json = False,
    record: Annotated[
        Path | None, Option(metavar="FILE", help="Write the episodes, as GAIL's demonstrations.")
    ] = None,
    config: options.AgentConfig = None,
    device: options.Device = "cpu",
) -> None:
    """Play a saved version's greedy policy, and print its mean return. Or validate a model."""
    import torch

    from machin import rl
    from machin.engine.loop import numbers
    from machin.engine.run_config import read_config
    from machin.engine.versions import load_version
    from machin.rl import runs

    torch.set_num_threads(1)
    if "data" in (stored := read_config(run, required=False)):
        if (episodes, seed, config, record) != (100, 0, None, None):
            raise ConfigError(f"{run} is a supervised run, which takes only --version and --json.")
        with redirect_stdout(sys.stderr):
            found = numbers(_runs_of(stored).evaluate_version(stored, run, version, device))
        text = "  ".join(f"{name} {value:.6g}" for name, value in list(found.items())[1:])
        print(json.dumps(found) if as_json else f"Version {found['version']}: {text}")
        return
    with redirect_stdout(sys.stderr):  # an environment may print
        settings = runs.read_run(run, config)
        agent = runs.build_agent(settings, device)
        loaded = load_version(agent, run, version, "eval_return", "max")
        env = settings.get("train", {}).get("eval_env") or settings["env"]
        returns = rl.evaluate(agent, env, episodes, seed, record=record)
    mean, std = fmean(returns), pstdev(returns)
    if as_json:
        print(json.dumps({"mean": mean, "std": std, "episodes": episodes, "version": loaded}))
    else:
        print(f"Version {loaded}: mean return {mean:.1f} (std {std:.1f}) over {episodes} episodes")


def show_config(
    config: options.ConfigFile = None,
    algo: options.Algo = None,
    env: options.Env = None,
    assignments: options.Assignments = None,
) -> None:
    """Print the complete config as YAML, ready to edit and to give to train."""
    from machin.config.files import to_yaml

    with redirect_stdout(sys.stderr):
        settings = _assemble(config, algo, env, assignments)
        _check(settings, config)  # so that what is printed is known to build
    print(to_yaml(settings), end="")
