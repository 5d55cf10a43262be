import gc
import logging
import multiprocessing
import os
import shutil
import tempfile

import pytest
import torch

import machin
from machin.capture import captured
from machin.engine import EventDispatcher
from machin.experiments.imports import freeze
from machin.rl import curve

torch.set_num_threads(1)
# Autograd counts the devices once. If an export came first, a CUDA build without a GPU would count
# a fake one, and start a thread for it, after which no forked rank could compute a gradient.
torch.ones((), requires_grad=True).backward()
gc.set_threshold(50_000)  # importing and tracing make objects by the million
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each child would compile the package anew
multiprocessing.set_forkserver_preload(["machin.experiments.preloaded"])  # whoever starts it
os.fsync = os.fstat  # no test can cut the power, so only the commands that they start wait for it
os.environ["HF_HUB_OFFLINE"] = "1"


def pytest_configure(config):
    """The workers, and every process that a test starts, share a cache that is not the user's."""
    if not hasattr(config, "workerinput"):
        os.environ["XDG_CACHE_HOME"] = folder = tempfile.mkdtemp()
        os.environ.pop("TORCHINDUCTOR_CACHE_DIR", None)
        config.add_cleanup(lambda: shutil.rmtree(folder))


def pytest_collection_finish():
    freeze()  # or every full collection would go through all the modules and tests


@pytest.fixture(autouse=True)
def isolated(caplog):
    machin.seed(0)
    caplog.set_level(logging.INFO, "machin")
    with EventDispatcher.scoped():
        yield


@pytest.fixture(autouse=True)
def curves(request, monkeypatch):
    """A run's picture takes longer than most tests' runs, so only a test that asks gets one."""
    if not request.node.get_closest_marker("draws_curves"):
        monkeypatch.setattr(curve, "save_chart", lambda panels, path: path.write_text("new"))


@pytest.fixture
def graphs(monkeypatch):
    """Trace for real but interpret the graph, which spares the compiler's time.

    The list collects the graphs that were made.
    """
    made = []

    def interpret(graph, inputs):
        made.append(graph)
        return torch.no_grad()(lambda tensors: graph(*tensors))

    monkeypatch.setattr(captured, "compile_graph", interpret)
    return made
