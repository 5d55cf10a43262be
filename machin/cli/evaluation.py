"""`eval`."""

import json
import sys
from contextlib import redirect_stdout
from pathlib import Path
from statistics import fmean, pstdev
from typing import Annotated

from typer import Option

from machin.cli import options
from machin.cli.settings import runs_of
from machin.errors import ConfigError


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
            found = numbers(runs_of(stored).evaluate_version(stored, run, version, device))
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
