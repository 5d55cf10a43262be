import copy
import pickle
import sys
from collections.abc import MutableMapping

import pytest
import torch
import yaml

from machin import ConfigError
from machin.config.assignments import assign
from machin.config.references import resolve
from machin.utils.conf import Config, load_config_cmd, load_config_file, merge_config, save_config


def test_config_is_a_mutable_mapping_with_attributes():
    config = Config(rate=1, train={"steps": 2})
    config.train.steps = 5
    config.name = "a"
    del config.rate
    assert isinstance(config, MutableMapping)
    assert config.data == {"train": {"steps": 5}, "name": "a"} == dict(**config)
    assert pickle.loads(pickle.dumps(config)) == copy.deepcopy(config) == config
    with pytest.raises(AttributeError, match="Did you mean train"):
        _ = config.trian


def test_merge_is_deep_for_mappings_only_and_changes_neither_side():
    first, second = {"a": {"x": 1, "y": [1, 2]}, "b": 1}, {"a": {"y": [3]}, "b": {"z": 0}}
    merged = merge_config(first, second)
    assert merged == {"a": {"x": 1, "y": [3]}, "b": {"z": 0}}
    merged["a"]["y"].append(4)
    assert (first["a"]["y"], second["a"]["y"]) == ([1, 2], [3])


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("c.yaml", "name: é\nsub:\n  rate: 1e-3\n"),
        ("c.json", '{"name": "é", "sub": {"rate": 1e-3}}'),
        ("c.toml", 'name = "é"\n[sub]\nrate = 1e-3\n'),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_formats_agree(tmp_path, name, text, encoding):
    (tmp_path / name).write_text(text, encoding)
    loaded = load_config_file(tmp_path / name, merge_conf={"name": "old", "kept": 1})
    assert loaded == {"name": "é", "sub": {"rate": 0.001}, "kept": 1}
    assert yaml.safe_load("1e-3") == "1e-3"  # PyYAML's own loader is untouched


def test_parents_are_relative_to_the_file_that_names_them(tmp_path):
    (tmp_path / "sub").mkdir()
    (tmp_path / "root.json").write_text('{"a": {"x": 1, "y": 1}, "list": [1, 2]}')
    (tmp_path / "sub/mid.yaml").write_text("_BASE_: ../root.json\na: {y: 2}")
    (tmp_path / "top.yaml").write_text("_BASE_: [sub/mid.yaml]\nlist: [3]")
    assert load_config_file(tmp_path / "top.yaml") == {"a": {"x": 1, "y": 2}, "list": [3]}


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("c.yaml", "_BASE_: c.yaml", "name each other"),
        ("c.yaml", "_BASE_: gone.yaml", "gone.yaml: cannot be read.*_BASE_ of"),
        ("c.yaml", "a: 1\na: 2", "line 2: the key a is repeated"),
        ("c.json", '{"a": 1, "a": 2}', "the key a is repeated"),
        ("c.yaml", "- 1", "a config is a mapping"),
        ("c.yaml", "a: !!python/name:os.getcwd", "line 1"),
        ("c.toml", "a = ", "c.toml"),
        ("c.ini", "", "ends in .yaml"),
    ],
)
def test_bad_file_names_the_cause(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(ConfigError, match=message):
        load_config_file(tmp_path / name)


@pytest.mark.parametrize("name", ["c.yaml", "c.json"])
def test_saved_config_reads_back_with_classes_as_paths(tmp_path, name):
    values = {"text": "1e-3", "top": float("inf"), "none": None}
    save_config(Config(values, optimizer=torch.optim.Adam), tmp_path / name)
    assert load_config_file(tmp_path / name) == values | {"optimizer": "torch.optim.Adam"}


def test_failed_save_keeps_the_old_file(tmp_path):
    save_config({"a": 1}, tmp_path / "c.yaml")
    with pytest.raises(ConfigError, match=r"a\.b\[0\]"):
        save_config({"a": {"b": [object()]}}, tmp_path / "c.yaml")
    assert load_config_file(tmp_path / "c.yaml") == {"a": 1}


def test_command_line_values_are_never_evaluated(monkeypatch):
    conf = ["--conf", "a.b=1e-3", "--other", "x", "--conf=code=1+len('ab')", "--conf", "l=[1, 2]"]
    monkeypatch.setattr(sys, "argv", ["program", *conf])
    expected = {"a": {"b": 0.001, "c": 1}, "code": "1+len('ab')", "l": [1, 2]}
    assert load_config_cmd({"a": {"c": 1}}) == expected


def test_assignment_reaches_into_lists_and_refuses_what_it_cannot():
    assert assign({"m": [{"h": 1}]}, ["m.0.h=2"]) == {"m": [{"h": 2}]}
    for bad in ("m.1.h=2", "m", "m.0.h.x=1"):
        with pytest.raises(ConfigError):
            assign({"m": [{"h": 1}]}, [bad])


def test_reference_is_checked_before_anything_is_called():
    assert resolve("torch.optim.SGD", torch.optim.Optimizer, "key") is torch.optim.SGD
    with pytest.raises(ConfigError, match="key: os.getcwd is not a subclass of Optimizer"):
        resolve("os.getcwd", torch.optim.Optimizer, "key")
    with pytest.raises(ConfigError, match="cannot import nowhere.Net"):
        resolve("nowhere.Net", torch.nn.Module, "key")
