"""PyTorch's, NumPy's and Triton's spellings work on tiles, or name ours."""

import math
import re

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import TORCH, M, N, build, close, run, same

import wave_lang.kernel.lang as tkl
import wave_lang.kernel.wave as tkw
from wave_lang._language import spellings
from wave_lang.errors import KernelError

NAMES = {value: key for key, value in TORCH.items()}
X = torch.tensor([[-30.0, -2.5, -1.0, -0.25, 0.0], [0.5, 1.0, 1.5, 2.5, 90.0]])


def traced(function, x=X, result=torch.float32, target="interpreter"):
    @tkw.wave()
    def kernel(a: tkl.Memory[M, N, NAMES[x.dtype]], out: tkl.Memory[M, N, NAMES[result]]):
        tile = function(tkw.read(a))
        assert tile.dtype == result
        tkw.write(tile, out)

    built = build(kernel, target, {M: len(x), N: x.shape[1]})
    return run(built, x, shape=tuple(x.shape), dtype=result)


def check(function, x=X, target="interpreter", tolerance=1e-6):
    expected = function(x)
    close(traced(function, x, expected.dtype, target), expected, tolerance)


UNARY = """abs ceil cos erf exp exp2 expm1 floor isfinite isinf isnan log log10 log1p log2
logical_not neg reciprocal relu round rsqrt sigmoid sign sin sinh sqrt square tan tanh trunc"""
BINARY = """add atan2 div eq floor_divide fmod ge gt le logical_and logical_or logical_xor lt max
maximum min minimum mul ne pow remainder sub"""
OF_INTEGERS = "bitwise_and bitwise_left_shift bitwise_or bitwise_right_shift bitwise_xor"
CONVERSIONS = "bfloat16 bool byte char clone contiguous double float half int long short"
OTHERS = [
    *(F.elu, F.gelu, F.leaky_relu, F.logsigmoid, F.mish, F.relu, F.silu, F.softplus),
    *(torch.nn.GELU("tanh"), torch.nn.ReLU(), torch.nn.Softplus(2, 3), torch.special.expit),
    lambda x: F.leaky_relu(x, 0.2) + F.elu(x, alpha=3.0) + torch.exp(input=-abs(x)),
    lambda x: torch.where(x > 0, x, 7.0) + x.where(x < 1, -x) + x.masked_fill(x == 1, 9),
    lambda x: torch.clamp(x, -1, 2) + x.clip(max=1) + x.clamp_min(0) + torch.clamp_max(x, 2),
    lambda x: torch.add(x, x, alpha=3) + torch.pow(1.01, x) + x.div(2, rounding_mode="trunc"),
    lambda x: torch.zeros_like(x) + torch.ones_like(x) + torch.full_like(x, 4),
    lambda x: torch.ones_like(x, dtype=torch.int8).bitwise_not(),
    lambda x: (x + 1e-4).to(torch.float16).to(x) + x.int().type_as(x),
    lambda x: x * x.ndim * x.dim() + x.sum() + x.max() + torch.min(x),
]


def test_functions_and_methods_mean_what_they_do_in_pytorch():
    odd = torch.cat([X, torch.tensor([[math.inf, -math.inf, math.nan, -0.0, 1e-9]])])
    for name in UNARY.split():
        check(getattr(torch, name), odd)
    for name in BINARY.split():
        check(lambda x, name=name: getattr(x, name)(1 - x))
    for name in OF_INTEGERS.split():
        check(lambda x, name=name: getattr(torch, name)(x, x + 1), X.int())
    for name in CONVERSIONS.split():
        check(lambda x, name=name: getattr(abs(x), name)())
    for function in OTHERS:
        check(function)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_activations_are_compiled_and_round_once(dtype, target):
    def formula(x):
        return F.gelu(x).float() + F.silu(x).float() + torch.sigmoid(x).float()

    check(formula, (torch.randn(5, 37) * 2).clamp(-2, 9).to(dtype), target)


def test_reductions_take_names():
    def formula(x, n, m):
        counts = (x > 0).sum(n, keepdim=True) + (x.char() * 0 + 100).sum((m, n))
        flags = (x > 1).any(n, keepdim=True).float() + (x < 1).all(n, keepdim=True).float() * 2
        return x.cumsum(n) - x.amax(n, keepdim=True) * x.amin(m) + counts.float() + flags

    same(traced(lambda x: formula(x, N, M)), formula(X, 1, 0))


