"""`sin` and `cos` are right for every finite argument."""

import math

import mpmath
import pytest
import torch
from conftest import sometimes
from helpers import Function, N, build, compiled, elementwise, run

import wave_lang.kernel.lang as tkl
import wave_lang.kernel.wave as tkw

# Of their dtypes, these lie nearest to a multiple of pi / 2.
HARDEST = {torch.float32: 16367173 * 2.0**72, torch.float64: 6381956970095103 * 2.0**797}


def arguments(dtype):
    """Some of every exponent, in no order, and some next to zeros of both functions."""
    limits = torch.finfo(dtype)
    exponents = torch.arange(-40, math.frexp(limits.max)[1] - 1).repeat(
        8 if limits.bits < 64 else 2
    )
    spread = (1 + torch.rand(len(exponents), dtype=torch.float64)) * 2 ** exponents.double()
    zeros = (1.7 ** torch.arange(60.0, dtype=torch.float64)).round() * (math.pi / 2)
    special = [0.0, 1e16, limits.max, limits.tiny, math.inf, math.nan, HARDEST[dtype]]
    powers = 2 ** torch.arange(120.0, dtype=torch.float64)
    x = torch.cat([spread, zeros, powers, torch.tensor(special, dtype=torch.float64)]).to(dtype)
    return torch.cat([x, -x])[torch.randperm(2 * len(x))]


def check(found, name, x, tolerance):
    with mpmath.workprec(200):
        exact = [
            float(getattr(mpmath, name)(y)) if math.isfinite(y) else math.nan for y in x.tolist()
        ]
    exact = torch.tensor(exact, dtype=torch.float64)
    torch.testing.assert_close(found.double(), exact, rtol=tolerance, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    "target", ["interpreter", "cpu", *(sometimes(x, 2) for x in ("sm_80", "gfx942", "vulkan"))]
)
@pytest.mark.parametrize("name", ["sin", "cos"])
def test_in_a_kernel(target, name):
    x = arguments(torch.float32)
    kernel = build(elementwise(getattr(tkw, name), tkl.f32, tkl.f32), target, {N: len(x)})
    check(run(kernel, x, shape=len(x)), name, x, 3e-7)


def test_a_result_does_not_depend_on_its_neighbours():
    kernel = build(elementwise(tkw.sin, tkl.f32, tkl.f32), "cpu", {N: 4096})
    x = torch.randn(4096) * 1000
    mixed = torch.where(torch.arange(4096) % 2 == 0, x, 1e30)
    assert torch.equal(run(kernel, x, shape=4096)[::2], run(kernel, mixed, shape=4096)[::2])


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 4e-7), (torch.float64, 1e-15)])
def test_in_an_export(dtype, tolerance):
    x = arguments(dtype)
    model = compiled(Function(lambda x: (x.sin(), x.cos(), x.tan())), x)
    for found, name in zip(model(x), ["sin", "cos", "tan"], strict=True):
        check(found, name, x, tolerance)
    assert torch.equal(model(x)[0].signbit()[x == 0], x.signbit()[x == 0])
