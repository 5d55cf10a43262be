"""A run that is killed inside an epoch and resumed equals an unbroken one."""

import signal
from functools import partial

import ignite.metrics
import pytest
import torch
import torchmetrics
from torch import nn
from torch.optim.lr_scheduler import ExponentialLR, ReduceLROnPlateau
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from machin import CheckpointError
from machin.engine import Events
from test.helpers import metrics_of, python, warnings_in
from test.supervised.helpers import CLASSES, INPUTS, Points, Stream, flat, loader, network, runner


class Killed(Exception):
    pass


class Stateful:
    """Its order depends on how many batches it has ever given, which only it knows."""

    given = 0

    def __iter__(self):
        while True:
            rows = (torch.arange(5) + 3 * self.given) % 22
            self.given += 1
            if self.given % 6 == 0:
                return
            yield INPUTS[rows], CLASSES[rows]

    def state_dict(self):
        return {"given": self.given}

    def load_state_dict(self, state):
        self.given = state["given"]


def shuffled(**options):
    return DataLoader(Points(0.1), 5, shuffle=True, **options)


def foreign_metrics():
    return {
        "ignite": ignite.metrics.Accuracy(),
        "torchmetrics": torchmetrics.F1Score("multiclass", num_classes=3),
        "function": lambda outputs, targets: outputs.mean(),
    }


CASES = {
    "shuffled": (shuffled, dict),
    "workers": (partial(shuffled, num_workers=2), dict),
    "own generator": (lambda: shuffled(generator=torch.Generator().manual_seed(2)), dict),
    "no length": (lambda: DataLoader(Stream(), 5), dict),
    "state_dict": (Stateful, dict),
    "torchdata": (lambda: StatefulDataLoader(Points(0.1), 5, shuffle=True), dict),
    "accumulating": (shuffled, lambda: {"accumulate": 3, "mixed_precision": "fp16"}),
    "compiled": (shuffled, lambda: {"compile": True}),
    "epoch_length": (shuffled, lambda: {"epoch_length": 4, "accumulate": 3}),
    "plateau": (
        shuffled,
        lambda: {
            "lr_scheduler": ReduceLROnPlateau,
            "lr_scheduler_kwargs": {"patience": 0, "threshold": 0.5},
        },
    ),
    "foreign metrics": (shuffled, lambda: {"metrics": foreign_metrics()}),
}


def build(case, out):
    data, options = CASES[case]
    defaults = {"metrics": ["accuracy", "f1"], "seed": 0, "checkpoint_every": 1, "keep": None}
    defaults |= {"lr_scheduler": ExponentialLR, "lr_scheduler_kwargs": {"gamma": 0.5}}
    model = network(nn.BatchNorm1d(8), nn.Dropout(0.3))
    return runner(model, data(), loader(), out=out, **(defaults | options()))


def train(case, out, seen, kill_at=None):
    run = build(case, out)

    @run.on(Events.TRAIN_BATCH_END)
    def watch(state):
        if state.step == kill_at:
            raise Killed
        seen.extend(state.inputs[:, 0].tolist())

    return flat(run.fit(3).model)


@pytest.mark.parametrize("case", CASES)
def test_killed_run_equals_an_unbroken_one_and_sees_each_sample_once(
    case, tmp_path, graphs, caplog
):
    whole, parts = [], []
    expected = train(case, tmp_path / "whole", whole)
    for step in (3, 6, 8, 10):  # inside an epoch, at its start, and before its short last batch
        with pytest.raises(Killed):
            train(case, tmp_path / "parts", parts, step)
    assert torch.equal(train(case, tmp_path / "parts", parts), expected)
    assert parts == whole
    if case not in ("state_dict", "epoch_length"):
        assert sorted(parts[22:44]) == sorted(INPUTS[:, 0].tolist())
    assert metrics_of(tmp_path / "parts") == metrics_of(tmp_path / "whole")
    assert (warnings_in(caplog), bool(graphs)) == ([], case == "compiled")


def test_real_sigkill_with_workers(tmp_path):
    code = (
        "import os, sys\n"
        "from test.supervised.test_resume import Events, build\n"
        "run = build('workers', sys.argv[1])\n"
        "os.setpgid(0, 0)\n"
        "run.on(Events.TRAIN_BATCH_END)(lambda state: state.step == 8 and os.killpg(0, 9))\n"
        "run.fit(3)"
    )
    assert python("-c", code, tmp_path / "parts", check=False).returncode == -signal.SIGKILL
    seen = []
    assert torch.equal(
        train("workers", tmp_path / "parts", seen), train("workers", tmp_path / "whole", [])
    )
    assert len(seen) == 66 - 32


def test_inexact_resumes_say_so(tmp_path, caplog):
    class Forgetful:
        def update(self, outputs, targets): ...
        def reset(self): ...
        def compute(self):
            return 1.0

    def make():
        train = loader(num_workers=1, persistent_workers=True)
        return runner(train=train, out=tmp_path, checkpoint_every=1, metrics=[Forgetful()])

    killed = make()
    killed.on(Events.TRAIN_BATCH_END)(lambda state: 1 / (state.step - 2))
    with pytest.raises(ZeroDivisionError):
        killed.fit()
    assert make().fit().step == 5
    assert "persistent_workers" in warnings_in(caplog)[0]
    assert "forgetful has no saved state" in warnings_in(caplog)[1]


def test_resume_inside_an_epoch_refuses_another_loader(tmp_path):
    runner(out=tmp_path).fit(max_steps=3)
    with pytest.raises(CheckpointError, match="after batch 3 of 5, but this loader has 11"):
        runner(train=loader(batch_size=2), out=tmp_path).fit()


def test_ending_a_fit_early_changes_neither_patience_nor_the_plateau(tmp_path):
    def run(out, stops):
        plateau = {"lr_scheduler": ReduceLROnPlateau, "lr_scheduler_kwargs": {"patience": 0}}
        for stop in stops:
            made = runner(valid=loader(), patience=2, validate_every=2, out=out, **plateau)
            made.on(Events.VALID_EPOCH_END)(lambda state: state.metrics.update(valid_loss=1.0))
            state = made.fit(max_steps=stop)
        return state.step, state.metrics, state.optimizer.param_groups[0]["lr"]

    whole = run(tmp_path / "whole", [100])
    assert run(tmp_path / "parts", [1, 2, 5, 15, 27, 100]) == whole
    assert (whole[0], whole[2]) == (30, pytest.approx(1e-4))


def test_resume_says_that_it_keeps_the_optimizers_settings(tmp_path, caplog):
    for epochs, rate in ((1, 0.1), (2, 0.1), (3, 0.5)):
        model = network()
        runner(model, optimizer=torch.optim.SGD(model.parameters(), rate), out=tmp_path).fit(epochs)
    (warning,) = warnings_in(caplog)
    assert "keeps the optimizer settings that it began with (lr=0.1" in warning
