"""The wide unsigned dtypes, shifts and powers, against Python's integers."""

import itertools
import math
import operator
import random

import pytest
import torch
from conftest import sometimes
from helpers import K1, Function, K, M, N, build, compiled, elementwise, gemm, run, same

import wave_lang.kernel.lang as tkl
import wave_lang.kernel.wave as tkw
from wave_lang._ir.dtypes import integer_like, limits, to_torch
from wave_lang.errors import ArgumentError, CheckError
from wave_lang.kernel.wave.compile import load_kernel

UNSIGNED = [tkl.u16, tkl.u32, tkl.u64]
OTHERS = [tkl.u8, tkl.i8, tkl.i16, tkl.i32, tkl.i64]
COMPILED = ["cpu", "sm_80", "gfx942", "vulkan"]


def cases(dtypes, targets=COMPILED):
    """The interpreter always, and a sample of the rest."""
    return pytest.mark.parametrize(
        ("dtype", "target"),
        [
            pytest.param(dtype, target, marks=[pytest.mark.sampled(16)] * (target != "interpreter"))
            for dtype in dtypes
            for target in ["interpreter", *targets]
        ],
        ids=str,
    )


def wrapped(n, dtype):
    low = limits(dtype)[0]
    return (n - low) % 2 ** dtype.bitwidth() + low


def tensor(values, dtype):
    return torch.tensor(values, dtype=to_torch(dtype))


def random_values(dtype, *shape):
    draw = random.Random(sum(shape)).randint
    return tensor([draw(*limits(dtype)) for _ in range(math.prod(shape))], dtype).view(shape)


def table(functions, dtype, result, target, a, b):
    """A row for each function of the two tensors."""
    operand = tkl.Memory[N, dtype]

    @tkw.wave([tkw.WorkgroupConstraint(N, 64, 0)])
    def kernel(a: operand, b: operand, out: tkl.Memory[K, N, result]):
        i = tkw.IndexMapping.iterator(0)
        for row, function in enumerate(functions):
            value = tkw.cast(function(tkw.read(a), tkw.read(b)), result)
            tkw.write(value, out, mapping=tkw.IndexMapping(1, {N: i}, {K: row, N: i}))

    built = build(kernel, target, {K: len(functions)}, [N])
    assert target in ("interpreter", "cpu") or built.isa
    return run(built, a, b, shape=(len(functions), len(a)), dtype=to_torch(result))


def check(meanings, values, dtype, target):
    """Each pair is our function and what it means for Python's integers."""
    pairs = list(itertools.product(values, values))
    a, b = (tensor(x, dtype) for x in zip(*pairs, strict=True))
    rows = table([ours for ours, _ in meanings], dtype, dtype, target, a, b)
    for row, (_, meaning) in enumerate(meanings):
        assert rows[row].tolist() == [wrapped(meaning(x, y), dtype) for x, y in pairs], row


