import math
from functools import partial

import pytest
import torch
from torch import nn, optim
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader

from machin import ConfigError, Runner, TrainingError
from machin.checkpoint import list_versions
from machin.engine import Callback, Events, on
from machin.supervised import Learner
from test.helpers import metrics_of
from test.supervised.helpers import (
    CLASSES,
    INPUTS,
    Points,
    Stream,
    flat,
    loader,
    network,
    plain_loop,
    runner,
)


def versions(run):
    return [info.version for info in list_versions(run / "checkpoints")]


@pytest.mark.parametrize("validates", [False, True])
@pytest.mark.parametrize("own_generator", [False, True])
def test_weights_equal_those_of_a_plain_loop(validates, own_generator, tmp_path):
    def data():
        generator = torch.Generator().manual_seed(5) if own_generator else None
        return DataLoader(Points(0.1), 5, shuffle=True, generator=generator)

    ours, plain = (network(nn.BatchNorm1d(8), nn.Dropout(0.3)) for _ in range(2))
    train = data()
    valid = DataLoader(Points(0.1), 4, shuffle=True, generator=train.generator)
    options = {"seed": 3, "gradient_max": 0.5, "metrics": ["accuracy"], "out": tmp_path}
    runner(ours, train, valid if validates else None, **options).fit(3)
    torch.manual_seed(3)
    clip = partial(nn.utils.clip_grad_norm_, list(plain.parameters()), 0.5)
    plain_loop(plain, optim.Adam(plain.parameters(), 0.01), data(), 3, clip)
    assert torch.equal(flat(ours), flat(plain))


def test_order_of_events():
    seen = []
    for event in Events:
        on(event, name=event.name)(lambda state, name: seen.append(name))
    runner(train=loader(batch_size=22), valid=loader(batch_size=22)).fit()
    expected = """FIT_BEGIN TRAIN_EPOCH_BEGIN TRAIN_BATCH_BEGIN TRAIN_BATCH_END TRAIN_EPOCH_END
        VALID_EPOCH_BEGIN VALID_BATCH_BEGIN VALID_BATCH_END VALID_EPOCH_END EPOCH_END SAVE_POINT
        FIT_END CLEANUP"""
    assert seen == expected.split()


def test_two_runners_share_no_callback_or_function():
    class Count(Callback):
        batches = 0

        def on_train_batch_end(self, state):
            self.batches += 1

    first, second, epochs = Count(), Count(), []
    runners = runner(callbacks=[first]), runner(callbacks=[second])
    runners[0].on(Events.EPOCH_END)(lambda state: epochs.append(state.epoch))
    runners[0].fit(1)
    runners[1].fit(2)
    assert (first.batches, second.batches, epochs) == (5, 10, [0])


def test_callback_may_replace_a_batch_before_the_step():
    ours, plain = network(), network()
    run = runner(ours)
    run.on(Events.TRAIN_BATCH_BEGIN)(lambda state: state.update(inputs=2 * state.inputs))
    state = run.fit()
    plain_loop(plain, optim.Adam(plain.parameters(), 0.01), [(2 * x, y) for x, y in loader()], 1)
    assert torch.equal(flat(ours), flat(plain))
    assert (state.outputs.shape, state.targets.tolist()) == ((2, 3), CLASSES[-2:].tolist())


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_losses_and_metrics_are_means_over_samples_not_batches(reduction):
    model, loaders = network(), {"train": loader(), "valid": loader(batch_size=20)}
    criterion = nn.CrossEntropyLoss(reduction=reduction)
    run = Runner(model, optim.SGD(model.parameters(), 0), criterion, loaders, metrics=["accuracy"])
    metrics = run.fit().metrics
    loss = nn.functional.cross_entropy(model(INPUTS), CLASSES).item()
    accuracy = (model(INPUTS).argmax(1) == CLASSES).sum().item() / 22
    for split in ("train", "valid"):
        assert metrics[f"{split}_loss"] == pytest.approx(loss)
        assert metrics[f"{split}_accuracy"] == accuracy


@pytest.mark.parametrize("sized", [True, False])
def test_accumulation_equals_larger_batches_with_an_uneven_end(sized):
    class Unsized:
        def __iter__(self):
            return iter(loader(batch_size=4))

    ours, plain = network(), network()
    train = loader(batch_size=4) if sized else Unsized()  # groups of 4+4+4+4 and 4+2
    runner(ours, train, optimizer=optim.SGD(ours.parameters(), 0.5), accumulate=4).fit(2)
    plain_loop(plain, optim.SGD(plain.parameters(), 0.5), loader(batch_size=16), 2)
    torch.testing.assert_close(flat(ours), flat(plain), atol=1e-6, rtol=0)


