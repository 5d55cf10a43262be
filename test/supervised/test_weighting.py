"""Accumulated batches, ranks and an epoch's losses are weighted by the targets that count."""

from functools import partial

import pytest
import torch
from torch import nn, optim
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel

from machin import ConfigError, Runner, Trainable
from machin.distributed import rank
from machin.engine import Events
from machin.internals import internals
from machin.supervised import Learner, StandardLearner
from test.distributed.helpers import on_ranks
from test.helpers import metrics_of, warnings_in
from test.supervised.helpers import flat
from test.supervised.test_standard import Hooked

GENERATOR = torch.Generator().manual_seed(0)
INPUTS = torch.randn(10, 3, 6, generator=GENERATOR)
CLASSES = torch.randint(4, (10, 6), generator=GENERATOR)
# In batches of two: one target, none, many, and so on.
LENGTHS = torch.tensor([1, 0, 0, 0, 6, 5, 2, 1, 6, 3])
PADDED = CLASSES.masked_fill(torch.arange(6) >= LENGTHS[:, None], -100)
WEIGHT = torch.tensor([0.0, 0.1, 1.0, 5.0])


def network():
    torch.manual_seed(1)
    return nn.Conv1d(3, 4, 1)


def batches(targets=PADDED, size=2):
    return list(zip(INPUTS.split(size), targets.split(size), strict=True))


def large_batches(criterion, targets=PADDED, size=6):
    """The weights after a plain loop."""
    model = network()
    optimizer = optim.SGD(model.parameters(), 0.5)
    for inputs, classes in batches(targets, size):
        optimizer.zero_grad()
        criterion(model(inputs), classes).mean().backward()
        optimizer.step()
    return flat(model)


def runner(criterion, data, cls=Learner, rate=0.5, valid=None, run=None, model=None, **options):
    learner = cls(model or network(), optim.SGD, criterion, learning_rate=rate, **options)
    return Runner(learner, {"train": data, "valid": valid}, progress=False, **(run or {}))


def assert_close(model, expected, tolerance=1e-6):
    torch.testing.assert_close(flat(model), expected, atol=tolerance, rtol=0)


CRITERIA = {
    "padding": (nn.CrossEntropyLoss(), PADDED),
    "ignore_index": (nn.CrossEntropyLoss(ignore_index=0), PADDED.clamp(min=0)),
    "class weights": (nn.CrossEntropyLoss(WEIGHT), CLASSES),
    "a batch whose classes weigh nothing": (nn.CrossEntropyLoss(WEIGHT), PADDED.clamp(min=0)),
    "all at once": (nn.CrossEntropyLoss(WEIGHT + 1, label_smoothing=0.1), PADDED),
    "probabilities": (nn.CrossEntropyLoss(WEIGHT), torch.eye(4)[CLASSES].movedim(-1, 1)),
    "NLL": (nn.NLLLoss(WEIGHT + 1), PADDED),
    "sum": (nn.CrossEntropyLoss(reduction="sum"), PADDED),
    "none": (nn.CrossEntropyLoss(reduction="none"), PADDED),
    "function": (functional.cross_entropy, PADDED),
    "partial": (partial(functional.cross_entropy, ignore_index=0), PADDED.clamp(min=0)),
    "partial sum": (partial(functional.cross_entropy, reduction="sum"), PADDED),
}


@pytest.mark.parametrize("case", CRITERIA)
def test_accumulation_is_the_large_batch_and_so_is_a_short_last_group(case, caplog):
    criterion, targets = CRITERIA[case]
    model = runner(criterion, batches(targets), accumulate=3).fit().model
    assert_close(model, large_batches(criterion, targets), 2e-6)
    assert warnings_in(caplog) == []


@pytest.mark.parametrize("case", CRITERIA)
def test_epochs_losses_are_those_of_one_large_batch(case):
    criterion, targets = CRITERIA[case]
    data = batches(targets)
    metrics = runner(criterion, data, rate=0, valid=data, accumulate=3).fit().metrics
    loss = criterion(network()(INPUTS), targets).mean().item() / (10 if "sum" in case else 1)
    assert (metrics["train_loss"], metrics["valid_loss"]) == pytest.approx((loss, loss))