@cases(UNSIGNED)
def test_arithmetic_and_comparisons(dtype, target):
    high = limits(dtype)[1]
    shared = [operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.mod]
    shared += [operator.floordiv, lambda x, y: x * y + abs(x) - y ^ ~x & -y | high - 5]
    meanings = [(f, f) for f in shared] + [(tkw.maximum, max), (tkw.minimum, min)]
    meanings += [(operator.truediv, operator.floordiv), (tkw.fmod, operator.mod)]
    values = [1, 2, 3, 7, high // 3, high // 2, high // 2 + 1, high // 2 + 2, high - 1, high]
    check(meanings, values, dtype, target)


@cases(UNSIGNED + OTHERS)
def test_shifts_and_powers(dtype, target):
    bits, (low, high) = dtype.bitwidth(), limits(dtype)

    def left(x, n):
        return x << n if 0 <= n < bits else 0

    def right(x, n):
        return x >> (n if 0 <= n < bits else bits)

    def power(x, n):
        return pow(x, abs(n), 2**bits) if n >= 0 or abs(x) == 1 else 0

    meanings = [(operator.lshift, left), (operator.rshift, right), (operator.pow, power)]
    meanings += [
        (lambda x, y: x << 3 ^ y >> 1, lambda x, y: x << 3 ^ y >> 1),
        (lambda x, y: (x << 300) + (y >> -1), lambda x, y: right(y, -1)),
        (lambda x, y: (5 << x) + (100 >> y), lambda x, y: left(5, x) + right(100, y)),
        (lambda x, y: x**0 + x**1 + y**13 + 3**x, lambda x, y: 1 + x + y**13 + power(3, x)),
    ]
    values = [0, 1, 2, 5, bits - 1, bits, bits + 1, 64, -1, -2, -3, low, high, high // 2 + 1]
    check(meanings, [wrapped(x, dtype) for x in values], dtype, target)


@pytest.mark.parametrize("dtype", [tkl.f32, sometimes(tkl.f64, 2), sometimes(tkl.bf16, 2)], ids=str)
def test_powers_of_floats(dtype, target):
    exponents = [0, 1, 2, 3, 8, 9, -1, -2, -3, 0.5, -0.5, 1.5]
    functions = [lambda x, y, n=n: x**n for n in exponents] + [operator.pow, lambda x, y: 2.5**x]
    special = torch.tensor([0.0, -0.0, 1, -1, 3, -2.5, 1e-9, 1e9, math.inf, -math.inf, math.nan])
    a, b = torch.cat([torch.cartesian_prod(special, special).T, torch.randn(2, 99) * 3], 1)
    a, b = a.to(to_torch(dtype)), b.to(to_torch(dtype))
    expected = torch.stack([f(a.double(), b.double()) for f in functions]).to(a.dtype)
    found, eps = table(functions, dtype, dtype, target, a, b), torch.finfo(a.dtype).eps
    torch.testing.assert_close(found, expected, rtol=4 * eps, atol=1e-44, equal_nan=True)
    for n in (2, 3, -1, -2):
        same(found[exponents.index(n)], a**n)


def test_a_power_that_is_a_float_is_exact(target):
    a, b = torch.cartesian_prod(torch.arange(1.0, 12), torch.arange(7.0)).T.contiguous()
    for dtype in (tkl.f32, tkl.f64):
        x, y = a.to(to_torch(dtype)), b.to(to_torch(dtype))
        assert table([operator.pow], dtype, dtype, target, x, y)[0].tolist() == (a**b).tolist()


@cases(UNSIGNED)
def test_casts(dtype, target):
    high = limits(dtype)[1]
    values = [0, 1, 300, high // 2, high // 2 + 1, high // 4 * 3, high]
    x = tensor(values, dtype)

    def through_float(x, y):
        return tkw.cast(x, tkl.f64) * 1.5 - 2.0

    functions = [
        through_float,
        lambda x, y: tkw.cast(through_float(x, y), dtype),
        lambda x, y: tkw.cast(x, tkl.f32),
        lambda x, y: tkw.cast(x, tkl.i16),
        lambda x, y: tkw.cast(tkw.cast(x, tkl.i8), dtype),
        lambda x, y: tkw.bitcast(x, integer_like(dtype)),
    ]
    expected = [
        [n * 1.5 - 2 for n in values],
        [min(max(int(n * 1.5 - 2), 0), high) for n in values],
        x.float().tolist(),
        [wrapped(n, tkl.i16) for n in values],
        [wrapped(wrapped(n, tkl.i8), dtype) for n in values],
        [wrapped(n, integer_like(dtype)) for n in values],
    ]
    found = table(functions, dtype, tkl.f64, target, x, x).tolist()
    assert found == [list(map(float, row)) for row in expected]


@cases(UNSIGNED)
def test_reductions_and_scalars(dtype, target):
    Tensor = tkl.Memory[M, N, dtype]

    @tkw.wave()
    def kernel(x: Tensor, least: dtype, out: Tensor):
        tile = tkw.maximum(tkw.read(x), least)
        folds = [f(tile, dim=N) for f in (tkw.max, tkw.min, tkw.sum, tkw.cumsum)]
        folds.append(tkw.min(tkw.topk(tile, K1, N)[0], dim=K1))
        tkw.write(sum(fold * 3**i for i, fold in enumerate(folds)), out)

    def meaning(row):
        folds = max(row) + 3 * min(row) + 9 * sum(row) + 81 * sorted(row)[-3]
        return [wrapped(folds + 27 * so_far, dtype) for so_far in itertools.accumulate(row)]

    built, x = build(kernel, target, {N: 11, K1: 3}, [M]), random_values(dtype, 5, 11)
    high = limits(dtype)[1]
    for least in (0, high // 2 + 9):
        expected = [meaning([max(n, least) for n in row]) for row in x.tolist()]
        assert run(built, x, least, shape=(5, 11), dtype=x.dtype).tolist() == expected
    for wrong in (-1, high + 1):
        with pytest.raises(ArgumentError, match=f"from 0 to {high}"):
            run(built, x, wrong, shape=(5, 11), dtype=x.dtype)


@cases(UNSIGNED)
def test_mma(dtype, target):
    total = tkl.u32 if dtype == tkl.u16 else dtype
    a, b = random_values(dtype, 9, 50), random_values(dtype, 33, 50)
    kernel = build(gemm(dtype, total), target, {M: 9, N: 33, K: 50})
    products = [[sum(map(operator.mul, x, y)) for y in b.tolist()] for x in a.tolist()]
    found = run(kernel, a, b, shape=(9, 33), dtype=to_torch(total))
    assert found.tolist() == [[wrapped(n, total) for n in row] for row in products]


@cases(UNSIGNED, COMPILED[:-1])
def test_as_indices_and_in_atomics(dtype, target):
    i, place = tkw.IndexMapping.iterator(0), tkw.IndexMapping.dynamic_val(0)
    mapping, Bins = tkw.IndexMapping(1, {K: place}, {N: i}), tkl.Memory[K, dtype]

    @tkw.wave()
    def bins(at: tkl.Memory[N, dtype], x: tkl.Memory[N, dtype], sums: Bins, least: Bins):
        for atomic, memory in ((tkw.atomic_add, sums), (tkw.atomic_min, least)):
            atomic(tkw.read(x), memory, mapping=mapping, mapping_dynamic_vals=[tkw.read(at)])

    x, at = random_values(dtype, 90), tensor([39_997 + n % 3 for n in range(90)], dtype)
    sums, least = tensor([0] * 40_000, dtype), tensor([limits(dtype)[1]] * 40_000, dtype)
    build(bins, target, {K: 40_000}, [N])(at, x, sums, least)
    assert sums[-3:].tolist() == [wrapped(sum(x[n::3].tolist()), dtype) for n in range(3)]
    assert least[-3:].tolist() == [min(x[n::3].tolist()) for n in range(3)]


@pytest.mark.parametrize("dtype", UNSIGNED, ids=str)
def test_dividing_by_zero_raises(dtype):
    x = tensor([3, 0], dtype)
    with pytest.raises(CheckError, match="division by zero"):
        table([operator.floordiv], dtype, dtype, "interpreter", x, x)


@pytest.mark.parametrize("dtype", [sometimes(x, 3) for x in UNSIGNED], ids=str)
def test_every_door(dtype, tmp_path):
    kernel, x = elementwise(lambda a: a >> 1 ^ ~a, dtype, dtype), random_values(dtype, 21)
    build(kernel, dynamic=[N]).save(tmp_path / "kernel")
    operator_ = tkw.torch_op(kernel)
    found = [run(k, x, shape=21, dtype=x.dtype) for k in (kernel, load_kernel(tmp_path / "kernel"))]
    found += [operator_(x), compiled(Function(operator_), x)(x)]
    for result in found:
        assert result.tolist() == [wrapped(n >> 1 ^ ~n, dtype) for n in x.tolist()]
    with pytest.raises(ArgumentError, match=f"declared {dtype}"):
        operator_(x.view(getattr(torch, f"int{dtype.bitwidth()}")))
