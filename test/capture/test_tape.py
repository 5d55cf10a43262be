"""However a step reaches its operators, its graph computes what eager code does, or is refused."""

import pytest
import torch
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint

from machin.capture.captured import Captured
from test.capture.test_python import Owner, runner, step

pytestmark = pytest.mark.usefixtures("graphs")

LAYER, TABLE = nn.Linear(3, 3), nn.Embedding(5, 3, sparse=True)
PAIR, GENERATOR = TwoTensor(torch.ones(3), torch.zeros(3)), torch.Generator()


@torch.library.custom_op("machin_test::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor:
    return 2 * x


twice.register_fake(torch.empty_like)


def gradient(output, of=LAYER, **options):
    return torch.autograd.grad(output.sum(), of.weight, **options)[0]


def profiled(x):
    with torch.profiler.record_function("a name"):
        return x + 1


def in_half_precision(x):
    with torch.autocast("cpu"):
        return LAYER(LAYER(x))


def index_changed_through_a_view(x):
    index = torch.tensor([1])
    index.view(()).add_(x.sum() > 0)
    return x[0][index[0]]


TRACED = {
    "an argument": lambda x: x,
    "a parameter": lambda x: LAYER.weight,
    "a constant that is changed": lambda x: torch.tensor(1.0).add_(x.sum()),
    "a constant index": lambda x: x[torch.tensor(1)],
    "views in place": lambda x: (x + 1).t_().unsqueeze_(0).relu(),
    "out": lambda x: torch.add(x, 1, out=torch.empty(0)),
    "lists": lambda x: torch.cat(x.split(1)[::-1]),
    "inference mode": torch.inference_mode()(lambda x: LAYER(x).softmax(-1).reshape(-1)),
    "autocast": in_half_precision,
    "a profiler's label": profiled,
    "an operator of one's own": twice,
    "a subclass": lambda x: (PAIR * x).a,
    "a sparse gradient": lambda x: gradient(TABLE(torch.tensor([1, 2])) * x, TABLE).to_dense(),
    "a second derivative": lambda x: gradient(gradient(LAYER(x).tanh(), create_graph=True) ** 2),
    "checkpoint": lambda x: gradient(checkpoint(LAYER, x, use_reentrant=False)),
    "vmap": torch.vmap(LAYER),
    "func.grad": torch.func.grad(lambda x: LAYER(x).square().sum()),
}
REFUSED = {
    "passes a Generator": lambda x: x + 0 * torch.rand(3, generator=GENERATOR),
    "operator cond": lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)),
    "aten.equal": lambda x: x + torch.equal(x, x.abs()),
    "aten.nonzero": lambda x: x[x > 0].sum(),
    "aten._local_scalar_dense": index_changed_through_a_view,
}


def fallback_of(function):
    captured, owner = Captured(step, "the step", ()), Owner(function)
    for scale in (1, -1, 2):
        x = scale * torch.arange(1.0, 7).view(2, 3)
        torch.testing.assert_close(captured(owner, {"x": x}), function(x), rtol=0, atol=0)
    return captured.fallback


@pytest.mark.parametrize("name", TRACED)
def test_graph_gives_the_eager_result(name, graphs):
    assert (fallback_of(TRACED[name]), len(graphs)) == (None, 1)


@pytest.mark.parametrize("reason", REFUSED)
def test_what_no_graph_can_hold_is_named_and_runs_eagerly(reason):
    assert reason in fallback_of(REFUSED[reason])


def test_function_under_torch_compile_is_traced_and_watched_and_compiles_afterwards():
    k, made = 2, []
    compiled = torch.compile(lambda x: x * k, backend=lambda graph, _: made.append(1) or graph)
    captured, run = runner(compiled)
    assert run() == 2
    k = 3
    assert (run(), captured.fallback, made) == (3, None, [])
    assert (compiled(torch.ones(())), made) == (3, [1])


def test_trace_under_autocast_leaves_no_fake_weights_behind():
    with torch.autocast("cpu"):
        assert fallback_of(lambda x: LAYER(x)) is None
