"""Kernels in f64 whose gradients are derived. Each case gives a kernel and its inputs."""

import math

import sympy
import torch
from helpers import B, K, M, N

import wave_lang.kernel.lang as tkl
import wave_lang.kernel.wave as tkw
from wave_lang.kernel.lang import Memory, Register, f64, i32
from wave_lang.kernel.lang.global_symbols import WORKGROUP_0

D, T = tkl.sym.D, tkl.sym.T
Matrix = Memory[M, N, f64]
Grid, Steps = tkw.WorkgroupConstraint, tkw.TilingConstraint
CASES = {}


def case(function):
    CASES[function.__name__] = function
    return function


def randn(*shapes):
    return [torch.randn(shape, dtype=torch.float64) for shape in shapes]


def integers(*values):
    return torch.tensor(values, dtype=torch.int32)


def place(dim):
    return tkw.self_index(dim, i32)


@case
def broadcasts():
    @tkw.wave([Grid(M, 2, 0), Grid(N, 4, 1)])
    def kernel(x: Matrix, row: Memory[N, f64], col: Memory[M, f64], by: f64, out: Matrix):
        tile = tkw.read(x)
        tkw.write(tkw.sigmoid(tile * by + tkw.read(row)) * tkw.read(col) * tile, out)

    return kernel, *randn((5, 7), 7, 5), 0.5


@case
def row_statistics():
    @tkw.wave()
    def kernel(x: Matrix, w: Memory[N, f64], out: Matrix, low: Memory[M, f64]):
        tile = tkw.read(x)
        weights = tkw.exp(tile - tkw.max(tile, dim=N))
        scale = tkw.rsqrt(tkw.sum(tile * tile, dim=N) / N)
        tkw.write(tkw.cumsum(weights, dim=N) * scale * tkw.read(w), out)
        tkw.write(tkw.min(tile, dim=N), low)

    return kernel, *randn((70, 5), 5)


@case
def product_with_an_epilogue():
    @tkw.wave([Grid(M, 4, 0), Grid(N, 4, 1), Grid(B, 1, 2), Steps(K, 4), tkw.WaveConstraint(M, 2)])
    def kernel(
        a: Memory[B, M, K, f64], b: Memory[N, K, f64], c: Memory[N, f64], out: Memory[B, M, N, f64]
    ):
        @tkw.iterate(K, init_args=[Register[M, N, f64](0.0)])
        def total(acc):
            return tkw.mma(tkw.read(a), tkw.tanh(tkw.read(b)), acc)

        tkw.write(tkw.sin(total + tkw.read(c)), out)

    return kernel, *randn((2, 5, 6), (7, 6), 7)


@case
def windowed_attention():
    first = sympy.Max(0, WORKGROUP_0 * 4 - 4)

    @tkw.wave(
        [
            Grid(M, 4, 0),
            Grid(B, 1, 1),
            Steps(K, 4, start=first, iters=sympy.Min(WORKGROUP_0, 1) + 1),
        ]
    )
    def kernel(
        q: Memory[B, M, D, f64],
        k: Memory[B, K, D, f64],
        v: Memory[B, K, N, f64],
        slope: Memory[B, f64],
        out: Memory[B, M, N, f64],
    ):
        queries, start = tkw.read(q), [Register[B, M, f64](x) for x in (-1e30, 0.0)]

        @tkw.iterate(K, init_args=[*start, Register[B, M, N, f64](0.0)])
        def state(top, total, acc):
            gap = place(M) - place(K)
            scores = tkw.mma(queries, tkw.read(k), Register[B, M, K, f64](0.0))
            scores -= tkw.read(slope) * tkw.cast(gap, f64)
            scores = tkw.select((gap >= 0) & (gap < 4), scores, -math.inf)
            new = tkw.max(scores, top, dim=K)
            decay, weights = tkw.exp(top - new), tkw.exp(scores - new)
            return (
                new,
                tkw.sum(weights, total * decay, K),
                tkw.mma(weights, tkw.read(v), acc * decay),
            )

        tkw.write(state[2] / state[1], out)

    return kernel, *randn((2, 10, 3), (2, 10, 3), (2, 10, 2), 2)


