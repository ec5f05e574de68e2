"""Random kernels that mix dtypes, conditions and ways to store must agree with the interpreter.

Floats are kept to small multiples of a quarter, so neither fusing nor the order of a sum changes
a result. Set GENERATED_KERNELS to try more of them.
"""

import math
import operator
import os
import random

import pytest
import sympy
import torch
from differential import Problem, as_ptx, failure_of, on_cpu, on_vulkan, simulated
from helpers import K1, TORCH, B, K, M, N, build, same, strays
from sampling import seeds

import wave_lang.kernel.lang as tkl
import wave_lang.kernel.wave as tkw

DTYPES = TORCH | {tkl.f8e4m3fn: torch.float8_e4m3fn, tkl.f8e5m2: torch.float8_e5m2}
NUMBERS = [dtype for dtype in DTYPES if dtype != tkl.bool]
ARITHMETIC = [operator.add, operator.sub, operator.mul, tkw.maximum, tkw.minimum]
DIVISIONS = [operator.truediv, operator.floordiv, operator.mod, tkw.fmod]
OF_INTEGERS = [*DIVISIONS, operator.and_, operator.or_]
COMPARISONS = [operator.lt, operator.le, operator.eq, operator.ne, operator.gt]


def is_float(dtype):
    return DTYPES[dtype].is_floating_point


def tamed(tile, dtype):
    return tkw.maximum(tkw.minimum(tile, 16), -16) if is_float(dtype) else tile


def zero_in_padding(tile, dims, dtype):
    """And nowhere else."""
    tile = tkw.select(tile == 0, 1, tile)
    for dim in ordered(dims):
        tile = tile * tkw.cast(tkw.self_index(dim, tkl.i32) < dim, dtype)
    return tile


def ordered(dims):
    return sorted(dims, key=str)


