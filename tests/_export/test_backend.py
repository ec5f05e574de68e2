"""`torch.compile(model, backend="wave")`."""

import copy
import logging

import pytest
import torch
import torch.nn.functional as F
from helpers import Function, close
from torch import nn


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
    assert left() == "left to PyTorch: aten.cumsum.default (1)"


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
    assert "cumsum" in left()
    assert not any(name in left() for name in ("attention", "layer_norm", "mm."))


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
