import os
import signal

import ignite.engine
import pytest
import torch
from torch.utils.data import TensorDataset
from typer.testing import CliRunner

from machin import ConfigError, Runner
from machin.cli import app
from machin.engine import Events, on
from machin.pipeline import TrainTask, launch
from machin.supervised import Learner
from test.helpers import ROOT, metrics_of, python, warnings_in
from test.supervised.helpers import CLASSES, INPUTS, flat, network

EXAMPLES = ROOT / "examples/pipeline"
HELPERS = "test.supervised.helpers"


def test_example_reaches_95_percent_with_the_same_weights_in_both_dialects(caplog):
    plain, typed = (launch(EXAMPLES / name) for name in ("digits.toml", "digits_typed.toml"))
    assert plain["accuracy"] >= 0.95
    assert torch.equal(flat(plain["model"]), flat(typed["model"]))
    assert warnings_in(caplog) == []


def noisy():
    """It differs from process to process, unless the pipeline seeds it."""
    return TensorDataset(INPUTS + torch.randn(22, 4), CLASSES)


def pipeline(folder, training="", reference="machin.pipeline.SimpleTrainTask", data=""):
    text = "".join(
        f'[[__meta__]]\nreference = "tasker.SimpleDataLoaderTask:{name}"\nprofile = "data"\n'
        for name in ("train", "validate")
    )
    text += f"""
        [[__meta__]]
        reference = "{reference}"
        profile = "fit"
        [data]
        dataset.reference = "{__name__}.noisy"
        loader = {{ batch_size = 8, shuffle = true }}
        {data}
        [fit]
        max_epochs = 4
        model.reference = "{HELPERS}.network"
        loss_function.reference = "torch.nn.functional.cross_entropy"
        optimizer.reference = "torch.optim.Adam"
        optimizer.kwargs.lr = 0.05
        {training}
    """
    (folder / "p.toml").write_text(text)
    return folder / "p.toml"


@pytest.mark.parametrize("saved", [False, True])
@pytest.mark.parametrize(
    ("compare_by", "epoch"),
    [("+accuracy", 3), ("accuracy", 3), ("-accuracy", 1), ("-loss", 2), ("f9", 2)],
)
def test_compare_by_keeps_the_right_epoch(compare_by, epoch, saved, tmp_path, caplog):
    trail = []

    @on(Events.VALID_EPOCH_END)
    def script(state):
        trail.append(flat(state.model))
        state.metrics["valid_accuracy"] = [0.1, 0.5, 0.9, 0.7][state.epoch]
        state.metrics["valid_loss"] = [3, 1, 4, 2][state.epoch]

    file = pipeline(tmp_path, f"compare_by = '{compare_by}'\nmetrics.accuracy = 'accuracy'")
    model = launch(file, out=tmp_path / "out" if saved else None)["model"]
    assert torch.equal(flat(model), trail[epoch - 1])
    assert ["no metric f9" in line for line in warnings_in(caplog)] == [True] * (compare_by == "f9")
    if saved:
        learner = Learner(network())
        assert learner.load(tmp_path / "out/fit/best").version == 3 * epoch
        assert torch.equal(flat(learner.model), trail[epoch - 1])


def test_ignite_metric_transforms_and_the_default_loss_display_on_three_batches(tmp_path, caplog):
    outputs = []
    on(Events.EPOCH_END)(lambda state: outputs.append(state.output))
    settings = """
        metrics.theirs = '$M$ignite.metrics.Accuracy'
        metrics.ours = { reference = 'machin.supervised.Accuracy' }
        train_output_transform = 'lambda x, y, y_pred, loss: len(x)$L'
        evaluate_output_transform = 'lambda x, y, y_pred: (y_pred, 0 * y)$L'
        deterministic = true
        optimizer.scheduler.reference = 'torch.optim.lr_scheduler.StepLR'
        optimizer.scheduler.kwargs.step_size = 2
    """
    shared = launch(pipeline(tmp_path, settings), out=tmp_path, allow_eval=True)
    rows = metrics_of(tmp_path / "fit")
    best = min(rows, key=lambda row: row["valid_loss"])
    chosen = shared["model"](shared["validate_loader"].dataset.tensors[0]).argmax(1)
    assert best["valid_theirs"] == best["valid_ours"] == (chosen == 0).sum().item() / 22
    assert [row["learning_rate"] for row in rows] == pytest.approx([0.05, 0.05, 0.005, 0.005])
    assert (outputs, caplog.text.count(", batch ")) == ([6] * 4, 12)
    assert not torch.are_deterministic_algorithms_enabled()


class Mortal(TrainTask):
    def register_handlers(self, profile, shared, logger, model, trainer, evaluator, context):
        @trainer.on(Events.TRAIN_BATCH_END)
        def die(state):
            if state.step == 8 and os.path.exists("die"):
                os.kill(os.getpid(), signal.SIGKILL)


