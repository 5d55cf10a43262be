import socket

import ignite.metrics
import pytest
import torch
import torchmetrics
from torch import nn, optim
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Subset, TensorDataset
from torchdata.stateful_dataloader import StatefulDataLoader

from machin import ConfigError, Runner, TrainingError
from machin.checkpoint import list_versions, verify, writer
from machin.distributed import join, rank, world_size
from machin.engine import Events, on
from machin.supervised import (
    Accuracy,
    DataloaderCreator,
    DistributedTrainer,
    Evaluator,
    Learner,
    StandardLearner,
    Trainer,
    eval_model,
)
from test.distributed.helpers import all_equal, die, logged, on_ranks
from test.helpers import metrics_of
from test.supervised.helpers import CLASSES, INPUTS, Points, flat, loader, network, runner
from test.supervised.test_standard import Hooked


def train(kind):
    """22 samples in batches of 7, so the last batch leaves all ranks but one without a sample."""
    model = network()
    if rank():  # rank 0's weights must win
        nn.init.zeros_(model[0].weight)
    data, valid = loader(batch_size=7, shuffle=True), loader(batch_size=21)
    optimizer = optim.SGD(model.parameters(), 0.02 if kind == "summed" else 0.3, momentum=0.5)
    criterion = nn.CrossEntropyLoss(reduction="sum" if kind == "summed" else "mean")
    common = {"seed": 0, "progress": False}
    if kind in ("hooks", "standard"):
        learner = (Hooked if kind == "hooks" else StandardLearner)(model, False)
        state = learner.train(
            data, criterion, optimizer, [Accuracy()], valid, [Accuracy()], num_epochs=2, **common
        )
        return flat(model), state.metrics
    metrics = {"accuracy": "accuracy", "f1": "f1", "mean": lambda outputs, targets: outputs.mean()}
    if kind == "plain":
        metrics["ignite"] = ignite.metrics.Accuracy()
        metrics["torchmetrics"] = torchmetrics.F1Score("multiclass", num_classes=3, average="macro")
    wrapped = DistributedDataParallel(model) if kind == "ddp" and world_size() > 1 else model
    options = {"accumulate": 1 if kind == "plain" else 3, "metrics": metrics}
    options |= {"gradient_max": 0.5} if kind == "plain" else {}
    state = Runner(
        wrapped, optimizer, criterion, {"train": data, "valid": valid}, **options, **common
    ).fit(2)
    return flat(model), state.metrics


@pytest.mark.parametrize(
    ("kind", "ranks"),
    [("plain", 2), ("plain", 3), ("summed", 2), ("ddp", 2), ("standard", 2), ("hooks", 2)],
)
def test_ranks_give_the_weights_and_metrics_of_one_process(kind, ranks):
    results = on_ranks(ranks, lambda: train(kind))
    expected, metrics = train(kind)
    assert all_equal([weights for weights, _ in results])
    assert (expected - flat(network())).abs().max() > 0.05
    torch.testing.assert_close(results[0][0], expected, atol=1e-6, rtol=0)
    assert results[0][1] == results[1][1] == pytest.approx(metrics, abs=1e-6)


def test_uneven_streams_neither_hang_nor_count_a_sample_twice():
    def work():
        own = list(loader(batch_size=4))[:1] if rank() == 0 else list(loader(batch_size=4))[1:]
        model = network(nn.BatchNorm1d(8))
        state = runner(model, own, own, metrics={"class": lambda o, t: t.float()}).fit(2)
        return state.step, state.metrics, model[1].num_batches_tracked.item()

    (steps, metrics, tracked), _ = on_ranks(2, work)
    assert (steps, tracked) == (10, 2)
    assert metrics["train_class"] == metrics["valid_class"] == pytest.approx(CLASSES.sum() / 22)


def test_data_that_a_rank_has_for_itself_is_not_split_again():
    def work():
        own, seen = TensorDataset(INPUTS[rank() :: 2], CLASSES[rank() :: 2]), []
        on(Events.TRAIN_BATCH_END)(lambda state: seen.extend(state.inputs[:, 0].tolist()))
        runner(train=DataLoader(own, 4)).fit()
        return seen

    first, second = on_ranks(2, work)
    assert sorted(first + second) == sorted(INPUTS[:, 0].tolist())