@pytest.mark.parametrize(
    ("options", "steps"),
    [
        ({}, 2),
        ({"scheduler_interval": "batch"}, 10),
        ({"scheduler_interval": "batch", "accumulate": 2}, 6),
    ],
)
def test_scheduler_steps_at_its_interval_and_never_gets_a_metric(options, steps):
    class Halving(lr_scheduler.ExponentialLR):
        def step(self):
            super().step()

    run = runner(
        valid=loader(), lr_scheduler=Halving, lr_scheduler_kwargs={"gamma": 0.5}, **options
    )
    assert run.fit(2).optimizer.param_groups[0]["lr"] == 0.01 * 0.5**steps


@pytest.mark.parametrize(("mode", "metric"), [("max", "valid_accuracy"), ("min", "valid_loss")])
def test_plateau_scheduler_gets_the_metric_that_fits_its_mode(mode, metric, tmp_path):
    given = []

    class Recording(lr_scheduler.ReduceLROnPlateau):
        def step(self, value):
            given.append(value)

    options = {"lr_scheduler": Recording, "lr_scheduler_kwargs": {"mode": mode}, "out": tmp_path}
    runner(valid=loader(), metrics=["accuracy"], monitor="accuracy", **options).fit(2)
    assert given == [row[metric] for row in metrics_of(tmp_path)]


@pytest.mark.parametrize("saved", [False, True])
@pytest.mark.parametrize(("monitor", "best", "last"), [("-score", 2, 4), ("+score", 1, 3)])
def test_best_epoch_and_early_stopping_follow_the_direction(monitor, best, last, saved, tmp_path):
    out, trail = tmp_path if saved else None, []
    run = runner(monitor=monitor, patience=2, out=out, keep=1)

    @run.on(Events.TRAIN_EPOCH_END)
    def score(state):
        state.metrics["score"] = [9, 1, 5, 4, 0][state.epoch]
        trail.append(flat(state.model))

    assert run.fit(5).epoch == last
    assert run.load_best()["epoch"] == best
    assert torch.equal(flat(run.state.model), trail[best - 1])
    assert not saved or versions(tmp_path) == [5 * best, 5 * last]


def test_best_loss_is_the_lowest_and_the_end_is_saved(tmp_path):
    run = runner(valid=loader(), out=tmp_path, keep=1, checkpoint_every=1000)

    @run.on(Events.TRAIN_EPOCH_BEGIN)
    def worsen(state):
        state.optimizer.param_groups[0]["maximize"] = state.epoch >= 2
        state.optimizer.state.clear()

    run.fit(4)
    assert versions(tmp_path) == [10, 20]


@pytest.mark.parametrize(("precision", "dtype"), [(True, torch.bfloat16), ("fp16", torch.float16)])
def test_mixed_precision_computes_in_half_and_learns(precision, dtype):
    model = network()
    before = nn.functional.cross_entropy(model(INPUTS), CLASSES)
    state = runner(model, valid=loader(), mixed_precision=precision).fit(8)
    assert (state.outputs.dtype, model[0].weight.dtype) == (dtype, torch.float32)
    assert state.metrics["valid_loss"] < 0.7 * before


