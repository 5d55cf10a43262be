"""`check_framework`: one call that holds a subclass to the library's promises."""

import tempfile
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from machin import rng
from machin.arguments import Count, checked
from machin.checkpoint import list_versions
from machin.config import load_config_file, save_config
from machin.config.files import writable
from machin.config.mapping import differences, plain
from machin.engine import EventDispatcher
from machin.engine.resuming import saved_stems
from machin.errors import CheckpointError, ConfigError
from machin.frame import Algorithm, TorchFramework, Trainable, persistence
from machin.frame.persistence import Place
from machin.internals import internals
from machin.rl import EnvRunner
from machin.testing.fingerprints import differing, fingerprints

Make = Callable[[], TorchFramework]
Train = Callable[[Any], object]

# The library's own bookkeeping, which no update depends on.
_BOOKKEEPING = {"_saving", "_backward"}
# What changes in these parts is in the table of what is saved, and is compared under its key there.
_TRAINABLE_PARTS = {"_step_updater", "_target_pairs"}
_ALGORITHM_PARTS = {
    "_acting",
    "_added_views",
    "_known_inputs",
    "_schedules",
    "_unread_losses",
    "_update_diagnostics",
    "losses",
    "action_space",
}


@checked
def check_framework(
    framework: Callable[..., TorchFramework],
    train: Train | None = None,
    *,
    config: Mapping[str, Any] | None = None,
    env: Any = None,
    steps: Count = 3,
    ignore: Collection[str] = (),
) -> None:
    """Check declarations, configs, save and load, exact resume and the backward function.

    Raises an AssertionError that lists every fault found.

    Args:
        framework: A function that builds a new instance, or a class together with `config`.
        train: Takes one training step on the instance that it is given. It may draw from the
            global generators, and must keep no state of its own.
        config: What `init_from_config` builds an instance from.
        env: In place of `train`, for an Algorithm: an id or a function. By default the config's.
        steps: Calls of `train` before the save, and again after it.
        ignore: Attributes that change without affecting training, such as a timer.
    """
    make: Make = framework
    if config is not None:
        if not (isinstance(framework, type) and issubclass(framework, TorchFramework)):
            raise ConfigError("check_framework: config goes with a subclass of TorchFramework.")
        make = lambda: framework.init_from_config(plain(config))  # noqa: E731
    env = (config or {}).get("env") if env is None and train is None else env
    if (train is None) == (env is None):
        raise ConfigError("check_framework needs either train or, for an Algorithm, env.")
    step = train or (lambda agent: _train_on(agent, env))

    def run(instance: TorchFramework) -> None:
        for _ in range(steps):
            step(instance)

    with rng.fenced(), EventDispatcher.scoped(), tempfile.TemporaryDirectory() as scratch:
        rng.seed(0)
        faults = list(_declarations(make()))
        if not faults:  # the other checks would only repeat these
            if config is not None:
                faults += _configs(framework, config, Path(scratch) / "config.yaml")
            try:
                faults += _saving(make, run, Path(scratch) / "models", set(ignore))
            except CheckpointError as error:
                faults.append(str(error))
            faults += _backward(make(), run)
    if faults:
        raise AssertionError("check_framework found:\n- " + "\n- ".join(faults))


def _train_on(agent: Algorithm, env: Any) -> None:
    # 40 is no multiple of 16, so that an on-policy algorithm is saved inside a rollout.
    with EnvRunner(agent, env, warmup_steps=0, update_every=16, progress=False) as runner:
        runner.fit(40)


def _declarations(framework: TorchFramework) -> Iterator[str]:
    try:
        own = internals(framework)
        for place in (*(Place(framework, name) for name in own.models), *own.state.values()):
            place.read()
    except (CheckpointError, ConfigError) as error:
        yield str(error)
        return
    for name in framework.get_top_model_names():
        if not isinstance(getattr(framework, name), nn.Module):
            yield f'"{name}" is in _is_top, but is no nn.Module.'
    yield from persistence.undeclared(framework)
    shared = {
        id(p) for m in framework.top_models if isinstance(m, nn.Module) for p in m.parameters()
    }
    for name in framework.get_restorable_model_names():
        model = getattr(framework, name)
        if isinstance(model, nn.Module) and not shared.issuperset(map(id, model.parameters())):
            yield f'"{name}" is no part of a model in _is_top, so child processes cannot share it.'


