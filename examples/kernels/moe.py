"""A mixture of experts. Tokens are sorted by expert into blocks, padded with an id past the end."""

import torch
import torch.nn.functional as F
from gallery import Case, run

import wave_lang.kernel.lang as tkl
import wave_lang.kernel.wave as tkw
from wave_lang.kernel.lang import Memory, Register, f32, i32

B, M, N, K, T, E = (getattr(tkl.sym, name) for name in "BMNKTE")


@tkw.wave()
def moe(
    x: Memory[T, K, f32],
    weights: Memory[E, N, K, f32],
    tokens: Memory[B, M, i32],
    experts: Memory[B, i32],
    out: Memory[T, N, f32],
):
    rows, expert = {T: tkw.read(tokens)}, {E: tkw.read(experts)}

    @tkw.iterate(K, init_args=[Register[B, M, N, f32](0.0)])
    def total(acc):
        return tkw.mma(tkw.read(x, at=rows, other=0.0), tkw.read(weights, at=expert), acc)

    tkw.write(total, out, at=rows, mask=rows[T] < T)


def cases(small=False):
    t, e, n, k = (75, 3, 70, 50) if small else (2048, 8, 1024, 512)
    x, weights, out = torch.randn(t, k), torch.randn(e, n, k), torch.empty(t, n)
    route = torch.randint(e, (t,))
    chosen = [(route == expert).nonzero()[:, 0] for expert in range(e)]
    blocks = [F.pad(ids, (0, -len(ids) % 32), value=t).view(-1, 32) for ids in chosen]
    experts = torch.repeat_interleave(torch.tensor(list(map(len, blocks)))).int()
    tokens = torch.cat(blocks).int()

    def in_torch():
        found = torch.empty(t, n)
        for ids, weight in zip(chosen, weights, strict=True):
            found[ids] = x[ids] @ weight.T
        return found

    yield Case("Mixture of experts", lambda: moe(x, weights, tokens, experts, out) or out, in_torch)


if __name__ == "__main__":
    run(cases)
