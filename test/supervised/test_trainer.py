import json

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn, optim
from torch.utils.data import DataLoader

from machin import ConfigError
from machin.checkpoint import list_versions
from machin.supervised import (
    EndpointError,
    Profiler,
    Trainer,
    eval_model,
    get_training_cfg,
    profile_inference,
    prune_l1_structured,
    prune_l1_unstructured,
    run_inference,
    warmup,
)
from test.helpers import metrics_of, warnings_in
from test.supervised.helpers import flat


def pairs(count=10, height=9, width=13):
    """A ramp, and the same ramp moved by a constant flow."""
    generator = torch.Generator().manual_seed(0)
    grid = torch.stack(torch.meshgrid(torch.arange(width), torch.arange(height), indexing="xy")) / 8
    flows = 8 * torch.rand(count, 2, 1, 1, generator=generator).expand(-1, -1, height, width) - 4
    return DataLoader([((grid, grid - flow / 8), flow) for flow in flows], batch_size=4)


class Flow(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.norm, self.head = (
            nn.BatchNorm2d(2),
            nn.Conv2d(2, 2, 3, padding=1, padding_mode="replicate"),
        )

    def forward(self, first, second):
        return self.head(self.norm(first - second))


@pytest.fixture
def config_file(tmp_path):
    (tmp_path / "base.yaml").write_text(
        "OPTIMIZER: {NAME: AdamW, LR: 1e-2, PARAMS: {weight_decay: 0}}\n"
        "CRITERION: {CUSTOM: False, NAME: L1Loss, PARAMS: null}\n"
        "GRAD_CLIP: {USE: True, VALUE: 0.1}\nDATA: {ROOT: mine}\n"
    )
    (tmp_path / "run.yaml").write_text(
        "_BASE_: base.yaml\nOPTIMIZER: {LR: 2e-2}\nNUM_STEPS: 40\nTARGET_SCALE_FACTOR: 4\n"
        "SCHEDULER: {USE: True, NAME: ExponentialLR, PARAMS: {gamma: 0.95}}\n"
        "FREEZE_BATCH_NORM: True\nVALIDATE_INTERVAL: 10\nCKPT_INTERVAL: 25\n"
        f"LOG_ITERATIONS_INTERVAL: 20\nCKPT_DIR: {tmp_path}/run\nLOG_DIR: {tmp_path}/log\n"
    )
    return tmp_path / "run.yaml"


def test_trainer_runs_from_yaml_as_a_plain_loop_would(config_file, tmp_path):
    cfg = get_training_cfg(config_file)
    Trainer(cfg, Flow(), pairs(), pairs()).train(total_iterations=20)
    trainer = Trainer(cfg, Flow(), pairs(), pairs())  # it goes on from step 20
    state = trainer.train()

    plain = Flow().eval()
    optimizer = optim.AdamW(plain.parameters(), 0.02, weight_decay=0)
    scheduler = optim.lr_scheduler.ExponentialLR(optimizer, 0.95)
    for images, flow in (list(pairs()) * 14)[:40]:
        optimizer.zero_grad()
        (plain(*images) - flow / 4).abs().mean().backward()
        nn.utils.clip_grad_norm_(plain.parameters(), 0.1)
        optimizer.step()
        scheduler.step()
    assert torch.equal(flat(trainer.model), flat(plain))

    error = eval_model(plain, pairs(), "cpu", flow_scale=4)
    assert state.metrics["valid_metric"] == pytest.approx(error)
    assert error < 0.2 * eval_model(Flow(), pairs(), "cpu", flow_scale=4)
    assert [row["step"] for row in metrics_of(tmp_path / "run")] == [10, 20, 30, 40]
    assert {25, 40} <= {info.version for info in list_versions(tmp_path / "run/checkpoints")}
    log = EventAccumulator(str(tmp_path / "log")).Reload()
    assert [event.step for event in log.Scalars("batch_loss")] == [20, 40]
    assert trainer.cfg.DATA.ROOT == "mine"


class Mine(nn.MSELoss):
    pass


def test_arguments_win_over_the_config_and_iterations_are_epochs(tmp_path):
    cfg = get_training_cfg(cfg_name="BASE", custom=False)
    cfg.update(EPOCHS=9, VALIDATE_ON="loss", VALIDATE_INTERVAL=2, CKPT_DIR=tmp_path)
    cfg.CRITERION = {"CUSTOM": True, "NAME": "Mine", "PARAMS": {"reduction": "sum"}}
    model = Flow()
    trainer, optimizer = Trainer(cfg, model, pairs(), pairs()), optim.SGD(model.parameters(), 1e-4)
    state = trainer.train(optimizer=optimizer, total_iterations=5, start_iteration=2)
    assert (state.step, state.optimizer, type(trainer.runner.learner.criterion)) == (
        9,
        optimizer,
        Mine,
    )
    rows = metrics_of(tmp_path)
    assert [(row["epoch"], "valid_loss" in row) for row in rows] == [
        (3, False),
        (4, True),
        (5, True),
    ]
    assert trainer.runner.best["valid_loss"] == min(rows[1]["valid_loss"], rows[2]["valid_loss"])


@pytest.mark.parametrize(
    ("cfg", "message"),
    [
        ({"OPTIMIZER": {"NAME": "Adan"}}, "OPTIMIZER.NAME: unknown name Adan. Did you mean Adam"),
        ({"OPTIMIZER": {"PARAM": {}}}, "OPTIMIZER.PARAM: unknown key. Did you mean PARAMS"),
        ({"OPTIMIZER": {"PARAMS": {"beta": 1}}}, "OPTIMIZER.PARAMS, beta: .* betas"),
        ({"SCHEDULER": {"USE": True, "NAME": "StepLR"}}, "SCHEDULER.PARAMS.*step_size"),
        ({"EPOCHS": "many"}, "EPOCHS: 'many' is not valid"),
        ({"TARGET_SCALE_FACTOR": 0}, "TARGET_SCALE_FACTOR"),
        ({"DEVICE": "abacus"}, "device abacus"),
        ({"DISTRIBUTED": {"USE": True}}, "DISTRIBUTED.USE"),
    ],
)
def test_bad_config_is_named(cfg, message):
    with pytest.raises(ConfigError, match=message):
        Trainer(cfg, Flow(), pairs()).train()


def test_misspelt_key_gets_a_warning(caplog):
    Trainer({"NUM_STEP": 5, "DATA": {}}, Flow(), pairs())
    assert warnings_in(caplog) == [
        "the trainer does not read the key NUM_STEP. Did you mean NUM_STEPS?"
    ]


class Mirrored(nn.Module):
    """Its output depends on where the padding is, and on what it holds."""

    def forward(self, first, second):
        assert first.shape[2:] == (12, 16)
        return first.flip(2, 3) + second


def test_eval_model_pads_crops_scales_and_weights_by_samples():
    images, targets = np.random.default_rng(0).normal(size=(2, 2, 5, 2, 9, 13)).astype("float32")
    first, second = np.pad(images, [(0, 0)] * 3 + [(1, 2), (1, 2)], mode="edge")
    flows = 3 * (first[:, :, ::-1, ::-1] + second)[:, :, 1:10, 1:14]
    expected = np.hypot(*(flows - targets[0]).swapaxes(0, 1)).mean()
    loader = DataLoader([((a, b), t) for a, b, t in zip(*images, targets[0], strict=True)], 4)
    model, options = Mirrored(), {"flow_scale": 3, "pad_divisor": 4}
    warmup(model, loader, "cpu", pad_divisor=4)
    assert eval_model(model, loader, "cpu", **options) == pytest.approx(expected)
    meter, seconds = run_inference(model, loader, "cpu", EndpointError(), **options)
    assert (meter.avg, meter.count) == (pytest.approx(expected), 5)
    assert seconds > 0
    assert model.training
    with pytest.raises(ConfigError, match="loader is empty"):
        eval_model(model, [], "cpu")


def test_profiler_leaves_a_trace_of_the_active_batches(tmp_path, caplog):
    profiler = Profiler("flow", tmp_path, record_shapes=True, active=2, repeat=1)
    *_, count = profile_inference(Flow(), pairs(20), "cpu", None, profiler, count_params=True)
    assert count == 4 + 2 * 2 * 9 + 2
    (trace,) = tmp_path.glob("flow.*.pt.trace.json")
    events = json.loads(trace.read_text())["traceEvents"]
    assert sum(event.get("name") == "aten::conv2d" for event in events) == 2
    eval_model(Flow(), pairs(4), "cpu", profiler=Profiler("short", tmp_path, wait=5))
    assert "no batch was profiled" in warnings_in(caplog)[0]


def test_pruning_gives_the_stated_sparsity_per_layer_and_leaves_no_mask():
    model = nn.Sequential(nn.Conv2d(4, 5, 2), nn.Conv2d(8, 5, 2), nn.Linear(4, 4))
    model[1].weight.data *= 100
    before, keys = {k: v.clone() for k, v in model.state_dict().items()}, list(model.state_dict())
    assert prune_l1_unstructured(model, nn.Conv2d, 0.25) is model
    assert list(model.state_dict()) == keys
    for key, value in model.state_dict().items():
        kept = before[key].abs() > before[key].abs().quantile(0.25) if value.ndim == 4 else True
        assert torch.equal(value, before[key] * kept)
    norms = model[2].weight.abs().sum(0)
    prune_l1_structured(model, nn.Linear, 0.5)
    assert torch.equal(model[2].weight, before["2.weight"] * (norms > norms.quantile(0.5)))
    assert not prune_l1_unstructured(model, nn.Linear, 1)[2].weight.any()


@pytest.mark.parametrize(
    ("layer_type", "proportion", "message"),
    [
        (nn.Conv2d, 1.5, "proportion: 1.5 is not valid"),
        (nn.Conv2d, -0.1, "proportion"),
        (nn.Linear, 0.5, "no layer of the type"),
        ((nn.Conv2d, nn.BatchNorm2d), 0.5, "norm cannot be pruned"),
    ],
)
def test_bad_pruning_changes_nothing(layer_type, proportion, message):
    model = Flow()
    with pytest.raises(ConfigError, match=message):
        prune_l1_structured(model, layer_type, proportion)
    assert torch.equal(flat(model), flat(Flow()))