def _recurrence(reverse):
    @tkw.wave([Grid(B, 1, 1), Grid(D, 2, 0), Steps(T, 1)])
    def kernel(
        u: Memory[B, T, D, f64],
        a: Memory[N, D, f64],
        c: Memory[B, T, N, f64],
        y: Memory[B, T, D, f64],
    ):
        decay = tkw.sigmoid(tkw.read(a))

        @tkw.iterate(T, init_args=[Register[B, N, D, f64](0.0)], reverse=reverse)
        def state(h):
            h = tkw.tanh(h * decay + tkw.read(u))
            tkw.write(tkw.sum(h * tkw.read(c), dim=N), y)
            return h

    return kernel, *randn((2, 4, 3), (2, 3), (2, 4, 2))


@case
def recurrence():
    return _recurrence(False)


@case
def reverse_recurrence():
    return _recurrence(True)


@case
def carried_along_the_axis():
    @tkw.wave([Steps(N, 4)])
    def kernel(x: Matrix, out: Memory[M, f64]):
        @tkw.iterate(N, init_args=[Register[M, N, f64](1.0)])
        def products(so_far):
            return so_far * tkw.read(x)

        tkw.write(tkw.sum(products, dim=N), out)

    return kernel, *randn((2, 10))


@case
def nested_loops():
    @tkw.wave([Steps(N, 2), Steps(K, 2)])
    def kernel(x: Matrix, y: Memory[N, K, f64], out: Memory[M, f64]):
        @tkw.iterate(N, init_args=[Register[M, f64](0.5)])
        def outer(h):
            @tkw.iterate(K, init_args=[h])
            def inner(g):
                return tkw.cos(g * tkw.sum(tkw.read(x) * tkw.read(y), dim=(N, K)))

            return inner + h

        tkw.write(outer, out)

    return kernel, *randn((2, 5), (5, 3))


@case
def gathers_and_shifts():
    @tkw.wave()
    def kernel(table: Memory[K, N, f64], ids: Memory[M, i32], x: Matrix, out: Matrix):
        rows = tkw.read(table, at={K: tkw.read(ids)}, other=1.0)
        rolled = tkw.read(x, at={N: (place(N) + 2) % N}) * tkw.read(x)
        tkw.write(rows * rolled + tkw.read(x, at={M: place(M) - 1}, other=0.0), out)

    return kernel, *randn((3, 5)), integers(2, 0, 2, -1, 2, 1), *randn((6, 5))


@case
def a_window_in_a_product():
    i, j = map(tkw.IndexMapping.iterator, range(2))
    patches = tkw.IndexMapping(2, inputs={T: i + j}, outputs={M: i, K: j})

    @tkw.wave([Grid(M, 4, 0)])
    def kernel(x: Memory[T, f64], w: Memory[N, K, f64], like: Memory[M, f64], out: Matrix):
        acc = tkw.broadcast(tkw.read(like), [M, N])
        tkw.write(tkw.mma(tkw.read(x, mapping=patches), tkw.read(w), acc), out)

    return kernel, *randn(9, (2, 3), 7)


@case
def a_mapped_tensor_of_another_size():
    i, j = map(tkw.IndexMapping.iterator, range(2))
    every_other = tkw.IndexMapping(2, inputs={M: i, N: 2 * j}, outputs={M: i, N: j})

    @tkw.wave()
    def kernel(x: Matrix, wide: Matrix, out: Matrix):
        tkw.write(tkw.read(x) * tkw.read(wide, mapping=every_other), out)

    return kernel, *randn((2, 3), (2, 6))


@case
def masks_that_hide_nan():
    @tkw.wave()
    def kernel(x: Matrix, w: Memory[N, f64], out: Matrix):
        tile = tkw.read(x)
        safe = tkw.select(tile > 0.0, tkw.log(tile) * tkw.read(w), 0.0)
        tkw.write(safe + tkw.sqrt(-tile) * tkw.read(w) * 0.0, out, mask=tile < 0.0)

        @tkw.conditional(tile > 0.0)
        def positive():
            tkw.write(safe, out)

    return kernel, *randn((3, 5), 5)


@case
def ragged_rows():
    @tkw.wave([Grid(M, 1, 0), Steps(N, 2)])
    def kernel(x: Matrix, lengths: Memory[M, i32], out: Memory[M, f64]):
        tkw.set_symbol(N, tkw.read(lengths))

        @tkw.iterate(N, init_args=[Register[M, f64](1.0)])
        def state(h):
            return tkw.sin(h + tkw.sum(tkw.read(x), dim=N))

        tkw.write(state, out)

    return kernel, *randn((3, 7)), integers(7, 0, 3)