def _configs(cls: Any, config: Mapping[str, Any], path: Path) -> Iterator[str]:
    def text(values: Mapping[str, Any]) -> Any:
        return writable(values, describe=True)

    given = plain(config)
    try:
        generated = cls.generate_config(given)
    except NotImplementedError:  # a class needs only init_from_config
        return
    if text(given) != text(config):
        yield "generate_config changes its argument."
    for line in differences(text(generated), text(cls.generate_config(plain(generated)))):
        yield f"generate_config does not keep the values already there ({line})."
    if "frame" not in generated or "frame_config" not in generated:
        yield "generate_config does not fill in frame and frame_config."
    try:
        save_config(generated, path)
        instances = []
        for source in (generated, load_config_file(path)):
            before = text(source)
            rng.seed(0)
            instances.append(_state(cls.init_from_config(source), set()))
            if text(source) != before:
                yield "init_from_config changes its argument."
                return
    except ConfigError as error:
        yield f"the config does not survive a file: {error}"
        return
    if names := differing(*instances):
        yield f"a config read back from a file builds another {', '.join(names)}."


def _attributes(framework: TorchFramework) -> dict[str, Any]:
    skipped, own = set(_BOOKKEEPING), internals(framework)
    held: dict[str, Any] = {}
    if isinstance(framework, Trainable):
        skipped |= _TRAINABLE_PARTS
        held = {key: place.read() for key, place in own.state.items()}
    if isinstance(framework, Algorithm):
        skipped |= _ALGORITHM_PARTS
        held |= {type(view).__name__: view for view in internals(framework).make_replay().views}
    values = held | {name: value for name, value in vars(framework).items() if name not in skipped}
    for name, value in list(values.items()):
        if isinstance(value, TorchFramework):  # one that it trains, as GAIL does
            inner = _attributes(values.pop(name))
            values |= {f"{name}.{key}": item for key, item in inner.items()}
    return values | {
        name: persistence.listed(framework, name) for name in ("optimizers", "lr_schedulers")
    }


def _state(framework: TorchFramework, ignore: set[str]) -> dict[str, Any]:
    prefixes = tuple(f"{name}{end}" for name in ignore for end in ".[")
    marks = fingerprints(_attributes(framework)).items()
    return {path: mark for path, mark in marks if not f"{path}.".startswith(prefixes)}


def _weights(framework: TorchFramework) -> dict[str, Any]:
    return fingerprints(
        {n: getattr(framework, n).state_dict() for n in internals(framework).models}
    )


def _saving(make: Make, run: Train, directory: Path, ignore: set[str]) -> Iterator[str]:
    rng.seed(1)
    original = make()
    untrained, untrained_weights = _state(original, ignore), _weights(original)
    run(original)
    saved, weights = _state(original, ignore), _weights(original)
    if weights == untrained_weights:
        yield "training changed no restorable model, so nothing could be checked."
        return
    original.save(str(directory), None, 1)
    run(original)

    rng.seed(2)
    loaded, resumed = make(), make()
    loaded.load(str(directory), None, 1)
    for name in differing(weights, _weights(loaded)):
        yield f'load does not restore "{name}".'
    resumed.resume(directory, saved_stems(resumed, list_versions(directory)))
    lost, trained = differing(saved, _state(resumed, ignore)), differing(untrained, saved)
    for name in lost:
        cause = "training changes" if name in trained else "the constructor draws"
        yield f'{cause} "{name}", but nothing saves it. List it in _is_stateful.'
    run(resumed)
    if not lost and (names := differing(_state(original, ignore), _state(resumed, ignore))):
        yield (
            f"a resumed run differs from an unbroken one in {', '.join(names[:3])}. Some state "
            "is missing from a state_dict, or lives outside the framework."
        )


class _CountBackward(TorchFunctionMode):
    calls = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.calls += getattr(func, "__name__", "") == "backward"
        return func(*args, **(kwargs or {}))


def _backward(framework: TorchFramework, run: Train) -> Iterator[str]:
    seen = 0

    def backward(*args: Any, **kwargs: Any) -> None:
        nonlocal seen
        seen += 1
        torch.autograd.backward(*args, **kwargs)

    framework.set_backward_function(backward)
    with _CountBackward() as everything:
        run(framework)
    if everything.calls > seen:
        yield (
            f"{everything.calls - seen} of {everything.calls} backward passes bypass the backward "
            "function. Call self.backward_function(loss), not loss.backward()."
        )
