import re

import pytest
import torch
import torch.nn.functional as F
from helpers import (
    K1,
    K2,
    TORCH,
    B,
    K,
    M,
    N,
    attention,
    between_unmapped_pages,
    build,
    close,
    gemm,
    gemm_tiling,
    product,
    run,
    same,
)

import wave_lang.kernel.lang as tkl
import wave_lang.kernel.wave as tkw
from wave_lang._runtime import host
from wave_lang.kernel.wave.scheduling.schedule import SchedulingType

SHAPES = [(1, 1, 1), (2, 17, 5), (0, 5, 5), (17, 33, 0), (5, 0, 3), (67, 130, 300), (9, 530, 600)]


def test_dynamic_gemm(any_target):
    kernel = build(gemm(), any_target, dynamic=[M, N, K])
    for m, n, k in [*SHAPES, *SHAPES[::-1], (1100, 20, 40), *((m, 24, 9) for m in range(1, 16))]:
        a, b = torch.randn(m, k), torch.randn(n, k)
        close(run(kernel, a, b, shape=(m, n)), a @ b.T)


@pytest.mark.parametrize(
    "shape", [(64, 64, 64), (1, 100, 384), (100, 1, 17), (3, 5, 0), (70, 90, 777)]
)
def test_static_gemm(shape, target):
    m, n, k = shape
    a, b = torch.randn(m, k), torch.randn(n, k)
    kernel = build(gemm(constraints=gemm_tiling(k=256)), target, {M: m, N: n, K: k})
    close(run(kernel, a, b, shape=(m, n)), a @ b.T)


@pytest.mark.parametrize("count", [1, 2, 3, 7])
def test_blocks_are_shared_among_any_number_of_threads(count, threads):
    threads(count)
    kernel = gemm()
    for m, n, k in [(300, 40, 64), (20, 700, 64), (129, 129, 129)]:
        a, b = torch.randn(m, k), torch.randn(n, k)
        close(run(kernel, a, b, shape=(m, n)), a @ b.T)


@pytest.mark.parametrize("dtype", [tkl.f16, tkl.bf16])
def test_narrow_inputs(dtype, any_target):
    a, b = (torch.randn(n, 300).to(TORCH[dtype]) for n in (37, 83))
    kernel = build(gemm(dtype), any_target, dynamic=[M, N, K])
    close(run(kernel, a, b, shape=(37, 83)), a.float() @ b.float().T)


@pytest.mark.parametrize(("dtype", "total"), [(tkl.i8, tkl.i32), (tkl.f64, tkl.f64)])
def test_exact_types(dtype, total, target):
    a, b = (torch.randint(-128, 128, (n, 300)) for n in (13, 41))
    kernel = build(gemm(dtype, total), target, dynamic=[M, N, K])
    out = run(kernel, a.to(TORCH[dtype]), b.to(TORCH[dtype]), shape=(13, 41), dtype=TORCH[total])
    same(out, (a @ b.T).to(TORCH[total]))


def test_bias_activation_and_a_narrow_result(any_target):
    @tkw.wave(gemm_tiling())
    def kernel(
        a: tkl.Memory[M, K, tkl.f32],
        b: tkl.Memory[N, K, tkl.f32],
        bias: tkl.Memory[N, tkl.f32],
        c: tkl.Memory[M, N, tkl.f16],
    ):
        y = product(a, b) + tkw.broadcast(tkw.read(bias), [M, N])
        tkw.write(tkw.maximum(y, tkl.Register[M, N, tkl.f32](0.0)), c)

    a, b, bias = torch.randn(20, 520), torch.randn(75, 520), torch.randn(75)
    out = run(
        build(kernel, any_target, dynamic=[M, N, K]), a, b, bias, shape=(20, 75), dtype=torch.half
    )
    close(out, F.linear(a, b, bias).relu().half(), 2e-3)


def test_operands_in_any_order_with_a_batch(target):
    @tkw.wave()
    def kernel(
        a: tkl.Memory[K, B, M, tkl.f32],
        b: tkl.Memory[B, K, N, tkl.f32],
        c: tkl.Memory[N, M, B, tkl.f32],
    ):
        @tkw.iterate(K, init_args=[tkl.Register[B, M, N, tkl.f32](1.0)])
        def total(acc):
            return tkw.mma(tkw.read(a), tkw.read(b), acc)

        tkw.write(total, c)

    a, b = torch.randn(70, 3, 19), torch.randn(3, 70, 21)
    out = run(build(kernel, target, dynamic=[B, M, N, K]), a, b, shape=(21, 19, 3))
    close(out, 1 + torch.einsum("kbm,bkn->nmb", a, b))


