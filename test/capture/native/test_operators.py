"""Every operator of the C back end beside PyTorch, on odd shapes, strides and values."""

import math
from functools import partial
from random import Random

import pytest
import torch
from torch.nn import functional as f

from machin.capture.native import recording
from machin.capture.native.rules import RULES
from test.capture.native.compare import EXTREMES, LENGTHS, NOT_FINITE, laid_out, natively, sprinkled

aten = torch.ops.aten

# Each takes two tensors of one shape, [A, B, C], and valid indices of that shape for dimension 1.
POINTWISE = {
    **{
        name: lambda x, y, i, name=name: getattr(torch, name)(x)
        for name in """neg abs reciprocal rsqrt sigmoid sign sgn relu sqrt exp expm1 log log1p tanh
        erf sin cos atanh floor ceil trunc round isnan isinf logical_not nan_to_num""".split()
    },
    **{
        name: lambda x, y, i, name=name: getattr(torch, name)(x, y)
        for name in """add sub mul div maximum minimum max min eq ne lt le gt ge logical_and
        logical_or logical_xor clamp_min clamp_max""".split()
    },
    **{f"x ** {n}": lambda x, y, i, n=n: x**n for n in (0, 1, 2, 3, 0.5, -0.5, -1, -2, 1.7)},
    "2 ** x": lambda x, y, i: 2**x,
    "1 - x": lambda x, y, i: 1 - x,
    "broadcast": lambda x, y, i: x[:1] + y[:, :1] * y[0, 0, 0],
    "clamp": lambda x, y, i: x.clamp(-0.5, 2),
    "where": lambda x, y, i: torch.where(x > 0, x, y),
    "masked_fill": lambda x, y, i: x.masked_fill(y < 0, -math.inf),
    "mixed types": lambda x, y, i: (x.double() + i + (y > 0)).float(),
}
LAYERS = {
    **{
        name: lambda x, y, i, name=name: getattr(f, name)(x)
        for name in "elu selu leaky_relu gelu silu softplus mish hardtanh logsigmoid".split()
    },
    **{
        name: lambda x, y, i, name=name: getattr(f, name)(x, y, reduction="none")
        for name in "mse_loss smooth_l1_loss huber_loss l1_loss".split()
    },
    "gelu by tanh": lambda x, y, i: f.gelu(x, approximate="tanh"),
    "softmax": lambda x, y, i: x.softmax(1),
    "log_softmax": lambda x, y, i: x.log_softmax(-1),
    "logsumexp": lambda x, y, i: x.logsumexp(1),
    "lerp": lambda x, y, i: x.lerp(y, 0.3),
    "addcmul": lambda x, y, i: x.addcmul(x, y, value=0.5),
    "addcdiv": lambda x, y, i: x.addcdiv(x, y.abs() + 1),
    "cross entropy": lambda x, y, i: f.cross_entropy(x[:, :, 0], i[:, 0, 0]),
    "with logits": lambda x, y, i: f.binary_cross_entropy_with_logits(x, (y > 0).to(x.dtype)),
    "of chances": lambda x, y, i: f.binary_cross_entropy(
        x.nan_to_num(0, 1, -1).sigmoid(), (y > 0).to(x.dtype), reduction="none"
    ),
}
NORMS = {
    "layer norm": lambda x, y, i: f.layer_norm(torch.cat([x, y, x * y], 2), [3 * x.shape[2]]),
    "batch norm": lambda x, y, i: f.batch_norm(
        torch.cat([x, y, x * y]), None, None, y[0, :, 0], x[0, :, 0], training=True
    ),
    "frozen batch norm": lambda x, y, i: f.batch_norm(
        x, y[0, :, 0].detach(), y[0, :, 0].detach().square() + 1, y[-1, :, 0], x[0, :, 0]
    ),
    **{f"norm {p}": lambda x, y, i, p=p: torch.linalg.vector_norm(x, p, 1) for p in (1, 2)},
    "var": lambda x, y, i: torch.cat([x, y]).var(0),
    "std": lambda x, y, i: torch.cat([x, y]).std(),
    "var_mean": lambda x, y, i: torch.add(*torch.var_mean(x, (0, 2), correction=0)),
}
REDUCTIONS = {
    **{
        f"{name} {dim}": lambda x, y, i, name=name, dim=dim: getattr(x, name)(dim)
        for name in ("sum", "mean", "amax", "amin")
        for dim in (0, -1, (0, 2), ())
    },
    **{
        f"{name} {dim}": lambda x, y, i, name=name, dim=dim: getattr(x, name)(dim, keepdim=True)
        for name in ("argmax", "argmin")
        for dim in (0, 1, 2)
    },
    "argmax of all": lambda x, y, i: x.argmax(),
    "max of all": lambda x, y, i: x.max(),
    "max": lambda x, y, i: x.max(1).values,
    "min": lambda x, y, i: x.round().min(2).indices,
    "prod": lambda x, y, i: x.detach().tanh().prod(1),
    "cumsum": lambda x, y, i: x.cumsum(1),
    "any": lambda x, y, i: (x > 1).any(1),
    "all": lambda x, y, i: (x > -1).all(),
    "sort": lambda x, y, i: x.sort(1).values.nan_to_num(7, 8, 9),
    "sort down": lambda x, y, i: x.round().sort(dim=2, descending=True, stable=True).indices,
}
MOVES = {
    "gather": lambda x, y, i: x.gather(1, i),
    "index": lambda x, y, i: x[:, i[0, :, 0] - x.shape[1]],
    "two indices": lambda x, y, i: x[i[0] % len(x), :, i[0] % x.shape[2]],
    "index_select": lambda x, y, i: x.index_select(1, i[0, 0]),
    "embedding": lambda x, y, i: f.embedding(i[0], x[0]),
    "padded embedding": lambda x, y, i: f.embedding(i[0], x[0], padding_idx=0),
    "scatter": lambda x, y, i: x.scatter(1, i[:, :1], y[:, :1]),
    "scatter a number": lambda x, y, i: x.scatter(1, i, 2.0),
    "scatter_add": lambda x, y, i: x.scatter_add(1, i, y),
    "index_add": lambda x, y, i: x.index_add(1, i[0, :, 0], y, alpha=2),
    "index_put": lambda x, y, i: x.transpose(0, 1).index_put((i[0, :1, 0],), y[:, 0]),
    "cat": lambda x, y, i: torch.cat([x, y[:, :1], x], 1),
    "stack": lambda x, y, i: torch.stack([x, y], 2),
    "repeat": lambda x, y, i: x.repeat(2, 1, 3, 1),
    "flip": lambda x, y, i: x.flip(0, 2),
    "slices": lambda x, y, i: x[::2, -1] * y.permute(2, 0, 1).reshape(-1)[0],
    "constants": lambda x, y, i: torch.stack(
        [
            *(torch.zeros(x.shape), torch.ones(x.shape), torch.full(x.shape, 2.5)),
            *(torch.zeros_like(x), torch.ones_like(x), torch.full_like(x, -math.inf)),
            *(x.new_zeros(x.shape), x.new_ones(x.shape), x.new_full(x.shape, 3)),
            *(torch.empty(x.shape).zero_(), torch.empty_like(x).fill_(1)),
            x.new_empty(x.shape).fill_(y[0, 0, 0].detach()),
            torch.empty_strided(x.shape, x.stride()).copy_(i),
            aten.copy(x.detach(), torch.arange(2, 2 + 3 * x.shape[2], 3)),
        ]
    ),
    "assertion": lambda x, y, i: torch._assert_async((i >= 0).all(), "negative") or x + y,
    "mm": lambda x, y, i: x[0] @ y[0].T,
    "addmm": lambda x, y, i: torch.addmm(x[0, :, :1], x[0], y[0].T, beta=2, alpha=-1),
    "bmm": lambda x, y, i: x.mT @ y,
    "baddbmm": lambda x, y, i: torch.baddbmm(y[0, :, 0], x, y.mT),
    "mv": lambda x, y, i: x[0] @ y[0, 0],
    "dot": lambda x, y, i: x[0, 0] @ y[0, 0],
}
WHOLE = {
    "arithmetic": lambda x, y, i: (x * y + x - y.abs()) * -x,
    "floor division": lambda x, y, i: x // 3 + torch.div(x, 7, rounding_mode="trunc"),
    "remainder": lambda x, y, i: x % 5,
    "division": lambda x, y, i: x / y,
    "bits": lambda x, y, i: (x & y) ^ (~x | y),
    "flags": lambda x, y, i: ((x > y) & (x != 0)) | ~(y <= 1),
    "square": lambda x, y, i: x**2 + x.sign() + x.clamp(0, 9).round(),
    "sum": lambda x, y, i: x.sum(1) + (x > 0).sum(1),
    "cumsum": lambda x, y, i: x.cumsum(2),
    "extremes": lambda x, y, i: x.amax(2) - x.argmin(2) + x.maximum(y).amin(),
    "conversions": lambda x, y, i: (x.float() * 0.75).long() + x.bool() + x.to(torch.uint8),
    "sort": lambda x, y, i: x.sort(dim=1, stable=True).indices,
}


