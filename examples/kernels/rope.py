"""Rotary position embedding, in both of its forms: by halves, and by interleaved pairs."""

import torch
from gallery import Case, run, with_gradients

import wave_lang.kernel.lang as tkl
import wave_lang.kernel.wave as tkw
from wave_lang.kernel.lang import Memory, f32, i32

B, T, D = tkl.sym.B, tkl.sym.T, tkl.sym.D
Heads = Memory[B, T, D, f32]


@tkw.wave()
def by_halves(x: Heads, cos: Memory[T, D, f32], sin: Memory[T, D, f32], out: Heads):
    d = tkw.self_index(D, i32)
    other = tkw.read(x, at={D: (d + D // 2) % D})
    rotated = tkw.select(d < D // 2, -other, other)
    tkw.write(tkw.read(x) * tkw.read(cos) + rotated * tkw.read(sin), out)


@tkw.wave()
def by_pairs(x: Heads, cos: Memory[T, D / 2, f32], sin: Memory[T, D / 2, f32], out: Heads):
    (even, odd), c, s = tkw.split(tkw.read(x)), tkw.read(cos), tkw.read(sin)
    tkw.write(tkw.join(even * c - odd * s, even * s + odd * c), out)


def cases(small=False):
    b, t, d = (3, 37, 20) if small else (32, 1024, 128)
    x, cos, sin = torch.randn(b, t, d), *torch.randn(2, t, d)
    halves, pairs = tkw.torch_op(by_halves), tkw.torch_op(by_pairs)
    c, s = cos[:, ::2].contiguous(), sin[:, ::2].contiguous()

    def halves_in_torch(x):
        return x * cos + torch.cat([-x[..., d // 2 :], x[..., : d // 2]], -1) * sin

    def pairs_in_torch(x):
        even, odd = x[..., ::2], x[..., 1::2]
        return torch.stack([even * c - odd * s, even * s + odd * c], -1).flatten(-2)

    functions = lambda x: halves(x, cos, sin), halves_in_torch
    yield Case("RoPE by halves, both passes", *(with_gradients(f, x) for f in functions))
    functions = lambda x: pairs(x, c, s), pairs_in_torch
    yield Case("RoPE by pairs, both passes", *(with_gradients(f, x) for f in functions))


if __name__ == "__main__":
    run(cases)