def test_padding_is_skipped_even_when_it_is_not_zero(target):
    @tkw.wave(gemm_tiling())
    def kernel(
        a: tkl.Memory[M, K, tkl.f32], b: tkl.Memory[N, K, tkl.f32], c: tkl.Memory[M, N, tkl.f32]
    ):
        @tkw.iterate(K, init_args=[tkl.Register[M, N, tkl.f32](0.0)])
        def total(acc):
            return tkw.mma(1 / tkw.read(a), tkw.exp(tkw.read(b)), acc)

        tkw.write(total, c)

    a, b = torch.rand(10, 37) + 1, torch.rand(12, 37)
    close(run(build(kernel, target, dynamic=[M, N, K]), a, b, shape=(10, 12)), 1 / a @ b.exp().T)


def test_accumulating_into_an_in_out_argument(target):
    @tkw.wave()
    def kernel(
        a: tkl.Memory[M, K, tkl.f32], b: tkl.Memory[N, K, tkl.f32], c: tkl.Memory[M, N, tkl.f32]
    ):
        @tkw.iterate(K, init_args=[tkw.read(c)])
        def total(acc):
            return tkw.mma(tkw.read(a), tkw.read(b), acc)

        tkw.write(total, c)

    a, b = torch.randn(30, 600), torch.randn(50, 600)
    close(run(build(kernel, target, dynamic=[M, N, K]), a, b, shape=(30, 50)), 77 + a @ b.T)


def test_two_accumulators_of_different_shapes(target):
    @tkw.wave()
    def kernel(
        a: tkl.Memory[M, K, tkl.f32], b: tkl.Memory[N, K, tkl.f32], c: tkl.Memory[M, N, tkl.f32]
    ):
        @tkw.iterate(K, init_args=[tkl.Register[M, N, tkl.f32](0.0), tkl.Register[M, tkl.f32](0.0)])
        def totals(acc, squares):
            x = tkw.read(a)
            return tkw.mma(x, tkw.read(b), acc), tkw.sum(x * x, squares, dim=K)

        tkw.write(totals[0] * tkw.rsqrt(totals[1]), c)

    a, b = torch.randn(30, 600), torch.randn(50, 600)
    close(run(build(kernel, target, dynamic=[M, N, K]), a, b, shape=(30, 50)), F.normalize(a) @ b.T)


def test_a_product_is_reduced_and_multiplied_again(any_target):
    @tkw.wave()
    def kernel(
        a: tkl.Memory[M, K, tkl.f32],
        b: tkl.Memory[N, K, tkl.f32],
        c: tkl.Memory[B, N, tkl.f32],
        out: tkl.Memory[M, B, tkl.f32],
    ):
        y = product(a, b)
        y = y - tkw.max(y, dim=N)
        tkw.write(tkw.mma(y, tkw.read(c), tkl.Register[M, B, tkl.f32](0.0)), out)

    a, b, c = torch.randn(30, 300), torch.randn(17, 300), torch.randn(40, 17)
    y = a @ b.T
    out = run(build(kernel, any_target, {N: 17}, [M, K, B]), a, b, c, shape=(30, 40))
    close(out, (y - y.amax(1, keepdim=True)) @ c.T, 1e-3)


