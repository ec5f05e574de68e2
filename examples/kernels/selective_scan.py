"""Mamba's selective scan, as a loop of single steps, in either layout and with its gradient."""

import torch
from gallery import Case, run, with_gradients

import wave_lang.kernel.lang as tkl
import wave_lang.kernel.wave as tkw
from wave_lang.kernel.lang import Memory, Register, f32

B, T, D, N = tkl.sym.B, tkl.sym.T, tkl.sym.D, tkl.sym.N
Channels, States = Memory[B, T, D, f32], Memory[B, T, N, f32]


@tkw.wave([tkw.TilingConstraint(T, 1)])
def scan(u: Channels, dt: Channels, a: Memory[N, D, f32], b: States, c: States, y: Channels):
    rates = tkw.read(a)

    @tkw.iterate(T, init_args=[Register[B, N, D, f32](0.0)])
    def state(h):
        step = tkw.read(dt)
        h = h * tkw.exp(step * rates) + step * tkw.read(u) * tkw.read(b)
        tkw.write(tkw.sum(h * tkw.read(c), dim=N), y)
        return h


def in_torch(u, dt, a, b, c):
    h, ys = 0, []
    for x, step, b_t, c_t in zip(*(x[:, :, None].unbind(1) for x in (u, dt, b, c)), strict=True):
        h = h * (step * a).exp() + step * x * b_t.mT
        ys.append(c_t @ h)
    return torch.cat(ys, 1)


def cases(small=False):
    batch, t, d, n = (2, 45, 70, 4) if small else (2, 512, 1024, 16)
    u, dt, a = torch.randn(batch, t, d), torch.rand(batch, t, d) / 10, -torch.rand(n, d)
    inputs, y = (u, dt, a, *torch.randn(2, batch, t, n)), torch.empty_like(u)
    by_channel = [x.mT.contiguous().mT if x.ndim == 3 else x for x in (*inputs, y)]
    functions = tkw.torch_op(scan), in_torch
    yield Case("Selective scan, both passes", *(with_gradients(f, *inputs) for f in functions))
    yield Case(
        "Selective scan of [B, T, D]", lambda: scan(*inputs, y) or y, lambda: in_torch(*inputs)
    )
    ours = lambda: scan(*by_channel) or by_channel[-1]  # noqa: E731
    yield Case("Selective scan of [B, D, T]", ours, lambda: in_torch(*inputs))


if __name__ == "__main__":
    run(cases)
