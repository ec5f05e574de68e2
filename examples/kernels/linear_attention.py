"""Causal linear attention in chunks: quadratic within each, with a state carried between them."""

import torch
from gallery import Case, run

import wave_lang.kernel.lang as tkl
import wave_lang.kernel.wave as tkw
from wave_lang.kernel.lang import Memory, Register, f32, i32

B, C, M, N, D, E = (getattr(tkl.sym, name) for name in "BCMNDE")


@tkw.wave([tkw.TilingConstraint(C, 1)])
def linear_attention(
    q: Memory[B, C, M, D, f32],
    k: Memory[B, C, N, D, f32],
    v: Memory[B, C, N, E, f32],
    out: Memory[B, C, M, E, f32],
):
    @tkw.iterate(C, init_args=[Register[B, D, E, f32](0.0)])
    def state(past):
        queries, keys, values = tkw.read(q), tkw.read(k), tkw.read(v)
        scores = tkw.mma(queries, keys, Register[B, C, M, N, f32](0.0))
        scores = tkw.select(tkw.self_index(M, i32) >= tkw.self_index(N, i32), scores, 0.0)
        from_past = tkw.mma(queries, past, Register[B, C, M, E, f32](0.0))
        tkw.write(tkw.mma(scores, values, from_past), out)
        return tkw.mma(keys, values, past)


def in_torch(q, k, v):
    states = k.mT @ v
    return (q @ k.mT).tril() @ v + q @ (states.cumsum(1) - states)


def cases(small=False):
    inputs = torch.randn(3, *((2, 3, 16, 16) if small else (16, 32, 64, 64)))
    operator = tkw.torch_op(linear_attention)
    yield Case("Linear attention", lambda: operator(*inputs), lambda: in_torch(*inputs))


if __name__ == "__main__":
    run(cases)
