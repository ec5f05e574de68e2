"""A model's heavy operations become library kernels where that is right, and only there."""

import math

import pytest
import torch
import torch.nn.functional as F
from helpers import Function, close, compiled
from torch import nn
from torch.export import Dim

from wave_lang.aot import current_aot_decompositions
from wave_lang.rewrites.model import rewrite_model

sdpa = F.scaled_dot_product_attention


def check(model, args, expected, tolerance=1e-4):
    """The new graph calls just `expected` (kernels in capitals); it and the VMFB are right."""
    model = model.eval().requires_grad_(False)
    program = rewrite_model(torch.export.export(model, args), current_aot_decompositions())
    called = [str(n.target).split(".")[:2] for n in program.graph.nodes if n.op == "call_function"]
    work = [name if space == "aten" else name.rpartition("_")[0].upper() for space, name in called]
    assert [name for name in work if name not in ("reshape", "clone")] == expected
    close(program.module()(*args), model(*args), tolerance)
    close(compiled(model, *args)(*args), model(*args), tolerance)


@pytest.mark.parametrize(
    "activation",
    [nn.ReLU(), nn.GELU(), nn.GELU("tanh"), nn.SiLU(), nn.Sigmoid(), nn.Tanh()],
    ids=str,
)
def test_bias_activation_and_residual_are_fused(activation):
    model = Function(
        lambda f, drop, x, r: r + drop(activation(f(x))), nn.Linear(70, 33), nn.Dropout()
    )
    check(model, (torch.randn(2, 5, 70) * 30, torch.randn(2, 5, 33)), ["LINEAR"])


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda f, x: (y := f(x)).relu() * y, ["LINEAR", "relu", "mul"]),
        (lambda f, x: torch.add(f(x), x, alpha=2), ["LINEAR", "add"]),
        (lambda f, x: (y := f(x)) + y, ["LINEAR", "add"]),
        (lambda f, x: f(x) + f.bias, ["LINEAR", "add"]),
        (lambda f, x: f(x) + 1, ["LINEAR", "add"]),
        (lambda f, x: f(x) + f(x * 2), ["mul", "LINEAR", "LINEAR"]),
        (lambda f, x: F.linear(x, x), ["LINEAR"]),
        (lambda f, x: f(x.sum(0)), ["sum", "LINEAR"]),
        (lambda f, x: torch.addmm(f.bias, x, f.weight), ["LINEAR"]),
        (lambda f, x: torch.addmm(f.bias, x, f.weight, beta=2), ["addmm"]),
        (lambda f, x: torch.addmm(x, x, f.weight), ["addmm"]),
    ],
)
def test_what_cannot_be_fused_is_left(function, expected):
    check(Function(function, nn.Linear(12, 12)), (torch.randn(5, 12),), expected)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 2e-2), (torch.half, 3e-3)])
def test_narrow_weights(dtype, tolerance):
    model = nn.Sequential(nn.Linear(2100, 40, bias=False), nn.LayerNorm(40)).to(dtype)
    check(model, (torch.randn(7, 2100).to(dtype),), ["LINEAR", "LAYER_NORM"], tolerance)


def test_f64_is_left_to_iree():
    layer, x = nn.Linear(6, 5).double().requires_grad_(False), torch.randn(3, 6).double()
    close(compiled(layer, x)(x), layer(x), 1e-12)


@pytest.mark.parametrize("options", [{}, {"bias": False}, {"elementwise_affine": False}])
def test_layer_norm_over_two_axes(options):
    norm = nn.LayerNorm([3, 7], eps=0.1, **options)
    for parameter in norm.parameters():
        nn.init.normal_(parameter)
    check(norm, (torch.randn(2, 4, 3, 7) + 100,), ["LAYER_NORM"])


def heads(queries=70, keys=90, batch=(2, 3)):
    return tuple(torch.randn(*batch, *size) for size in [(queries, 16), (keys, 16), (keys, 24)])


def test_heads_are_read_and_written_in_place():
    def attend(*qkv):
        return sdpa(*(x.transpose(1, 2) for x in qkv), scale=0.3).transpose(1, 2).flatten(2)

    check(Function(attend), tuple(x.transpose(1, 2).contiguous() for x in heads()), ["ATTENTION"])


@pytest.mark.parametrize("sizes", [(130, 130, (2, 3)), (70, 200, (2,)), (200, 70, ())])
def test_causal_attention(sizes):
    check(Function(lambda *qkv: sdpa(*qkv, is_causal=True)), heads(*sizes), ["ATTENTION"])


@pytest.mark.parametrize("shape", [(70, 90), (2, 1, 1, 90), (2, 3, 70, 90)])
def test_masks_that_hide_a_whole_row_or_its_first_tile(shape):
    mask = torch.rand(shape) < 0.7
    mask.view(-1, 90)[0] = False
    mask.view(-1, 90)[1, :64] = False
    check(Function(sdpa), (*heads(), mask), ["ATTENTION"])


def test_added_masks():
    mask = torch.randn(70, 90)
    mask[0], mask[1], mask[2, :64] = -math.inf, torch.finfo().min, -math.inf
    check(Function(sdpa), (*heads(), mask), ["ATTENTION"])


def test_attention_that_the_kernel_does_not_take_is_still_right():
    q, k, v = heads(9, 11, (2, 4))
    model, args = Function(lambda *qkv: sdpa(*qkv, enable_gqa=True)), (q, k[:, :2], v[:, :2])
    close(compiled(model, *args)(*args), model(*args))


def test_a_transformer_layer_with_dynamic_batch_and_length():
    layer = nn.TransformerEncoderLayer(32, 4, 48, batch_first=True, activation="gelu")
    model = Function(lambda f, x: f(x), layer).requires_grad_(False)
    loaded = compiled(model, torch.randn(2, 5, 32), shapes=({0: Dim.DYNAMIC, 1: Dim.DYNAMIC},))
    for x in (torch.randn(1, 1, 32), torch.randn(3, 77, 32)):
        close(loaded(x), model(x))
