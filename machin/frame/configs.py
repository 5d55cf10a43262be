"""Both config factories of an `Algorithm`, derived from its constructor's signature."""

import inspect
import typing
from collections.abc import Mapping
from typing import Any

import torch
from gymnasium import Space
from torch import nn, optim

from machin import model as default_networks
from machin.arguments import Argument, refuse_unknown, signature_of, validate
from machin.config import Config
from machin.config.environments import factory
from machin.config.files import writable
from machin.config.mapping import plain
from machin.config.references import caller_classes, classes_in, dotted_path, resolve
from machin.errors import ConfigError
from machin.frame.devices import parse_device

_REQUIRED = inspect.Parameter.empty
_MODEL_KEYS = ("models", "model_args", "model_kwargs")
_REFERENCES: dict[str, tuple[type, Any]] = {
    "optimizer": (optim.Optimizer, optim),
    "lr_scheduler": (optim.lr_scheduler.LRScheduler, optim.lr_scheduler),
    "criterion": (nn.Module, nn),
}


def _split(cls: Any) -> tuple[dict[str, Argument], dict[str, Argument]]:
    """The constructor's models, in order, and its other arguments."""
    declared = {*cls._is_top, *cls._is_restorable}

    def is_model(name: str, argument: Argument) -> bool:
        kinds = typing.get_args(argument.annotation) or [argument.annotation]
        annotated = any(isinstance(kind, type) and issubclass(kind, nn.Module) for kind in kinds)
        unexplained = argument.annotation is Any and argument.default is _REQUIRED
        return name in declared or annotated or (unexplained and not models.keys() >= declared)

    models: dict[str, Argument] = {}
    others: dict[str, Argument] = {}
    for name, argument in signature_of(cls).items():
        follows_others = any(other.positional for other in others.values())
        leading = argument.positional and not follows_others and name not in _REFERENCES
        if leading and is_model(name, argument):
            models[name] = argument
        elif name not in declared:  # a parent's model that this class supplies itself
            others[name] = argument
    return models, others


def _defaults(cls: Any) -> dict[str, Any]:
    models, others = _split(cls)
    values: dict[str, Any] = {
        "models": [None] * len(models),
        "model_args": [[] for _ in models],
        "model_kwargs": [{} for _ in models],
    }
    for name, argument in others.items():
        values[name] = None if argument.default is _REQUIRED else plain(argument.default)
        if name in _REFERENCES and isinstance(cls := values[name], type):
            is_torch = vars(_REFERENCES[name][1]).get(cls.__name__) is cls
            values[name] = cls.__name__ if is_torch else dotted_path(cls)
        if name == "criterion":
            values |= {"criterion_args": [], "criterion_kwargs": {}}
    return values


def generate(cls: Any, config: Any) -> Any:
    if not isinstance(config, Mapping):
        raise ConfigError(f"a config is a dict or a Config, not {type(config).__name__}.")
    filled = plain(config)
    given = validate("frame_config", filled.get("frame_config") or {}, dict[str, Any])
    defaults = _defaults(cls)
    refuse_unknown("frame_config.", given, defaults, "key")
    filled.setdefault("frame", cls.__name__)
    filled["frame_config"] = defaults | given
    return Config(filled) if isinstance(config, Config) else filled


def check_action_space(cls: Any, space: Space[Any]) -> None:
    if not isinstance(space, cls.action_spaces):
        kinds = " or ".join(kind.__name__ for kind in cls.action_spaces)
        continuous = "continuous: " if type(space).__name__ == "Box" else ""
        raise ConfigError(
            f"{cls.__name__} needs a {kinds} action space, but this one is {continuous}{space}."
        )


def build(cls: Any, config: Any, model_device: str | torch.device) -> Any:
    config = plain(generate(cls, config))
    frame, values = config["frame"], dict(config["frame_config"])
    name = frame.__name__ if isinstance(frame, type) else str(frame).replace(":", ".")
    if name.rpartition(".")[2].lower() not in (base.__name__.lower() for base in cls.__mro__):
        raise ConfigError(f"frame: this config describes {name}, not {cls.__name__}.")
    device, env_spaces = parse_device(model_device), None
    if config.get("env") is not None:
        with factory(config["env"])() as env:
            env_spaces = env.observation_space, env.action_space
        check_action_space(cls, env.action_space)
    lists = [values.pop(key) for key in _MODEL_KEYS]
    keywords = _keywords(cls, values, device)
    models = _models(cls, lists, env_spaces)
    agent = cls(*(model if model is None else model.to(device) for model in models), **keywords)
    if env_spaces:
        agent.set_spaces(*env_spaces)
    agent._saving.config = writable(config, describe=True)
    return agent


