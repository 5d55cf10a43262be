"""A value gets the type of the key that it stands under, whichever way it was typed."""

import json
from pathlib import Path

import pytest
import torch
import yaml
from torch import nn
from typer.testing import CliRunner

from machin import DQN, ConfigError
from machin.cli import app
from machin.supervised import Trainer, get_training_cfg
from machin.utils.conf import load_config_file

RUN = "frame: DQN\nenv: CartPole-v1\n"
TEXTS = ["2024", "007", "1.10", "1e3", "2026-12-25", "no", "True", "0x1F", "1_000", "inf", "1:30"]


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def machin(*arguments):
    return CliRunner().invoke(app, arguments, catch_exceptions=False).stdout


def printed(text, *arguments, name="run.yaml"):
    Path(name).write_text(text)
    return yaml.safe_load(machin("config", name, *arguments))


class Named(nn.Linear):
    def __init__(self, size: int, name: str = "", bias=True, scale=1.0):
        super().__init__(size, 2, bias)
        self.name, self.scale = name, scale


class Bare(nn.Linear):
    def __init__(self, size):
        super().__init__(size, 2)


@pytest.mark.parametrize("text", TEXTS)
def test_text_that_looks_like_something_else_stays_as_typed(text):
    models = f"frame_config: {{models: [{__name__}.Named], model_args: [[4, {text}]]}}\n"
    config = printed(f"{RUN}{models}train:\n  out: {text}")
    assert (config["train"]["out"], config["frame_config"]["model_args"]) == (text, [[4, text]])
    assert printed(RUN, "--set", f"train.out={text}")["train"]["out"] == text
    Path("cfg.yaml").write_text(f"CKPT_DIR: {text}")
    assert text == get_training_cfg("cfg.yaml").CKPT_DIR


def test_bare_numbers_of_json_toml_and_parents_stay_text_too():
    Path("base.json").write_text('{"frame": "DQN", "train": {"out": 1.10}}')
    assert printed("_BASE_: base.json")["train"]["out"] == "1.10"
    toml = "frame = 'DQN'\n[train]\nout = 1e3 # a note\n"
    assert printed(toml, name="run.toml")["train"]["out"] == "1e3"


def test_loaded_config_holds_plain_values_and_still_builds_with_the_text():
    settings = "{models: [Named], model_kwargs: [{size: 4, name: 1.10}], visualize_dir: 007}"
    Path("c.yaml").write_text(f"frame_config: {settings}")
    config = load_config_file("c.yaml")
    assert yaml.safe_load(yaml.safe_dump(config.data))["frame_config"]["visualize_dir"] == 7
    agent = DQN.init_from_config(DQN.generate_config(config))
    assert (agent.qnet.name, agent.visualize_dir) == ("1.10", "007")
    config["frame_config"]["model_kwargs"][0]["name"] = "changed"
    assert DQN.init_from_config(config).qnet.name == "changed"


PLAIN = {
    "frame": "DQN",
    "env": {
        "id": "Pendulum-v1",
        "kwargs": {"max_episode_steps": 20, "g": 9.5},
        "wrappers": [{"class": "DiscretizeAction", "kwargs": {"bins": 3}}],
    },
    "frame_config": {
        "model_kwargs": [{"hidden": [8, 8], "activation": "relu", "dueling": False}],
        "optimizer": "AdamW",
        "optimizer_kwargs": {"betas": [0.5, 0.75], "eps": 0.001, "amsgrad": False},
        "criterion": "HuberLoss",
        "criterion_kwargs": {"delta": 2.5},
        "lr_scheduler": "StepLR",
        "lr_scheduler_args": [[100]],
        "lr_scheduler_kwargs": [{"gamma": 0.5}],
        "prioritized": True,
        "priority_kwargs": {"alpha": 0.5},
        "schedules": {"epsilon": {"end": 0.25}},
        "replay_size": 1000,
        "gradient_max": float("inf"),
    },
    "train": {"steps": 20, "progress": False},
}


def retyped(value, change):
    if isinstance(value, dict):
        return {key: retyped(item, change) for key, item in value.items()}
    return [retyped(item, change) for item in value] if isinstance(value, list) else change(value)


@pytest.mark.parametrize(
    "change",
    [
        lambda value: value if isinstance(value, str) else json.dumps(value),
        lambda value: float(value) if type(value) is int else value,
        lambda value: f"{value:e}" if type(value) is int else value,
        lambda value: value.upper() if isinstance(value, str) and "-" not in value else value,
    ],
    ids=["quoted", "with a point", "quoted exponents", "capitals"],
)
def test_every_spelling_prints_the_same_config(change):
    Path("plain.json").write_text(json.dumps(PLAIN))
    Path("other.json").write_text(json.dumps(retyped(PLAIN, change)))
    assert machin("config", "other.json") == machin("config", "plain.json")
    assert printed(json.dumps(PLAIN), name="plain.json")["env"] == PLAIN["env"]


