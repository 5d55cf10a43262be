import gzip
import json
import re
import sys
from pathlib import Path

import pytest
import torch
from sklearn.datasets import load_digits
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.data import DataLoader, TensorDataset
from typer.testing import CliRunner

from machin import ConfigError
from machin.cli import app
from machin.supervised import Datasets, get_dataloaders_from_torchvision
from test.helpers import ROOT, metrics_of, python

IMAGES = bytes([0, 0, 8, 3, 0, 0, 0, 2, 0, 0, 0, 1, 0, 0, 0, 3, 0, 51, 255, 1, 2, 3])
LABELS = bytes([0, 0, 8, 1, 0, 0, 0, 2, 7, 4])


def write(folder, images=IMAGES, labels=LABELS):
    folder.mkdir(parents=True, exist_ok=True)
    for part in ("train", "t10k"):
        (folder / f"{part}-images-idx3-ubyte").write_bytes(images)
        (folder / f"{part}-labels-idx1-ubyte.gz").write_bytes(gzip.compress(labels))


@pytest.mark.parametrize("folder", ["", "MNIST/raw"])
def test_idx_files_are_read_gzipped_or_not(folder, tmp_path):
    write(tmp_path / folder)
    ((images, labels),) = get_dataloaders_from_torchvision(Datasets.MNIST, root=tmp_path)["valid"]
    assert (images.shape, labels.tolist()) == ((2, 1, 1, 3), [7, 4])
    assert images[0].flatten().tolist() == pytest.approx([0, 0.2, 1])


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (
            {"images": IMAGES[:-1]},
            "train-images-idx3-ubyte is truncated: it has 5 bytes of data, not 6",
        ),
        ({"images": IMAGES[:9]}, "truncated: it ends inside its header"),
        ({"images": gzip.compress(IMAGES)[:-9]}, "truncated or cannot be read"),
        ({"labels": b"<html>404</html>"}, "no IDX file"),
        ({"labels": bytes([0, 0, 8, 1, 0, 0, 0, 1, 7])}, "2 images, but .* 1 labels"),
    ],
)
def test_damaged_idx_file_is_named(files, message, tmp_path):
    write(tmp_path, **files)
    with pytest.raises(ConfigError, match=message):
        get_dataloaders_from_torchvision(Datasets.MNIST, tmp_path)


def test_other_data_needs_torchvision(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "torchvision", None)
    with pytest.raises(ConfigError, match=r"does not hold the four IDX files.*install .*\[vision"):
        get_dataloaders_from_torchvision("fashion_mnist", tmp_path)
    with pytest.raises(ConfigError, match="Did you mean CIFAR10"):
        get_dataloaders_from_torchvision("cifar-10", tmp_path)


@pytest.mark.skipif(
    not Path("/usr/share/datasets/fashion-mnist").is_dir(),
    reason="needs Debian's package dataset-fashion-mnist",
)
def test_example_reaches_88_percent_and_tensorboard_reads_its_log(tmp_path):
    result = python(ROOT / "examples/fashion_mnist.py", cwd=tmp_path)
    accuracy = float(re.search(r"test accuracy (\S+)", result.stdout)[1])
    assert accuracy >= 0.88
    (directory,) = (tmp_path / "runs").iterdir()
    log = EventAccumulator(str(directory), {"histograms": 0}).Reload()
    assert log.Scalars("valid_accuracy")[-1].value == pytest.approx(accuracy, abs=1e-4)
    assert [event.step for event in log.Histograms("filters")] == [1, 939]


def digits(batch_size):
    images, labels = map(torch.tensor, load_digits(return_X_y=True))
    parts = {"train": slice(400, None), "valid": slice(400)}
    return {
        name: DataLoader(TensorDataset(images[part].float() / 16, labels[part]), batch_size, True)
        for name, part in parts.items()
    }


def test_command_line_trains_extends_and_evaluates_a_config(tmp_path):
    (config := tmp_path / "digits.yaml").write_text(
        "frame_config:\n  models: [torch.nn.Linear]\n  model_args: [[64, 10]]\n"
        "  criterion: CrossEntropyLoss\n  learning_rate: 3e-2\n"
        f"data: {{reference: {__name__}.digits, kwargs: {{batch_size: 100}}}}\n"
        "train:\n  epochs: 4\n  monitor: accuracy\n"
        "  metrics: [accuracy, {reference: machin.supervised.FBetaMacro, kwargs: {beta: 2}}]\n"
    )

    def machin(*arguments):
        return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout

    (tmp_path / "complete.yaml").write_text(machin("config", config))
    machin("train", tmp_path / "complete.yaml", "--out", tmp_path / "whole")
    machin("train", config, "--out", tmp_path / "parts", "--epochs", 1)
    assert "56 steps" in machin("train", config, "--out", tmp_path / "parts")
    rows = metrics_of(tmp_path / "parts")
    assert rows == metrics_of(tmp_path / "whole")
    result = json.loads(machin("eval", tmp_path / "parts", "--json"))
    assert result["valid_accuracy"] == max(row["valid_accuracy"] for row in rows) > 0.88
    assert "valid_f2" in result
    assert "60 steps" in machin("train", config, "--out", tmp_path / "parts", "--steps", 60)
    with pytest.raises(ConfigError, match="data.kwargs.batch_size: 100 -> 5"):
        machin("train", config, "--out", tmp_path / "parts", "--set", "data.kwargs.batch_size=5")
    with pytest.raises(ConfigError, match="another kind of run"):
        machin("train", "--algo", "dqn", "--env", "CartPole-v1", "--out", tmp_path / "parts")
    with pytest.raises(ConfigError, match="is a supervised run"):
        machin("graph", tmp_path / "parts")
