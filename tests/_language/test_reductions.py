import math

import pytest
import torch
from helpers import TORCH, B, K, M, N, build, close, run, same, softmax

import wave_lang.kernel.lang as tkl
import wave_lang.kernel.wave as tkw
from wave_lang.kernel.lang.global_symbols import WORKGROUP_0

HARDWARE = tkw.HardwareConstraint(threads_per_wave=64)
REFERENCES = {"sum": torch.sum, "max": torch.amax, "min": torch.amin}


def reducer(name, dim, dtype=tkl.f32):
    @tkw.wave()
    def kernel(x: tkl.Memory[M, N, dtype], out: tkl.Memory[M if dim == N else N, dtype]):
        tkw.write(getattr(tkw, name)(tkw.read(x), dim=dim), out)

    return kernel


@pytest.mark.parametrize("name", REFERENCES)
@pytest.mark.parametrize("axis", [0, 1])
def test_reduction_of_a_ragged_tile_with_nan_in_each_position(name, axis, any_target):
    x = torch.rand(140, 69) + 1
    x[::2] *= -1
    x[:69].fill_diagonal_(math.nan)
    x = x.T.contiguous() if axis == 0 else x
    reduced, kept = (M, N) if axis == 0 else (N, M)
    kernel = build(reducer(name, reduced), any_target, {reduced: 69}, [kept])
    close(run(kernel, x, shape=140), REFERENCES[name](x, axis))


@pytest.mark.parametrize("name", REFERENCES)
@pytest.mark.parametrize("dtype", [tkl.i8, tkl.i64, tkl.bf16])
def test_other_dtypes(name, dtype, target):
    x = torch.randint(-100, 0, (5, 45)).to(TORCH[dtype])
    out = run(build(reducer(name, N, dtype), target, {M: 5, N: 45}), x, shape=5, dtype=x.dtype)
    same(out, REFERENCES[name](x, 1).to(x.dtype))


@pytest.mark.parametrize("columns", [1, 3, 17, 64, 1000])
def test_softmax_of_negative_rows(columns, target):
    x = torch.randn(37, columns) - 200
    kernel = build(softmax(), target, {N: columns}, [M])
    close(run(kernel, x, shape=(37, columns)), x.softmax(1), 1e-6)


def test_reducing_the_only_dimension_gives_a_scalar(target):
    @tkw.wave()
    def kernel(x: tkl.Memory[N, tkl.f32], out: tkl.Memory[tkl.f32]):
        tkw.write(tkw.sum(tkw.read(x), 5.0, dim=N), out)

    x = torch.randn(50)
    close(run(build(kernel, target, {N: 50}), x, shape=()), x.sum() + 5)


@pytest.mark.parametrize("accumulate_tiles", [False, True])
def test_variance_in_loops_ignores_padding(accumulate_tiles, any_target):
    def mean(x, function):
        first = tkl.Register[(M, N) if accumulate_tiles else (M,), tkl.f32](0.0)

        @tkw.iterate(N, init_args=[first])
        def total(acc):
            term = function(tkw.read(x))
            return acc + term if accumulate_tiles else tkw.sum(term, acc, dim=N)

        return (tkw.sum(total, dim=N) if accumulate_tiles else total) / N

    @tkw.wave([tkw.WorkgroupConstraint(M, 4, 0), tkw.TilingConstraint(N, 32), HARDWARE])
    def variance(x: tkl.Memory[M, N, tkl.f32], out: tkl.Memory[M, tkl.f32]):
        centre = mean(x, lambda v: v)
        tkw.write(mean(x, lambda v: (v - centre) * (v - centre)), out)

    kernel = build(variance, any_target, dynamic=[M, N])
    for columns in (17, 32, 49, 5000):
        x = torch.randn(7, columns) + 10
        close(run(kernel, x, shape=7), x.var(1, correction=0))


def test_a_maximum_per_tile_keeps_the_declared_tile(target):
    @tkw.wave([tkw.TilingConstraint(N, 10)])
    def kernel(x: tkl.Memory[M, N, tkl.f32], out: tkl.Memory[M, tkl.f32]):
        @tkw.iterate(N, init_args=[tkl.Register[M, tkl.f32](0.0)])
        def total(acc):
            return acc + tkw.max(tkw.read(x), dim=N)

        tkw.write(total, out)

    x = torch.randn(3, 47)
    expected = sum(tile.amax(1) for tile in x.split(10, 1))
    close(run(build(kernel, target, dynamic=[M, N]), x, shape=3), expected)


@pytest.mark.parametrize(("block", "width"), [(False, 8), (True, 32)])
def test_a_reduction_covers_the_wave_or_the_block(block, width, target):
    rows = [tkw.WorkgroupConstraint(M, 4, 1), tkw.WaveConstraint(M, 2)]

    @tkw.wave([tkw.WorkgroupConstraint(N, 32, 0), tkw.WaveConstraint(N, 8), *rows, HARDWARE])
    def kernel(x: tkl.Memory[M, N, tkl.f32], out: tkl.Memory[M, N, tkl.f32]):
        tkw.write(tkw.read(x) - tkw.max(tkw.read(x), dim=N, block=block), out)

    x = torch.randn(5, 70)
    expected = torch.cat([t - t.amax(1, keepdim=True) for t in x.split(width, 1)], 1)
    same(run(build(kernel, target, dynamic=[M, N]), x, shape=(5, 70)), expected)