@case
def a_while_loop_and_a_conditional():
    step, count = tkl.sym.STEP, tkl.sym.COUNT

    @tkw.wave([Grid(M, 1, 0)])
    def kernel(x: Matrix, counts: Memory[M, i32], out: Matrix):
        tile = tkw.read(x)
        tkw.set_symbol(count, tkw.read(counts))

        @tkw.iterate(step, start=0, condition=step < count, init_args=[tile])
        def state(h):
            tkw.set_symbol(step, tkw.scalar(step + 1, i32))
            return tkw.cos(h * tile)

        @tkw.conditional(count > 1, else_return=[state])
        def chosen():
            return state * state

        tkw.write(chosen, out)

    return kernel, *randn((3, 4)), integers(3, 0, 1)


@case
def updates_in_a_loop():
    @tkw.wave([Steps(T, 1)])
    def kernel(u: Memory[T, N, f64], state: Memory[N, f64], seen: Memory[T, N, f64]):
        @tkw.iterate(T, init_args=[])
        def steps():
            before = tkw.read(state)
            tkw.write(before * before, seen)
            tkw.write(tkw.sin(before * tkw.read(u)), state)

    return kernel, *randn((3, 5), 5)


@case
def shared_memory():
    @tkw.wave([Grid(M, 1, 0)])
    def kernel(x: Matrix, out: Matrix):
        row = tkw.allocate((N,), (N,), f64)
        tkw.write(tkw.exp(tkw.read(x)), row)
        tkw.write(tkw.read(row, at={N: place(N) // 2}) * tkw.read(row), out)

    return kernel, *randn((2, 5))


@case
def atomics():
    @tkw.wave([Grid(N, 4, 0)])
    def kernel(x: Memory[N, f64], bins: Memory[N, i32], total: Memory[K, f64], top: Memory[K, f64]):
        tile, at = tkw.read(x), {K: tkw.read(bins)}
        tkw.atomic_add(tile * tile, total, at=at)
        tkw.atomic_max(tile * 2.0, top, at=at)

    return kernel, *randn(7), integers(0, 1, 0, 0, 2, 1, 1), *randn(4, 4)


@case
def repeated_writes():
    @tkw.wave([Grid(M, 2, 0), Grid(N, 2, 1)])
    def kernel(x: Memory[M, f64], y: Matrix, twice: Memory[M, f64], out: Matrix):
        tkw.write(tkw.read(x) * 2, twice)
        column = tkw.minimum(place(N), 2)
        tkw.write(tkw.read(x) * tkw.read(y, at={N: column}), out, at={N: column})

    return kernel, *randn(3, (3, 5))


@case
def scans():
    def then(earlier, later):
        return earlier[0] * later[0], earlier[1] * later[0] + later[1]

    @tkw.wave()
    def kernel(a: Matrix, b: Matrix, c: Memory[M, f64], out: Matrix, total: Memory[M, f64]):
        pair, shift = (tkw.read(a), tkw.read(b)), tkw.read(c)
        backwards = tkw.scan(lambda x, y: x + y + shift * x * y, pair[0], N, reverse=True)
        tkw.write(tkw.scan(then, pair, dim=N)[1] + backwards, out)
        tkw.write(tkw.reduce(then, pair, (1.0, shift), dim=N)[1], total)

    return kernel, *randn((2, 11), (2, 11), 2)


@case
def sorts_and_slices():
    @tkw.wave()
    def kernel(x: Matrix, out: Matrix, best: Memory[M, 3, f64]):
        ordered = tkw.sort(tkw.sin(tkw.read(x)), N)[0]
        even, odd = tkw.split(ordered)
        tkw.write(tkw.join(odd * ordered[:, 0], even), out)
        tkw.write(tkw.topk(tkw.read(x), 3, N)[0], best)

    return kernel, *randn((2, 6))


@case
def scaled_and_shared_axes():
    heads = [Grid(M, 1, 0), Grid(B, 1, 0, primary=False), Steps(K, 4)]
    i, j = map(tkw.IndexMapping.iterator, range(2))
    by_group = tkw.IndexMapping(2, inputs={B: i // 2, K: j}, outputs={B: i, K: j})

    @tkw.wave(heads)
    def kernel(
        x: Memory[M, K, f64], y: Memory[B, K, f64], z: Memory[K / 2, f64], out: Memory[M, f64]
    ):
        @tkw.iterate(K, init_args=[Register[M, f64](0.0)])
        def total(acc):
            scale = tkw.sum(tkw.read(z), dim=K / 2)
            return tkw.sum(tkw.read(x) * tkw.read(y, mapping=by_group) * scale, acc, dim=K)

        tkw.write(total, out)

    return kernel, *randn((4, 10), (2, 10), 5)
