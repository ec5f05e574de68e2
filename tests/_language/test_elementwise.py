import math
import operator

import pytest
import sympy
import torch
from conftest import sometimes
from helpers import TORCH, M, N, build, close, elementwise, run, same

import wave_lang.kernel.lang as tkl
import wave_lang.kernel.wave as tkw
from wave_lang._codegen.mlir import arithmetic
from wave_lang._ir import dtypes, functions

SPECIAL = [0.0, -0.0, 0.5, -0.5, 1.0, -1.0, 1.5, 2.5, -2.5, 0.49999997, 1e-20, 1e-40, 88.5, 127.9]
SPECIAL += [-200.0, 8388609.0, 1e30, -1e30, math.inf, -math.inf, math.nan]


def apply(function, target, *inputs, result=None):
    names = {value: key for key, value in TORCH.items()}
    result = result or inputs[0].dtype
    kernel = elementwise(function, *(names[x.dtype] for x in inputs), names[result])
    return run(build(kernel, target, dynamic=[N]), *inputs, shape=len(inputs[0]), dtype=result)


def pairs(values, dtype):
    return torch.cartesian_prod(*[torch.tensor(values, dtype=dtype)] * 2).T.contiguous()


UNARY = {
    "abs": torch.abs,
    "cbrt": lambda x: x.abs().pow(1 / 3).copysign(x),
    "ceil": torch.ceil,
    "cos": torch.cos,
    "erf": torch.erf,
    "exp": torch.exp,
    "exp2": torch.exp2,
    "expm1": torch.expm1,
    "floor": torch.floor,
    "log": torch.log,
    "log1p": torch.log1p,
    "log2": torch.log2,
    "log10": torch.log10,
    "reciprocal": torch.reciprocal,
    "round": lambda x: (x.abs() + 0.5).floor().copysign(x),
    "roundeven": torch.round,
    "rsqrt": torch.rsqrt,
    "sigmoid": torch.sigmoid,
    "sin": torch.sin,
    "sinh": torch.sinh,
    "softsign": lambda x: x / (1 + (x / 30).abs()),
    "sqrt": torch.sqrt,
    "tanh": torch.tanh,
    "tanh_approx": torch.tanh,
}


@pytest.mark.parametrize("name", UNARY)
def test_function_is_accurate_over_the_whole_range(name, target):
    sizes = torch.logspace(-30, 7, 4001)
    x = torch.cat([torch.tensor(SPECIAL), sizes, -sizes, torch.linspace(-90, 90, 20001)])
    if name in ("sin", "cos"):
        x = x[(x.abs() < 2**26) | ~x.isfinite()]
    actual, expected = apply(getattr(tkw, name), target, x), UNARY[name](x.double()).float()
    torch.testing.assert_close(actual, expected, rtol=6e-7, atol=2e-38, equal_nan=True)


BINARY = {
    "add": (operator.add, torch.add),
    "sub": (operator.sub, torch.sub),
    "mul": (operator.mul, torch.mul),
    "div": (operator.truediv, torch.div),
    "remf": (tkw.remf, torch.fmod),
    "rem": (operator.mod, torch.remainder),
    "maximum": (tkw.maximum, torch.maximum),
    "minimum": (tkw.minimum, torch.minimum),
    "atan2": (tkw.atan2, torch.atan2),
    "powf": (tkw.powf, torch.pow),
}


@pytest.mark.parametrize("name", BINARY)
def test_binary_function_on_special_values(name, target):
    a, b = torch.cat([pairs(SPECIAL, torch.float32), torch.randn(2, 500) * 5], dim=1)
    ours, reference = BINARY[name]
    expected = reference(a.double(), b.double()).float()
    torch.testing.assert_close(
        apply(ours, target, a, b), expected, rtol=1e-6, atol=1e-37, equal_nan=True
    )


def test_nan_is_only_unequal(target):
    a, b = pairs([1.0, 2.0, math.nan], torch.float32)
    tests = [operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge]

    def flags(x, y):
        return sum(tkw.select(test(x, y), 1 << i, 0) for i, test in enumerate(tests))

    expected = sum(test(a, b).int() << i for i, test in enumerate(tests))
    same(apply(flags, target, a, b, result=torch.int32), expected)


def test_floats_are_not_treated_as_reals(target):
    x = torch.tensor([math.inf, 3.0])
    same(apply(lambda a: a * 0, target, x), torch.tensor([math.nan, 0]))
    same(apply(lambda a: a - a, target, x), torch.tensor([math.nan, 0]))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_narrow_floats_round_after_every_operation(dtype, any_target):
    a, b = torch.cat([pairs(SPECIAL, dtype), torch.randn(2, 5001).to(dtype)], dim=1)

    def formula(x, y):
        return (x * y + x) / y - x * x

    same(apply(formula, any_target, a, b), formula(a, b))


