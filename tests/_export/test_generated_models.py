"""Random views and elementwise work around a heavy operation keep their values when fused."""

import os
import random

import pytest
import torch
import torch.nn.functional as F
from helpers import Function, close
from sampling import seeds
from test_rewrites import WithReferences, rewritten
from torch import nn
from torch.export import Dim

from wave_lang import aot

COUNT = int(os.environ.get("GENERATED_MODELS", 8))


class Maker:
    """Draws the same program from the same seed, whatever the size of the batch."""

    def __init__(self, seed, pool):
        self.random, self.pool = random.Random(seed), pool

    def other(self, x):
        """Something that broadcasts to x, cut out of a larger tensor."""
        shape = [self.random.choice([size, size, 1]) for size in x.shape[1:]]
        shape = shape[self.random.randrange(len(shape)) :]
        start = self.random.randrange(3)
        flat = self.pool[start : start + torch.Size(shape).numel()]
        return (
            flat.view(shape) if start else flat.view(shape[::-1]).permute(*range(len(shape))[::-1])
        )

    def step(self, x):
        """Keeps the shape."""
        axis = self.random.randrange(1, x.ndim)
        cut, last = self.random.randrange(1, x.shape[axis]), x.shape[-1]
        steps = [
            lambda: x + self.other(x),
            lambda: self.other(x) * x,
            lambda: torch.where(self.other(x) > 0, x, -x),
            lambda: x.tanh() + x,
            lambda: x.clamp(-1, 2) / (self.other(x).abs() + 1),
            lambda: torch.cat(x.split([cut, x.shape[axis] - cut], axis)[::-1], axis),
            lambda: x.transpose(1, -1).reshape(x.shape),
            lambda: (y := x.transpose(axis, -1)).add(self.other(y)).transpose(axis, -1),
            lambda: x.narrow(axis, cut, 1).expand_as(x) + x,
            lambda: x.select(axis, -cut).unsqueeze(axis).expand_as(x),
            lambda: (y := x.unflatten(-1, (2, last // 2))).mul(self.other(y)).flatten(-2),
            lambda: x[..., 1::2].repeat_interleave(2, -1),
            lambda: x - x.mean(-1, keepdim=True),
            lambda: x.softmax(-1),
            lambda: F.layer_norm(x, x.shape[axis:], eps=0.1),
        ]
        return self.random.choice(steps)()

    def steps(self, x):
        for _ in range(self.random.randrange(4)):
            x = self.step(x)
        return x

    def heavy(self, linear, convolution, depthwise, x):
        def attention():
            q, k, v = (self.steps(x) for _ in range(3))
            return self.steps(q @ k.mT).softmax(-1) @ v

        choices = [
            lambda: linear(x),
            lambda: convolution(x),
            lambda: depthwise(x),
            lambda: F.max_pool2d(x, 3, 1, 1),
            lambda: F.scaled_dot_product_attention(*(self.steps(x) for _ in range(3))),
            attention,
        ]
        return self.random.choice(choices)()


@pytest.mark.parametrize("seed", seeds(COUNT))
@pytest.mark.sampled(3)
def test_generated_model(seed):
    def forward(linear, convolution, depthwise, x, pool):
        maker = Maker(seed, pool)
        for _ in range(2):
            x = maker.heavy(linear, convolution, depthwise, maker.steps(x))
        return maker.steps(x)

    layers = nn.Linear(6, 6), nn.Conv2d(4, 4, 3, padding=1), nn.Conv2d(4, 4, 3, 1, 1, groups=4)
    model = Function(forward, *layers).requires_grad_(False)
    args = torch.randn(1 if seed % 3 == 0 else 2, 4, 6, 6), torch.randn(200)
    program = rewritten(model, args, ({0: Dim.AUTO}, None) if seed % 3 == 1 else None)
    close(WithReferences(program.module(check_guards=False)).run(*args), model(*args), 1e-3)
    close(
        aot.load(aot.export(program).compile(None, verify=False).map_memory())(*args),
        model(*args),
        1e-3,
    )
