import pytest
import torch
from torch import nn, optim

from machin import ConfigError, Runner
from machin.checkpoint import list_versions
from machin.supervised import Learner
from machin.testing import check_framework
from test.helpers import warnings_in
from test.supervised.helpers import CLASSES, INPUTS, flat, loader, network, runner


def test_learner_keeps_the_promises_of_a_framework():
    settings = {"models": ["LeNet5"], "criterion": "CrossEntropyLoss", "accumulate": 2}
    settings |= {
        "lr_scheduler": "OneCycleLR",
        "lr_scheduler_kwargs": {"max_lr": 0.1, "total_steps": 9},
    }

    def train(learner):
        assert learner.learn((torch.randn(2, 1, 28, 28), torch.tensor([1, 2])))["loss"] > 0

    check_framework(Learner, train, config={"frame_config": settings})


class Autoencoder(Learner):
    def split_batch(self, batch):
        return batch[0], batch[0]

    def train_step(self, batch):
        inputs, targets = batch
        outputs = self.predict_step(inputs + 0.1 * torch.randn_like(inputs))
        loss, size = self.criterion(outputs, targets), outputs.square().mean()
        self.optimize(loss + 0.01 * size)
        return {"loss": loss, "size": size, "outputs": (outputs, {"mean": outputs.mean(1)})}


@pytest.mark.parametrize("precision", [False, True])
def test_overridden_step_is_captured_with_nested_outputs(precision, graphs):
    results = []
    for compile in (False, True):
        torch.manual_seed(0)
        learner = Autoencoder(nn.Linear(4, 4), criterion=nn.MSELoss(), mixed_precision=precision)
        state = Runner(
            learner, {"train": loader(drop_last=True)}, compile=compile, metrics=["mae"]
        ).fit(2)
        results.append((flat(learner.model), state.metrics, state.outputs))
    assert (len(graphs), learner._step_updater.fallback) == (1, None)
    assert results[0][1].keys() >= {"train_size", "train_mae"}
    torch.testing.assert_close(results[1], results[0], atol=1e-5, rtol=1e-4)


def test_really_compiled_step_agrees_with_eager(caplog):
    results = []
    for compile in (False, True):
        options = {"lr_scheduler": optim.lr_scheduler.OneCycleLR, "gradient_max": 0.5, "seed": 0}
        options["lr_scheduler_kwargs"] = {"max_lr": 0.05, "total_steps": 15}
        run = runner(network(nn.Dropout(0.2)), valid=loader(), compile=compile, **options)
        results.append((flat(run.fit(3).model), run.state.metrics))
    assert len(run.learner._step_updater.captured._graphs) == 1
    assert "eagerly" not in caplog.text
    torch.testing.assert_close(results[1], results[0], atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize(("steps", "saved"), [(3, 2), (5, 5)])
def test_run_that_outlasts_its_one_cycle_says_so_and_keeps_its_versions(steps, saved, tmp_path):
    def fit(total_steps):
        options = {"lr_scheduler": optim.lr_scheduler.OneCycleLR, "out": tmp_path}
        options["lr_scheduler_kwargs"] = {"max_lr": 0.05, "total_steps": total_steps}
        runner(checkpoint_every=saved, **options).fit(2)

    for total_steps in (steps, 100):  # the second resumes the first, with the schedule of that
        with pytest.raises(ConfigError, match=f"past the {steps} steps of its OneCycleLR"):
            fit(total_steps)
        assert [info.version for info in list_versions(tmp_path / "checkpoints")] == [saved]


def test_what_cannot_be_captured_runs_eagerly_with_one_line(caplog, graphs):
    run, losses = runner(compile=True), []
    run.learner.set_backward_function(lambda loss: (losses.append(loss), loss.backward()))
    run.fit()
    assert (len(losses), graphs) == (5, [])
    assert warnings_in(caplog) == [
        "Learner's step runs eagerly, because it has a custom backward function."
    ]


def test_options_that_a_step_would_bypass_are_refused():
    class Own(Learner):
        def train_step(self, batch):
            return {"loss": self.model(batch[0]).mean()}

    with pytest.raises(ConfigError, match="gradient_max needs a train_step that calls optimize"):
        Own(network(), gradient_max=1).learn((INPUTS, CLASSES))


def test_predict_uses_evaluation_mode_and_leaves_the_mode_alone():
    learner = Learner(network(nn.Dropout()))
    outputs = learner.predict(INPUTS)
    assert learner.model[1].training
    assert not outputs.requires_grad
    assert torch.equal(outputs, learner.model.eval()(INPUTS))


def test_criterion_with_parameters_is_saved(tmp_path):
    learners = [Learner(network(), criterion=nn.Bilinear(3, 3, 1)) for _ in range(2)]
    learners[0].criterion.weight.data += 1
    learners[0].save(tmp_path)
    learners[1].resume(tmp_path)
    assert torch.equal(*(learner.criterion.weight for learner in learners))


@pytest.mark.parametrize(("interval", "count"), [(None, 1), ("batch", 0)])
def test_warm_up_that_holds_an_epoch_at_rate_zero_gets_a_warning(interval, count, caplog):
    model = network()
    optimizer = optim.AdamW(model.parameters())
    warm_up = optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(step / 2, 1))
    runner(model, optimizer=optimizer, lr_scheduler=warm_up, scheduler_interval=interval).fit(3)
    assert sum('scheduler_interval="batch"' in line for line in warnings_in(caplog)) == count


@pytest.mark.parametrize(
    ("factor", "said"),
    [
        (lambda step: 1e-8 + step / 2, "nearly 0 for a whole epoch"),
        (lambda step: (step + 1) / 500, "only 0.6% of its value"),
        (lambda step: (step + 1) / 5, None),
        (lambda step: 0.01**step, None),
    ],
)
def test_warm_up_that_counts_batches_but_does_not_begin_at_zero(factor, said, caplog):
    model = network()
    optimizer = optim.AdamW(model.parameters())
    warm_up = optim.lr_scheduler.LambdaLR(optimizer, factor)
    runner(model, optimizer=optimizer, lr_scheduler=warm_up).fit(3)
    assert [said in line for line in warnings_in(caplog)] == [True] * bool(said)


def strided_network(layout):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Flatten(), nn.Linear(16, 2))
    if layout == "channels_last":
        return model.to(memory_format=torch.channels_last)
    model[2].weight = nn.Parameter(model[2].weight.detach().T.contiguous().T)
    return model


@pytest.mark.parametrize("layout", ["channels_last", "transposed"])
@pytest.mark.parametrize(
    ("optimizer", "options"), [(optim.Adam, {}), (optim.SGD, {"momentum": 0.9, "fused": True})]
)
def test_resume_is_exact_whatever_the_weights_order_in_memory(layout, optimizer, options, tmp_path):
    def build():
        model = strided_network(layout)
        return Learner(model, optimizer, nn.CrossEntropyLoss(), optimizer_kwargs=options)

    unbroken, resumed = build(), build()
    batches = [(torch.randn(8, 3, 4, 4), torch.randint(2, (8,))) for _ in range(4)]
    for batch in batches[:3]:
        unbroken.learn(batch)
    unbroken.save(tmp_path)
    resumed.resume(tmp_path)
    for learner in (unbroken, resumed):
        learner.learn(batches[3])
    assert torch.equal(flat(resumed.model), flat(unbroken.model))