@pytest.mark.parametrize("dtype", [tkl.f16, tkl.bf16])
def test_casts_round_to_nearest_even(dtype, target):
    ties = 1 + torch.arange(4096) / 4096
    x = torch.cat([torch.tensor(SPECIAL), ties, ties * 6e4, ties * 1e-7, ties * 1.7e38])
    same(apply(lambda a: tkw.cast(a, dtype), target, x, result=TORCH[dtype]), x.to(TORCH[dtype]))


@pytest.mark.parametrize(
    ("source", "values", "result", "expected"),
    [
        (tkl.f32, [1.9, -1.9, 1e20, -1e20, math.nan], tkl.i32, [1, -1, 2**31 - 1, -(2**31), 0]),
        (tkl.f16, [300, -300, 5.5], tkl.i8, [127, -128, 5]),
        (tkl.f64, [1e30, -1e30, 2.0**40], tkl.i64, [2**63 - 1, -(2**63), 2**40]),
        (tkl.i32, [257, -1, 128], tkl.i8, [1, -1, -128]),
        (tkl.i8, [-3, 3], tkl.i64, [-3, 3]),
        (tkl.i32, [2, 256, 0, -1], tkl.bool, [True, True, False, True]),
        (tkl.f32, [2.0, 0.5, -0.0, math.nan, 1e-40], tkl.bool, [1, 1, 0, 1, 1]),
        (tkl.f64, [1e-300, 0.0], tkl.bool, [True, False]),
        (tkl.bf16, [0.25, 0.0], tkl.bool, [True, False]),
        (tkl.bool, [True, False], tkl.i32, [1, 0]),
        (tkl.bool, [True, False], tkl.u8, [1, 0]),
        (tkl.u8, [255, 128, 1], tkl.i32, [255, 128, 1]),
        (tkl.u8, [255, 128], tkl.f16, [255, 128]),
        (tkl.u8, [255, 127], tkl.i8, [-1, 127]),
        (tkl.i16, [-1, 257], tkl.u8, [255, 1]),
        (tkl.f32, [200.9, 256, -3, math.nan], tkl.u8, [200, 255, 0, 0]),
        (tkl.bool, [True, False], tkl.bf16, [1, 0]),
        (tkl.i64, [2**40, -7], tkl.f32, [2.0**40, -7]),
        (tkl.f64, [0.1], tkl.f32, [0.1]),
    ],
)
def test_cast(source, values, result, expected, target):
    x = torch.tensor(values, dtype=TORCH[source])
    actual = apply(lambda a: tkw.cast(a, result), target, x, result=TORCH[result])
    same(actual, torch.tensor(expected, dtype=TORCH[result]))


