"""Reading and writing configs: YAML, JSON, TOML and `name=value` on a command line."""

import argparse
import codecs
import json
import os
import re
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import yaml

from machin.config.mapping import Config, merge_config
from machin.config.references import dotted_path
from machin.errors import ConfigError

_BASE = "_BASE_"
# YAML 1.1 wants a dot and a sign in every exponent form, so PyYAML reads 1e-3 as text.
_EXPONENT = re.compile(r"^[-+]?(?:\d[\d_]*\.?[\d_]*|\.\d[\d_]*)[eE][-+]?\d+$")


class _Loader(yaml.SafeLoader):
    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if key.value in seen:
                    problem = f"the key {key.value} is repeated"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                seen.add(key.value)
        return node


class _Dumper(yaml.SafeDumper):
    def represent_list(self, data: Any) -> yaml.SequenceNode:
        flat = not any(isinstance(item, dict) and item for item in data)
        return self.represent_sequence("tag:yaml.org,2002:seq", data, flow_style=flat)


_Dumper.add_representer(list, _Dumper.represent_list)
for _dialect in (_Loader, _Dumper):
    _dialect.add_implicit_resolver("tag:yaml.org,2002:float", _EXPONENT, list("-+.0123456789"))


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"the key {key} is repeated")
        found[key] = value
    return found


def _parse(text: str, suffix: str, where: str) -> Any:
    try:
        if suffix == ".json":
            return json.loads(text, object_pairs_hook=_unique)
        return tomllib.loads(text) if suffix == ".toml" else yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise ConfigError(f"{where}{line}: {error.problem}.") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise ConfigError(f"{where}: {error}.") from None


def _read(path: Path, children: tuple[Path, ...]) -> Config:
    if path.resolve() in map(Path.resolve, children):
        chain = " -> ".join(map(str, (*children, path)))
        raise ConfigError(f"{children[-1]}, {_BASE}: the files name each other ({chain}).")
    suffix = path.suffix.lower()
    if suffix not in (".yaml", ".yml", ".json", ".toml"):
        raise ConfigError(f"{path}: a config file ends in .yaml, .yml, .json or .toml.")
    try:
        raw = path.read_bytes()
        wide = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = raw.decode("utf-16" if wide else "utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        named_by = f" It is a {_BASE} of {children[-1]}." if children else ""
        reason = error.strerror if isinstance(error, OSError) else "it is not UTF-8 text"
        raise ConfigError(f"{path}: cannot be read ({reason}).{named_by}") from None
    values = _parse(text, suffix, str(path))
    if values is None:
        values = {}
    if not isinstance(values, dict):
        raise ConfigError(f"{path}: a config is a mapping, not {type(values).__name__}.")
    parents = values.pop(_BASE, [])
    config = Config()
    for parent in parents if isinstance(parents, list) else [parents]:
        if not isinstance(parent, str):
            raise ConfigError(f"{path}, {_BASE}: expected a file name, not {parent!r}.")
        config = merge_config(config, _read(path.parent / parent, (*children, path)))
    return merge_config(config, values)


def load_config_file(
    path: str | os.PathLike[str], merge_conf: Mapping[str, Any] | None = None
) -> Config:
    """Read a YAML, JSON or TOML file and its `_BASE_` parents, over `merge_conf`."""
    return merge_config(merge_conf or {}, _read(Path(path), ()))


def writable(value: Any, where: str = "", *, describe: bool = False) -> Any:
    """`value` as a file holds it, with classes as dotted paths.

    Anything that would not read back is an error, or with `describe` its type's name.
    """
    if isinstance(value, Mapping):
        return {
            key: writable(item, f"{where}.{key}" if where else str(key), describe=describe)
            for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [writable(item, f"{where}[{i}]", describe=describe) for i, item in enumerate(value)]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if type(value).__module__ == "numpy" and hasattr(value, "tolist"):
        return value.tolist()
    if type(value).__module__ == "torch" and type(value).__name__ == "device":
        return str(value)
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, type) and (describe or "<locals>" not in value.__qualname__):
        return dotted_path(value)
    if describe:
        return f"<{type(value).__name__}>"
    raise ConfigError(
        f"{where}: {value!r} cannot be written to a file. "
        "Use plain values, and classes defined at the top level of a module."
    )


def to_yaml(conf: Mapping[str, Any]) -> str:
    return yaml.dump(writable(conf), Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def save_config(conf: Mapping[str, Any], path: str | os.PathLike[str]) -> None:
    """Write a config as YAML or JSON, by the file's ending. The file is replaced atomically."""
    path = Path(path)
    if path.suffix.lower() == ".json":
        text = json.dumps(writable(conf), indent=2, ensure_ascii=False) + "\n"
    elif path.suffix.lower() in (".yaml", ".yml"):
        text = to_yaml(conf)
    else:
        raise ConfigError(f"{path}: configs are written as .yaml or .json (TOML has no null).")
    draft = path.with_name(f".{path.name}.draft")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with draft.open("w", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:
        raise ConfigError(f"{path}: cannot be written ({error.strerror}).") from error


def assign(conf: Mapping[str, Any], assignments: Iterable[str]) -> Config:
    """A copy of `conf` with each `a.b=value` applied. Values are read as YAML, never evaluated."""
    config = Config(conf)
    for assignment in assignments:
        name, equals, text = assignment.partition("=")
        *parents, last = keys = name.strip().split(".")
        if not equals or not all(keys):
            raise ConfigError(f"{assignment}: expected name=value, such as train.steps=1000.")
        node: Any = config.data
        for key in parents:
            slot = _slot(node, key, name)
            if (node[slot] if isinstance(node, list) else node.get(slot)) is None:
                node[slot] = {}
            node = node[slot]
        node[_slot(node, last, name)] = _parse(text, ".yaml", name)
    return config


def _slot(node: Any, key: str, name: str) -> Any:
    if isinstance(node, dict):
        return key
    if isinstance(node, list) and key.isdecimal() and int(key) < len(node):
        return int(key)
    raise ConfigError(f"{name}: {node!r} has no entry {key}.")


def load_config_cmd(merge_conf: Mapping[str, Any] | None = None) -> Config:
    """Read each `--conf name=value` of the command line, over `merge_conf`.

    Other arguments are left to the program's own parser.
    """
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    parser.add_argument("--conf", action="append", default=[])
    try:
        assignments = parser.parse_known_args()[0].conf
    except argparse.ArgumentError:
        raise ConfigError("--conf needs a name=value after it.") from None
    return assign(merge_conf or {}, assignments)
