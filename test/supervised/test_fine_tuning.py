"""`init_from`, `init_version` and `tensorboard` in supervised runs."""

import shutil

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from typer.testing import CliRunner

from machin import CheckpointError, ConfigError
from machin.cli import app
from machin.config import load_config_file
from machin.engine import Events
from test.helpers import metrics_of
from test.supervised.helpers import flat, loader, network, plain_loop, runner


@pytest.fixture
def source(tmp_path):
    """Three epochs of five batches. Its own metric is best in the second, its loss in the last."""
    run = runner(out=tmp_path / "source", monitor="+mine", keep=None)

    @run.on(Events.TRAIN_EPOCH_END)
    def score(state):
        state.metrics["mine"] = [1, 3, 2][state.epoch]

    run.fit(3)
    return run.state.out


def weights_of(run, version):
    model = network()
    model.load_state_dict(torch.load(run / "checkpoints" / f"model_{version}.pt"))
    return model


@pytest.mark.parametrize(("choice", "version"), [(None, 10), ("best", 10), ("latest", 15), (5, 5)])
def test_fine_tuning_is_a_plain_loop_from_that_version(choice, version, source):
    run = runner(init_from=source, init_version=choice)
    assert run.fit(2).step == 10
    model = weights_of(source, version)
    plain_loop(model, torch.optim.Adam(model.parameters(), 0.01), loader(), 2)
    assert torch.equal(flat(run.learner.model), flat(model))


def test_fine_tuned_run_resumes_without_its_source(source, tmp_path):
    whole = runner(init_from=source)
    whole.fit(2)
    runner(init_from=source, out=tmp_path / "tuned").fit(1)
    shutil.rmtree(source)
    again = runner(init_from=source, out=tmp_path / "tuned")
    again.fit(2)
    assert torch.equal(flat(again.learner.model), flat(whole.learner.model))


def test_weights_that_no_runner_saved_are_a_starting_point_too(source, tmp_path):
    runner(weights_of(source, 5)).learner.save(tmp_path / "models", version=7)
    run, seen = runner(init_from=tmp_path / "models"), []
    run.on(Events.FIT_BEGIN)(lambda state: seen.append(flat(state.model)))
    run.fit()
    assert torch.equal(seen[0], flat(weights_of(source, 5)))


def test_source_that_cannot_serve_is_named(source, tmp_path):
    with pytest.raises(CheckpointError, match="init_from: .*nowhere"):
        runner(init_from=tmp_path / "nowhere").fit()
    with pytest.raises(CheckpointError, match="init_from: .*5, 10, 15"):
        runner(init_from=source, init_version=7).fit()
    with pytest.raises(CheckpointError, match="init_from: .*weight"):
        runner(nn.Linear(4, 3), init_from=source).fit()
    with pytest.raises(ConfigError, match="a directory of its own"):
        runner(init_from=source, out=source)


def loaders():
    return {"train": loader(), "valid": loader()}


CONFIG = """
frame_config: {models: [torch.nn.Linear], model_args: [[4, 3]], criterion: CrossEntropyLoss}
data: {reference: test.supervised.test_fine_tuning.loaders}
train: {epochs: 2}
"""


def test_command_line_fine_tunes_and_writes_for_tensorboard(tmp_path, monkeypatch):
    def machin(command):
        result = CliRunner().invoke(app, command.split(), catch_exceptions=False)
        assert result.exit_code == 0, result.output

    monkeypatch.chdir(tmp_path)
    (tmp_path / "run.yaml").write_text(CONFIG)
    machin("train run.yaml --out first")
    tune = "train --init-from first --init-version 5 --out tuned --set frame_config.learning_rate=0"
    machin(f"{tune} --epochs 1 --tensorboard")
    machin(f"{tune} --epochs 2")
    machin("eval tuned")
    expected = metrics_of(tmp_path / "first")[0]["valid_loss"]  # of version 5, which does not move
    assert [row["valid_loss"] for row in metrics_of(tmp_path / "tuned")] == [expected] * 2
    (event,) = EventAccumulator("tuned").Reload().Scalars("valid_loss")
    assert (event.step, event.value) == (5, pytest.approx(expected))
    train = load_config_file("tuned/config.yaml").train
    assert (train.init_from, train.init_version) == ("first", 5)