def test_a_write_in_the_loop_sees_each_partial_product(target):
    step = tkl.sym.STEP
    i, j, k = map(tkw.IndexMapping.iterator, range(3))
    by_step = tkw.IndexMapping(3, inputs={K: i, M: j, N: k}, outputs={step: i // 32, M: j, N: k})

    @tkw.wave(gemm_tiling())
    def kernel(
        a: tkl.Memory[M, K, tkl.f32],
        b: tkl.Memory[N, K, tkl.f32],
        c: tkl.Memory[step, M, N, tkl.f32],
    ):
        @tkw.iterate(K, init_args=[tkl.Register[M, N, tkl.f32](0.0)])
        def total(acc):
            acc = tkw.mma(tkw.read(a), tkw.read(b), acc)
            tkw.write(acc, c, mapping=by_step)
            return acc

    a, b = torch.randn(5, 70), torch.randn(9, 70)
    expected = torch.stack([a[:, :k] @ b[:, :k].T for k in (32, 64, 70)])
    close(run(build(kernel, target, dynamic=[M, N, K, step]), a, b, shape=(3, 5, 9)), expected)


def test_matrix_times_vector(target):
    @tkw.wave()
    def kernel(a: tkl.Memory[M, K, tkl.f32], x: tkl.Memory[K, tkl.f32], y: tkl.Memory[M, tkl.f32]):
        tkw.write(tkw.mma(tkw.read(a), tkw.read(x), tkl.Register[M, tkl.f32](0.0)), y)

    a, x = torch.randn(70, 17), torch.randn(17)
    close(run(build(kernel, target, {K: 17}, [M]), a, x, shape=70), a @ x)


@pytest.mark.parametrize(
    ("dtype", "causal", "tolerance"), [(tkl.f32, False, 1e-5), (tkl.f16, True, 2e-3)]
)
def test_flash_attention(dtype, causal, tolerance, any_target):
    kernel = build(attention(dtype, causal), any_target, {K1: 40}, [B, M, N, K2])
    for batch, queries, keys, depth in [(2, 128, 128, 64), (3, 1, 1, 5), (1, 150, 77, 80)]:
        q, k, v = (
            torch.randn(batch, *s).to(TORCH[dtype])
            for s in [(queries, 40), (keys, 40), (keys, depth)]
        )
        expected = F.scaled_dot_product_attention(q.float(), k.float(), v.float(), is_causal=causal)
        close(run(kernel, q, k, v, shape=(batch, queries, depth)), expected, tolerance)


def test_attention_needs_no_more_scratch_for_longer_sequences():
    def allocations(length):
        subs = {B: 1, M: length, K2: length, K1: 64, N: 64}
        text = build(attention(), subs=subs, compile_to_mlir=True).asm
        return [line.split("memref<")[1] for line in text.splitlines() if "memref.alloc" in line]

    assert allocations(1024) == allocations(65536) != []


@pytest.mark.parametrize(
    ("cpu", "instruction"),
    [
        ("x86-64-v4", r"vfmadd\w+ps.*zmm"),
        ("x86-64-v3", r"vfmadd\w+ps.*ymm"),
        ("aarch64", r"fmla\s+v\d+\.4s"),
    ],
)
def test_each_cpu_gets_its_own_instructions(cpu, instruction):
    kernel = build(attention(tkl.f16), subs={K1: 64, N: 64}, dynamic=[B, M, K2], target_cpu=cpu)
    assert len(re.findall(instruction, kernel.isa)) >= 24


@pytest.mark.parametrize("is_dynamic", [False, True])
@pytest.mark.parametrize("steps", range(4))
def test_a_pipelined_loop_of_few_steps(steps, is_dynamic, target):
    options = {"schedule": SchedulingType.PREFETCH, "dynamic": [K] * is_dynamic}
    kernel = build(gemm(), target, {M: 5, N: 9, K: 32 * steps}, **options)
    a, b = torch.randn(5, 32 * steps), torch.randn(9, 32 * steps)
    close(run(kernel, a, b, shape=(5, 9)), a @ b.T)


@pytest.mark.parametrize(
    ("sizes", "dtype", "total"),
    [({M: 1}, tkl.f32, tkl.f32), ({M: 3}, tkl.f16, tkl.f32), ({N: 4}, tkl.i8, tkl.i32)],
    ids=str,
)
def test_a_few_rows_against_many(sizes, dtype, total):
    kernel = build(gemm(dtype, total), "cpu", sizes, {M, N, K} - sizes.keys())
    assert ": sum" in kernel.asm and ": mma" not in kernel.asm
    for many, depth in (1, 0), (2, 5), (37, 64), (9, 4099):
        a, b = (torch.randint(-128, 128, (sizes.get(x, many), depth)) for x in (M, N))
        a, b = (a, b) if dtype == tkl.i8 else (a // 8, b // 8)
        inputs = (
            between_unmapped_pages(x.to(TORCH[dtype])) if depth else x.to(TORCH[dtype])
            for x in (a, b)
        )
        out = run(kernel, *inputs, shape=(len(a), len(b)), dtype=TORCH[total])
        same(out.long(), a @ b.T)


def test_blocks_for_a_large_cache(monkeypatch):
    monkeypatch.setattr(host, "l2_bytes", lambda: 1 << 20)
    kernel = build(gemm(), "cpu", dynamic=[M, N, K])
    for m, n, k in (13, 257, 767), (7, 145, 1543), (6, 64, 3):
        a, b = (torch.randint(-9, 9, (rows, k)).float() for rows in (m, n))
        same(run(kernel, a, b, shape=(m, n)), a @ b.T)
