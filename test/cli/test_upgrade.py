"""The same command goes on after an upgrade that has changed recipes and defaults."""

import dataclasses
import shutil
from pathlib import Path

import pytest
import torch

from machin import ConfigError
from machin.arguments import signature_of
from machin.checkpoint import list_versions
from machin.config import save_config
from machin.experiments.command import read_command
from machin.experiments.continuing import settings_of
from machin.frame.factory import schema
from machin.pipeline import TrainTask
from machin.rl import recipe_lookup
from machin.rl.workloads.online import OnlineWorkload
from test.config.commands import machin, sets, stored
from test.helpers import metrics_of, unpack, warnings_in
from test.test_releases import FIXTURES, STEPS, config_of, go_on

RECIPE = {
    "frame": "DQN",
    "frame_config": {"batch_size": 4, "model_kwargs": [{"hidden": [4, 4]}]},
    "train": {"steps": 24, "warmup_steps": 4, "log_every": 8, "progress": False},
}
LATER = {
    "frame": "DQN",
    "frame_config": {
        "batch_size": 6,
        "model_kwargs": [{"hidden": [3]}],
        "optimizer_kwargs": {"eps": 0.1},
        "reward_future_steps": 3,
        "schedules": {"epsilon": {"end": 0.5}},
    },
    "train": {"steps": 99, "update_every": 3, "eval_every": 8, "num_envs": 2, "workers": 2},
}
LATER_DEFAULTS = {"discount": 0.5, "gradient_max": 1e-3, "learning_rate": 0.3}
PAIR = ["--algo", "dqn", "--env", "CartPole-v1"]


@pytest.fixture(autouse=True)
def recipes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(recipe_lookup, "_RECIPES", tmp_path / "recipes")
    save_config(RECIPE, "recipes/dqn.yaml")


@pytest.fixture
def upgrade(monkeypatch):
    def defaults(cls, real=schema.defaults):
        return {key: LATER_DEFAULTS.get(key, value) for key, value in real(cls).items()}

    def define(cls, real=TrainTask.define):
        later = {"seed": 1, "compare_by": "+loss"}
        return [dataclasses.replace(d, default=later.get(d.name, d.default)) for d in real()]

    def keywords(cls):
        later = {"log_every": 5, "updates": 2, "validate_every": 2}
        return {
            n: a._replace(default=later.get(n, a.default)) for n, a in signature_of(cls).items()
        }

    def now():
        save_config(LATER, "recipes/dqn.yaml")
        monkeypatch.setattr(schema, "defaults", defaults)
        monkeypatch.setattr(TrainTask, "define", classmethod(define))
        monkeypatch.setattr("machin.engine.run_config.signature_of", keywords)

    return now


def outcome(run):
    directory = Path(run, "checkpoints")
    info = list_versions(directory)[-1]
    files = [torch.load(directory / f"{stem}_{info.version}.pt") for stem in info.models.values()]
    return info.version, [value.tolist() for file in files for value in file.values()]


@pytest.mark.parametrize(
    ("text", "arguments"),
    [
        (None, PAIR),
        (None, [*PAIR, *sets("model_kwargs.qnet.hidden.1=5", "discount=0.9"), "--seed", 3]),
        (None, [*PAIR, "--set", "env.kwargs.max_episode_steps=5"]),
        ("recipe: auto\nframe_config: {model_kwargs: {qnet: {activation: tanh}}}\ntrain:", PAIR),
        ("frame: DQN\nenv: CartPole-v1\nframe_config: {batch_size: 4}\ntrain: {num_envs: ~}", []),
    ],
)
def test_same_command_ends_with_the_weights_of_an_unbroken_run(text, arguments, upgrade, caplog):
    if text is not None:
        Path("run.yaml").write_text(text)
        arguments = ["run.yaml", *arguments]
    machin("train", *arguments, "--steps", 24, "--out", "whole")
    machin("train", *arguments, "--steps", 16)
    upgrade()
    machin("train", *arguments, "--steps", 24)
    (run,) = Path("runs").iterdir()
    assert outcome(run) == outcome("whole")
    assert warnings_in(caplog) == []