def test_run_that_ends_with_an_epoch_completes_it_and_keeps_gradients_sparse():
    def work():
        torch.manual_seed(0)
        model = nn.EmbeddingBag(22, 3, sparse=True)
        data = DataLoader(TensorDataset(torch.arange(22)[:, None], CLASSES), 6)
        optimizer = optim.SparseAdam(model.parameters(), 0.1)
        state = runner(model, data, optimizer=optimizer, accumulate=3).fit(max_steps=4)
        return state.epoch, flat(model)

    torch.testing.assert_close(on_ranks(2, work)[0], work(), atol=1e-6, rtol=0)


def resumable(out, kill_at=None, epochs=3):
    data = DataLoader(Points(0.1), 7, shuffle=True)
    model = network(nn.Dropout(0.3))
    run = runner(model, data, loader(), out=out, seed=0, checkpoint_every=1, accumulate=3, keep=2)
    run.on(Events.TRAIN_BATCH_END)(lambda state: (rank(), state.step) == (1, kill_at) and die())
    return flat(run.fit(epochs).model)


def test_run_with_a_killed_rank_resumes_bit_for_bit(tmp_path):
    whole = on_ranks(2, lambda: resumable(tmp_path / "whole"))
    for step in (3, 5, 8):
        error, _ = on_ranks(2, lambda: resumable(tmp_path / "parts", step), may_fail=True)  # noqa: B023
        assert isinstance(error, TrainingError)
        assert "another rank has stopped" in str(error)
    assert all_equal(whole + on_ranks(2, lambda: resumable(tmp_path / "parts")))
    assert metrics_of(tmp_path / "whole") == metrics_of(tmp_path / "parts")


def test_weights_and_optimizer_resume_under_another_number_of_ranks(tmp_path):
    def work(epochs):
        warnings, begun = logged(), []
        run = runner(train=loader(batch_size=6), out=tmp_path)
        run.on(Events.FIT_BEGIN)(lambda state: begun.append(flat(state.model)))
        state = run.fit(epochs)
        steps = {own["step"].item() for own in state.optimizer.state.values()}
        return begun[0], flat(state.model), steps, warnings

    last = None
    for epochs, ranks in enumerate((2, 3, 1, 2), 1):
        results = on_ranks(ranks, lambda: work(epochs))  # noqa: B023
        assert last is None or all_equal([last, *(result[0] for result in results)])
        assert [result[2] for result in results] == [{4 * epochs}] * ranks
        assert ["not exact" in line for line in results[0][3]] == [True] * (epochs > 1)
        last = results[0][1]


def test_version_is_committed_only_with_every_ranks_part(tmp_path):
    def work():
        @on(Events.TRAIN_BATCH_END)
        def sabotage(state):
            if (rank(), state.step) == (1, 3):
                writer._write_part = lambda *arguments: die()

        runner(out=tmp_path, checkpoint_every=1).fit()

    on_ranks(2, work, may_fail=True)
    assert verify(tmp_path / "checkpoints") == {1: [], 2: []}
    newest = max(
        (tmp_path / "checkpoints/state/data").glob("*.1.safetensors"),
        key=lambda p: p.stat().st_mtime_ns,
    )
    newest.write_bytes(b"")

    def go_on():
        run, begun = runner(out=tmp_path), []
        run.on(Events.FIT_BEGIN)(lambda state: begun.append(state.step))
        return begun, run.fit().step

    assert on_ranks(2, go_on) == [([1], 5)] * 2  # both go back, though only rank 1 sees the damage


@pytest.mark.parametrize("event", [Events.TRAIN_BATCH_END, Events.SAVE_POINT])
def test_one_ranks_wish_to_stop_ends_the_run_for_all(event, tmp_path):
    def work():
        on(event)(lambda state: (rank(), state.step) == (1, 2) and state.stop())
        return runner(train=loader(batch_size=2), out=tmp_path).fit(5).step

    assert on_ranks(2, work) == [4, 4]
    assert [info.version for info in list_versions(tmp_path / "checkpoints")] == [4]