def test_tuple_and_dict_batches_reach_the_model():
    class Two(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = network()

        def forward(self, left, right):
            return self.net(torch.cat([left, right], 1))

    forms = [
        lambda a, b, y: ((a, b), y),
        lambda a, b, y: [a, b, y],
        lambda a, b, y: {"right": b, "label": y, "left": a, "path": ["x.png"] * len(y)},
    ]
    expected = flat(runner().fit().model)
    for form in forms:
        batches = [form(x[:, :1], x[:, 1:], y) for x, y in loader()]
        assert torch.equal(flat(runner(Two(), batches).fit().model), expected)


def test_loader_without_a_length_trains_by_epochs(tmp_path):
    state = runner(train=DataLoader(Stream(), 5), out=tmp_path, progress=True).fit(2)
    assert (state.step, state.epoch) == (10, 2)
    assert [row["step"] for row in metrics_of(tmp_path)] == versions(tmp_path) == [5, 10]


def test_fit_by_steps_goes_on_inside_the_epoch():
    whole, parts = (runner(train=loader(shuffle=True), seed=0) for _ in range(2))
    whole.fit(2)
    assert parts.fit(max_steps=7).epoch == 1
    assert parts.fit(2).step == 10
    assert torch.equal(flat(whole.state.model), flat(parts.state.model))


def test_layers_left_in_evaluation_mode_stay_so_through_validation():
    model = network(nn.BatchNorm1d(8), nn.Dropout())
    model[1].eval()
    runner(model, valid=loader()).fit(2)
    assert (model[1].num_batches_tracked, model[2].training) == (0, True)


@pytest.mark.parametrize(
    ("terminal", "shown"), [("0", "epoch 2/2  train_loss"), ("1", "epoch 2/2")]
)
def test_progress_shows_the_epoch_and_metrics(terminal, shown, monkeypatch, capsys, caplog):
    monkeypatch.setenv("TTY_COMPATIBLE", terminal)
    runner(valid=loader(), metrics=["accuracy"], progress=True).fit(2)
    text = capsys.readouterr().err if terminal == "1" else caplog.text
    assert shown in text
    assert "valid_accuracy" in text


def test_exception_in_a_callback_reaches_the_user_and_spares_the_checkpoint(tmp_path):
    run, saved = runner(out=tmp_path, checkpoint_every=3), {}

    @run.on(Events.TRAIN_BATCH_END)
    def fail(state):
        saved[state.step] = flat(state.model)
        if state.step == 8:
            raise KeyError("mine")

    with pytest.raises(KeyError, match="mine"):
        run.fit(2)
    assert run.learner.load(tmp_path / "checkpoints").version == 6
    assert torch.equal(flat(run.state.model), saved[6])


@pytest.mark.parametrize("precision", [False, "fp16"])
def test_loss_that_is_not_finite_stops_the_run(tmp_path, precision):
    batches = [*loader(), (INPUTS * math.nan, CLASSES)]
    with pytest.raises(TrainingError, match="step 6: the loss is nan. Version 4 is intact"):
        runner(train=batches, out=tmp_path, checkpoint_every=4, mixed_precision=precision).fit()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"train": []}, "train loader is empty"),
        ({"train": loader(batch_size=50, drop_last=True)}, "drop_last"),
        ({"train": iter(list(loader()))}, "iterator serves only once"),
        ({"valid": []}, "evaluation loader is empty"),
        ({"train": Points()}, "Wrap it in a DataLoader"),
        ({"train": [INPUTS]}, r"gave a Tensor of shape \[22, 4\].*split_batch"),
        ({"train": [{"x": INPUTS, "cls": CLASSES}]}, "a dict with the keys x, cls"),
        ({"metrics": ["acuracy"]}, "unknown metric acuracy. Did you mean accuracy"),
        ({"metrics": [nn.MSELoss]}, "an instance"),
        ({"metrics": ["mse", "MSE"]}, "name mse is taken"),
        ({"metrics": ["mse"]}, "MSE needs equal shapes"),
        ({"metrics": ["accuracy"], "monitor": "+acuracy"}, "Did you mean train_accuracy"),
        ({"monitor": "valid_loss"}, "no metric valid_loss"),
        ({"monitor": "+mine"}, "has no number mine"),
        ({"metrics": {"mine": lambda a, b: 1}, "monitor": "mine"}, r"write \+mine"),
        ({"checkpoint_every": 2}, "no use without out"),
        ({"validate_every": 2}, "no use without a valid or test loader"),
        ({"init_version": "best"}, "no use without init_from"),
        ({"acumulate": 2}, "Did you mean accumulate"),
        ({"patiense": 2}, "Did you mean patience"),
        ({"learning_rate": 0.1}, "go with an optimizer's class"),
        ({"lr_scheduler": lr_scheduler.StepLR}, "cannot be built.*step_size"),
        (
            {
                "lr_scheduler": lr_scheduler.ReduceLROnPlateau,
                "lr_scheduler_kwargs": {"mode": "max"},
            },
            "lower is better",
        ),
    ],
)
def test_bad_input_is_named(options, message):
    with pytest.raises(ConfigError, match=message):
        runner(**options).fit(2)


def test_bad_wiring_is_named():
    learner = Learner(network(), criterion=nn.CrossEntropyLoss())
    with pytest.raises(ConfigError, match="Did you mean valid"):
        Runner(learner, {"train": loader(), "val": loader()})
    with pytest.raises(ConfigError, match="accumulate: with a Learner"):
        Runner(learner=learner, dataloaders={"train": loader()}, accumulate=2)
    with pytest.raises(ConfigError, match=r"one shape, but have \[22, 1\], \[22\]"):
        Runner(nn.Linear(4, 1), None, nn.MSELoss(), {"train": [(INPUTS, INPUTS[:, 0])]}).fit()


def test_callback_cycle_is_refused_before_training():
    run = runner()

    @run.on(Events.TRAIN_EPOCH_END, deps=["second"])
    def first(state): ...

    @on(Events.TRAIN_EPOCH_END, deps=["first"])
    def second(state): ...

    with pytest.raises(ConfigError, match="depend on each other.*first.*second"):
        run.fit()
    assert run.state.step == 0
