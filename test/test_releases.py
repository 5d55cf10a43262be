"""What a release stored opens whole, and goes on.

Each archive in `fixtures` has a run of every algorithm, a supervised run and a pipeline.
`python -m test.test_releases` makes that of the present version. Never make one again.
"""

import contextlib
import json
import shutil
import tarfile
import tempfile
from pathlib import Path

import pytest
import torch
from torch import nn
from typer.testing import CliRunner

import machin
from machin.checkpoint import list_versions, verify
from machin.cli import app
from machin.config import save_config
from machin.rl import runs
from test.envs import env_for
from test.helpers import ROOT, metrics_of, unpack, warnings_in
from test.supervised.helpers import loader

FIXTURES = ROOT / "test/fixtures"
STEPS = 41  # inside an episode, a rollout and an epoch
CONTINUOUS = ("DDPG", "DDPGApex", "DDPGPer", "HDDPG", "SAC", "TD3", "TRPO", "TQC", "CrossQ")
OFFLINE = ("BC", "IQL", "TD3BC")
SEARCH = ("sweep", "search.yaml", "--out", "search", "--set", f"train.steps={STEPS}")
VARIANTS = ("PPO-memory", "SAC-memory", "DQN-hindsight")
PIPELINE = {
    "__meta__": [
        {"reference": "machin.pipeline.SimpleDataLoaderTask:train", "profile": "data"},
        {"reference": "machin.pipeline.SimpleDataLoaderTask:validate", "profile": "data"},
        {"reference": "machin.pipeline.SimpleTrainTask", "profile": "training"},
    ],
    "data": {"dataset": {"reference": "test.supervised.helpers.Points"}},
    "training": {
        "model": {"reference": "test.supervised.helpers.network"},
        "loss_function": {"reference": "torch.nn.CrossEntropyLoss"},
        "optimizer": {"reference": "torch.optim.Adam"},
    },
}


def loaders():
    return {"train": loader(shuffle=True), "valid": loader()}


class Classifier(nn.Linear):
    def __init__(self):
        super().__init__(4, 3)