@pytest.mark.parametrize("dtype", [torch.int8, torch.int16, torch.int32, torch.int64])
def test_integers_wrap_and_divide_as_in_pytorch(dtype, target):
    info = torch.iinfo(dtype)
    a, b = pairs([info.min, -7, -2, -1, 0, 1, 2, 7, info.max], dtype)

    def wrapped(values):
        return torch.tensor([(x - info.min) % 2**info.bits + info.min for x in values], dtype=dtype)

    top, bottom = a[b != 0], b[b != 0]
    exact = list(map(sympy.Rational, top.tolist(), bottom.tolist()))
    for divide, remainder, rounding in (
        (operator.truediv, tkw.fmod, int),
        (operator.floordiv, operator.mod, math.floor),
    ):
        quotient = wrapped(int(rounding(x)) for x in exact)
        same(apply(divide, target, top, bottom), quotient)
        same(apply(remainder, target, top, bottom), top - quotient * bottom)

    def formula(x, y, space):
        return space.maximum(x * y + abs(x), -y) ^ space.minimum(x - y, ~x & y | x)

    same(apply(lambda x, y: formula(x, y, tkw), target, a, b), formula(a, b, torch))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_floor_division_of_floats(dtype, target):
    values = [0.0, -0.0, 0.1, -0.1, 1, -1, 2.5, -7, 1e10, math.inf, -math.inf, math.nan]
    a, b = torch.cat([pairs(values, torch.float32), torch.randn(2, 500) * 5], dim=1).to(dtype)
    actual, expected = apply(operator.floordiv, target, a, b), (a.float() // b.float()).to(dtype)
    same(actual, expected)
    same(actual.signbit() | actual.isnan(), expected.signbit() | expected.isnan())


@pytest.mark.parametrize("target", ["cpu", sometimes("sm_80", 2), sometimes("vulkan", 2)])
def test_remainders_of_f64_are_exact(target):
    values = [0.1, -0.1, 1, -7, 2.5, 1e308, -3e-308, 5e-324, 7e-320, 2.0**53 - 1]
    wide = torch.randn(2, 500).double() / 3 * 10 ** (torch.rand(2, 500).double() * 600 - 300)
    a, b = torch.cat([pairs(values, torch.float64), wide, wide[:1] * torch.randn(2, 500)], dim=1)
    for ours, exact in ((tkw.fmod, math.fmod), (operator.mod, operator.mod)):
        assert apply(ours, target, a, b).tolist() == list(map(exact, a.tolist(), b.tolist()))
    a, b = pairs([0.0, 0.1, 1, -7, math.inf, -math.inf, math.nan], torch.float64)
    same(apply(operator.floordiv, target, a, b), a // b)
    same(apply(operator.mod, target, a, b), a % b)


def test_a_predicate_of_apply_expr_is_0_or_1_even_when_inverted(target):
    def formula(a):
        is_large = ~tkw.broadcast(tkw.apply_expr(a, lambda x: x < 2), [N])
        return tkw.select(is_large, 10, 0) + is_large + tkw.cast(a > 0, tkl.i32) * 100

    same(apply(formula, target, torch.arange(4).int()), torch.tensor([0, 100, 111, 111]).int())


@pytest.mark.parametrize("target", ["interpreter", "cpu", "gfx942", "vulkan"])
def test_no_narrowing_of_a_constant_is_dropped(target):
    narrow = [tkl.bf16, tkl.f16, tkl.f8e4m3fn, tkl.f8e5m2]
    cases = [(x, tkl.f32, to) for x in (257.0, 2049.0, 0.1, 1e5, 1e-9) for to in narrow]
    cases += [(2.0**24 + 1, tkl.f64, tkl.f32), (2049.0, tkl.f64, tkl.f16), (2.5, tkl.f32, tkl.i32)]
    cases += [(2**24 + 1, tkl.i32, tkl.f32), (257, tkl.i32, tkl.bf16), (2049, tkl.i32, tkl.f16)]
    cases += [(300, tkl.i32, tkl.i8), (-1, tkl.i32, tkl.u8), (2**40 + 5, tkl.i64, tkl.i32)]

    @tkw.wave()
    def kernel(argument: tkl.f32, out: tkl.Memory[N, tkl.f64]):
        tiles = [tkw.cast(tkl.Register[N, source](x), to) for x, source, to in cases]
        tiles += [
            tkw.cast(argument, tkl.f16),
            tkw.scalar(M, tkl.f16),
            tkw.scalar(N + 2017, tkl.f16),
        ]
        tiles += [tkl.Register[N, tkl.f16](2048.0) + 1.0, tkw.scalar(256.0, tkl.bf16) + 1.0]
        place = tkw.self_index(N, tkl.i32)
        wide = (tkw.select(place == i, tkw.cast(x, tkl.f64), 0.0) for i, x in enumerate(tiles))
        tkw.write(sum(wide), out)

    expected = [
        torch.tensor(x, dtype=TORCH[source]).to(dtypes.to_torch(to)).double().item()
        for x, source, to in cases
    ]
    expected = torch.tensor([*expected, 2048, 2048, 2052, 2048, 256], dtype=torch.float64)
    compiled = build(kernel, target, {M: 2049}, [N])
    same(run(compiled, 2049.0, shape=len(expected), dtype=torch.float64), expected)


def test_bool_tensors(target):
    a, b = pairs([True, False], torch.bool)
    same(apply(lambda x, y: (x & ~y) | (x == y), target, a, b), (a & ~b) | (a == b))


def test_f64_keeps_its_precision(target):
    a, b = torch.rand(2, 37, dtype=torch.float64)
    actual = apply(lambda x, y: tkw.maximum(tkw.sqrt(x), y) / 3 + tkw.roundeven(x), target, a, b)
    close(actual, torch.maximum(a.sqrt(), b) / 3 + a.round(), 1e-15)


def test_every_function_is_lowered_for_every_dtype():
    for function in functions.ALL:
        for dtype in dtypes.FROM_TORCH.values():
            if dtypes.kind(dtype) in function.kinds:
                assert function in arithmetic.rules_for(dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.int32, sometimes(torch.bfloat16, 2)])
def test_clamp(dtype, target):
    a, b = pairs(SPECIAL if dtype.is_floating_point else [-9, -1, 0, 2, 3, 7], dtype)

    def formula(x, y, space):
        both = space.clamp(x, -1, 2) + space.clamp(x, 3, 2) + space.clamp(x, y, -y)
        return space.floor(both) + space.clamp(x, min=0) - space.ceil(space.clamp(x, max=y))

    same(apply(lambda x, y: formula(x, y, tkw), target, a, b), formula(a, b, torch))


def test_clamp_has_pytorchs_gradient_at_its_bounds():
    x = torch.tensor([-1.0, 0.0, 0.5, 1.0, 2.0], requires_grad=True)
    tkw.torch_op(elementwise(lambda a: tkw.clamp(a, 0, 1), tkl.f32, tkl.f32))(x).sum().backward()
    assert x.grad.tolist() == [0, 1, 1, 1, 0]


def test_index_expressions_round_down(target):
    x = torch.arange(-9, 10, dtype=torch.int32)

    def formula(a):
        return 100 * (a // 2) + 10 * (a % 2) + (a // -3) * (a % 5)

    same(apply(lambda a: tkw.apply_expr(a, formula), target, x), formula(x))
    a, b = pairs([-7, -2, 2, 7], torch.int64)
    both = apply(lambda *xs: tkw.apply_expr(xs, lambda p, q: 10 * (p // q) + p % q), target, a, b)
    same(both, 10 * (a // b) + a % b)


def test_constant_index_expressions_round_down(target):
    @tkw.wave()
    def kernel(out: tkl.Memory[N, tkl.i32]):
        tkw.write(tkw.scalar((M - 10) // 2, tkl.i32) * 10 + tkw.scalar((M - 10) % 2, tkl.i32), out)

    assert run(build(kernel, target, {M: 3, N: 1}), shape=1, dtype=torch.int32).item() == -39


def test_self_index_piecewise_and_symbolic_numbers(any_target):
    @tkw.wave()
    def kernel(out: tkl.Memory[M, N, tkl.f32]):
        i, j = tkw.self_index(M, tkl.i64), tkw.self_index(N, tkl.i32)
        band = tkw.apply_expr(
            [j, i], lambda y, x: sympy.Piecewise((y - x, (y >= x) & (y < x + M)), (-1, True))
        )
        tkw.write(1 / sympy.sqrt(N) * tkw.cast(band, tkl.f32) + M / N, out)

    distance = torch.arange(70) - torch.arange(5)[:, None]
    band = torch.where((distance >= 0) & (distance < 5), distance, -1)
    close(run(build(kernel, any_target, dynamic=[M, N]), shape=(5, 70)), band / 70**0.5 + 5 / 70)


def test_scalar_arguments(target):
    @tkw.wave()
    def kernel(
        a: tkl.f32, x: tkl.Memory[N, tkl.f32], n: tkl.i64, on: tkl.bool, out: tkl.Memory[N, tkl.f32]
    ):
        tkw.write(tkw.select(on, a * tkw.read(x), 0.0) + tkw.cast(n, tkl.f32), out)

    compiled, x = build(kernel, target, dynamic=[N]), torch.randn(9)
    close(run(compiled, 1.5, x, -3, True, shape=9), 1.5 * x - 3)
    close(run(compiled, 2, x, 2**40, False, shape=9), torch.full((9,), 2.0**40))


def test_a_chain_of_thousands_of_operations(target):
    def chain(x):
        for _ in range(1500):
            x = 1 - x
        return x

    same(
        apply(chain, target, torch.arange(20, dtype=torch.int32)),
        torch.arange(20, dtype=torch.int32),
    )


@pytest.mark.parametrize("dtype", dtypes.EIGHT_BIT, ids=str)
def test_eight_bit_floats_convert_as_in_pytorch(dtype, target):
    narrow = dtypes.to_torch(dtype)
    every = torch.arange(256, dtype=torch.uint8).view(narrow)
    widen = build(elementwise(lambda a: a, dtype, tkl.f32), target, dynamic=[N])
    same(run(widen, every, shape=256), every.float())

    x = torch.cat(
        [torch.arange(-(2**15), 2**15).short().view(torch.half).float(), torch.tensor(SPECIAL)]
    )
    store = build(elementwise(lambda a: a, tkl.f32, dtype), target, dynamic=[N])
    actual, expected = run(store, x, shape=len(x), dtype=narrow).float(), x.to(narrow).float()
    same(actual, expected)
    same(actual.signbit() | actual.isnan(), expected.signbit() | expected.isnan())