def operands(seed, dtype, specials=(), share=0.0):
    random, generator = Random(seed), torch.Generator().manual_seed(seed)
    shape = [random.choice(LENGTHS[:4]), random.choice(LENGTHS), random.choice(LENGTHS)]
    if dtype.is_floating_point:
        values = (2 * torch.randn(shape, generator=generator, dtype=dtype) for _ in range(2))
    else:
        values = (torch.randint(-99, 99, shape, generator=generator).to(dtype) for _ in range(2))
    pair = [sprinkled(random, tensor, specials, share) for tensor in values]
    indices = torch.randint(shape[1], shape, generator=generator)
    return [laid_out(random, tensor) for tensor in (*pair, indices)]


def results(table, x, y, i):
    """Each result, and for leaves that need them the gradients of a weighted sum of it."""
    found = {}
    for name, operator in table.items():
        found[name] = result = operator(x, y, i)
        if result.requires_grad:
            weights = torch.arange(1, result.numel() + 1).view(result.shape) % 3 - 0.5
            grads = torch.autograd.grad(result, [x, y], weights.to(result), allow_unused=True)
            found |= {f"{name}, gradient {n}": g for n, g in enumerate(grads) if g is not None}
    return found


def check(table, tensors, rtol, atol):
    expected = results(table, *tensors)
    found = natively(partial(results, table), *tensors)
    wrong = []
    for name, value in expected.items():
        try:
            torch.testing.assert_close(found[name], value, rtol=rtol, atol=atol, equal_nan=True)
        except AssertionError as error:
            wrong.append(f"{name}: {' '.join(str(error).split())}")
    assert not wrong, "\n".join(wrong)


