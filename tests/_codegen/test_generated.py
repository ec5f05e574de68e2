"""Random kernels and tilings: the CPU target must agree with the interpreter.

The kernels use integers, which wrap in the same way however a sum is ordered, so the two must
agree exactly. Set GENERATED_KERNELS to try more of them.
"""

import operator
import os
import random

import pytest
import torch
from differential import Problem, as_ptx, on_cpu, simulated
from helpers import B, K, M, N, strays
from sampling import seeds

import wave_lang.kernel.lang as tkl
import wave_lang.kernel.wave as tkw

BINARY = [operator.add, operator.sub, operator.mul, operator.xor, tkw.maximum]


class Generator:
    """B and M are shared out, K is iterated, and one tile holds all of N."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.pool = []

    def pick(self, within=(B, M, N, K), having=()):
        fitting = [v for v in self.pool if set(having) <= v[1] <= set(within)]
        return self.random.choice(fitting[-6:]) if fitting else None

    def grow(self, steps, memories, dims):
        choice = self.random.choice
        for _ in range(steps):
            kind = choice(["read", "read", "binary", "binary", "index", "reduce", "mma", "select"])
            if self.pool and self.random.random() < 0.25:
                choice([self.gather, self.gather, self.repeat, self.stage])(memories, dims)
            elif kind == "read" or not self.pool:
                memory, own = choice([m for m in memories if m[1] <= dims])
                self.pool.append((tkw.read(memory), own))
            elif kind == "index":
                dim = choice(sorted(dims, key=str))
                self.pool.append((tkw.self_index(dim, tkl.i32), {dim}))
            elif kind in ("binary", "select"):
                (a, a_dims), (b, b_dims) = self.pick(), self.pick()
                value = choice(BINARY)(a, b) if kind == "binary" else tkw.select(a > b, a, b + 1)
                self.pool.append((value, a_dims | b_dims))
            else:
                self.fold(kind, choice([d for d in (N, K) if d in dims]))

    def gather(self, memories, dims):
        """A read in strides, runs and repeats, some of it outside the tensor."""
        choice, (memory, own) = self.random.choice, self.random.choice(memories)
        tile = self.random.sample(sorted(dims, key=str), 2)
        iterators = [tkw.IndexMapping.iterator(n) for n in range(2)]
        index = self.pick(within=tile)

        def coordinate():
            i, run = choice(iterators), choice([2, 3, 5, 7, 8, 16])
            forms = [i, i + choice([-3, 1]), 2 * i, i // run, i % run, i + i // run * 2, 0]
            forms += [2 * i + i // run, sum(iterators), 5 - i]
            return choice(forms + [tkw.IndexMapping.dynamic_val(0) % 9] * 2 * bool(index))

        place = {dim: coordinate() for dim in sorted(own, key=str)}
        mapping = tkw.IndexMapping(2, place, dict(zip(tile, iterators, strict=True)))
        values = [index[0]] if index else []
        self.pool.append((tkw.read(memory, mapping=mapping, mapping_dynamic_vals=values), {*tile}))

    def repeat(self, memories, dims):
        """A while loop, in which N has another extent."""
        (first, own), step = self.pick(), tkl.sym.STEP
        term = self.pick(within={*own, N}, having=[N])

        @tkw.iterate(step, [first], start=0, condition=step < self.random.choice([0, 3]))
        def result(value):
            tkw.set_symbol(N, tkw.scalar(N - step, tkl.i32))
            tkw.set_symbol(step, tkw.scalar(step + 1, tkl.i32))
            return value * 3 + (tkw.sum(term[0], dim=N) if term else 1)

        self.pool.append((result, own))

    def stage(self, memories, dims):
        """A round trip through an allocation, which shifts values from one wave to another."""
        if value := self.pick(within=[M], having=[M]):
            scratch, i = tkw.allocate([M], [48], tkl.i32), tkw.IndexMapping.iterator(0)
            tkw.write(value[0], scratch)
            shifted = tkw.IndexMapping(1, {M: (i + 1) % 2}, {M: i})
            self.pool.append((tkw.read(scratch, mapping=shifted), {M}))

    def fold(self, kind, dim):
        first, second = self.pick(having=[dim]), self.pick(having=[dim])
        if first and kind == "reduce":
            if self.random.random() < 0.25:
                return self.pool.append((tkw.cumsum(first[0], dim=dim), first[1]))
            reduce = self.random.choice([tkw.sum, tkw.max, tkw.min])
            self.pool.append((reduce(first[0], dim=dim), first[1] - {dim}))
        elif first:
            dims = (first[1] | second[1]) - {dim}
            self.pool.append((tkw.mma(first[0], second[0], self.start(dims)), dims))

    def start(self, dims):
        value = self.pick(within=dims)
        return tkw.broadcast(value[0] if value else tkw.scalar(1, tkl.i32), sorted(dims, key=str))

    def loop(self, memories):
        shapes = [{M, N}, {B, M}, {M}, {B, M, N}, {M, K}]
        slots = self.random.choices(shapes, k=self.random.choice([1, 1, 2, 3]))
        outside = list(self.pool)

        @tkw.iterate(K, init_args=[self.start(dims) for dims in slots])
        def results(*carried):
            if self.random.random() < 0.4:
                self.pool += zip(carried, slots, strict=True)
            self.grow(self.random.randint(2, 7), memories, {B, M, N, K})
            return [self.advance(*pair) for pair in zip(carried, slots, strict=True)]

        results = results if isinstance(results, tuple) else (results,)
        self.pool = outside
        for value, dims in zip(results, slots, strict=True):
            self.pool.append((tkw.sum(value, dim=K) if K in dims else value, dims - {K}))

    def advance(self, old, dims):
        terms = [self.pick(dims | {K}, [K]) for _ in range(2)]
        if K in dims or not terms[0] or self.random.random() < 0.2:
            return old + self.start(dims) if self.random.random() < 0.7 else self.start(dims)
        if self.random.random() < 0.6:
            return tkw.mma(terms[0][0], terms[1][0], old)
        return self.random.choice([tkw.sum, tkw.max])(terms[0][0], old, dim=K)


def generate(seed):
    rng = random.Random(seed)
    shapes = [(M, K), (N, K), (B, M, N), (N,), (B, K, N), (B, M, N), (B, M)]
    shapes = [tuple(rng.sample(dims, len(dims))) if rng.random() < 0.4 else dims for dims in shapes]
    t0, t1, t2, t3, t4, t5, t6 = (tkl.Memory[dims, tkl.i32] for dims in shapes)
    tile = rng.choice([1, 2, 8, 24])
    constraints = [
        tkw.WorkgroupConstraint(M, 2 * tile, 0),
        tkw.WaveConstraint(M, rng.choice([tile, 2 * tile])),
        tkw.WorkgroupConstraint(B, rng.choice([1, 1, 3]), 1),
        tkw.TilingConstraint(K, rng.choice([1, 5, 16, 32])),
    ]

    @tkw.wave(constraints)
    def generated(a: t0, b: t1, c: t2, d: t3, e: t4, out: t5, other: t6):
        memories = [(x, set(dims)) for x, dims in zip((a, b, c, d, e), shapes, strict=False)]
        generator = Generator(seed)
        for _ in range(generator.random.choice([1, 1, 2])):
            generator.grow(generator.random.randint(0, 3), memories, {B, M, N})
            generator.loop(memories)
        last = generator.pool[-1][0]
        generator.grow(generator.random.randint(0, 4), memories, {B, M, N})
        tkw.write(last + generator.pool[-1][0], out)
        tkw.write(generator.start({B, M}), other)

    return generated, shapes


def problem(seed, rng):
    kernel, shapes = generate(seed)
    choices = {B: [1, 4], M: [1, 7, 32, 70], N: [1, 5, 16, 37], K: [0, 3, 32, 77, 300]}
    sizes = {dim: rng.choice(options) for dim, options in choices.items()}
    dynamic = [dim for dim in (B, M, K) if rng.random() < 0.6]
    inputs = [torch.randint(-9, 9, [sizes[d] for d in dims], dtype=torch.int32) for dims in shapes]
    return Problem(kernel, sizes, dynamic, inputs)


@strays
@pytest.mark.parametrize("seed", seeds(int(os.environ.get("GENERATED_KERNELS", 60))))
@pytest.mark.sampled(3)
def test_generated_kernel(seed):
    rng = random.Random(seed)
    on_cpu(problem(seed, rng), rng)


@strays
@pytest.mark.parametrize("check", [simulated, as_ptx])
@pytest.mark.parametrize("seed", seeds(int(os.environ.get("GENERATED_KERNELS", 9))))
def test_generated_kernel_on_a_simulated_gpu(seed, check):
    rng = random.Random(seed)
    check(problem(seed, rng), rng)
