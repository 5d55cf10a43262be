import shutil

import pytest
import torch
from torch import nn

import machin
from machin import ConfigError, TorchFramework
from test.helpers import Pair, fill, make, same_weights, warnings_in, weights


class Minimal(TorchFramework):
    _is_top = ["net"]
    _is_restorable = ["net"]

    def __init__(self):
        super().__init__()
        self.net = nn.Linear(2, 1)


def test_every_import_path_gives_the_same_class():
    from machin.frame import algorithms
    from machin.frame.algorithms import base

    assert machin.TorchFramework is algorithms.TorchFramework is base.TorchFramework
    assert all(getattr(machin, name) for name in machin.__all__)


def test_two_lists_are_enough_to_save_and_load(tmp_path):
    saved, other = Minimal(), Minimal()
    saved.save(tmp_path)
    assert other.load(tmp_path).version == other.resume(tmp_path).version == 0
    assert same_weights(saved, other)


def test_members_of_the_base():
    framework = Minimal()
    assert Minimal.get_top_model_names() == Minimal.get_restorable_model_names() == ["net"]
    assert framework.top_models == framework.restorable_models == [framework.net]
    assert (Minimal.is_distributed(), framework.role) == (False, None)
    assert framework.backward_function is torch.autograd.backward
    for use in (
        lambda: framework.optimizers,
        lambda: setattr(framework, "optimizers", []),
        lambda: framework.lr_schedulers,
        lambda: Minimal.generate_config({}),
        lambda: Minimal.init_from_config({}),
    ):
        with pytest.raises(NotImplementedError):
            use()
    with pytest.raises(ConfigError, match="callable"):
        framework.set_backward_function(3)


@pytest.mark.parametrize(("name", "losses"), [("dqn", 1), ("ppo", 2 * 4), ("sac", 4)])
@pytest.mark.parametrize("compile", [False, True])
def test_custom_backward_function_sees_every_loss(name, losses, compile):
    agent, seen = fill(make(name, compile=compile)), []
    before = [model.state_dict()["0.weight"].clone() for model in _layers(agent)]
    agent.set_backward_function(seen.append)  # computes no gradient, so nothing may move
    agent.update(**({} if name == "ppo" else {"update_target": False}))
    assert len(seen) == losses
    assert all(map(torch.equal, before, (m.state_dict()["0.weight"] for m in _layers(agent))))


def _layers(agent):
    return [getattr(model, "net", model) for model in agent.top_models]


def _train_in_child(agent):
    torch.set_num_threads(1)
    fill(agent).update()


@pytest.mark.parametrize("method", ["spawn", "fork"])
def test_child_process_trains_the_parents_weights(method):
    agent = fill(make("dqn"), 5)
    agent.enable_multiprocessing()
    before = weights(agent)
    child = torch.multiprocessing.get_context(method).Process(target=_train_in_child, args=[agent])
    child.start()
    child.join(120)
    assert child.exitcode == 0
    assert not torch.equal(before, weights(agent))
    assert agent.replay_buffer.size() == 5


def test_loading_keeps_shared_memory(tmp_path):
    Pair().save(tmp_path)
    framework = Pair()
    framework.enable_multiprocessing()
    address = framework.actor.weight.data_ptr()
    framework.load(tmp_path)
    assert framework.actor.weight.is_shared()
    assert framework.actor.weight.data_ptr() == address


@pytest.mark.skipif(not shutil.which("dot"), reason="Graphviz's dot is not installed")
def test_graph_is_drawn_once_per_name(tmp_path):
    framework = Minimal()
    framework.visualize_model(framework.net(torch.ones(1, 2)).sum(), "loss", tmp_path / "new")
    assert "net.weight" in (tmp_path / "new/loss").read_text()
    assert (tmp_path / "new/loss.pdf").read_bytes().startswith(b"%PDF")
    framework.visualize_model(framework.net(torch.ones(1, 2)).sum(), "loss", tmp_path / "again")
    assert not (tmp_path / "again").exists()


def test_without_dot_the_source_is_written_with_advice(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("PATH", "")
    framework = Minimal()
    framework.visualize_model(framework.net(torch.ones(1, 2)).sum(), "loss", tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["loss"]
    assert "apt install graphviz" in warnings_in(caplog)[0]
