"""SwiGLU's gate, with a derived gradient."""

import torch
import torch.nn.functional as F
from gallery import Case, run, with_gradients

import wave_lang.kernel.lang as tkl
import wave_lang.kernel.wave as tkw
from wave_lang.kernel.lang import Memory, f32

M, N = tkl.sym.M, tkl.sym.N


@tkw.wave()
def swiglu(gate: Memory[M, N, f32], up: Memory[M, N, f32], out: Memory[M, N, f32]):
    tkw.write(F.silu(tkw.read(gate)) * tkw.read(up), out)


def cases(small=False):
    inputs = torch.randn(2, *((5, 37) if small else (1024, 4096)))
    ours, peer = tkw.torch_op(swiglu), lambda gate, up: F.silu(gate) * up
    yield Case("SwiGLU, both passes", *(with_gradients(f, *inputs) for f in (ours, peer)))


if __name__ == "__main__":
    run(cases)
