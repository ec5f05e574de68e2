"""`torch.compile(model, backend="wave")`."""

import copy
import logging

import pytest
import torch
import torch.nn.functional as F
from helpers import Function, close
from torch import nn

from wave_lang._codegen.cpu.target import CpuTarget
from wave_lang.errors import CompileError


@pytest.fixture(autouse=True)
def left(caplog):
    torch.compiler.reset()
    caplog.set_level(logging.INFO, "wave_lang.backend")
    return lambda: " ".join(x.getMessage() for x in caplog.records if x.name == "wave_lang.backend")


def block():
    def forward(norm, qkv, out, x):
        q, k, v = qkv(norm(x)).unflatten(-1, (3, 2, 16)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return (x + F.gelu(out(mixed.transpose(1, 2).flatten(2)))).cumsum(1)

    return Function(forward, nn.LayerNorm(32), nn.Linear(32, 96), nn.Linear(32, 32))


@torch.no_grad()
def test_inference_at_any_size_sees_new_weights(left):
    model = block()
    compiled = torch.compile(model, backend="wave", fullgraph=True, dynamic=True)
    for x in (torch.randn(2, 9, 32), torch.randn(3, 70, 32)):
        close(compiled(x), model(x))
        model.layers[1].weight.data.mul_(-2)
        close(compiled(x), model(x))
    assert not left()


@torch.no_grad()
def test_static_graphs_share_operators_at_other_sizes_and_strides():
    model = block()
    compiled = torch.compile(model, backend="wave", fullgraph=True, dynamic=False)
    for x in (torch.randn(1, 1, 32), torch.randn(9, 2, 32).transpose(0, 1)):
        first, expected = compiled(x), model(x)
        model.layers[1].weight.data.mul_(-2)
        close(compiled(x), model(x))
        close(first, expected)


def test_training_follows_pytorch(left):
    ours, x = block(), torch.randn(2, 70, 32)
    theirs = copy.deepcopy(ours)
    for model, call in ((ours, torch.compile(ours, backend="wave")), (theirs, theirs)):
        optimiser = torch.optim.SGD(model.parameters(), 0.01)
        for _ in range(3):
            optimiser.zero_grad()
            call(x).square().mean().backward()
            optimiser.step()
    close(ours.state_dict(), theirs.state_dict(), 1e-3)
    assert not any(name in left() for name in ("attention", "layer_norm", "mm.", "cumsum"))


@torch.no_grad()
def test_images_graph_breaks_and_other_dtypes(left):
    def forward(conv, norm, x):
        x = F.max_pool2d(norm(conv(x)).relu(), 2)
        torch._dynamo.graph_break()
        return x.view(2, -1).double().softmax(-1)

    model = Function(forward, nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8)).eval()
    x = torch.randn(2, 3, 12, 12)
    close(torch.compile(model, backend="wave")(x), model(x))
    assert "softmax" in left() and "convolution" not in left()


@pytest.mark.parametrize("is_dynamic", [False, True])
def test_groups_take_tensors_in_any_layout_in_both_directions(left, is_dynamic):
    def function(x, y):
        pooled = F.avg_pool2d(F.group_norm(x * y[::2, None, None], 4), 2)
        return pooled.softmax(1)[:, 1:].sin(), (x.mT @ x).amax((0, 2)), x[0]

    compiled = torch.compile(function, backend="wave", fullgraph=True, dynamic=is_dynamic)
    x = torch.randn(3, 20, 24, 16).permute(0, 3, 1, 2).requires_grad_()
    y = torch.randn(32, 3)[:, 1].requires_grad_()
    found, expected = compiled(x, y), function(x, y)
    close(found, expected, 1e-3)
    seeds = [torch.randn_like(own) for own in expected]
    close(*(torch.autograd.grad(own, (x, y), seeds) for own in (found, expected)), 1e-3)
    assert not any(name in left() for name in ("softmax", "aten.sin", "bmm"))


def test_pytorch_runs_the_primitives_of_a_group_that_cannot_be_compiled(monkeypatch, left):
    def function(x):
        x = F.max_pool1d(x.cumsum(1), 3).flip(0)
        return x.softmax(0), x.sum(), x.cummax(1).values.view(torch.int32)

    def refuse(*_):
        raise CompileError("it is refused")

    monkeypatch.setattr(CpuTarget, "compile", refuse)
    x = torch.randint(-3, 4, (50, 300)).float()
    close(torch.compile(function, backend="wave")(x), function(x))
    assert "since it is refused" in left()
