"""Random graphs with views and writes in place, and what keeps a program safe."""

import math
import threading
from functools import partial
from random import Random

import pytest
import torch
from torch import nn
from torch.nn import functional as f

import machin
from machin.capture.graphs import NativeGraph
from test.capture.native.compare import (
    LENGTHS,
    NOT_FINITE,
    Holder,
    captured,
    laid_out,
    natively,
    sprinkled,
)


def fitted(y, x):
    """The values of `y`, repeated or cut to the shape of `x`."""
    if y.shape == x.shape:
        return y
    return y.flatten().repeat(-(-x.numel() // y.numel()))[: x.numel()].view(x.shape)


def indices(y, length):
    return y.nan_to_num(0, 1, 2).long() % length


# On small whole numbers these are exact in any order, so the results must be equal.
STEPS = [
    lambda x, y, d: x + fitted(y, x),
    lambda x, y, d: (x * fitted(y, x)).clamp(-9, 9),
    lambda x, y, d: x - x.amax(d, keepdim=True),
    lambda x, y, d: torch.where(x > fitted(y, x), -x, x.abs()),
    lambda x, y, d: x.maximum(y[:1, :1]),
    lambda x, y, d: x.sum(d, keepdim=True).clamp(-9, 9),
    lambda x, y, d: x.argmax(d, keepdim=True).float(),
    lambda x, y, d: (x @ fitted(y, x).T).clamp(-9, 9),
    lambda x, y, d: x.T,
    lambda x, y, d: x[::2] if d else x[:, -2:],
    lambda x, y, d: x.reshape(x.shape[::-1]),
    lambda x, y, d: x.flip(d),
    lambda x, y, d: torch.cat([x, x], d)[:40, :40],
    lambda x, y, d: x.gather(d, indices(fitted(y, x), x.shape[d])),
    lambda x, y, d: x.index_select(d, indices(y[0], x.shape[d])),
    lambda x, y, d: x.add_(fitted(y, x).clone()),
    lambda x, y, d: x.copy_(fitted(y, x).flip(d)),
    lambda x, y, d: x[-1:].neg_(),
    lambda x, y, d: x[:, :1].fill_(d),
    lambda x, y, d: x.sub_(x.amin(d, keepdim=True)).clamp_(-9, 9),
    lambda x, y, d: x.scatter_add_(d, indices(fitted(y, x), x.shape[d]), x.clone()).clamp_(-9, 9),
]


def follow(plan, *tensors):
    pool = list(tensors)
    for step, first, second, dim in plan:
        pool.append(STEPS[step](pool[first], pool[second], dim))
    return tuple(pool[-1::-4])


def start(seed):
    """The last two overlap, as tied weights do."""
    random, generator = Random(seed), torch.Generator().manual_seed(seed)
    shapes = [(random.choice(LENGTHS), random.choice(LENGTHS)) for _ in range(3)]
    values = [torch.randint(-3, 4, shape, generator=generator).float() for shape in shapes]
    share = random.choice((0, 0, 0.01))
    tensors = [laid_out(random, sprinkled(random, v, NOT_FINITE, share)) for v in values]
    return [*tensors, tensors[-1].T[-2:]]


@pytest.mark.parametrize("number", range(8))
def test_random_graph_gives_and_leaves_what_pytorch_does(seed, number):
    random = Random(key := 100 * seed + number)
    plan = [
        (random.randrange(len(STEPS)), -random.randint(1, min(n, 6)), random.randrange(n), n % 2)
        for n in range(4, 44)
    ]
    own, theirs, made = start(key), start(key), captured()
    holder = Holder(partial(follow, plan), own)
    for _ in range(2):  # the second call finds its scratch memory used
        found, expected = made(holder, {}), follow(plan, *theirs)
        assert isinstance(made.latest, NativeGraph), made.fallback
        torch.testing.assert_close((found, own), (expected, theirs), rtol=0, atol=0, equal_nan=True)


SHAPES = [(1, 64, 64), (3, 40, 5), (67, 3, 81), (13, 32, 130), (64, 37, 2), (9, 1, 17)]
SHAPES += [(50, 300, 7), (259, 72, 150), (40, 128, 128)]


def products(a, b, bias):
    lefts, rights = (a, a.T.contiguous().T), (b, b.T.contiguous().T)
    return (*(x @ y for x in lefts for y in rights), f.linear(a, b.T.contiguous(), bias))


@pytest.mark.parametrize("shape", [*SHAPES, None], ids=str)
def test_product_is_right_in_every_layout_and_zero_times_infinity_is_nan(shape, seed):
    random = Random(seed)
    rows, depth, columns = shape or [random.randint(1, 150) for _ in range(3)]
    a = laid_out(random, (torch.randn(rows, depth) - 0.5).relu())  # mostly zero, as after a ReLU
    tensors = [a, laid_out(random, torch.randn(depth, columns)), torch.randn(columns)]
    made, holder = captured(), Holder(products, tensors)
    for special in (0.0, math.inf, math.nan):
        tensors[1][random.randrange(depth), random.randrange(columns)] = special
        a[random.randrange(rows), random.randrange(depth)] = special
        found = made(holder, {})
        terms = a.double()[:, :, None] * tensors[1].double()
        expected = [terms.sum(1)] * 4 + [terms.sum(1) + tensors[2]]
        assert isinstance(made.latest, NativeGraph)
        options = {"atol": 3e-5, "rtol": 1e-5, "check_dtype": False, "equal_nan": True}
        torch.testing.assert_close(list(found), expected, **options)


LOOKUPS = {
    "index": lambda x, i: x[i],
    "index_select": lambda x, i: x.index_select(0, i),
    "embedding": lambda x, i: f.embedding(i, x),
    "gather": lambda x, i: x.gather(0, i[:, None]),
    "scatter": lambda x, i: x.scatter_(0, i[:, None], 1.0),
    "index_put": lambda x, i: x.index_put_((i,), x[0] * 2),
    "index_add": lambda x, i: x.index_add_(0, i, x[:2] * 2),
    "cross entropy": lambda x, i: f.cross_entropy(x.T[:2], i),
    "unused": lambda x, i: (x[i], x + 1)[1],
}


@pytest.mark.parametrize("name", LOOKUPS)
def test_index_out_of_range_is_an_error_that_changes_nothing(name):
    x, made = torch.randn(5, 3), captured()
    holder = Holder(LOOKUPS[name], [x])
    made(holder, {"i": torch.tensor([0, 4])})
    before = x.clone()
    for bad in (5, -6, 2**32, 2**63 - 1, -(2**63)):
        with pytest.raises(IndexError, match=f"index {bad} is out of bounds .* size 5"):
            made(holder, {"i": torch.tensor([1, bad])})
    assert torch.equal(x, before)
    assert isinstance(made.latest, NativeGraph)


def test_assertion_that_fails_raises_its_own_message_and_changes_nothing():
    def step(total, i):
        torch._assert_async((i > 0).all(), "too low")
        torch._assert_async(i.max() - 9, "a nine")
        return total.add_(i.sum())

    total, made = torch.zeros(()), captured()
    holder = Holder(step, [total])
    for values, message in (([1, 0], "too low"), ([1, 9], "a nine")):
        made(holder, {"i": torch.tensor([1, 2])})
        with pytest.raises(RuntimeError, match=f"^{message}$"):
            made(holder, {"i": torch.tensor(values)})
    assert total == 6
    assert isinstance(made.latest, NativeGraph)


def test_threads_share_a_graph_but_no_memory():
    model, made = nn.Sequential(nn.Linear(40, 90), nn.Tanh(), nn.Linear(90, 9)), captured()
    holder, inputs = Holder(model, []), torch.randn(4, 200, 40)
    expected, wrong = [made(holder, {"input": x}) for x in inputs], []

    def work(i):
        results = [made(holder, {"input": inputs[i]}) for _ in range(200)]
        wrong.extend(i for result in results if not torch.equal(result, expected[i]))

    threads = [threading.Thread(target=work, args=(i,)) for i in range(4)]
    for action in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            action(thread)
    assert wrong == []
    assert isinstance(made.latest, NativeGraph)


def test_argument_may_be_the_very_memory_that_the_graph_changes():
    def shift(state, x):
        return state.copy_(state * 2) + x

    state, made = torch.ones(4), captured()
    made(holder := Holder(shift, [state]), {"x": torch.zeros(4)})
    assert made(holder, {"x": state[:]}).tolist() == [8.0] * 4


@pytest.mark.parametrize("move", ["data", "share", "resize"])
def test_graph_follows_a_tensor_whose_memory_is_replaced(move):
    state, made = torch.ones(4), captured()
    made(holder := Holder(lambda x: x.add_(1).sum(), [state]), {})
    if move == "data":
        state.data = state.clone()
    elif move == "share":
        state.share_memory_()
    else:
        state.resize_(2)
    assert made(holder, {}) == 3 * len(state) == state.sum()


DRAWS = {
    "rand": lambda x: torch.rand(3, 5),
    "randn_like": lambda x: torch.randn_like(x.T),
    "unused": lambda x: (torch.randn(40), x + 1)[1],
    "randint": lambda x: torch.randint(3, 9, (7,)),
    "randint_like": lambda x: torch.randint_like(x, 5),
    "randperm": lambda x: torch.randperm(9),
    "dropout": lambda x: f.dropout(x, 0.3),
    "bernoulli": lambda x: torch.bernoulli(x),
    "normal": lambda x: torch.normal(x, x + 1),
    "normal of numbers": lambda x: torch.normal(1.0, 2.0, (3, 7)),
    "normal around": lambda x: torch.normal(x, 0.5),
    "uniform_": lambda x: torch.empty_like(x)[::2].uniform_(-1, 1),
    "categorical": lambda x: torch.distributions.Categorical(logits=x).sample(),
    "gumbel": lambda x: f.gumbel_softmax(x),
}


def test_draws_are_those_of_pytorch_and_leave_its_generator_where_it_would():
    def draw_all(x):
        return {name: draw(x) for name, draw in DRAWS.items()}

    x, runs = torch.rand(6, 7), []
    for run in (draw_all, partial(natively, draw_all)):
        machin.seed(0)
        runs.append(run(x) | {"generator": torch.get_rng_state()})
    torch.testing.assert_close(runs[1], runs[0])


@pytest.mark.parametrize("kind", [nn.RNNCell, nn.GRUCell, nn.LSTMCell, nn.GRU])
def test_recurrent_layers_and_their_gradients(kind):
    layer, x = kind(3, 5), torch.randn(4, 3)

    def unroll(x, *weights):
        def step(*inputs):
            given = dict(zip(dict(layer.named_parameters()), weights, strict=True))
            return torch.func.functional_call(layer, given, inputs)

        state = step(x)
        result = step(x * 2, state[1] if kind is nn.GRU else state)[0]
        gradients = torch.autograd.grad(result.square().sum(), weights)
        return {"result": result.detach()} | {str(i): g for i, g in enumerate(gradients)}

    weights = list(layer.parameters())
    torch.testing.assert_close(natively(unroll, x, *weights), unroll(x, *weights))


BEYOND = {
    "calls aten.convolution": lambda x: f.conv1d(x[None], x[:, :, None]),
    "has a tensor of torch.bfloat16": lambda x: x.bfloat16(),
    "multiplies matrices as large as": lambda x: x.repeat(100, 100) @ x.repeat(100, 100),
    "has an empty tensor": lambda x: x[:0] + 1,
}


@pytest.mark.parametrize("reason", BEYOND)
def test_what_the_back_end_does_not_know_is_left_to_others(reason):
    x, made = torch.randn(3, 3), captured()
    assert torch.equal(made(Holder(BEYOND[reason], [x]), {}), BEYOND[reason](x))
    assert reason in made.fallback
