"""Exported sums, means, variances and norms are as accurate as PyTorch's."""

import pytest
import torch
import torch.nn.functional as F
from conftest import sometimes
from helpers import Function, close, compiled, same
from torch import nn
from torch.export import Dim

from wave_lang.kernel.wave.nn import functional as wave_functional

ANY = Dim.DYNAMIC
LARGEST = torch.finfo(torch.float32).max
VALUES = [0.1, -1 / 3, 12345.678, 1e-20, 7e24, -3e30, LARGEST, -LARGEST]


def as_accurate(found, function, *args, ulps=4):
    """No further from the result in f64 than PyTorch is, give or take a few roundings."""
    exact, eager = function(*(x.double() for x in args)), function(*args)
    for name in exact:
        ours, theirs = ((x[name].double() - exact[name]).abs().max() for x in (found, eager))
        slack = ulps * torch.finfo(eager[name].dtype).eps * exact[name].abs().max()
        assert found[name].dtype == eager[name].dtype
        assert ours <= theirs + slack, name


def reductions(x):
    flat, small = x.flatten(), x / 64
    return {
        "sum": small.sum(),
        "sum of columns": small.sum((0, 2)),
        "mean": x.mean(),
        "mean of images": x.mean((2, 3), keepdim=True),
        "var": x.var(),
        "std": x.std((0, 2, 3)),
        "norm": small.norm(),
        "loss": F.mse_loss(x, x * 0),
        "softmax": flat.softmax(0),
        "logsumexp": flat.logsumexp(0),
        "pool": F.adaptive_avg_pool2d(x, (1, 1)),
        "cumsum": small.flatten().cumsum(0),
        "dot": torch.dot(flat, small.flatten()),
    }


@pytest.mark.parametrize("is_dynamic", [False, True])
@pytest.mark.parametrize(
    "dtype", [torch.float32, sometimes(torch.float16, 4), sometimes(torch.bfloat16, 4)]
)
def test_long_reductions(dtype, is_dynamic):
    shape = (2, 2, 1500, 300)
    example = torch.rand((2, 2, 5, 7) if is_dynamic else shape).to(dtype)
    model = compiled(
        Function(reductions), example, shapes=({2: ANY, 3: ANY},) if is_dynamic else None
    )
    for x in (torch.full(shape, 0.7).to(dtype), torch.rand(shape).to(dtype)):
        as_accurate(model(x), reductions, x)


def test_a_histogram_counts_past_the_integers_of_f32():
    x = torch.ones(17_000_000)
    assert compiled(Function(lambda x: x.histc(2, 0, 2)), x)(x).tolist() == [0, len(x)]


def test_a_sum_goes_on_past_the_integers_of_f32():
    x = torch.ones(20_000_000)
    same(compiled(Function(lambda x: x.mean()), x)(x), torch.tensor(1.0))


@pytest.mark.parametrize("is_dynamic", [False, True])
def test_deep_products(is_dynamic):
    def products(a, b):
        return {"mm": a[0] @ b[0], "bmm": a @ b, "mv": a[0] @ b[0, :, 0]}

    def factors(depth):
        return torch.full((2, 32, depth), 0.1), torch.ones(2, depth, 33)

    shapes = ({2: ANY}, {1: ANY}) if is_dynamic else None
    model = compiled(Function(products), *factors(50 if is_dynamic else 100_003), shapes=shapes)
    for depth in [1, 2, 1023, 1025, 100_003] if is_dynamic else [100_003]:
        as_accurate(model(*factors(depth)), products, *factors(depth), ulps=100)
        a, b = (torch.randn_like(x) for x in factors(depth))
        close(model(a, b), products(a, b), 1e-2)


def constant_rows(length, dtype=torch.float32):
    limit = torch.finfo(dtype).max
    return torch.tensor(VALUES).clamp(-limit, limit).to(dtype)[:, None].repeat(1, length)


def exported(function, *args):
    return compiled(Function(function), *args)