def test_run_resumes_from_another_spelling_and_from_its_own_config():
    Path("a.json").write_text(json.dumps(retyped(PLAIN, str)))
    Path("b.yaml").write_text(yaml.safe_dump(PLAIN))
    machin("train", "a.json", "--set", "train.out=007")
    written = load_config_file("007/config.yaml")
    assert written["frame_config"].items() >= PLAIN["frame_config"].items()
    assert "30 steps" in machin("train", "b.yaml", "--out", "007", "--steps", "30")
    assert "40 steps" in machin("train", "007/config.yaml", "--out", "007", "--steps", "40")


@pytest.mark.parametrize("path", ["torch.optim.adamw", "torch.optim.ADAMW", " AdamW "])
def test_optimizer_is_found_in_any_letter_case(path):
    agent = DQN.init_from_config({"env": "CartPole-v1", "frame_config": {"optimizer": path}})
    assert type(agent.optimizers[0]) is torch.optim.AdamW


def test_defaults_stand_in_for_missing_annotations():
    kwargs = {"size": "4", "bias": "no", "scale": "1e-1", "name": "5"}
    agent = DQN.init_from_config({"frame_config": {"models": [Named], "model_kwargs": [kwargs]}})
    assert (agent.qnet.bias, agent.qnet.scale, agent.qnet.name) == (None, 0.1, "5")


class Either(Bare):
    def __init__(self, first="auto", second="auto", third="auto"):
        super().__init__(4)


def test_text_default_keeps_a_spelling_that_a_number_would_lose():
    settings = f"{{models: [{__name__}.Either], model_args: [[007, 1e-05, no]]}}"
    config = printed(f"{RUN}frame_config: {settings}")
    assert config["frame_config"]["model_args"] == [["007", 1e-5, "no"]]
    assert printed(machin("config", "run.yaml")) == config


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("train:\n  steps: 10.000", r"train.steps: 10.000 is ambiguous.* \(line 4\)"),
        ("train:\n  steps: yes", r"train.steps: yes is not valid.* \(line 4\)"),
        ("train:\n  seed: 1\n  steps: 1.5", r"train.steps: 1.5 is not valid.* \(line 5\)"),
        ('train:\n  out: "runs\\new"', r"train.out: .* A backslash .* \(line 4\)"),
        ("frame_config:\n  discount: 2", r"frame_config.discount: 2 is not valid.* \(line 4\)"),
        ("frame_config:\n  discount: '0,9'", r".*discount: 0,9 has a decimal comma.* \(line 4\)"),
        (
            "frame_config:\n  optimizer_kwargs:\n    betas: (0.9, 0.99)",
            r"frame_config.optimizer_kwargs.betas: .* valid list. \(line 5\)",
        ),
        (
            f"frame_config:\n  models: [{__name__}.Bare]\n  model_args: [['4']]",
            r"frame_config.models\[0\] .* in place of '4', write one, or annotate .* \(line 4\)",
        ),
    ],
)
def test_bad_value_gets_its_file_key_and_line(text, message):
    with pytest.raises(ConfigError, match=f"^run.yaml, {message}$"):
        printed(RUN + text)


def test_bad_value_is_blamed_on_where_it_came_from():
    Path("base.toml").write_text("[train]\nseed = 1\nkeep = 0")
    with pytest.raises(ConfigError, match=r"^base.toml, train.keep: 0 .* \(line 3\)$"):
        printed(f"{RUN}_BASE_: base.toml")
    with pytest.raises(ConfigError, match=r"^--set, train.keep: -1 .* 1\.$"):
        printed(f"{RUN}_BASE_: base.toml", "--set", "train.keep=-1")


def test_supervised_run_takes_quoted_numbers_and_numeric_names():
    text = f"""
        frame_config: {{models: [{__name__}.Named], model_args: [["4"]], optimizer: sgd}}
        data: {{dataset: MNIST, root: 2024, batch_size: "1e2"}}
        train: {{out: 007, epochs: "1e1"}}
    """
    config = printed(text)
    assert config["data"] == {"dataset": "MNIST", "root": "2024", "batch_size": 100}
    assert (config["train"]["out"], config["train"]["epochs"]) == ("007", 10)


def test_trainer_takes_quoted_numbers_and_leaves_the_users_sections():
    Path("cfg.yaml").write_text("""
        OPTIMIZER: {NAME: ADAM, LR: "1e-2", PARAMS: {betas: ["0.5", "0.75"], amsgrad: "false"}}
        SCHEDULER: {USE: yes, NAME: steplr, PARAMS: {step_size: 1e1}}
        NUM_STEPS: "1e0"
        VALIDATE_ON: Loss
        DATA: {YEAR: "2017", SIZE: 010}
    """)
    cfg = get_training_cfg("cfg.yaml")
    assert (cfg.NUM_STEPS, cfg["DATA"]) == (1, {"YEAR": "2017", "SIZE": 10})
    trainer = Trainer(cfg, nn.Linear(1, 1), [(torch.ones(1, 1), torch.ones(1, 1))], progress=False)
    group = trainer.train().optimizer.param_groups[0]
    assert (group["lr"], list(group["betas"]), group["amsgrad"]) == (0.01, [0.5, 0.75], False)
    Path("cfg.yaml").write_text("OPTIMIZER:\n  LR: fast")
    with pytest.raises(ConfigError, match=r"^cfg.yaml, OPTIMIZER.LR: 'fast' .* \(line 2\)$"):
        get_training_cfg("cfg.yaml")