def test_batches_that_are_padded_to_their_own_longest_are_weighted_by_their_tokens():
    rows = zip(INPUTS, PADDED, LENGTHS, strict=True)
    data = [(x[None, :, :n], y[None, :n]) for x, y, n in rows if n]
    model = runner(nn.CrossEntropyLoss(), data, accumulate=len(data)).fit().model
    assert_close(model, large_batches(nn.CrossEntropyLoss(), size=10))


@pytest.mark.parametrize("first", [0, 1])
def test_batch_or_group_without_a_target_adds_nothing(first):
    data = batches()
    data = [data[1], data[1], data[1 - first], data[2], data[first]]
    model = runner(nn.CrossEntropyLoss(), data[:2], accumulate=2).fit().model
    assert torch.equal(flat(model), flat(network()))
    model = runner(nn.CrossEntropyLoss(), data[2:], accumulate=3).fit().model
    assert_close(
        model, large_batches(nn.CrossEntropyLoss(), PADDED.index_fill(0, torch.arange(6, 10), -100))
    )


@pytest.mark.parametrize("compile", [False, True])
def test_without_accumulation_the_weights_are_a_plain_loops_and_the_loss_is_weighted(
    compile, graphs
):
    criterion = nn.CrossEntropyLoss()
    run, losses = runner(criterion, batches(), compile=compile), []
    run.on(Events.TRAIN_BATCH_END)(lambda state: losses.append(state.loss.nan_to_num()))
    state = run.fit()
    assert_close(state.model, large_batches(criterion, size=2))
    expected = (torch.stack(losses) * LENGTHS.view(5, 2).sum(1)).sum() / LENGTHS.sum()
    assert (state.metrics["train_loss"], len(graphs)) == (pytest.approx(expected), compile)


def test_nearly_empty_first_batch_does_not_make_float16_overflow():
    inputs, classes = INPUTS.repeat(1, 1, 200)[:2] * 0.2, CLASSES.repeat(1, 200)[:2].clone()
    classes[0, 1:] = -100
    data = list(zip(inputs.split(1), classes.split(1), strict=True))
    ends = [
        runner(nn.CrossEntropyLoss(), loader, **options).fit().model
        for loader, options in (
            (data, {"accumulate": 2, "mixed_precision": "fp16"}),
            ([(inputs, classes)], {}),
        )
    ]
    assert (flat(ends[1]) - flat(network())).abs().max() > 0.02
    assert_close(ends[0], flat(ends[1]), 1e-3)


@pytest.mark.parametrize("precision", [False, "fp16"])
def test_resume_inside_a_group_is_exact(precision, tmp_path):
    def train(name, stops):
        for stop in stops:
            options = {"accumulate": 4, "mixed_precision": precision}
            run = {"out": tmp_path / name}
            state = runner(nn.CrossEntropyLoss(WEIGHT + 1), batches(), run=run, **options).fit(
                max_steps=stop
            )
        return flat(state.model), metrics_of(tmp_path / name)[-1]

    whole, parts = train("whole", [10]), train("parts", [1, 2, 3, 8, 10])
    assert torch.equal(whole[0], parts[0])
    assert whole[1] == parts[1]


def test_group_that_was_saved_without_counts_goes_on_with_the_same_bits():
    """The release weighed a group by its samples, and saved nothing else."""
    data = batches(CLASSES, 3)
    unbroken, resumed = (runner(nn.CrossEntropyLoss(), data, accumulate=4).learner for _ in "12")
    for batch in data[:2]:
        unbroken.learn(batch)
    states = [internals(item).state["_stepper"].read() for item in (unbroken, resumed)]
    saved = {"sizes": [3, 3], "scaler": None, "shapes": None}
    states[1].load_state_dict(saved | {"gradients": states[0].state_dict()["gradients"]})
    for batch in data[2:]:
        unbroken.learn(batch)
        resumed.learn(batch)
    assert torch.equal(flat(resumed.model), flat(unbroken.model))
    assert_close(resumed.model, large_batches(nn.CrossEntropyLoss(), CLASSES, 10))