def test_numpy():
    def formula(x, n):
        clipped = np.clip(np.negative(x), -1, 2) + np.sum(x, axis=n, keepdims=True)
        return np.where(np.float32(1) < x, np.tanh(x), clipped) + np.float32(3) / np.maximum(x, 1)

    close(traced(lambda x: formula(x, N)), torch.from_numpy(formula(X.numpy(), 1)), 1e-6)
    same(traced(lambda x: (np.int64(7) / (abs(x.int()) + 2)).float()), 7 // (X.trunc().abs() + 2))


def test_pythons_own_functions():
    found = traced(lambda x: math.floor(x) + math.ceil(+x) * 3 + round(x) * 9 + math.trunc(x) * 27)
    same(found, X.floor() + X.ceil() * 3 + X.round() * 9 + X.trunc() * 27)
    same(traced(lambda x: sum(divmod(x, 2))), X // 2 + X % 2)
    same(
        traced(lambda x: (N << x.int() % 3).float() + N ** x.sign()),
        (5 << X.int() % 3) + 5 ** X.sign(),
    )


def test_shapes_and_dtypes():
    @tkw.wave()
    def kernel(a: tkl.Memory[M, N, tkl.f16], out: tkl.Memory[M, N, tkl.f32]):
        x = tkw.read(a)
        assert x.shape == a.shape == x.size() == (M, N)
        assert x.dtype == a.dtype == tkl.f16 and x.dtype != torch.float32
        assert not hasattr(x, "xreplace") and not hasattr(tkw, "load")
        tkw.write(x.to(out.dtype) / x.size(-1), out)

    close(run(kernel, X.half(), shape=(2, 5)), X / 5)


REFUSED = [
    (lambda x, a: tkw.where(x > 0, x, 0), "tkw.select("),
    (lambda x, a: tkw.load(a), "tkw.read("),
    (lambda x, a: tkw.dot(x, x), "tkw.mma("),
    (lambda x, a: tkw.sum(x, axis=1), "sum(arg, init, dim, block)"),
    (lambda x, a: tkw.cast(x, torch.float16), "tkl.f16"),
    (lambda x, a: tkw.relu(x), "x.relu("),
    (lambda x, a: tkw.sigmod(x), "did you mean sigmoid?"),
    (lambda x, a: tkw.f32, "tkl.f32"),
    (lambda x, a: tkl.bfloat16, "tkl.bf16"),
    (lambda x, a: math.exp(x), "tkw.exp"),
    (lambda x, a: torch.matmul(x, x), "tkw.mma("),
    (lambda x, a: F.softmax(x, dim=-1), "tkw.max(x, dim=N)"),
    (lambda x, a: torch.cosh(x), "docs/language.md"),
    (lambda x, a: torch.sum(x, -1), "pass dim=N"),
    (lambda x, a: x.cumsum(0), "pass dim=M"),
    (lambda x, a: x.max(N), "x.amax(N)"),
    (lambda x, a: x.mean(N), "tkw.sum(x, dim=N) / N"),
    (lambda x, a: x.T, "matched by name"),
    (lambda x, a: x.exp_(), "x = x.exp("),
    (lambda x, a: F.relu(x, inplace=True), "never changes"),
    (lambda x, a: torch.round(x, decimals=2), "round(x)"),
    (lambda x, a: x.to("cuda"), "tkl.f32"),
    (lambda x, a: torch.div(x.int(), 2), "rounding_mode"),
    (lambda x, a: torch.ones(5) * x, "tkw.read them"),
    (lambda x, a: np.add.reduce(x), "docs/language.md"),
    (lambda x, a: np.asarray(x), "tkw.debug_log"),
    (lambda x, a: len(x), "x.shape"),
    (lambda x, a: range(x.int()), "tkw.iterate"),
    (lambda x, a: torch.exp(a), "tkw.read(a)"),
    (lambda x, a: a.sum(N), "tkw.read(a)"),
    (lambda x, a: a**2, "tkw.read(a)"),
    (lambda x, a: x.int() ** -1, "tkw.cast("),
    (lambda x, a: 10.0 ** x.int(), "tkw.cast("),
    (lambda x, a: x << 1, "tkw.cast("),
    (lambda x, a: tkw.clamp(x), "pass min, max or both"),
    (lambda x, a: tkw.rand(1, x), "tkw.self_index("),
    (lambda x, a: tkw.randn(0.5, x.int()), "an int of up to 64 bits"),
    (lambda x, a: tkw.rand(2**64, x.int()), "an int of up to 64 bits"),
]


@pytest.mark.parametrize(("mistake", "cure"), REFUSED)
def test_a_refusal_names_the_line_and_our_spelling(mistake, cure):
    @tkw.wave()
    def kernel(a: tkl.Memory[M, N, tkl.f32]):
        mistake(tkw.read(a), a)

    with pytest.raises(KernelError) as raised:
        kernel(X)
    assert cure in raised.value.cure
    assert raised.value.location.file == __file__
    assert raised.value.location.line == mistake.__code__.co_firstlineno


def test_the_advice_names_only_what_exists():
    for module, name in re.findall(r"(tk[wl])\.(\w+)", " ".join(spellings.ADVICE.values())):
        assert name in {"tkw": tkw, "tkl": tkl}[module].__all__