def test_killed_pipeline_continues_exactly_and_refuses_other_tables(tmp_path, caplog):
    file = pipeline(tmp_path, "checkpoint_every = 1", f"{__name__}.Mortal")
    (tmp_path / "die").touch()
    killed = python("-m", "machin", "launch", file, "--out", "parts", cwd=tmp_path, check=False)
    assert killed.returncode == -signal.SIGKILL
    parts, whole, again = (
        launch(file, out=tmp_path / n)["model"] for n in ("parts", "whole", "parts")
    )
    assert "at step 7" in caplog.text
    assert torch.equal(flat(parts), flat(whole))
    assert torch.equal(flat(again), flat(whole))
    assert metrics_of(tmp_path / "parts/fit") == metrics_of(tmp_path / "whole/fit")
    file.write_text(file.read_text().replace("max_epochs = 4", "max_epochs = 5"))
    launch(file, out=tmp_path / "parts")
    assert len(metrics_of(tmp_path / "parts/fit")) == 5
    text = file.read_text()
    file.write_text(text.replace('profile = "fit"', 'profile = "fit"\nexecute = false'))
    launch(file, out=tmp_path / "parts")
    for changed, message in (
        (text.replace("batch_size = 8", "batch_size = 9"), "data.loader.batch_size: 8 -> 9"),
        (f"__setting__.seed = 1\n{text}", "seed: 0 -> 1"),
        (text.replace("Mortal", "Custom"), "fit.reference"),
    ):
        file.write_text(changed)
        with pytest.raises(ConfigError, match=message):
            launch(file, out=tmp_path / "parts")
    file.write_text(text)
    assert launch(file, out=tmp_path / "parts", check=True) == {}


class Custom(TrainTask):
    def create_model(self, profile, shared, logger):
        assert list(profile) == ["reference", "kwargs"]
        return torch.nn.Linear(2, 3)

    def prepare_train_batch(self, profile, shared, logger, batch, device, non_blocking):
        return batch[0][:, :2], batch[1]

    prepare_validate_batch = prepare_train_batch

    def register_metrics(self, profile, shared, logger, metrics):
        metrics["seven"] = lambda outputs, targets: 7


def test_hooks_shape_the_training(tmp_path):
    shared = launch(pipeline(tmp_path, reference=f"{__name__}.Custom:small"), out=tmp_path)
    assert shared["small_model"].in_features == 2
    assert metrics_of(tmp_path / "fit")[0]["valid_seven"] == 7


class WithIgnite(TrainTask):
    def create_trainer(self, profile, shared, logger, model, loss, optimizer, *rest, **kwargs):
        return ignite.engine.create_supervised_trainer(model, optimizer, loss)


class Forgetful(TrainTask):
    def create_trainer(self, profile, shared, logger, model, loss, optimizer, *rest, **kwargs):
        return Runner(model, optimizer, loss, {"train": shared["train_loader"]})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"reference": f"{__name__}.WithIgnite"},
            r"3 \(fit\), create_trainer: .*Porting from Ignite",
        ),
        ({"reference": f"{__name__}.Forgetful"}, r"3 \(fit\), create_trainer: pass its"),
        ({"training": "optimizer.kwargs.beta = 1"}, "3 .* optimizer.kwargs, beta: .* betas"),
        (
            {"training": "optimizer.scheduler.kwargs.gamma = 1"},
            "3 .*scheduler.reference: it is missing",
        ),
        ({"training": "metrics.x = 'acuracy'"}, "3 .* metrics.x: .* Did you mean accuracy"),
        ({"training": "seed = -1"}, "3 .* seed: -1 is not valid"),
        ({"data": "sampler_type = 'random'"}, "1 .* sampler_type: expected one of"),
        ({"data": "sampler_type = 'sampler'"}, "1 .* sampler.reference: it is missing"),
    ],
)
def test_bad_profile_is_named(options, message, tmp_path):
    with pytest.raises(ConfigError, match=f"p.toml, task {message}"):
        launch(pipeline(tmp_path, **options))


def test_misspelt_key_of_a_shipped_task_gets_a_warning(tmp_path, caplog):
    launch(pipeline(tmp_path, "compare_bye = 'loss'\nmine = 1", f"{__name__}.Mortal"), check=True)
    assert len(warnings_in(caplog)) == 1
    assert "compare_bye: the task does not declare this key. Did you mean compare_by" in caplog.text


def test_batch_sampler_takes_the_place_of_the_loaders_keywords(tmp_path):
    data = "sampler_type = 'batch_sampler'\nsampler.reference = 'torch.utils.data.BatchSampler'\n"
    data += "sampler.kwargs = { batch_size = 10, drop_last = true }"
    loader = launch(pipeline(tmp_path, data=data))["train_loader"]
    assert [labels.tolist() for _, labels in loader] == CLASSES[:20].view(2, 10).tolist()


def test_templates_launch_once_they_are_filled_in(tmp_path):
    references = [
        "SimpleDataLoaderTask:train",
        "SimpleDataLoaderTask$T$validate",
        "SimpleTrainTask",
    ]
    text = "".join(
        CliRunner().invoke(app, ["template", f"machin.pipeline.{name}"]).stdout
        for name in references
    )
    (file := tmp_path / "p.toml").write_text(text)
    with pytest.raises(ConfigError, match="dataset.reference: it is missing"):
        launch(file)
    names = [f"{HELPERS}.Points"] * 2 + [
        f"{HELPERS}.network",
        "torch.nn.CrossEntropyLoss",
        "torch.optim.Adam",
    ]
    for name in names:
        text = text.replace('\nreference = ""', f'\nreference = "{name}"', 1)
    file.write_text(text.replace("# batch_size = 0", "batch_size = 22"))
    model = launch(file)["model"]
    assert (model(INPUTS).argmax(1) == CLASSES).sum() > (
        network()(INPUTS).argmax(1) == CLASSES
    ).sum()
