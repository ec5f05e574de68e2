"""RMS normalisation. The gradient of the weight is a sum over all the rows."""

import torch
import torch.nn.functional as F
from gallery import Case, run, with_gradients

import wave_lang.kernel.lang as tkl
import wave_lang.kernel.wave as tkw
from wave_lang.kernel.lang import Memory, f32

M, N = tkl.sym.M, tkl.sym.N


@tkw.wave()
def rms_norm(x: Memory[M, N, f32], weight: Memory[N, f32], out: Memory[M, N, f32]):
    row = tkw.read(x)
    tkw.write(row * tkw.rsqrt(tkw.sum(row**2, dim=N) / N + 1e-6) * tkw.read(weight), out)


def in_torch(x, weight):
    return F.rms_norm(x, weight.shape, weight, 1e-6)


def cases(small=False):
    m, n = (70, 37) if small else (2048, 2048)
    inputs, functions = (torch.randn(m, n), torch.randn(n)), (tkw.torch_op(rms_norm), in_torch)
    yield Case("RMSNorm, both passes", *(with_gradients(f, *inputs) for f in functions))


if __name__ == "__main__":
    run(cases)