def _keywords(cls: Any, values: dict[str, Any], device: torch.device) -> dict[str, Any]:
    """The arguments that differ from their defaults; a subclass may fix the others itself."""
    args = validate("frame_config.criterion_args", values.pop("criterion_args", None) or [], list)
    kwargs = validate(
        "frame_config.criterion_kwargs", values.pop("criterion_kwargs", None) or {}, dict
    )
    keywords, arguments = {}, _split(cls)[1]
    for name, value in values.items():
        argument, where = arguments[name], f"frame_config.{name}"
        if name == "criterion" and value is None and (args or kwargs):
            value = nn.MSELoss
        is_instance = name == "criterion" and isinstance(value, nn.Module) and not (args or kwargs)
        if name in _REFERENCES and value is not None and not is_instance:
            kind, home = _REFERENCES[name]
            value = resolve(value, kind, where, caller_classes(kind) | classes_in(home, kind))
            if name == "criterion":
                value = _construct(value, args, kwargs, where).to(device)
        if value is None and argument.default is _REQUIRED:
            raise ConfigError(f"{where}: {cls.__name__} needs a value.")
        simple = type(value) is type(argument.default) and isinstance(value, int | float | str)
        if not (value is argument.default or (simple and value == argument.default)):
            keywords[name] = validate(where, value, argument.annotation)
    return keywords


def _models(cls: Any, lists: list[Any], env_spaces: tuple[Any, Any] | None) -> list[Any]:
    slots = _split(cls)[0]
    for i, key in enumerate(_MODEL_KEYS):
        entries = validate(f"frame_config.{key}", lists[i] or [], list[Any])
        if any(entries[len(slots) :]):
            raise ConfigError(
                f"frame_config.{key} has {len(entries)} entries, but {cls.__name__} takes "
                f"{', '.join(slots) or 'no models'}."
            )
        lists[i] = (entries + [None] * len(slots))[: len(slots)]
    defaults = classes_in(default_networks, nn.Module)
    models = []
    for i, (name, reference, args, kwargs) in enumerate(zip(slots, *lists, strict=True)):
        where = f"frame_config.models[{i}] ({name})"
        args = validate(f"frame_config.model_args[{i}]", args or [], list[Any])
        kwargs = validate(f"frame_config.model_kwargs[{i}]", kwargs or {}, dict[str, Any])
        if reference is None and slots[name].default is not _REQUIRED and not (args or kwargs):
            models.append(slots[name].default)
            continue
        if reference is None:
            reference = cls.default_models.get(name.removesuffix("_target"))
            if reference is None or not (env_spaces or args or kwargs):
                hint = ", or give the config an env to size a default one" if reference else ""
                raise ConfigError(f"{where}: name a model{hint}.")
        model = resolve(reference, nn.Module, where, defaults | caller_classes(nn.Module))
        if env_spaces and not args and issubclass(model, tuple(defaults.values())):
            sizes = zip(("observation", "actions"), env_spaces, strict=True)
            kwargs = {key: space for key, space in sizes if key in signature_of(model)} | kwargs
        models.append(_construct(model, args, kwargs, where))
    return models


def _construct(cls: type, args: list[Any], kwargs: dict[str, Any], where: str) -> Any:
    signature = inspect.signature(cls)
    if not any(p.kind is p.VAR_KEYWORD for p in signature.parameters.values()):
        refuse_unknown(f"{where}, ", kwargs, signature.parameters, f"keyword of {cls.__name__}")
    try:
        signature.bind(*args, **kwargs)
    except TypeError as error:
        raise ConfigError(f"{where}: {cls.__name__}: {error}.") from None
    return cls(*args, **kwargs)
