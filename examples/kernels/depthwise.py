"""A depthwise 3x3 convolution with the channels last, as nine shifted reads."""

import torch
import torch.nn.functional as F
from gallery import Case, run

import wave_lang.kernel.lang as tkl
import wave_lang.kernel.wave as tkw
from wave_lang.kernel.lang import Memory, f32, i32

B, H, W, C, R = tkl.sym.B, tkl.sym.H, tkl.sym.W, tkl.sym.C, tkl.sym.R
Images = Memory[B, H, W, C, f32]


@tkw.wave()
def depthwise(x: Images, weight: Memory[R, C, f32], out: Images):
    row, column, total = tkw.self_index(H, i32), tkw.self_index(W, i32), 0.0
    for tap in range(9):
        pixels = tkw.read(x, at={H: row + tap // 3 - 1, W: column + tap % 3 - 1}, other=0.0)
        total += pixels * tkw.read(weight, at={R: tap})
    tkw.write(total, out)


def cases(small=False):
    x = torch.randn((2, 5, 9, 21) if small else (8, 56, 56, 128))
    weight, out, channels = torch.randn(9, x.shape[3]), torch.empty_like(x), x.shape[3]
    filters = weight.T.reshape(-1, 1, 3, 3).contiguous(memory_format=torch.channels_last)

    def in_torch():
        return F.conv2d(x.movedim(3, 1), filters, padding=1, groups=channels).movedim(1, 3)

    yield Case("Depthwise 3x3, channels last", lambda: depthwise(x, weight, out) or out, in_torch)


if __name__ == "__main__":
    run(cases)
