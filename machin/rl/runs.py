"""A run described by a config: recipes, defaults, and the agent and runner that it names."""

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from machin import rng
from machin.arguments import Count, refuse_unknown, signature_of, validate
from machin.checkpoint import VersionInfo, list_versions
from machin.config import Config, load_config_file, merge_config
from machin.config.files import writable
from machin.config.mapping import differences
from machin.config.references import classes_in, resolve
from machin.engine.loop import CHECKPOINTS, saved_stems
from machin.errors import CheckpointError, ConfigError
from machin.frame import Algorithm, TorchFramework, algorithms
from machin.rl import run_config
from machin.rl.runner import EnvRunner

_RECIPES = Path(__file__).with_name("recipes")
_SECTIONS = ("frame", "frame_config", "env", "train")
_NOT_IN_FILES = ("agent", "env", "callbacks")
_FREE_TO_CHANGE = ("steps", "out", "progress")


def shipped() -> dict[str, Any]:
    return classes_in(algorithms, Algorithm)


def recipes(name: str) -> dict[str, Path]:
    """An algorithm's recipes, by environment id."""
    paths = sorted(_RECIPES.glob(f"{name.lower()}-*.yaml"))
    return {path.stem.partition("-")[2]: path for path in paths}


def algorithm_of(config: Mapping[str, Any]) -> Any:
    if config.get("frame") is None:
        raise ConfigError(f"name an algorithm with --algo, or `frame`: {', '.join(shipped())}.")
    return resolve(config["frame"], Algorithm, "algorithm", shipped())


def env_id(config: Mapping[str, Any]) -> Any:
    env = config.get("env")
    return env.get("id") if isinstance(env, Mapping) else env


def recipe_for(config: Mapping[str, Any]) -> Config:
    """The recipe for this pair, or the general one. A variant gets its parent's."""
    for cls in algorithm_of(config).__mro__:
        if cls in shipped().values():
            general = _RECIPES / f"{cls.__name__.lower()}.yaml"
            recipe = load_config_file(recipes(cls.__name__).get(str(env_id(config)), general))
            known = algorithm_of(config).generate_config({})["frame_config"]
            recipe["frame_config"] = {k: v for k, v in recipe["frame_config"].items() if k in known}
            return recipe
    return Config()


def complete(config: Mapping[str, Any]) -> Config:
    """`config` with every default filled in and every value of `train` checked."""
    refuse_unknown("", config, _SECTIONS, "key")
    cls = algorithm_of(config)
    filled = cls.generate_config(Config(config))
    filled["frame"] = cls.__name__ if cls in shipped().values() else writable(cls)
    arguments = {k: v for k, v in signature_of(EnvRunner).items() if k not in _NOT_IN_FILES}
    given = validate("train", filled.get("train") or {}, dict[str, Any])
    refuse_unknown("train.", given, ["steps", *arguments], "key")
    train = {"steps": validate("train.steps", given.get("steps", 100_000), Count)}
    for name, argument in arguments.items():
        default = {"seed": 0, "compile": "auto"}.get(name, argument.default)
        train[name] = validate(f"train.{name}", given.get(name, default), argument.annotation)
    filled["train"] = train
    return Config({key: filled.get(key) for key in _SECTIONS})


def default_directory(config: Config) -> Path:
    name = f"{algorithm_of(config).__name__.lower()}-{env_id(config)}-{config.train.seed}"
    return Path("runs") / re.sub(r"[^\w.-]", "_", name)


def build_agent(config: Mapping[str, Any], device: str = "cpu") -> Algorithm:
    if config.get("env") is None:
        raise ConfigError("name an environment with --env, or `env`, such as CartPole-v1.")
    return algorithm_of(config).init_from_config(config, device)


def build_runner(config: Config, device: str = "cpu") -> EnvRunner:
    """The runner for a complete config. It refuses to continue a run that had another."""
    options = {key: value for key, value in config["train"].items() if key != "steps"}
    if options["seed"] is not None:
        rng.seed(options["seed"])
    runner = EnvRunner(build_agent(config, device), config["env"], **options)
    if runner.state.out is not None:
        _require_same(runner.state.out, runner._record.config)
    return runner


def _require_same(run: Path, config: Mapping[str, Any]) -> None:
    if not any((run / CHECKPOINTS / "state").glob("*.json")):
        return
    if not (run / run_config.FILE).exists():
        raise ConfigError(f"{run} holds checkpoints but no {run_config.FILE}. Use another --out.")
    saved = load_config_file(run / run_config.FILE)
    if "frame_config" not in saved:
        raise ConfigError(
            f"{run} was trained from Python. Continue it there, or use another --out."
        )
    # Completed again, because a later release may have more keys.
    old, new = writable(complete(saved)), writable(complete(config))
    for side in (old, new):
        side["train"] = {k: v for k, v in side["train"].items() if k not in _FREE_TO_CHANGE}
    if lines := differences(old, new):
        raise ConfigError(
            f"{run} was trained with another config:\n  " + "\n  ".join(lines) + "\n"
            "Use another --out, or leave these as they were."
        )


def read_run(run: Path, override: Path | None = None) -> Config:
    """The config of a finished or running run, with an optional file over it."""
    if not run.is_dir():
        raise CheckpointError(f"{run} does not exist.")
    path = run / run_config.FILE
    if not path.exists() and override is None:
        raise ConfigError(f"{run} has no {run_config.FILE}, so it is no run directory.")
    config = load_config_file(path) if path.exists() else Config()
    if override is not None:
        return complete(merge_config(config, load_config_file(override)))
    if "frame_config" not in config or config.get("env") is None:
        raise ConfigError(
            f"the agent or the environment of {run} was built in Python. Describe them in a file "
            "(frame, frame_config and env), and pass that with --config."
        )
    # An object that was passed in the config is only described there, and playing needs none.
    settings = config["frame_config"].items()
    config["frame_config"] = {k: v for k, v in settings if not re.fullmatch(r"<\w+>", str(v))}
    return config


def checkpoints_of(directory: str) -> str:
    """The model directory of a run; any other directory or URL as it is."""
    inner = Path(directory) / CHECKPOINTS
    return str(inner) if "://" not in directory and inner.is_dir() else directory


def load_version(agent: Algorithm, directory: str, choice: str | None) -> int | str:
    """Load `best`, `latest` or a numbered version. By default the best, if any was evaluated."""
    saves = list_versions(directory)
    scored = [info for info in saves if info.metrics.get("eval_return", math.nan) > -math.inf]
    if choice == "best" and not scored:
        raise CheckpointError(f"no version in {directory} was evaluated. Use --version latest.")
    if choice in ("best", None) and scored:
        wanted = sorted(scored, key=lambda info: info.metrics["eval_return"])[-1].version
    elif choice in ("latest", None):
        return _load_latest(agent, directory, saves)
    elif choice == "default" or (choice is not None and choice.isdecimal()):
        wanted = "default" if choice == "default" else int(choice)
    else:
        raise ConfigError(f"--version is a number, latest or best, not {choice}.")
    agent.load(directory, saved_stems(agent, saves), wanted)
    return wanted


def _load_latest(agent: Algorithm, directory: str, saves: list[VersionInfo]) -> int | str:
    # The base class's, for its record: an override may return nothing.
    version = TorchFramework.load(agent, directory, saved_stems(agent, saves)).version
    if type(agent).load is not TorchFramework.load:
        agent.load(directory, saved_stems(agent, saves), version)
    return version
