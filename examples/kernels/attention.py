"""Flash attention with a sliding window and ALiBi. Its gradient takes linear memory."""

import math

import sympy
import torch
import torch.nn.functional as F
from gallery import Case, run, with_gradients

import wave_lang.kernel.lang as tkl
import wave_lang.kernel.wave as tkw
from wave_lang.kernel.lang import Memory, Register, f32, i32
from wave_lang.kernel.lang.global_symbols import WORKGROUP_0

H, M, N, D, E = tkl.sym.H, tkl.sym.M, tkl.sym.N, tkl.sym.D, tkl.sym.E
WINDOW, TILE = 256, 64
FIRST = sympy.Max(0, WORKGROUP_0 * TILE - WINDOW)
KEYS = tkw.TilingConstraint(N, TILE, start=FIRST, iters=sympy.Min(WORKGROUP_0, WINDOW // TILE) + 1)


@tkw.wave([tkw.WorkgroupConstraint(M, TILE, 0), tkw.WorkgroupConstraint(H, 1, 1), KEYS])
def attention(
    q: Memory[H, M, D, f32],
    k: Memory[H, N, D, f32],
    v: Memory[H, N, E, f32],
    slope: Memory[H, f32],
    out: Memory[H, M, E, f32],
):
    queries = tkw.read(q) / D**0.5
    first = Register[H, M, f32](-1e30), Register[H, M, f32](0.0), Register[H, M, E, f32](0.0)

    @tkw.iterate(N, init_args=first)
    def softmax(row_max, row_sum, acc):
        gap = tkw.self_index(M, i32) - tkw.self_index(N, i32)
        scores = tkw.mma(queries, tkw.read(k), Register[H, M, N, f32](0.0))
        scores -= tkw.read(slope) * gap.float()
        scores = tkw.select((gap >= 0) & (gap < WINDOW), scores, -math.inf)
        new_max = tkw.max(scores, row_max, dim=N)
        decay, weights = tkw.exp(row_max - new_max), tkw.exp(scores - new_max)
        row_sum = tkw.sum(weights, row_sum * decay, dim=N)
        return new_max, row_sum, tkw.mma(weights, tkw.read(v), acc * decay)

    tkw.write(softmax[2] / softmax[1], out)


def cases(small=False):
    heads, tokens, depth = (2, 350, 16) if small else (8, 2048, 64)
    slope, operator = 2.0 ** -torch.arange(1.0, heads + 1), tkw.torch_op(attention)
    gap = torch.arange(tokens)[:, None] - torch.arange(tokens)
    bias = (-slope[:, None, None] * gap).masked_fill((gap < 0) | (gap >= WINDOW), -math.inf)

    def fused(*qkv):
        return F.scaled_dot_product_attention(*(x[None] for x in (*qkv, bias)))[0]

    inputs, functions = (
        torch.randn(3, heads, tokens, depth),
        (lambda *x: operator(*x, slope), fused),
    )
    yield Case("Windowed attention, both passes", *(with_gradients(f, *inputs) for f in functions))


if __name__ == "__main__":
    run(cases)