class Generator:
    """A value is a tile, its dimensions and its dtype."""

    def __init__(self, seed, memories, count, divides_by_zero):
        self.divides_by_zero = divides_by_zero
        self.random, self.memories, self.count = random.Random(seed), memories, count
        self.dims, self.pool = {B, M, N}, []

    def pick(self, dtype=None, within=(B, M, N, K), having=()):
        fitting = [v for v in self.pool if set(having) <= v[1] <= set(within)]
        if not fitting:
            dim = having[0] if having else self.random.choice(ordered(self.dims & {*within}))
            fitting = [(tkw.self_index(dim, tkl.i32) % 13, {dim}, tkl.i32)]
        tile, dims, own = self.random.choice(fitting[-5:])
        return (tile, dims, own) if dtype is None else (tamed(tkw.cast(tile, dtype), dtype), dims)

    def grow(self, most):
        kinds = [self.read, self.read, self.binary, self.binary, self.unary, self.select]
        kinds += [self.convert, self.fold, self.gather, self.formula, self.branch, self.top]
        for _ in range(self.random.randint(1, most)):
            self.pool.append(self.random.choice(kinds)())

    def truth(self, within=(B, M, N, K)):
        a, dims, dtype = self.pick(within=within)
        b, more = self.pick(dtype, within)
        return self.random.choice(COMPARISONS)(a, b), dims | more

    def read(self):
        memory, dims, dtype = self.random.choice([m for m in self.memories if m[1] <= self.dims])
        bounds = {dim: dim - self.random.choice([0, 0, 1, 6]) for dim in ordered(dims)}
        tile = tkw.read(memory, bounds=bounds if self.random.random() < 0.2 else None)
        return (tkw.cast(tile, tkl.i8), dims, tkl.i8) if dtype == tkl.bool else (tile, dims, dtype)

    def gather(self):
        memory, own, dtype = self.random.choice([m for m in self.memories if m[2] != tkl.bool])
        index, dims = self.pick(self.random.choice([tkl.i8, tkl.u8, tkl.i32, tkl.i64]))
        if not dims:
            return self.read()
        tile = {dim: tkw.IndexMapping.iterator(n) for n, dim in enumerate(ordered(dims))}
        value = tkw.IndexMapping.dynamic_val(0)
        place = {d: self.random.choice([value, value % 4, tile.get(d, 0)]) for d in ordered(own)}
        mapping = tkw.IndexMapping(len(tile), place, tile)
        return tkw.read(memory, mapping=mapping, mapping_dynamic_vals=[index]), dims, dtype

    def binary(self):
        a, dims, dtype = self.pick()
        b, more = self.pick(dtype)
        function = self.random.choice(ARITHMETIC + OF_INTEGERS * (not is_float(dtype)))
        if function in DIVISIONS and not self.divides_by_zero:
            b = zero_in_padding(b, more, dtype)
        if function is operator.mul and is_float(dtype):
            b = tkw.roundeven(b)
        return tamed(function(tamed(a, dtype), b), dtype), dims | more, dtype

    def unary(self):
        a, dims, dtype = self.pick()
        own = [tkw.round, tkw.roundeven] if is_float(dtype) else [operator.invert]
        return self.random.choice([operator.neg, tkw.abs, *own])(a), dims, dtype

    def convert(self):
        dtype = self.random.choice(NUMBERS)
        return *self.pick(dtype), dtype

    def select(self):
        (truth, first), (a, dims, dtype) = self.truth(), self.pick()
        b, more = self.pick(dtype)
        return tkw.select(truth, a, b), first | dims | more, dtype

    def formula(self):
        (a, dims), (b, more) = self.pick(tkl.i32), self.pick(tkl.i32)
        n = self.random.choice([2, 3, 8])
        forms = [
            lambda x, y: x // n + y % n,
            lambda x, y: sympy.Max(x, n) - sympy.Min(y, M),
            lambda x, y: (x * n + y) // (2 * n),
            lambda x, y: sympy.Piecewise((x, y < n), (N - y, True)),
        ]
        return tkw.apply_expr([a, b], self.random.choice(forms)), dims | more, tkl.i32

    def fold(self):
        a, dims, dtype = self.pick(having=[N])
        function = self.random.choice([tkw.sum, tkw.max, tkw.min, tkw.cumsum])
        result = tamed(function(tamed(a, dtype), dim=N), dtype)
        return result, dims if function is tkw.cumsum else dims - {N}, dtype

    def top(self):
        a, dims, dtype = self.pick(having=[N])
        values, places = tkw.topk(a, K1, N)
        if self.random.random() < 0.5:
            return tkw.min(values, dim=K1), dims - {N}, dtype
        return tkw.sum(places * tkw.self_index(K1, tkl.i32), dim=K1), dims - {N}, tkl.i32

    def condition(self, within):
        return self.count > 0 if self.random.random() < 0.4 else self.truth(within)[0]

    def branch(self):
        old, dims, dtype = self.pick(having=[M])
        outside = list(self.pool)

        @tkw.conditional(self.condition(dims), else_return=[old])
        def result():
            self.grow(2)
            return tamed(tamed(old, dtype) + self.pick(dtype, dims)[0], dtype)

        self.pool = outside
        return result, dims, dtype

    def store(self, memory, dims, dtype):
        """To a place that no other program has."""
        tile = {dim: tkw.IndexMapping.iterator(n) for n, dim in enumerate(ordered(dims))}
        dim = self.random.choice(ordered(dims))
        place = tile | {
            dim: self.random.choice([dim - 1 - tile[dim], tile[dim] + 2, 2 * tile[dim]])
        }
        mapping = tkw.IndexMapping(len(tile), tile, place) if self.random.random() < 0.3 else None

        def write():
            value = self.truth(dims)[0] if dtype == tkl.bool else self.pick(dtype, dims)[0]
            if not mapping and dtype != tkl.bool and self.random.random() < 0.3:
                value = value + tkw.read(memory)
            tkw.write(tkw.broadcast(value, ordered(dims)), memory, mapping=mapping)

        tkw.conditional(self.condition(dims))(write) if self.random.random() < 0.3 else write()

    def count_in(self, bins):
        (value, _), (index, dims) = self.pick(tkl.i32, [M]), self.pick(tkl.i32, [M, N], [M])
        tile = {dim: tkw.IndexMapping.iterator(n) for n, dim in enumerate(ordered(dims))}
        mapping = tkw.IndexMapping(len(tile), {N: tkw.IndexMapping.dynamic_val(0) % 7}, tile)
        atomic = self.random.choice([tkw.atomic_add, tkw.atomic_min])
        atomic(
            tkw.broadcast(value, list(tile)), bins, mapping=mapping, mapping_dynamic_vals=[index]
        )

    def loop(self, output):
        dtype, outside = self.random.choice(NUMBERS), list(self.pool)
        can_add = not is_float(dtype) or dtype in (tkl.f32, tkl.f64)
        function = self.random.choice([tkw.max, tkw.min] + [tkw.sum] * 2 * can_add)
        dims = self.random.choice([{B, M}, {M}, {M, N}])
        first = tkw.broadcast(self.pick(dtype, dims)[0], ordered(dims))

        @tkw.iterate(K, init_args=[first])
        def result(so_far):
            self.dims.add(K)
            self.grow(6)
            if self.random.random() < 0.5:
                self.store(*output)
            term, _ = self.pick(dtype, {*dims, K}, [K])
            return function(tkw.broadcast(term, ordered({*dims, K})), so_far, dim=K)

        self.dims.remove(K)
        self.pool = [*outside, (tamed(result, dtype), dims, dtype)]