def test_loops_with_their_own_start_count_and_step(target):
    loop = tkw.TilingConstraint(N, 4, start=2 * WORKGROUP_0, iters=WORKGROUP_0)

    @tkw.wave([tkw.WorkgroupConstraint(M, 1, 0), loop, HARDWARE])
    def kernel(x: tkl.Memory[M, N, tkl.f32], out: tkl.Memory[M, tkl.f32]):
        @tkw.iterate(N, init_args=[tkl.Register[M, tkl.f32](0.0)], step=2)
        def total(acc):
            return tkw.sum(tkw.read(x), acc, dim=N)

        tkw.write(total, out)

    x = torch.randn(7, 25)
    sums = [sum(x[m, 2 * m + 4 * i :][:4].sum().item() for i in range(0, m, 2)) for m in range(7)]
    close(run(build(kernel, target, dynamic=[M, N]), x, shape=7), torch.tensor(sums))


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("steps", [0, 1, 2, 5])
def test_carried_values_that_trade_places(steps, dynamic, target):
    @tkw.wave([tkw.TilingConstraint(N)])
    def kernel(x: tkl.Memory[M, tkl.i32], n: tkl.Memory[N, tkl.i32], out: tkl.Memory[M, tkl.i32]):
        @tkw.iterate(N, init_args=[tkw.read(x), tkl.Register[M, tkl.i32](1), tkw.read(x) * 2])
        def state(a, b, c):
            return c, a, a + b

        tkw.write(state[0] + 100 * state[1] + 10000 * state[2], out)

    x = torch.arange(11, dtype=torch.int32)
    a, b, c = x, 1, 2 * x
    for _ in range(steps):
        a, b, c = c, a, a + b
    compiled = build(kernel, target, {N: steps}, [M, N] if dynamic else [M])
    out = run(compiled, x, torch.zeros(steps, dtype=torch.int32), shape=11, dtype=torch.int32)
    same(out, a + 100 * b + 10000 * c)


def test_nested_loops(target):
    @tkw.wave()
    def kernel(x: tkl.Memory[B, M, N, tkl.f32], out: tkl.Memory[B, tkl.f32]):
        @tkw.iterate(M, init_args=[tkl.Register[B, tkl.f32](-math.inf)])
        def largest(best):
            @tkw.iterate(N, init_args=[tkl.Register[B, M, tkl.f32](0.0)])
            def total(acc):
                return tkw.sum(tkw.read(x), acc, dim=N)

            return tkw.max(total, best, dim=M)

        tkw.write(largest, out)

    x = torch.randn(3, 70, 130) - 1
    close(run(build(kernel, target, dynamic=[B, M, N]), x, shape=3), x.sum(2).amax(1))


@pytest.mark.parametrize("dim", [M, N])
def test_cumsum(dim, any_target):
    @tkw.wave()
    def kernel(x: tkl.Memory[M, N, tkl.f32], out: tkl.Memory[M, N, tkl.f32]):
        tkw.write(tkw.cumsum(tkw.read(x), 5.0, dim=dim), out)

    x = torch.randn(37, 45)
    out = run(build(kernel, any_target, {M: 37, N: 45}), x, shape=(37, 45))
    close(out, x.cumsum((M, N).index(dim)) + 5)


def test_cumsum_stops_at_a_set_extent(target):
    @tkw.wave([tkw.WorkgroupConstraint(M, 1, 0)])
    def kernel(lengths: tkl.Memory[M, tkl.i32], out: tkl.Memory[M, N, tkl.i32]):
        tkw.set_symbol(N, tkw.read(lengths))
        tkw.write(tkw.cumsum(tkl.Register[N, tkl.i32](1), dim=N), out, bounds={})

    lengths = torch.tensor([0, 3, 13], dtype=torch.int32)
    out = run(build(kernel, target, {M: 3, N: 20}), lengths, shape=(3, 20), dtype=torch.int32)
    same(out, torch.minimum(torch.arange(1, 21).int(), lengths[:, None]))


def test_a_carried_value_is_reduced_before_it_is_replaced(any_target):
    @tkw.wave()
    def kernel(x: tkl.Memory[M, N, tkl.f32], out: tkl.Memory[M, tkl.f32]):
        @tkw.iterate(K, init_args=[tkw.read(x), tkl.Register[M, tkl.f32](0.0)])
        def loop(tile, _):
            return tkl.Register[M, N, tkl.f32](9.0), tkw.max(tile, dim=N)

        tkw.write(loop[1], out)

    x = torch.rand(5, 37)
    close(run(build(kernel, any_target, {M: 5, N: 37, K: 1}), x, shape=5), x.amax(1))
