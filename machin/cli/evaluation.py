"""`eval` and `export`, which both start from a saved version."""

import json
import re
import sys
from contextlib import redirect_stdout
from pathlib import Path
from statistics import fmean, pstdev
from typing import Annotated, Any

from typer import Option

from machin.cli import options
from machin.errors import ConfigError
from machin.experiments.command import runs_of
from machin.experiments.imports import FOR_TRAINING, import_for_good

_EPISODES = 100
Version = Annotated[
    str | None, Option(metavar="N|TAG|latest|best", help="By default best, if the run evaluated.")
]


def evaluate(
    run: options.Run,
    episodes: Annotated[int | None, Option(min=1, help=f"By default {_EPISODES}.")] = None,
    seed: Annotated[
        int | None, Option(min=0, help="By default 0. Never gives the episodes of training.")
    ] = None,
    version: Version = None,
    as_json: options.Json = False,
    video: Annotated[
        Path | None, Option(metavar="FILE", help="Film the first episode, as .mp4 or .gif.")
    ] = None,
    record: Annotated[
        Path | None, Option(metavar="FILE", help="Write the episodes, as a data set.")
    ] = None,
    sample: Annotated[
        bool, Option("--sample", help="Play the exploring policy instead of the greedy one.")
    ] = False,
    config: options.AgentConfig = None,
    assignments: options.Assignments = None,
    device: options.Device = "cpu",
) -> None:
    """Play a saved version's greedy policy, and print its mean return. Or validate a model."""
    import_for_good(*FOR_TRAINING)
    import torch

    from machin.arguments import Seed, validate
    from machin.engine.layout import versions_in
    from machin.engine.run_config import read_config
    from machin.rl.evaluation import Episodes, play_anew, success_rate
    from machin.rl.runs import load_agent

    torch.set_num_threads(1)
    seed = validate("--seed", seed, Seed | None)
    if "data" in read_config(run, required=False, quiet=True):
        given = {"episodes": episodes, "seed": seed, "video": video, "record": record}
        given |= {"sample": sample or None}
        for name, value in (given | {"config": config, "set": assignments or None}).items():
            if value is not None:
                raise ConfigError(
                    f"--{name} does not apply: {run} is a supervised run, which takes only "
                    "--version, --device and --json."
                )
        _validate(read_config(run), run, version, device, as_json)
        return
    episodes = episodes or _EPISODES
    with redirect_stdout(sys.stderr):  # an environment may print
        settings, agent, loaded = load_agent(run, version, config, assignments, device)
        changed = any(re.match("env[.=]", text) for text in assignments or ())
        env = (not changed and settings.get("train", {}).get("eval_env")) or settings["env"]
        if env is None:
            raise ConfigError(f"{run} has no environment to play in. Name one with --set env=ID.")
        if sample:  # how much it explores, such as DQN's epsilon, is in its training state
            agent.resume(versions_in(run), version=loaded, hyperparameters="saved")
        count = validate("--episodes", episodes, Episodes)
        returns, successes = play_anew(agent, env, count, seed or 0, record, video, sample)
    mean, std, rate = fmean(returns), pstdev(returns), success_rate(successes)
    if as_json:
        found = {"mean": mean, "std": std, "episodes": episodes, "version": loaded}
        print(
            json.dumps(
                found | ({} if rate is None else {"success_rate": rate}) | {"returns": returns}
            )
        )
        return
    counted = "1 episode" if episodes == 1 else f"{episodes} episodes"
    counted += "" if rate is None else f", with a success rate of {rate:.2f}"
    print(f"Version {loaded}: mean return {mean:.1f} (std {std:.1f}) over {counted}")
    if video is not None:
        print(f"{video} shows the first, with return {returns[0]:.1f}")


def _validate(stored: Any, run: Path, version: str | None, device: str, as_json: bool) -> None:
    from machin.engine.events import numbers

    with redirect_stdout(sys.stderr):
        found = numbers(runs_of(stored).evaluate_version(stored, run, version, device))
    text = "  ".join(f"{name} {value:.6g}" for name, value in list(found.items())[1:])
    print(json.dumps(found) if as_json else f"Version {found['version']}: {text}")


def export(
    run: options.Run,
    out: Annotated[
        Path,
        Option(
            "--out",
            "-o",
            metavar="FILE",
            help="Ends in .onnx, .pt2 for torch.export, or .safetensors for the weights alone.",
        ),
    ],
    version: Version = None,
    config: options.AgentConfig = None,
    assignments: options.Assignments = None,
) -> None:
    """Write a saved version's greedy policy, model or weights to a file for use without machin."""
    import_for_good(*FOR_TRAINING)
    import torch

    from machin import rl
    from machin.engine.run_config import read_config
    from machin.env.parts import space_of
    from machin.internals import internals
    from machin.rl.runs import load_agent

    torch.set_num_threads(1)
    if out.suffix not in (".onnx", ".pt2", ".safetensors"):
        raise ConfigError(
            f"{out}: an exported file's name ends in .onnx (ONNX), .pt2 (torch.export) or "
            ".safetensors (the weights alone)."
        )
    if out.suffix == ".safetensors" or "data" in read_config(run, required=False, quiet=True):
        if config or assignments:
            raise ConfigError("--config and --set apply only to the export of a policy.")
        with redirect_stdout(sys.stderr):
            if out.suffix == ".safetensors":
                loaded = _export_weights(run, version, out)
            else:
                loaded = runs_of(stored := read_config(run)).export_version(
                    stored, run, version, out
                )
        print(f"Version {loaded}: exported to {out}")
        return
    with redirect_stdout(sys.stderr):
        settings, agent, loaded = load_agent(run, version, config, assignments, "cpu")
        rl.export(agent, out, settings["env"] or space_of(internals(agent).inputs.parts))
    print(f"Version {loaded}: exported to {out}")
    if (recurrence := internals(agent).acting.recurrence) is not None:
        print(f"Its input memory has the shape [B, {recurrence.size}].")


def _export_weights(run: Path, version: str | None, out: Path) -> int | str:
    from machin.checkpoint import open_version
    from machin.checkpoint.exporting import write_safetensors
    from machin.checkpoint.naming import from_text
    from machin.engine.layout import checkpoints_of
    from machin.engine.versions import best_or_latest

    directory = checkpoints_of(str(run))
    wanted = best_or_latest(directory) if version is None else from_text(version)
    with open_version(directory, wanted) as saved:
        write_safetensors(saved, out.expanduser())
    return saved.version