def problem(seed, rng, finite=False, divides_by_zero=True):
    shapes = [(M, K), (N, K), (B, M, N), (N,), (B, M), (B, M, N), (B, M, K)]
    shapes = [tuple(rng.sample(dims, len(dims))) if rng.random() < 0.3 else dims for dims in shapes]
    dtypes = [rng.choice(NUMBERS), *rng.choices(list(DTYPES), k=6), tkl.i32]
    shapes.append((N,))
    t = [tkl.Memory[dims, dtype] for dims, dtype in zip(shapes, dtypes, strict=True)]
    tile, waves = rng.choice([1, 3, 8, 16]), rng.choice([1, 1, 2, 3])
    constraints = [
        tkw.WorkgroupConstraint(M, tile * waves, 0),
        tkw.WaveConstraint(M, tile),
        tkw.WorkgroupConstraint(B, rng.choice([1, 1, 2]), 1),
    ]
    has_loop = rng.random() < 0.6
    constraints += [tkw.TilingConstraint(K, rng.choice([1, 7, 16, 32]))] * has_loop

    @tkw.wave(constraints)
    def mixed(
        a: t[0], b: t[1], c: t[2], d: t[3], e: t[4], out: t[5], steps: t[6], bins: t[7], n: tkl.i32
    ):
        memories = list(zip((a, b, c, d, e, out, steps), map(set, shapes), dtypes, strict=False))
        generator = Generator(seed, memories[:5], n, divides_by_zero)
        generator.grow(5)
        if has_loop:
            generator.loop(memories[6])
        generator.grow(5)
        generator.store(*memories[5])
        if generator.random.random() < 0.3:
            generator.count_in(bins)

    choices = {B: [1, 3], M: [1, 7, 32, 50], N: [1, 5, 16, 37], K: [0, 3, 32, 77], K1: [1, 3]}
    sizes = {dim: rng.choice(options) for dim, options in choices.items()}
    dynamic = [dim for dim in (B, M, K) if rng.random() < 0.6]

    def tensor(dims, dtype):
        x = torch.randint(-40, 40, [sizes[dim] for dim in dims])
        if is_float(dtype):
            odd = rng.choice([0.0, 0.0, math.nan, math.inf, -math.inf])
            x = torch.where((x == 7) & (not finite), odd, x / 4)
        elif dtype != tkl.bool and rng.random() < 0.3:
            limits = torch.iinfo(DTYPES[dtype])
            x = x.masked_fill(x == 7, limits.min).masked_fill(x == 8, limits.max)
        return x > 0 if dtype == tkl.bool else x.to(DTYPES[dtype])

    return Problem(mixed, sizes, dynamic, [*map(tensor, shapes, dtypes), rng.choice([0, 1])])


@strays
@pytest.mark.parametrize("check", [on_cpu, simulated, as_ptx, on_vulkan])
@pytest.mark.parametrize("seed", seeds(int(os.environ.get("GENERATED_KERNELS", 3))))
def test_generated_kernel_of_many_types(seed, check):
    rng = random.Random(seed)
    check(problem(seed, rng, finite=check is on_vulkan), rng)


@strays
@pytest.mark.parametrize("seed", seeds(int(os.environ.get("GENERATED_KERNELS", 20))))
def test_dividing_by_padding_never_raises(seed):
    own = problem(seed, random.Random(seed), divides_by_zero=False)
    assert not failure_of(build(own.kernel, "interpreter", own.sizes, own.dynamic), own.arguments)


def test_a_transposed_write_under_a_condition_on_its_own_value():
    @tkw.wave([tkw.WorkgroupConstraint(M, 32, 0)])
    def turn(
        a: tkl.Memory[M, N, tkl.i32], b: tkl.Memory[M, N, tkl.i32], c: tkl.Memory[N, M, tkl.i32]
    ):
        x = tkw.read(a) * 3
        tkw.write(x, b)
        tkw.conditional(x > 0)(lambda: tkw.write(x, c))

    a = torch.randint(-9, 9, (64, 48), dtype=torch.int32)
    b, c = torch.zeros_like(a), a.new_zeros(48, 64)
    build(turn, "cpu", {M: 64, N: 48})(a, b, c)
    same((b, c), (a * 3, (a * 3).relu().T))