def with_dynamic_rows(function, x, *rest):
    return compiled(Function(function), x, *rest, shapes=({1: ANY}, *({0: ANY} for _ in rest)))


def by_dynamo(function, *_):
    torch._dynamo.reset()
    return torch.compile(function, backend="wave", dynamic=False)


def by_the_layer(*_):
    return lambda x, weight, bias: wave_functional.layer_norm(x, weight.shape, weight, bias, 1e-12)


def layer_norm(x, weight, bias):
    return F.layer_norm(x, weight.shape, weight, bias, 1e-12)


@pytest.mark.parametrize("door", [exported, with_dynamic_rows, by_dynamo, by_the_layer])
@pytest.mark.parametrize(
    "rows",
    [
        (768, torch.float32),
        *(sometimes((n, torch.float32), 4) for n in (7, 5003, 70_001)),
        *(sometimes((777, dtype), 4) for dtype in (torch.float16, torch.bfloat16)),
    ],
)
def test_layer_norm(door, rows):
    length, dtype = rows
    x, (weight, bias) = constant_rows(length, dtype), torch.randn(2, length).to(dtype)
    weight, bias = weight.clone(), bias.clone()
    norm = door(layer_norm, x, weight, bias)
    found = norm(x, weight, bias)
    if door is by_dynamo and length > 8192:  # which is left to PyTorch
        x, found = x[:4], found[:4]
    same(found, bias.expand_as(x))
    x = torch.randn(8, length) + torch.tensor([0, 1, 10, 100, 1e3, 1e4, -1e4, 0])[:, None]
    x[-1, 0] = 1e4
    x = x.to(dtype)
    found = norm(x, weight, bias)
    as_accurate({"y": found}, lambda *args: {"y": layer_norm(*args)}, x, weight, bias, ulps=16)


def test_layer_norm_within_a_linear_layer():
    model = nn.Sequential(nn.LayerNorm(768, eps=1e-12), nn.Linear(768, 5))
    loaded = compiled(model, torch.zeros(2, 768))
    for x in constant_rows(768).split(2):
        same(loaded(x), model[1].bias.expand(2, 5))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_other_statistics_of_constants(dtype):
    def statistics(x, weight):
        images = x.view(8, 4, 15, 13)
        centred = x - x.mean(-1, keepdim=True)
        return {
            "centred": centred if dtype == torch.float32 else x * 0,
            "layer": F.layer_norm(x, [780], eps=1e-12),
            "group": F.group_norm(images, 2, weight, eps=1e-12),
            "instance": F.instance_norm(images, weight=weight, eps=1e-12),
            "batch": F.batch_norm(images.transpose(0, 1), None, None, training=True, eps=1e-12),
            "var of rows": x / 2 * x.var(-1, keepdim=True),
            "var": images.var((1, 3)),
            "std": x.std(-1),
        }

    x, weight = constant_rows(780, torch.float32).to(dtype), torch.randn(4, dtype=dtype)
    for name, found in compiled(Function(statistics), x, weight)(x, weight).items():
        assert not found.any(), name


def test_statistics_of_a_large_mean_and_a_small_spread():
    def statistics(x, weight):
        return {
            "group": F.group_norm(x.view(8, 4, -1), 2, weight, weight),
            "var of rows": x * x.var(-1, keepdim=True),
            "var": x.var(0),
            "std": x.std(),
        }

    x, weight = 1e4 + torch.randn(8, 1000) / 100, torch.randn(4)
    as_accurate(compiled(Function(statistics), x, weight)(x, weight), statistics, x, weight)


def test_statistics_keep_infinities():
    def statistics(x):
        return (
            x.sum(1),
            x.mean(1),
            x.var(1),
            x * x.mean(1, True),
            x * x.var(1, keepdim=True),
            F.layer_norm(x, [40]),
        )

    x = torch.rand(4, 40)
    x[0, 3], x[1, 3], x[2, 3] = torch.inf, -torch.inf, torch.nan
    close(compiled(Function(statistics), x)(x), statistics(x))