def with_gradients(seed, dtype):
    x, y, i = operands(seed, dtype)
    return x.requires_grad_(), y.requires_grad_(), i


TABLES = {"pointwise": POINTWISE, "layers": LAYERS, "norms": NORMS}
TABLES |= {"reductions": REDUCTIONS, "moves": MOVES}


@pytest.mark.parametrize("name", TABLES)
def test_values_and_gradients_in_float32(name, seed):
    check(TABLES[name], with_gradients(seed, torch.float32), 2e-4, 2e-4)


@pytest.mark.parametrize("name", ["pointwise", "reductions", "moves"])
def test_values_in_float64(name, seed):
    check(TABLES[name], operands(seed + 100, torch.float64), 1e-12, 1e-12)


def test_extreme_values_give_what_pytorch_gives(seed):
    check(POINTWISE, operands(seed + 200, torch.float32, EXTREMES, 0.7), 2e-6, 1e-37)


@pytest.mark.parametrize("name", ["layers", "norms", "reductions", "moves"])
def test_nan_and_infinity_spread_as_in_pytorch(name, seed):
    check(TABLES[name], operands(seed + 300, torch.float32, NOT_FINITE, 0.04), 2e-4, 2e-4)


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8])
def test_whole_numbers_wrap_and_round_as_in_pytorch(dtype, seed):
    specials = (0, 1, *((torch.iinfo(dtype).min, torch.iinfo(dtype).max)))
    check(WHOLE, operands(seed + 400, dtype, specials, 0.2), 0, 0)


@pytest.mark.parametrize("name", ["exp", "expm1", "tanh", "log", "log1p", "erf", "sigmoid"])
def test_polynomial_is_within_a_few_roundings_over_the_whole_range(name):
    sizes = torch.logspace(-44, 38, 20_001, dtype=torch.float64).float()
    x = torch.cat([sizes, -sizes, torch.linspace(-110, 110, 20_001), torch.linspace(-2, 2, 20_001)])
    function = getattr(torch, name)
    found, expected = natively(function, x), function(x.double()).float()
    torch.testing.assert_close(found, expected, rtol=1e-6, atol=1e-38, equal_nan=True)


def test_every_operator_with_a_rule_is_in_one_of_the_tables():
    from torch.utils._python_dispatch import TorchDispatchMode

    seen = set()

    class Spy(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.add(func.overloadpacket.__name__.rstrip("_"))
            return func(*args, **kwargs or {})

    floats, whole = with_gradients(0, torch.float32), operands(0, torch.int64)
    with Spy():
        for table in TABLES.values():
            results(table, *floats)
        results(WHOLE, *whole)
    assert {op.__name__.rstrip("_") for op in (*RULES, *recording.DECOMPOSED)} - seen == set()
