"""Scaled dimensions, `bitcast`, the smallest types, and `topk`."""

import math

import pytest
import torch
from helpers import TORCH, Function, K, M, N, build, compiled, elementwise, gemm_tiling, run, same

import wave_lang.kernel.lang as tkl
import wave_lang.kernel.wave as tkw

i, j = map(tkw.IndexMapping.iterator, range(2))
FP4 = [0, 0.5, 1, 1.5, 2, 3, 4, 6]
BYTES = torch.arange(256).to(torch.uint8)


def test_a_scaled_dimension_follows_waves_and_loops(target):
    tiling = [
        tkw.WorkgroupConstraint(M, 16, 0),
        tkw.WaveConstraint(M, 8),
        tkw.TilingConstraint(N, 12),
    ]

    @tkw.wave(tiling)
    def kernel(x: tkl.Memory[M / 2, N / 3, tkl.i32], out: tkl.Memory[M / 2, tkl.i32]):
        @tkw.iterate(N, init_args=[tkl.Register[M / 2, tkl.i32](0)])
        def total(acc):
            return acc + tkw.max(tkw.read(x) * tkw.self_index(N / 3, tkl.i32), dim=N / 3)

        tkw.write(total + tkw.self_index(M / 2, tkl.i32), out)

    x = -torch.randint(99, (19, 14), dtype=torch.int32)
    out = run(build(kernel, target, {M: 38, N: 42}), x, shape=19, dtype=torch.int32)
    parts = (x * torch.arange(14)).split(4, 1)
    same(out, (sum(part.amax(1) for part in parts) + torch.arange(19)).int())


@pytest.mark.parametrize(
    ("source", "result"),
    [(tkl.f32, tkl.i32), (tkl.i16, tkl.bf16), (tkl.i32, tkl.f16), (tkl.f64, tkl.i8)],
)
@pytest.mark.parametrize("is_carried", [False, True])
def test_bitcast(source, result, is_carried, target):
    ratio = source.bitwidth() // result.bitwidth()

    @tkw.wave([tkw.WorkgroupConstraint(N, 16, 0), tkw.WaveConstraint(N, 8)])
    def kernel(x: tkl.Memory[M, N, source], out: tkl.Memory[M, N * ratio, result]):
        tile = tkw.read(x)
        if is_carried:  # so that it cannot simply be read again
            tile = tkw.iterate(K, init_args=[tile])(lambda same: same)
        tkw.write(tkw.bitcast(tile, result), out)

    x = (100 * torch.randn(3, 37)).to(TORCH[source])
    expected = x.view(TORCH[result])
    same(
        run(
            build(kernel, target, {M: 3, N: 37, K: 1}),
            x,
            shape=expected.shape,
            dtype=expected.dtype,
        ),
        expected,
    )


@pytest.mark.parametrize(
    ("dtype", "values"),
    [(tkl.f4e2m1fn, [*FP4, *(-x for x in FP4)]), (tkl.i4, [*range(8), *range(-8, 0)])],
)
def test_every_half_of_a_byte(dtype, values, any_target):
    @tkw.wave()
    def kernel(x: tkl.Memory[N / 2, tkl.i8], out: tkl.Memory[N, tkl.f32]):
        tkw.write(tkw.cast(tkw.bitcast(tkw.read(x), dtype), tkl.f32), out)

    out = run(build(kernel, any_target, {N: 510}), BYTES[:255], shape=510)
    assert out.tolist() == [values[b >> shift & 15] for b in range(255) for shift in (0, 4)]


def test_packed_bytes_are_exported():
    @tkw.wave()
    def kernel(x: tkl.Memory[N, tkl.i8], out: tkl.Memory[2 * N, tkl.f32]):
        tkw.write(tkw.bitcast(tkw.read(x), tkl.f4e2m1fn), out)

    x = torch.tensor([0x21, 0xF7], dtype=torch.uint8)
    assert compiled(Function(tkw.torch_op(kernel)), x)(x).tolist() == [0.5, 1, 6, -6]


@pytest.mark.parametrize(
    ("dtype", "pairs"),
    [
        (tkl.f4e2m1fn, {0.25: 0, 0.26: 0.5, 0.75: 1, 2.5: 2, -3.5: -4, 5: 4, 99: 6, math.inf: 6}),
        (tkl.f6e2m3fn, {0.0625: 0, 0.1875: 0.25, 1.06: 1, -2.4: -2.5, 7.3: 7.5, 9: 7.5}),
        (tkl.i4, {-3.9: -3, 7.5: 7, 50: 7, -50: -8}),
    ],
)
def test_rounding_to_the_smallest_types(dtype, pairs, target):
    kernel = elementwise(lambda x: tkw.cast(x, dtype), tkl.f32, tkl.f32)
    out = run(build(kernel, target, dynamic=[N]), torch.tensor([*pairs]), shape=len(pairs))
    assert out.tolist() == [*pairs.values()]


