"""The five-point Laplacian, with zeros around the grid."""

import torch
import torch.nn.functional as F
from gallery import Case, run

import wave_lang.kernel.lang as tkl
import wave_lang.kernel.wave as tkw
from wave_lang.kernel.lang import Memory, f32, i32

H, W = tkl.sym.H, tkl.sym.W


@tkw.wave()
def laplacian(x: Memory[H, W, f32], out: Memory[H, W, f32]):
    row, column = tkw.self_index(H, i32), tkw.self_index(W, i32)
    sides = {H: row - 1}, {H: row + 1}, {W: column - 1}, {W: column + 1}
    tkw.write(sum(tkw.read(x, at=at, other=0.0) for at in sides) - 4 * tkw.read(x), out)


def in_torch(x):
    p = F.pad(x, (1, 1, 1, 1))
    return p[:-2, 1:-1] + p[2:, 1:-1] + p[1:-1, :-2] + p[1:-1, 2:] - 4 * x


def cases(small=False):
    x, out = torch.randn(2, *((37, 70) if small else (2048, 2048)))
    yield Case("Stencil", lambda: laplacian(x, out) or out, lambda: in_torch(x))


if __name__ == "__main__":
    run(cases)
