"""Dropout. Its mask is a function of the seed, so the derived gradient draws it again."""

import torch
import torch.nn.functional as F
from gallery import Case, run, with_gradients

import wave_lang.kernel.lang as tkl
import wave_lang.kernel.wave as tkw
from wave_lang.kernel.lang import Memory, f32, i64

N = tkl.sym.N


@tkw.wave()
def dropout(x: Memory[N, f32], p: f32, seed: i64, out: Memory[N, f32]):
    is_kept = tkw.rand(seed, tkw.self_index(N, i64)) >= p
    tkw.write(tkw.select(is_kept, tkw.read(x) / (1.0 - p), 0.0), out)


def cases(small=False):
    x, operator = torch.randn(10_003 if small else 1 << 22), tkw.torch_op(dropout)
    is_kept = operator(torch.ones_like(x), 0.25, 1234) != 0
    assert abs(is_kept.float().mean() - 0.75) < 0.02
    functions = (
        lambda x: operator(x, 0.25, 1234),
        lambda x: F.dropout(x, 0.25),
        lambda x: x * is_kept / 0.75,
    )
    yield Case("Dropout, both passes", *(with_gradients(f, x) for f in functions))


if __name__ == "__main__":
    run(cases)
