"""The 50 likeliest tokens of each row of logits."""

import torch
from gallery import Case, run

import wave_lang.kernel.lang as tkl
import wave_lang.kernel.wave as tkw
from wave_lang.kernel.lang import Memory, f32, i32

M, V = tkl.sym.M, tkl.sym.V


@tkw.wave()
def top_k(logits: Memory[M, V, f32], values: Memory[M, 50, f32], tokens: Memory[M, 50, i32]):
    best, places = tkw.topk(tkw.read(logits), 50, dim=V)
    tkw.write(best, values)
    tkw.write(places, tokens)


def cases(small=False):
    m, v = (3, 1003) if small else (32, 128_256)
    logits = (torch.rand(m, v).argsort() - v / 2).float()  # no two are equal
    results = torch.empty(m, 50), torch.empty(m, 50, dtype=torch.int32)
    yield Case("Top 50", lambda: top_k(logits, *results) or results, lambda: logits.topk(50))


if __name__ == "__main__":
    run(cases)
