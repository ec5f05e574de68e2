"""Sizes that agree by chance must not make the rewrites take one axis for another."""

import os
import random

import pytest
import torch
import torch.nn.functional as F
from helpers import Function, close, compiled
from test_rewrites import WithReferences, check, rewritten
from torch import nn

SIZE = 4
COUNT = int(os.environ.get("GENERATED_MODELS", 4))


def pooled_head():
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10))


@torch.no_grad()
def test_a_global_pool_with_as_many_channels_as_pixels():
    head, x = pooled_head(), torch.randn(1, 64, 8, 8)
    close(compiled(head, x)(x), head(x))
    close(torch.compile(head, backend="wave")(x), head(x))


def test_a_statistic_of_each_row_is_still_fused():
    def model(linear, x):
        return linear(x - x.mean(-1, keepdim=True))

    check(Function(model, nn.Linear(SIZE, SIZE)), (torch.randn(SIZE, SIZE),), "LINEAR")


def test_one_element_of_a_norm_whose_row_holds_that_element():
    def model(linear, x):
        return linear(F.layer_norm(x * x[:, :1], [SIZE])[:, :1].expand(-1, SIZE))

    check(Function(model, nn.Linear(SIZE, 3)), (torch.randn(2, SIZE),), "LINEAR")


def test_a_statistic_that_is_repeated_along_the_depth():
    def model(linear, x):
        return linear(x.sum(-1, keepdim=True).expand(SIZE, SIZE))

    model, x = Function(model, nn.Linear(SIZE, 3)), torch.randn(SIZE, 5)
    close(compiled(model, x)(x), model(x))


def step(x, earlier, weight, choose):
    """One operation, after which every axis has the size 1 or `SIZE`."""
    axis, last = choose(range(x.ndim)), choose([[-1], [-1], [-2, -1][-x.ndim :]])
    other, keeps = choose(earlier), choose([False, True]) or x.ndim == len(last)
    is_full = x.shape[-1] == SIZE
    steps = [
        lambda: x.transpose(axis, -1),
        lambda: x.unsqueeze(axis) if x.ndim < 4 else x.select(axis, -1),
        lambda: x.narrow(axis, x.shape[axis] - 1, 1),
        lambda: x.expand(*x.shape[:-1], SIZE),
        lambda: x.reshape(x.shape[::-1]),
        lambda: torch.cat([x[..., 1:], x[..., :1] * 2], -1),
        lambda: x + other,
        lambda: x * other.tanh(),
        lambda: x.mean(last, keeps),
        lambda: x.sum(last, keeps),
        lambda: x.amax(last, keeps),
        lambda: x.var(last, correction=0, keepdim=keeps),
        lambda: x - other.mean(-1, choose([True, other.ndim == 1])),
        lambda: x.softmax(-1),
        lambda: x.log_softmax(-1),
        lambda: F.layer_norm(x, x.shape[last[0] :], eps=0.1),
        lambda: F.linear(x, weight, weight[0]) if is_full else x,
        lambda: x @ weight if is_full else x,
        lambda: x @ other if is_full and other.shape[-2:-1] == (SIZE,) else x,
    ]
    return choose(steps)()


def generated(seed):
    def model(x, weight):
        choose, values = random.Random(seed).choice, [x]
        for _ in range(choose([3, 4, 6])):
            values.append(step(values[-1], values, weight, choose))
        y = values[-1].expand(*values[-1].shape[:-1], SIZE)
        return choose([lambda: F.linear(y, weight), lambda: y.softmax(-1) + x.sum(-1)])()

    return Function(model)


@pytest.mark.parametrize("seed", range(COUNT))
def test_generated_models_of_one_size(seed):
    shape = random.Random(-seed).choice([[SIZE] * 2, [SIZE] * 3, [1, SIZE, SIZE], [SIZE] * 4])
    model, args = generated(seed), (torch.randn(shape), torch.randn(SIZE, SIZE))
    module = rewritten(model, args).module(check_guards=False)
    close(module(*args), model(*args), 1e-3)
    close(WithReferences(module).run(*args), model(*args), 1e-3)