def test_length_that_is_not_given_is_the_runs_own(upgrade, caplog):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("machin.rl.workloads.online.OnlineWorkload.train_batch", dying_at(16))
        with pytest.raises(ZeroDivisionError):
            machin("train", *PAIR, "--checkpoint-every", 8, "--out", "run")
    upgrade()
    assert "24 steps" in machin("train", *PAIR, "--checkpoint-every", 8, "--out", "run")
    assert "train.steps: 99 -> 24" in caplog.text
    assert "32 steps" in machin("train", "--out", "run", "--steps", 32)
    assert "32 steps" in machin("train", "--out", "run")


def dying_at(step):
    real = OnlineWorkload.train_batch
    return lambda self, state: real(self, state) if state.step != step else 1 / 0


def test_new_length_replaces_one_of_another_kind():
    machin("train", *PAIR, "--out", "run", "--set", "train.episodes=1")
    assert stored("run")["train"]["steps"] == 24
    assert "40 steps" in machin("train", *PAIR, "--out", "run", "--steps", 40)


def test_only_what_is_said_conflicts(upgrade):
    machin("train", *PAIR, "--out", "run")
    upgrade()
    with pytest.raises(ConfigError, match="config:\n  frame_config.batch_size: 4 -> 6\nUse"):
        machin("train", *PAIR, "--out", "run", *sets("batch_size=6"))
    with pytest.raises(ConfigError, match="config:\n  env: 'CartPole-v1' -> 'Acrobot-v1'\nUse"):
        machin("train", "--algo", "dqn", "--env", "Acrobot-v1", "--out", "run")
    with pytest.raises(ConfigError, match="batch_sise: unknown key"):
        machin("train", *PAIR, "--out", "run", *sets("batch_sise=4"))


def test_key_that_the_run_lacks_gets_the_constructors_default_and_not_the_recipes():
    shutil.copytree(FIXTURES / "format-1", "run")
    assert "reward_future_steps" not in stored("run")["frame_config"]
    save_config(LATER, "recipes/dqn.yaml")
    settings, _ = settings_of(read_command(None, "dqn", "Acrobot-v1", None, out="run"))
    assert (settings.frame_config.reward_future_steps, settings.train.workers) == (1, 1)
    assert "5,100 steps" in machin("train", "--algo", "dqn", "--out", "run", "--steps", 5100)


@pytest.mark.parametrize("name", ["DQN", "GAIL", "Learner", "pipeline"])
def test_run_of_the_release_goes_on_under_its_first_command(name, upgrade, monkeypatch, caplog):
    def go(folder):
        unpack(FIXTURES / "release-0.1.0.tar.xz", folder, (f"./{name}/", "./expert"))
        with pytest.MonkeyPatch.context() as patch:
            patch.chdir(folder)
            if name == "pipeline":
                go_on(name, 2 * STEPS)
            else:
                first = config_of(name)
                first["train"].pop("compile", None)  # the release's runs left it at its default
                save_config(first, "first.yaml")
                machin("train", "first.yaml", "--out", name, "--steps", 2 * STEPS)
        run = Path(folder, name, "training" if name == "pipeline" else "")
        return outcome(run), metrics_of(run)

    monkeypatch.setattr(recipe_lookup, "_RECIPES", Path(recipe_lookup.__file__).parent / "recipes")
    before = go("same")
    upgrade()
    assert go("later") == before
    assert [text for text in warnings_in(caplog) if "saved with torch" not in text] == []


def test_pipeline_keeps_the_defaults_that_it_began_with(upgrade, monkeypatch):
    define = vars(TrainTask)["define"]
    upgrade()
    go_on("pipeline", 20)
    monkeypatch.setattr(TrainTask, "define", define)
    go_on("pipeline", 40)
    assert stored("pipeline/training")["train"]["monitor"] == "+valid_loss"
