"""Every function of f64 is right to a few ulps, at every size, and at its special values."""

import functools
import math
import random

import mpmath
import pytest
import torch
from conftest import sometimes
from helpers import Function, K, N, build, compiled, run

import wave_lang.kernel.lang as tkl
import wave_lang.kernel.wave as tkw

ULPS = 4
SPECIAL = [0.0, 5e-324, 3e-310, 2.3e-308, 1e-17, 0.5, 1.0, 1 - 2**-53, 1 + 2**-52, 2.0, 3.0, 27.0]
SPECIAL += [709.7, 710.4, 720.0, 745.0, 1023.9, 1074.0, 2.0**53 + 2, 1.7e308, math.inf, math.nan]
SPECIAL += [-x for x in SPECIAL]
UNARY = {
    **{name: getattr(mpmath, name) for name in ("cos", "erf", "exp", "expm1", "log", "log10")},
    **{name: getattr(mpmath, name) for name in ("log1p", "sigmoid", "sin", "sinh", "tanh")},
    "cbrt": lambda x: mpmath.sign(x) * mpmath.cbrt(abs(x)),
    "ceil": mpmath.ceil,
    "exp2": lambda x: 2**x,
    "log2": lambda x: mpmath.log(x, 2),
}
BINARY = {"atan2": mpmath.atan2, "powf": mpmath.power}
AT_SPECIAL_VALUES = {"cbrt": lambda x: x, "powf": torch.pow}
GPUS = [sometimes(x, 3) for x in ("sm_80", "gfx942", "vulkan")]


@functools.cache
def arguments():
    """Some of every size, and pairs whose power is in range however large its logarithm is."""
    draw = random.Random(0).uniform
    x = [draw(-most, most) for most in (0.5, 1.5, 7, 40, 750) for _ in range(80)]
    x += [draw(-2, 2) * 2 ** draw(-1074, 1022) for _ in range(150)]
    x += [draw(0.7, 1.42) for _ in range(100)] + [1 + 2 ** draw(-50, -2) for _ in range(50)]
    y = [draw(-740, 709) / math.log(a) if a > 0 else round(draw(-9, 9)) for a in x]
    pairs = [*zip(x, y, strict=True), *((a, b) for a in SPECIAL for b in SPECIAL)]
    return torch.tensor(pairs, dtype=torch.float64).T.contiguous()


@functools.cache
def expected(name):
    """PyTorch has the say on zeros, infinities and NaN, and on what is far out of range."""
    operands = arguments()[: 1 + (name in BINARY)]
    rough = (AT_SPECIAL_VALUES.get(name) or getattr(torch, name))(*operands)

    @functools.cache
    def exact(*values):
        return float((UNARY | BINARY)[name](*map(mpmath.mpf, values)))

    is_plain = (operands.isfinite() & (operands != 0)).all(0) & ~rough.isnan()
    is_plain &= (rough.isfinite() & (rough != 0)) | (operands.abs() < 800).all(0)
    with mpmath.workprec(120):
        found = [exact(*values) for values in operands.T[is_plain].tolist()]
    wanted = rough.masked_scatter(is_plain, torch.tensor(found, dtype=torch.float64))
    return torch.where(wanted == 0, wanted.copysign(rough), wanted)  # mpmath has one zero


def check(found, name):
    wanted = expected(name)
    ulp = torch.tensor([math.ulp(x) for x in wanted.tolist()], dtype=torch.float64)
    is_same = (found == wanted) | (found.isnan() & wanted.isnan())
    error = ((found - wanted).abs() / ulp).nan_to_num(math.inf).masked_fill(is_same, 0)
    worst = error.argmax()
    assert error[worst] <= ULPS, f"{name}{arguments()[:, worst].tolist()} is {found[worst].item()}"
    assert ((found.signbit() == wanted.signbit()) | wanted.isnan()).all(), name


@tkw.wave([tkw.WorkgroupConstraint(N, 64, 0)])
def every_function(
    a: tkl.Memory[N, tkl.f64], b: tkl.Memory[N, tkl.f64], out: tkl.Memory[K, N, tkl.f64]
):
    x, y, i = tkw.read(a), tkw.read(b), tkw.IndexMapping.iterator(0)
    for row, name in enumerate(UNARY | BINARY):
        value = getattr(tkw, name)(*(x, y)[: 1 + (name in BINARY)])
        tkw.write(value, out, mapping=tkw.IndexMapping(1, {N: i}, {K: row, N: i}))


def check_kernel(target):
    (x, y), names = arguments(), UNARY | BINARY
    kernel = build(every_function, target, {K: len(names)}, [N])
    rows = run(kernel, x, y, shape=(len(names), len(x)), dtype=torch.float64)
    for name, found in zip(names, rows, strict=True):
        check(found, name)
    return kernel


def test_in_a_kernel(any_target):
    check_kernel(any_target)


@pytest.mark.parametrize("target", GPUS)
def test_on_a_gpu(target):
    assert check_kernel(target).isa


@pytest.mark.sampled(3)
def test_in_an_export():
    """IREE's workers take subnormal numbers as 0, so those are left out."""
    names = ["erf", "exp", "exp2", "log", "log2", "log10", "tanh", "atan2", "powf"]

    def model(x, y):
        return *(getattr(torch, name)(x) for name in names[:-2]), x.atan2(y), x**y

    results = compiled(Function(model), *arguments())(*arguments())
    for name, found in zip(names, results, strict=True):
        sizes = torch.cat([arguments(), expected(name)[None]]).abs()
        is_subnormal = ((sizes > 0) & (sizes < 2.0**-1022)).any(0)
        check(torch.where(is_subnormal, expected(name), found), name)
