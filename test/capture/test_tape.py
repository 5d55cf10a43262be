"""However a step reaches its operators, its graph computes what eager code does, or is refused."""

import copy
import warnings
from functools import cached_property

import numpy as np
import pytest
import torch
from torch import nn
from torch.distributions import Normal
from torch.nn import functional
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint

from machin.capture.captured import Captured
from test.capture.test_python import Owner, runner, step

pytestmark = pytest.mark.usefixtures("graphs")

LAYER, TABLE = nn.Linear(3, 3), nn.Embedding(5, 3, sparse=True)
PAIR, GENERATOR = TwoTensor(torch.ones(3), torch.zeros(3)), torch.Generator()
with warnings.catch_warnings(action="ignore"):  # that this layout is new
    ROWS = torch.eye(2).to_sparse_csr()
COUNT, COORDINATES = torch.tensor(1), torch.eye(2).to_sparse()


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


def index_changed_in_a_list(x):
    index = torch.tensor(0)
    torch._foreach_add_([index], [(x.sum() > 0).long()])
    return x[index]


@torch.inference_mode()
def dropout_that_is_off(x):
    functional.dropout(x := x + 1, training=False).mul_(2)  # it returns its input, and no copy
    return x


def scratch_array(x):
    array = np.zeros(3, np.float32)
    for index in range(3):
        array[index] = 1
        x = x + torch.from_numpy(array)
    return x


def forked_draw(x):
    with torch.random.fork_rng(devices=[]):
        return x + torch.rand(3)


def seeded_draw(x):
    torch.manual_seed(0)
    return x + torch.rand(3)


def checkpointed(function):
    def both(x):
        return function(LAYER(x)).tanh()

    return lambda x: gradient(checkpoint(both, x, use_reentrant=False))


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
    "a draw before a checkpoint": lambda x: checkpointed(torch.sin)(functional.dropout(x)),
    "a draw after a checkpoint": lambda x: functional.dropout(checkpointed(torch.sin)(x)),
    "an alias in inference mode": dropout_that_is_off,
    "an array": lambda x: x * torch.from_numpy(np.arange(3.0)) + torch.tensor(np.ones(3)).add_(1),
    "a tensor as an index": lambda x: x[COUNT.view(1), [0]],
    "vmap": torch.vmap(LAYER),
    "func.grad": torch.func.grad(lambda x: LAYER(x).square().sum()),
}
REFUSED = [
    ("passes a Generator", lambda x: x + 0 * torch.rand(3, generator=GENERATOR)),
    ("operator cond", lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))),
    ("aten.equal", lambda x: x + torch.equal(x, x.abs())),
    ("aten.nonzero", lambda x: x[x > 0].sum()),
    ("aten._local_scalar_dense", index_changed_through_a_view),
    ("aten._local_scalar_dense", index_changed_in_a_list),
    ("a sparse or nested tensor", lambda x: ROWS @ x),
    ("a sparse or nested tensor", lambda x: torch.sparse.mm(COORDINATES, x)),
    ("state of PyTorch's random generator", checkpointed(functional.dropout)),
    ("state of PyTorch's random generator", forked_draw),
    ("state of PyTorch's random generator", seeded_draw),
    ("value out, for tensor", lambda x: x * torch.tensor([COUNT, 1, 1])),
    ("value out, for tensor", lambda x: x * torch.tensor(data=[(COUNT,)])),
    ("value out, for as_tensor", lambda x: x * torch.as_tensor([COUNT])),
    ("value out, for new_tensor", lambda x: x * x.new_tensor([COUNT])),
    ("value out, for __getitem__", lambda x: x[[COUNT, 0], :]),
    ("value out, for tensor_split", lambda x: x.tensor_split(COUNT)[0]),
    ("__float__", lambda x: x * torch.FloatTensor([COUNT])),
    ("after making a tensor from it", scratch_array),
    ("through a tensor", lambda x: torch.from_numpy(np.zeros(4, np.float32))[1:].add_(x[0])),
    ("without an operator", lambda x: copy.copy(x) + 1),
]


def fallback_of(function):
    captured, owner = Captured(step, "the step", ()), Owner(function)
    for seed, scale in enumerate((1, -1, 2)):
        x = scale * torch.arange(1.0, 7).view(2, 3)
        torch.manual_seed(seed)
        expected = function(x), torch.get_rng_state()
        torch.manual_seed(seed)
        found = captured(owner, {"x": x}), torch.get_rng_state()
        torch.testing.assert_close(found, expected, rtol=0, atol=0)
    return captured.fallback


@pytest.mark.parametrize("name", TRACED)
def test_graph_gives_the_eager_result(name, graphs):
    assert (fallback_of(TRACED[name]), len(graphs)) == (None, 1)


@pytest.mark.parametrize(("reason", "function"), REFUSED, ids=[reason for reason, _ in REFUSED])
def test_what_no_graph_can_hold_is_named_and_runs_eagerly(reason, function):
    assert reason in fallback_of(function)


@pytest.mark.parametrize("sparse", [ROWS, COORDINATES], ids=["CSR", "COO"])
def test_sparse_argument_runs_eagerly_also_after_a_dense_one(sparse):
    captured, owner = Captured(step, "the step", ()), Owner(lambda x: x @ torch.ones(2, 1))
    assert [captured(owner, {"x": x}).sum() for x in (torch.eye(2), sparse)] == [2, 2]
    assert "sparse" in captured.fallback


def test_float_that_changes_is_followed_into_a_list():
    captured, owner = Captured(step, "the step", ["beta"]), Owner(None)
    owner.function = lambda x: x * torch.tensor([owner.beta, 1.0])[0]
    for owner.beta in (1.0, 0.5, 0.25):
        assert captured(owner, {"x": torch.ones(())}) == owner.beta


@pytest.mark.parametrize(
    ("make", "read", "is_compiled"),
    [
        (lambda: torch.ones(3), lambda mask: mask, False),
        (lambda: {"prior": Normal(torch.ones(3), 1)}, lambda parts: parts["prior"].mean, False),
        (lambda: 3, torch.ones, True),
    ],
    ids=["tensor", "distribution", "number"],
)
def test_cached_property_never_keeps_a_fake_tensor(make, read, is_compiled):
    class Masked(nn.Module):
        cached = cached_property(lambda self: make())

        def forward(self, x):
            return x * read(self.cached)

    captured, model = Captured(step, "the step", ()), Masked()
    assert captured(Owner(model), {"x": torch.ones(3)}).tolist() == [1, 1, 1]
    assert (type(read(model.cached)), captured.is_compiled) == (torch.Tensor, is_compiled)


def test_graph_is_not_cast_again_by_the_autocast_around_it_and_follows_its_dtype():
    def partly(x):
        with torch.autocast("cpu", enabled=False):
            exact = LAYER(x)
        return exact, LAYER(x)

    captured, owner, x = Captured(step, "the step", ()), Owner(partly), torch.rand(2, 3)
    for dtype in (torch.bfloat16, torch.float16):
        with torch.autocast("cpu", dtype):
            torch.testing.assert_close(captured(owner, {"x": x}), partly(x), rtol=0, atol=0)
    assert captured.fallback is None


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
