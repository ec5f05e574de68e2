"""The kernels that are timed: ordinary Wave source, tiled as for a GPU."""

import math

import sympy

import wave_lang.kernel.lang as tkl
import wave_lang.kernel.wave as tkw
from wave_lang.kernel.lang.global_symbols import (
    GLOBAL_ADDRESS_SPACE,
    SHARED_ADDRESS_SPACE,
    WORKGROUP_0,
)

B, M, N, K, K1, K2 = tkl.sym.B, tkl.sym.M, tkl.sym.N, tkl.sym.K, tkl.sym.K1, tkl.sym.K2
SHARED, GLOBAL = SHARED_ADDRESS_SPACE, GLOBAL_ADDRESS_SPACE

GEMM_TILING = [
    tkw.WorkgroupConstraint(M, 64, 0),
    tkw.WorkgroupConstraint(N, 64, 1),
    tkw.TilingConstraint(K, 32),
    tkw.WaveConstraint(M, 32),
    tkw.WaveConstraint(N, 32),
    tkw.HardwareConstraint(threads_per_wave=64, mma_type=tkw.MMAType.F32_16x16x16_F16),
]


def product(a, b, dtype=tkl.f32):
    @tkw.iterate(K, init_args=[tkl.Register[M, N, dtype](0)])
    def total(acc):
        return tkw.mma(tkw.read(a), tkw.read(b), acc)

    return total


def gemm(dtype):
    total = tkl.i32 if dtype == tkl.i8 else tkl.f32

    @tkw.wave(GEMM_TILING)
    def gemm(
        a: tkl.Memory[M, K, SHARED, dtype],
        b: tkl.Memory[N, K, SHARED, dtype],
        c: tkl.Memory[M, N, GLOBAL, total],
    ):
        tkw.write(product(a, b, total), c)

    return gemm


def relu(x):
    return tkw.maximum(x, 0.0)


def gelu(x):
    return 0.5 * x * (1.0 + tkw.erf(x * math.sqrt(0.5)))


def linear(activation):
    @tkw.wave(GEMM_TILING)
    def linear(
        a: tkl.Memory[M, K, SHARED, tkl.f32],
        b: tkl.Memory[N, K, SHARED, tkl.f32],
        bias: tkl.Memory[N, GLOBAL, tkl.f32],
        c: tkl.Memory[M, N, GLOBAL, tkl.f32],
    ):
        tkw.write(activation(product(a, b) + tkw.read(bias)), c)

    return linear


def attention(causal):
    # A causal block of queries stops at the last block of keys that it can see.
    steps = sympy.Min(WORKGROUP_0 + 1, sympy.ceiling(K2 / 64)) if causal else None
    constraints = [
        tkw.WorkgroupConstraint(M, 64, 0),
        tkw.WorkgroupConstraint(N, 64, 1),
        tkw.WorkgroupConstraint(B, 1, 2),
        tkw.TilingConstraint(K2, 64, iters=steps),
        tkw.WaveConstraint(M, 32),
        tkw.WaveConstraint(N, 64),
        tkw.HardwareConstraint(threads_per_wave=64, vector_shapes={B: 0}),
    ]

    @tkw.wave(constraints)
    def attention(
        q: tkl.Memory[B, M, K1, GLOBAL, tkl.f32],
        k: tkl.Memory[B, K2, K1, SHARED, tkl.f32],
        v: tkl.Memory[B, K2, N, SHARED, tkl.f32],
        out: tkl.Memory[B, M, N, GLOBAL, tkl.f32],
    ):
        queries = tkw.read(q) * (math.log2(math.e) / sympy.sqrt(K1))
        first = [
            tkl.Register[B, M, tkl.f32](-1e30),
            tkl.Register[B, M, tkl.f32](0.0),
            tkl.Register[B, N, M, tkl.f32](0.0),
        ]

        @tkw.iterate(K2, init_args=first)
        def online_softmax(old_max, old_sum, acc):
            scores = tkw.mma(tkw.read(k), queries, tkl.Register[B, K2, M, tkl.f32](0.0))
            scores = tkw.permute(scores, [B, M, K2])
            if causal:
                visible = tkw.self_index(M, tkl.i32) >= tkw.self_index(K2, tkl.i32)
                scores = tkw.select(visible, scores, -math.inf)
            new_max = tkw.max(scores, old_max, dim=K2)
            decay = tkw.exp2(old_max - new_max)
            weights = tkw.exp2(scores - new_max)
            new_sum = tkw.sum(weights, old_sum * decay, dim=K2)
            return new_max, new_sum, tkw.mma(tkw.read(v), weights, acc * decay)

        _, total, acc = online_softmax
        tkw.write(acc * tkw.reciprocal(total), out)

    return attention


ROW_TILING = [
    tkw.WorkgroupConstraint(M, 1, 1),
    tkw.HardwareConstraint(threads_per_wave=64, vector_shapes={M: 1, N: N}),
]


@tkw.wave(ROW_TILING)
def softmax(x: tkl.Memory[M, N, GLOBAL, tkl.f32], out: tkl.Memory[M, N, GLOBAL, tkl.f32]):
    row = tkw.read(x)
    weights = tkw.exp(row - tkw.max(row, dim=N))
    tkw.write(weights * tkw.reciprocal(tkw.sum(weights, dim=N)), out)


@tkw.wave(ROW_TILING)
def layer_norm(
    x: tkl.Memory[M, N, GLOBAL, tkl.f32],
    weight: tkl.Memory[N, GLOBAL, tkl.f32],
    bias: tkl.Memory[N, GLOBAL, tkl.f32],
    out: tkl.Memory[M, N, GLOBAL, tkl.f32],
):
    row = tkw.read(x)
    centred = row - tkw.sum(row, dim=N) / N
    scale = tkw.rsqrt(tkw.sum(centred * centred, dim=N) / N + 1e-5)
    tkw.write(centred * scale * tkw.read(weight) + tkw.read(bias), out)


@tkw.wave()
def add(a: tkl.Memory[M, tkl.f32], b: tkl.Memory[M, tkl.f32], c: tkl.Memory[M, tkl.f32]):
    tkw.write(tkw.read(a) + tkw.read(b), c)