class Bypassing(Learner):
    def train_step(self, batch):
        return {"loss": self.model(batch[0]).mean()}


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (
            lambda out: runner(accumulate=1 + rank()),
            "rank 1 has another config than rank 0:\n  accumulate: 1 -> 2",
        ),
        (lambda out: runner(out=out / str(rank())), "rank 1 does not see the run directory"),
        (lambda out: runner(out=out, checkpoint_every=2 + rank()), "every: 2 -> 3"),
        (lambda out: runner(train=DataLoader(Subset(Points(), range(rank(), 9)), 4)), "overlap"),
        (
            lambda out: runner(train=StatefulDataLoader(Points(), 4, True)),
            "only a plain DataLoader",
        ),
        (lambda out: runner(train=[(INPUTS, CLASSES)]), "every rank got the same first batch"),
        (lambda out: runner(train=loader(batch_size=1)), "batch of 1 cannot be shared among 2"),
        (
            lambda out: Runner(Bypassing(network()), {"train": loader()}),
            "several ranks needs a train_step that calls",
        ),
    ],
)
def test_mistake_is_named_on_every_rank(make, message, tmp_path):
    for error in on_ranks(2, lambda: make(tmp_path).fit(), may_fail=True):
        assert isinstance(error, ConfigError)
        assert message in str(error)


def creator(**options):
    made = DataloaderCreator(7, **options)
    made.add_dataset(Points())
    return made


CFG = {"CRITERION": {"NAME": "CrossEntropyLoss"}, "VALIDATE_ON": "loss", "EPOCHS": 2}
CFG["OPTIMIZER"] = {"NAME": "SGD", "LR": 0.3}


def test_creators_shards_make_up_each_global_batch():
    whole = [x[:, 0].tolist() for x, _ in creator().get_dataloader()]
    first, second = (
        [x[:, 0].tolist() for x, _ in creator(world_size=2).get_dataloader(r)] for r in (0, 1)
    )
    assert [sorted(a + b) for a, b in zip(first, [*second, []], strict=True)] == list(
        map(sorted, whole)
    )
    assert sorted(x for batch in whole for x in batch) == sorted(INPUTS[:, 0].tolist())


def test_distributed_trainer_starts_its_workers_and_returns_the_weights(tmp_path):
    cfg = CFG | {
        "CKPT_DIR": tmp_path,
        "DISTRIBUTED": {"USE": True, "WORLD_SIZE": 2, "BACKEND": "gloo"},
    }
    model, single = network(), network()
    state = DistributedTrainer(cfg, model, creator(), creator(shuffle=False)).train()
    expected = Trainer(CFG, single, creator().get_dataloader(), creator().get_dataloader()).train()
    torch.testing.assert_close(flat(model), flat(single), atol=1e-6, rtol=0)
    assert state.metrics == pytest.approx(expected.metrics)
    saved = torch.load(tmp_path / "checkpoints/model_8.pt")
    torch.testing.assert_close(saved, model.state_dict(), atol=0, rtol=0)


def test_busy_port_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        trainer = DistributedTrainer(
            CFG | {"DISTRIBUTED": {"MASTER_PORT": port}}, network(), creator()
        )
        with pytest.raises(ConfigError, match=f"127.0.0.1:{port} is in use"):
            trainer.train()


def test_port_that_cannot_exist_is_named():
    cfg = CFG | {"DISTRIBUTED": {"MASTER_PORT": 70_000}}
    with pytest.raises(ConfigError, match="MASTER_PORT is at most 65535"):
        DistributedTrainer(cfg, network(), creator()).train()


def test_one_rank_can_save_and_evaluate_alone_with_the_metrics_of_any_library(tmp_path):
    def work():
        if not rank():
            return None
        model = network()
        Learner(model).save(tmp_path)
        metrics = {
            "torchmetrics": torchmetrics.Accuracy("multiclass", num_classes=3),
            "ignite": ignite.metrics.Accuracy(),
        }
        found = Evaluator(Learner(model), loader(), metrics).run()
        return [*found.values(), *(eval_model(model, loader(), "cpu", m) for m in metrics.values())]

    expected = (network()(INPUTS).argmax(1) == CLASSES).sum().item() / 22
    assert on_ranks(2, work)[1] == pytest.approx([expected] * 4)
    assert verify(tmp_path) == {0: []}


def test_every_rank_starts_from_the_version_that_is_fine_tuned(tmp_path):
    runner(out=tmp_path).fit(2)

    def work():
        run = runner(init_from=tmp_path)
        run.fit()
        return flat(run.learner.model)

    for weights in on_ranks(2, work):
        torch.testing.assert_close(weights, work(), atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("options", "message"), [({"backend": "mpi"}, "'gloo' or 'nccl'"), ({}, "MACHIN_TIMEOUT")]
)
def test_join_names_a_bad_setting_before_it_connects(options, message, monkeypatch):
    for name, value in {"RANK": "0", "WORLD_SIZE": "2", "MACHIN_TIMEOUT": "-1"}.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(ConfigError, match=message):
        join(**options)
