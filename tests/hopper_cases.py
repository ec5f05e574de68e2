"""Calls that use each form of wgmma and TMA, checked against PyTorch. The bundle has them too."""

from functools import partial

import torch
from helpers import TORCH, B, K, M, N, close, same
from template_cases import MMA, MMAS, attend, causal

import wave_lang.kernel.lang as tkl
import wave_lang.kernel.wave as tkw
from wave_lang._library import flash
from wave_lang._library.templates import dense_template, single_head
from wave_lang.kernel.lang.global_symbols import SHARED_ADDRESS_SPACE
from wave_lang.kernel.wave.templates.attention_common import AttentionShape
from wave_lang.kernel.wave.templates.gemm import get_gemm_kernel

SIZES = {B: 3, M: 136, N: 72, K: 200}


def whole(dims, dtype=tkl.f16, sizes=SIZES):
    """Small whole numbers, so that every order of summation gives the same result."""
    return torch.randint(-3, 4, [sizes[dim] for dim in dims]).to(TORCH[dtype])


def tiling(m, n, k, waves=(1, 1), batch=1):
    return [
        *map(tkw.WorkgroupConstraint, (M, N, B), (m, n, batch), range(3)),
        tkw.TilingConstraint(K, k),
        *(tkw.WaveConstraint(*pair) for pair in ((M, m // waves[0]), (N, n // waves[1]))),
    ]


def staged(dims, dtype=tkl.f16):
    return tkl.Memory[(*dims, SHARED_ADDRESS_SPACE, dtype)]


def product(library, constraints, a=(M, K), b=(N, K), dtype=tkl.f16, scale=1, sizes=SIZES):
    total = tkl.i32 if dtype == tkl.i8 else tkl.f32

    @tkw.wave(constraints)
    def kernel(x: staged(a, dtype), y: staged(b, dtype), out: tkl.Memory[B, M, N, total]):
        @tkw.iterate(K, init_args=[tkl.Register[B, M, N, total](1)])
        def result(acc):
            left, right = tkw.read(x), tkw.read(y)
            return tkw.mma(left, right if scale == 1 else right * scale, acc)

        tkw.write(result, out)

    x, y = (whole(dims, dtype, sizes) for dims in (a, b))
    shape, axes = [sizes[dim] for dim in (B, M, N)], ["".join(map(str, own)) for own in (a, b)]
    out = library.run((kernel, sizes), x, y, shape=shape, dtype=TORCH[total])
    expected = torch.einsum(f"{axes[0]},{axes[1]},B->BMN", x.float(), y.float(), torch.ones(3))
    same(out.float(), expected * scale + 1)


def gemm(library, dtype, is_dynamic):
    a, b = whole((M, K), dtype), whole((N, K), dtype)
    template = get_gemm_kernel((136, 72, 200), is_dynamic, MMA, TORCH[dtype])
    same(library.run(template, a, b, shape=(136, 72)), a.float() @ b.float().T)


def attention(library, dtype, is_dynamic, depth=64, queries=64):
    sym, bits = tkl.sym, depth**-0.5 * flash.LOG2E
    form = single_head(MMAS, v=[B, sym.K2, N], bits_per_product=bits, is_causal=True, dtype=dtype)
    shape = AttentionShape(1, 1, depth, depth, query_seq_len=150, kv_seq_len=201)
    kernel, subs, dynamic = dense_template(form, shape, {B: 1}, [M, sym.K2] * is_dynamic)
    subs |= {sym.BLOCK_M: queries, sym.BLOCK_N: depth}
    q, k, v = (torch.randn(1, tokens, depth).to(TORCH[dtype]) for tokens in (150, 201, 201))
    out = library.run((kernel, subs, dynamic), q, k, v, shape=q.shape)
    close(out, attend(q, k, v, seen=causal(150, 201)), 2e-2 if dtype == tkl.bf16 else 2e-3)


def chosen_batches(library):
    """Phases go on from one run of the inner loop to the next, past those that are left out."""
    i, j = map(tkw.IndexMapping.iterator, range(2))
    chosen = tkw.IndexMapping(2, {B: tkw.IndexMapping.dynamic_val(0), N: i, K: j}, {N: i, K: j})
    turn, constraints = tkl.sym.TURN, tiling(64, 32, 48)
    constraints[2] = tkw.TilingConstraint(turn, 1)

    @tkw.wave(constraints)
    def kernel(
        ids: tkl.Memory[turn, tkl.i32],
        x: staged((M, K)),
        y: staged((B, N, K)),
        out: tkl.Memory[turn, M, N, tkl.f32],
    ):
        @tkw.iterate(turn, [])
        def turns():
            batch = tkw.sum(tkw.read(ids), dim=turn)

            @tkw.conditional(batch != 1)
            def wanted():
                @tkw.iterate(K, init_args=[tkl.Register[M, N, tkl.f32](0.0)])
                def result(acc):
                    left = tkw.read(x)
                    right = tkw.read(y, mapping=chosen, mapping_dynamic_vals=[batch])
                    return tkw.mma(left, right, acc)

                tkw.write(result, out)

    ids, x, y = torch.tensor([2, 1, 0, 7, 2]).int(), whole((M, K)), whole((B, N, K))
    out = library.run((kernel, {**SIZES, turn: 5}), ids, x, y, shape=(5, 136, 72))
    expected = x.float() @ y[ids % 3].float().mT
    expected[1], expected[3] = 77, 0  # left alone, and read from outside the tensor
    same(out, expected)


def one_tile_both_ways(library):
    @tkw.wave([tkw.WorkgroupConstraint(M, 64, 0), tkw.TilingConstraint(K, 32)])
    def kernel(x: staged((M, N)), y: staged((K, N)), out: tkl.Memory[M, N, tkl.f32]):
        @tkw.iterate(K, init_args=[tkl.Register[M, N, tkl.f32](0.0)])
        def result(acc):
            left, right = tkw.read(x), tkw.read(y)
            scores = tkw.mma(left, right, tkl.Register[M, K, tkl.f32](0.0))
            return tkw.mma(tkw.cast(scores, tkl.f16), right, acc)

        tkw.write(result, out)

    x, y = whole((M, N)), whole((K, N))
    out = library.run((kernel, SIZES), x, y, shape=x.shape)
    same(out, x.float() @ y.float().T @ y.float())


# With each, the instructions that its report must name.
TILED = ["x.0 TMA", "y.1 TMA", "of x.0 and y.1"]
CASES = {
    "rows of 32 bytes": (partial(product, constraints=tiling(64, 48, 16)), ["64x48x16", *TILED]),
    "two panels along k": (partial(product, constraints=tiling(64, 32, 128)), TILED),
    "two groups along m": (partial(product, constraints=tiling(128, 80, 64, (4, 2))), TILED),
    "two blocks in a group": (partial(product, constraints=tiling(192, 16, 32)), TILED),
    "a transposed": (partial(product, constraints=tiling(128, 32, 32), a=(K, M)), TILED),
    "b transposed, in rows of 32 bytes": (
        partial(product, constraints=tiling(64, 48, 32), b=(K, N), dtype=tkl.bf16),
        ["64x48x16.bf16", *TILED],
    ),
    "b transposed, two groups along n": (
        partial(product, constraints=tiling(64, 64, 32, (4, 2)), b=(K, N)),
        ["64x32x16", *TILED],
    ),
    "rows along the second factor": (
        partial(product, constraints=tiling(32, 64, 32), a=(K, M)),
        ["[N, M, K] wgmma.64x32x16.f16 of y.1 and x.0"],
    ),
    "a box in two parts": (
        partial(product, constraints=tiling(64, 320, 16)),
        ["64x160x16", *TILED],
    ),
    "two batches in a tile": (
        partial(product, constraints=tiling(64, 32, 32, batch=2), a=(M, B, K), b=(B, K, N)),
        TILED,
    ),
    "a computed factor": (
        partial(product, constraints=tiling(64, 128, 32), b=(K, N), scale=2),
        ["x.0 TMA", "y.1 stores", "of x.0 and y.1"],
    ),
    "rows that TMA cannot take": (
        partial(product, constraints=tiling(64, 32, 128), sizes={**SIZES, K: 202}),
        ["x.0 cp.async", "y.1 cp.async", "of x.0 and y.1"],
    ),
    "too few rows for wgmma": (
        partial(product, constraints=tiling(32, 32, 128, (2, 2))),
        ["x.0 TMA", "y.1 TMA", "mma.sync"],
    ),
    "bytes": (
        partial(product, constraints=tiling(64, 64, 64), dtype=tkl.i8, sizes={**SIZES, K: 208}),
        ["x.0 TMA", "y.1 TMA", "mma.sync.16x8x32.i8"],
    ),
    "scalar products": (
        partial(product, constraints=tiling(32, 32, 64), dtype=tkl.f32),
        ["x.0 TMA", "y.1 TMA", "fma"],
    ),
    "one tile both ways": (one_tile_both_ways, [*TILED, "of registers and y.1"]),
    "chosen batches": (chosen_batches, ["x.0 TMA", "y.1 TMA", "wgmma"]),
}
GEMM = ["a.0 TMA", "b.1 TMA", "of a.0 and b.1"]
ATTENTION = ["q.0 TMA", "k.1 TMA", "v.2 TMA", "of q.0 and k.1", "of registers and v.2"]
LIBRARY_CASES = {
    "gemm f16": (partial(gemm, dtype=tkl.f16, is_dynamic=False), GEMM),
    "gemm bf16, dynamic": (partial(gemm, dtype=tkl.bf16, is_dynamic=True), GEMM),
    "attention f16, dynamic": (partial(attention, dtype=tkl.f16, is_dynamic=True), ATTENTION),
    "attention bf16, two groups": (
        partial(attention, dtype=tkl.bf16, is_dynamic=False, depth=128, queries=128),
        ATTENTION,
    ),
}