def test_four_bits_wrap_and_keep_their_pattern(target):
    def function(x):
        bits = tkw.bitcast(tkw.cast(x, tkl.f4e2m1fn), tkl.i4)
        return tkw.cast(bits + 3, tkl.i32)

    kernel = build(elementwise(function, tkl.f32, tkl.i32), target, {N: 4})
    out = run(kernel, torch.tensor([1, 6, -0.0, -6]), shape=4, dtype=torch.int32)
    assert out.tolist() == [5, -6, -5, 2]


def test_scales_are_powers_of_two(target):
    decode = elementwise(lambda x: tkw.bitcast(x, tkl.f8e8m0fnu), tkl.i8, tkl.f32)
    powers = BYTES.view(torch.float8_e8m0fnu).float()
    same(run(build(decode, target, {N: 256}), BYTES, shape=256), powers)
    x = torch.cat([powers * factor for factor in (1, 1.4, 1.5, -1.6, 0)])
    encode = build(elementwise(lambda x: x, tkl.f32, tkl.f8e8m0fnu), target, {N: len(x)})
    out = run(encode, x, shape=len(x), dtype=torch.float8_e8m0fnu)
    same(out.view(torch.uint8), x.to(out.dtype).view(torch.uint8))


def test_scaled_mma_of_eight_bit_floats(any_target):
    left, right = ([tkl.Memory[dim, K / n, tkl.i8] for n in (1, 32)] for dim in (M, N))

    @tkw.wave(gemm_tiling(16, 16, 64))
    def kernel(
        a: left[0], a_scale: left[1], b: right[0], b_scale: right[1], c: tkl.Memory[M, N, tkl.f32]
    ):
        @tkw.iterate(K, init_args=[tkl.Register[M, N, tkl.f32](0.0)])
        def total(acc):
            x, y = (tkw.bitcast(tkw.read(m), tkl.f8e5m2) for m in (a, b))
            s, t = (tkw.bitcast(tkw.read(m), tkl.f8e8m0fnu) for m in (a_scale, b_scale))
            return tkw.scaled_mma(x, s, y, t, acc)

        tkw.write(total, c)

    values = torch.randint(-4, 5, (2, 21, 160)).to(torch.float8_e5m2)
    scales = torch.randint(125, 130, (2, 21, 5), dtype=torch.uint8)
    a, b = values.float() * 2 ** (scales.float() - 127).repeat_interleave(32, 2)
    inputs = [x for pair in zip(values.view(torch.int8), scales, strict=True) for x in pair]
    same(run(build(kernel, any_target, dynamic=[M, N, K]), *inputs, shape=(21, 21)), a @ b.T)


@pytest.mark.parametrize("is_summed", [False, True])
def test_a_dynamic_value_indexed_along_another_dimension(is_summed, any_target):
    place = {M: tkw.IndexMapping.dynamic_val(0), N: j}
    mapping = tkw.IndexMapping(2, place, {M: i, N: j}, {M: i, K: j // 3})

    @tkw.wave()
    def kernel(
        x: tkl.Memory[M, N, tkl.f32],
        rows: tkl.Memory[M, K, tkl.i32],
        out: tkl.Memory[M, N, tkl.f32],
    ):
        index = tkw.cumsum(tkw.read(rows), dim=K) if is_summed else tkw.read(rows)
        tkw.write(tkw.read(x, mapping=mapping, mapping_dynamic_vals=[index]), out)

    x, rows = torch.randn(30, 70), torch.randint(2, (30, 24), dtype=torch.int32)
    out = run(build(kernel, any_target, {M: 30, N: 70, K: 24}), x, rows, shape=(30, 70))
    index = rows.cumsum(1) if is_summed else rows.long()
    same(out, x.gather(0, index.repeat_interleave(3, 1)[:, :70]))


@pytest.mark.parametrize(
    ("dtype", "length", "k"), [(tkl.f16, 37, 9), (tkl.i32, 300, 2), (tkl.f32, 3, 5)]
)
def test_topk(dtype, length, k, any_target):
    @tkw.wave()
    def kernel(
        x: tkl.Memory[M, N, dtype],
        values: tkl.Memory[M, K, dtype],
        places: tkl.Memory[M, K, tkl.i32],
    ):
        found = tkw.topk(tkw.read(x), K, N)
        tkw.write(found[0], values)
        tkw.write(found[1], places)

    x = -torch.randint(1, 20, (11, length)).to(TORCH[dtype])
    if x.is_floating_point():
        x[0], x[1, 1:3] = -math.inf, math.nan
    values, kernel = x.new_zeros(11, k), build(kernel, any_target, {M: 11, N: length, K: k})
    places = run(kernel, x, values, shape=(11, k), dtype=torch.int32)
    expected = x.sort(descending=True, stable=True)
    same(values[:, :length], expected.values[:, :k])
    same(places[:, :length], expected.indices[:, :k].int())
    assert (places[:, length:] == -1).all() and (values[:, length:] == -math.inf).all()
