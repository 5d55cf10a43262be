import logging

import pytest
import torch

import machin
from machin.capture import captured
from machin.engine import EventDispatcher

torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def isolated(caplog):
    machin.seed(0)
    caplog.set_level(logging.INFO, "machin")
    with EventDispatcher.scoped():
        yield


@pytest.fixture
def graphs(monkeypatch):
    """Trace for real but interpret the graph, which spares the seconds of a C++ compile.

    The list collects the graphs that were made.
    """
    made = []

    def interpret(graph, inputs):
        made.append(graph)
        return torch.no_grad()(lambda tensors: graph(*tensors))

    monkeypatch.setattr(captured, "compile_graph", interpret)
    return made
