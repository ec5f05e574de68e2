"""A step of AdamW, in place."""

import itertools

import torch
from gallery import Case, run

import wave_lang.kernel.lang as tkl
import wave_lang.kernel.wave as tkw
from wave_lang.kernel.lang import Memory, f32

Vector = Memory[tkl.sym.N, f32]


@tkw.wave()
def adamw(weight: Vector, gradient: Vector, mean: Vector, square: Vector, step: f32, rate: f32):
    beta1, beta2, eps, decay = 0.9, 0.999, 1e-8, 0.01
    g = tkw.read(gradient)
    m = beta1 * tkw.read(mean) + (1 - beta1) * g
    v = beta2 * tkw.read(square) + (1 - beta2) * g * g
    move = m / (1 - beta1**step) / (tkw.sqrt(v / (1 - beta2**step)) + eps)
    tkw.write(tkw.read(weight) * (1 - rate * decay) - rate * move, weight)
    tkw.write(m, mean)
    tkw.write(v, square)


def cases(small=False):
    weight, gradient = torch.randn(2, 1003 if small else 1 << 22)
    state, steps = torch.zeros(2, len(weight)), itertools.count(1)
    theirs = weight.clone().requires_grad_()
    theirs.grad, optimiser = gradient, torch.optim.AdamW([theirs], 0.01, fused=True)
    ours = lambda: adamw(weight, gradient, *state, next(steps), 0.01) or weight  # noqa: E731
    yield Case("AdamW", ours, lambda: optimiser.step() or theirs)


if __name__ == "__main__":
    run(cases)