def test_targets_without_padding_round_as_samples_do():
    def own(outputs, targets):  # which is weighted by samples, because it cannot be counted
        return functional.cross_entropy(outputs, targets)

    data = [batches(CLASSES, 3)[index] for index in (3, 0, 1, 2, 3)]
    by_targets, by_samples = (
        runner(criterion, data, valid=data, accumulate=3).fit(2)
        for criterion in (nn.CrossEntropyLoss(), own)
    )
    assert torch.equal(flat(by_targets.model), flat(by_samples.model))
    assert by_targets.metrics == by_samples.metrics


def masked_mean(outputs, targets):
    losses = functional.cross_entropy(outputs, targets["classes"], reduction="none")
    return (losses * targets["mask"]).sum() / targets["mask"].sum()


class Masked(Learner):
    def count_targets(self, batch):
        return batch[1]["mask"].sum()


class LanguageModel(Trainable):
    _is_top = _is_restorable = ["model"]

    def __init__(self, **options):
        super().__init__(optim.SGD, **options)
        self.model = network()
        self.optimizer = self.add_optimizer(self.model, 0.5)

    def train_step(self, batch):
        loss = functional.cross_entropy(self.model(batch[0]), batch[1])
        self.optimize(loss, self.optimizer)
        return {"token_loss": loss}


class Counting(LanguageModel):
    def count_targets(self, batch):
        return int((batch[1] >= 0).sum())


def test_count_targets_weights_a_loss_of_ones_own(caplog):
    expected = large_batches(nn.CrossEntropyLoss())
    data = [(x, {"classes": y.clamp(min=0), "mask": y >= 0}) for x, y in batches()]
    assert_close(runner(masked_mean, data, Masked, accumulate=3).fit().model, expected)
    state = Runner(Counting(accumulate=3), {"train": batches()}, progress=False).fit()
    assert_close(state.model, expected)
    assert warnings_in(caplog) == []