def command(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout


def small(cls):
    models = cls.generate_config({})["frame_config"]["models"]
    return {"model_kwargs": [{"hidden": [4]}] * len(models)}


def config_of(name):
    train = {"keep": 1, "progress": False, "checkpoint_every": None}
    if name not in ("PPO", "DQN", "Learner"):  # each compile would take the tests seconds
        train["compile"] = False
    if name == "Learner":
        settings = {"models": ["test.test_releases.Classifier"], "criterion": "CrossEntropyLoss"}
        data = {"reference": "test.test_releases.loaders"}
        return {"frame_config": settings, "data": data, "train": train | {"metrics": ["accuracy"]}}
    name, _, variant = name.partition("-")
    settings = small(getattr(machin, name)) | {"normalize_state": True}
    if name in OFFLINE:
        settings |= {"batch_size": 8}
        return {"frame": name, "frame_config": settings, "dataset": "played.npz", "train": train}
    if name == "GAIL":
        inner = {"frame": "PPO", "frame_config": small(machin.PPO)}
        settings |= {"demonstrations": "expert.npz", "constrained_policy_optimization": inner}
    elif name == "ARS":
        settings |= {"directions": 2}
    else:
        settings |= {"batch_size": 8, "replay_size": 100, "normalize_reward": True}
    env = env_for(name, actions="box" if name in CONTINUOUS else "discrete", steps=4)
    if name == "CrossQ":  # or Adam would make steps of the rounding errors before a batch norm
        settings["optimizer_kwargs"] = {"eps": 1e-3}
    if variant == "memory":
        recurrent = {"hidden": [4], "memory": "gru", "memory_width": 4}
        settings["model_kwargs"] = {"actor": recurrent, "critic": recurrent}
    elif variant == "hindsight":
        env, settings["hindsight"] = {"id": "BitFlip-v0", "kwargs": {"bits": 3}}, True
    train |= {"update_every": 8, "log_every": 16}
    return {"frame": name, "frame_config": settings, "env": env, "train": train}


def run_of(name):
    return Path(name, "training" if name == "pipeline" else "")


def go_on(name, steps):
    """Train further, and return the latest value of each metric."""
    if name == "pipeline":
        training = PIPELINE["training"] | {"max_epochs": steps // 20}
        save_config(PIPELINE | {"training": training}, "pipeline.yaml")
        command("launch", "pipeline.yaml", "--out", name)
    else:
        command("train", f"{name}/config.yaml", "--out", name, "--steps", steps)
    return {key: value for row in metrics_of(run_of(name)) for key, value in row.items()}


def first_weights(name):
    directory = run_of(name) / "checkpoints"
    info = list_versions(directory)[-1]
    stem = next(iter(info.models.values()))
    values = torch.load(directory / f"{stem}_{info.version}.pt").values()
    return directory, [value.double().sum().item() for value in values]


def anonymous(member):
    is_picture = member.name.endswith(".png")
    return None if is_picture else member.replace(uname="", gname="", deep=False)


def make_archive():
    names = list(dict.fromkeys(["PPO", "SAC", *runs.shipped(), *VARIANTS, "Learner"]))
    path = FIXTURES / f"release-{machin.__version__}.tar.xz"
    with tempfile.TemporaryDirectory() as root, contextlib.chdir(root):
        Path("stored").mkdir()
        with contextlib.chdir("stored"):
            for name in names:
                save_config(config_of(name), "../new.yaml")
                command("train", "../new.yaml", "--out", name, "--steps", STEPS)
                if file := {"PPO": "expert.npz", "SAC": "played.npz"}.get(name):
                    command("eval", name, "--episodes", 2, "--record", file)
            go_on("pipeline", STEPS)
            section = {"parameters": {"frame_config.discount": [0.5, 0.9]}, "final_seeds": 0}
            save_config(config_of("DQNPer") | {"sweep": section}, "search.yaml")
            command(*SEARCH, "--set", "sweep.trials=1")
        with contextlib.chdir(shutil.copytree("stored", "further")):
            later = {n: [go_on(n, 2 * STEPS), first_weights(n)[1]] for n in [*names, "pipeline"]}
        Path("stored/later.json").write_text(json.dumps(later, indent=1))
        with tarfile.open(path, "x:xz") as archive:
            archive.add("stored", ".", filter=anonymous)


def stored_runs():
    for path in sorted(FIXTURES.glob("release-*.tar.xz")):
        with tarfile.open(path) as archive:
            for name, later in json.load(archive.extractfile("./later.json")).items():
                yield pytest.param(path, name, later, id=f"{path.name}-{name}")


@pytest.mark.parametrize(("path", "name", "later"), list(stored_runs()))
def test_stored_run_goes_on_as_its_release_did(path, name, later, tmp_path, monkeypatch, caplog):
    unpack(path, tmp_path, (f"./{name}/", "./expert.npz", "./played.npz"))
    monkeypatch.chdir(tmp_path)
    assert not any(verify(first_weights(name)[0]).values())
    # Another processor, or another torch, rounds differently.
    metrics = go_on(name, 2 * STEPS)
    assert {key: metrics[key] for key in later[0]} == pytest.approx(later[0], rel=1e-3, abs=1e-4)
    assert first_weights(name)[1] == pytest.approx(later[1], rel=1e-3, abs=1e-3)
    assert "resumed" in caplog.text
    assert [text for text in warnings_in(caplog) if "saved with torch" not in text] == []


def test_stored_search_goes_on(tmp_path, monkeypatch, caplog):
    unpack(FIXTURES / "release-0.2.0.tar.xz", tmp_path)
    monkeypatch.chdir(tmp_path)
    assert "The best of 2" in command(*SEARCH)
    assert [text.split()[0] for text in caplog.messages if " scored " in text] == ["trial-1"]


def test_there_is_an_archive_of_this_version():
    assert (FIXTURES / f"release-{machin.__version__}.tar.xz").exists()


if __name__ == "__main__":
    make_archive()