@pytest.mark.parametrize("dtype", [torch.long, torch.uint8])
@pytest.mark.parametrize("samples", [4, 256, 260])
@pytest.mark.parametrize("ignored", [0, -100])
def test_labels_are_counted_in_short_and_long_batches(dtype, samples, ignored):
    labels = torch.tensor([0, 1, 156, 2], dtype=dtype).repeat(samples // 4)  # 156 is -100 as a byte
    learner = Learner(network(), criterion=nn.CrossEntropyLoss(ignore_index=ignored))
    assert learner.count_targets((None, labels)) == samples * (1 if ignored else 0.75)


def test_compiled_step_that_counts_its_labels_counts_each_batch(graphs):
    class Reporting(Learner):
        def train_step(self, batch):
            return super().train_step(batch) | {"count": self.count_targets(batch)}

    learner = Reporting(nn.Linear(2, 2), criterion=nn.CrossEntropyLoss(), compile=True)
    labels = torch.tensor([[0, 1, 1], [0, 1, -100], [-100, -100, 1], [1, 1, 0]])
    assert [learner.learn((torch.ones(3, 2), row))["count"] for row in labels] == [3, 2, 1, 3]
    assert len(graphs) == 1


class Wrapping(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.inner = nn.CrossEntropyLoss(**options)

    def forward(self, outputs, targets):
        return self.inner(outputs, targets["classes"])


@pytest.mark.parametrize(
    ("criterion", "targets", "accumulate", "count"),
    [
        (Wrapping(), PADDED, 2, 1),
        (Wrapping(ignore_index=0), CLASSES, 2, 1),
        (Wrapping(weight=WEIGHT), CLASSES, 2, 1),
        (Wrapping(), CLASSES, 2, 0),
        (Wrapping(), PADDED, 1, 0),
    ],
)
def test_loss_that_cannot_be_counted_says_so(criterion, targets, accumulate, count, caplog):
    data = [(x, {"classes": y}) for x, y in batches(targets)[2:]]
    runner(criterion, data, accumulate=accumulate).fit(2)
    assert ["Define count_targets" in line for line in warnings_in(caplog)] == [True] * count


def test_padding_in_validation_alone_gets_no_warning_about_the_update(caplog):
    train, valid = ([(x, {"classes": y}) for x, y in batches(t)[2:]] for t in (CLASSES, PADDED))
    runner(Wrapping(), train, valid=valid, accumulate=2).fit()
    assert warnings_in(caplog) == []


def test_trainable_with_padded_batches_says_so_too(caplog):
    Runner(LanguageModel(accumulate=2), {"train": batches()[2:]}, progress=False).fit()
    assert "Define count_targets" in warnings_in(caplog)[0]


@pytest.mark.parametrize("count", [-1, float("nan"), torch.ones(2), "3"])
def test_count_that_is_no_count_is_refused(count):
    learner = Learner(network(), criterion=nn.CrossEntropyLoss())
    learner.count_targets = lambda batch: count
    with pytest.raises(ConfigError, match="count_targets must return"):
        learner.learn(batches()[0])


def mask_in_a_handler(run):
    @run.on(Events.TRAIN_BATCH_BEGIN)
    def mask(state):
        state.targets = state.targets.masked_fill(state.inputs[:, 0] < 0.5, -100)

    return run


MASKED = CLASSES.masked_fill(INPUTS[:, 0] < 0.5, -100)


def test_targets_are_counted_after_the_handlers_have_changed_them():
    run = mask_in_a_handler(runner(nn.CrossEntropyLoss(), batches(CLASSES), accumulate=3))
    assert_close(run.fit().model, large_batches(nn.CrossEntropyLoss(), MASKED))


def standard(cls, data, rate=0.5, criterion=None, **options):
    learner = cls(network(), False)
    optimizer = optim.SGD(learner.model.parameters(), rate)
    options |= {"val_loader": data, "num_epochs": 1, "progress": False}
    return learner.train(data, criterion or nn.CrossEntropyLoss(), optimizer, [], **options)


def test_standard_learner_weights_its_update_and_its_losses():
    state = standard(StandardLearner, batches(), accumulate=3)
    assert_close(state.model, large_batches(nn.CrossEntropyLoss()))
    metrics = standard(StandardLearner, batches(), 0).metrics
    loss = functional.cross_entropy(network()(INPUTS), PADDED).item()
    assert (metrics["train_loss"], metrics["valid_loss"]) == pytest.approx((loss, loss))


def test_ranks_give_the_large_batch_and_its_losses():
    criterion, weighted = nn.CrossEntropyLoss(WEIGHT), PADDED.clamp(min=0)

    def own(targets, size):
        """In batches of 3, a rank has no target in the first, and rank 1 sits out the last."""
        parts = [(x[rank() :: 2], y[rank() :: 2]) for x, y in batches(targets, size)]
        return [part for part in parts if len(part[0])]

    def work():
        data, wrapped = own(weighted, 3), DistributedDataParallel(network())
        states = [
            runner(criterion, data, accumulate=2).fit(),
            runner(criterion, data, model=wrapped, accumulate=2).fit(),
            mask_in_a_handler(runner(nn.CrossEntropyLoss(), own(CLASSES, 6))).fit(),
            standard(Hooked, own(CLASSES, 6), criterion=criterion),
        ]
        metrics = runner(criterion, data, rate=0, valid=data).fit().metrics
        return [flat(state.model) for state in states], metrics

    (ends, metrics), _ = on_ranks(2, work)
    expected = [large_batches(criterion, weighted)] * 2
    expected += [large_batches(nn.CrossEntropyLoss(), MASKED), large_batches(criterion, CLASSES)]
    torch.testing.assert_close(ends, expected, atol=2e-6, rtol=0)
    loss = criterion(network()(INPUTS), weighted).item()
    assert (metrics["train_loss"], metrics["valid_loss"]) == pytest.approx((loss, loss))
