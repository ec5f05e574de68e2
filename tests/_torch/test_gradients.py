"""Gradients that are given as kernels, and those of the library's layers."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from helpers import K, M, N, close, gemm

import wave_lang.kernel.lang as tkl
import wave_lang.kernel.wave as tkw
from wave_lang.errors import ArgumentError, SignatureError, UnsupportedError
from wave_lang.kernel.wave.nn import functional as W

Matrix = tkl.Memory[M, N, tkl.f32]


def check(ours, theirs, *inputs, tolerance=1e-4):
    leaves = [x.requires_grad_() for x in inputs if x.is_floating_point()]
    actual, expected = ours(*inputs), theirs(*inputs)
    close(actual, expected, tolerance)
    seed = torch.randn_like(expected)
    close(*(torch.autograd.grad(y, leaves, seed) for y in (actual, expected)), tolerance)


@tkw.wave()
def rounded(x: Matrix, out: Matrix):
    tkw.write(tkw.cast(tkw.cast(tkw.read(x), tkl.f8e5m2), tkl.f32), out)


def test_a_gradient_that_cannot_be_derived_can_be_given():
    @tkw.wave()
    def straight_through(grad_out: Matrix, out: Matrix, grad_x: Matrix):
        tkw.write(tkw.select(tkw.read(out) > 0, tkw.read(grad_out), 0.0), grad_x)

    x = torch.tensor([[-1.0, 2.2]], requires_grad=True)
    with pytest.raises(UnsupportedError, match=r"(?s)rounds to f8e5m2.*grad_out and writes grad_x"):
        tkw.torch_op(rounded)(x).sum().backward()
    op = tkw.torch_op(rounded, backward=straight_through)
    op(x).sum().backward()
    assert x.grad.tolist() == [[0, 1]]
    torch.library.opcheck(op, (x,))


def test_backward_kernels_that_do_not_fit():
    @tkw.wave()
    def misnamed(gradient: Matrix, grad_x: Matrix):
        tkw.write(tkw.read(gradient), grad_x)

    with pytest.raises(SignatureError, match=r"(?s)reads 'gradient'.*x, out, grad_out"):
        tkw.torch_op(rounded, backward=misnamed)

    @tkw.wave()
    def to_a(grad_c: Matrix, b: tkl.Memory[N, K, tkl.f32], grad_a: tkl.Memory[M, K, tkl.f32]):
        @tkw.iterate(N, init_args=[tkl.Register[M, K, tkl.f32](0.0)])
        def total(acc):
            return tkw.mma(tkw.read(grad_c), tkw.read(b), acc)

        tkw.write(total, grad_a)

    op, b = tkw.torch_op(gemm(), backward=[to_a]), torch.randn(4, 6)
    check(lambda a: op(a, b), lambda a: a @ b.T, torch.randn(5, 6))
    with pytest.raises(UnsupportedError, match="no backward kernel of gemm writes grad_b"):
        op(b, b.requires_grad_()).sum().backward()


@pytest.mark.parametrize(
    ("name", "call", "shapes"),
    [
        ("linear", lambda f, *x: f(*x), [(2, 70, 33), (20, 33), (20,)]),
        ("softmax", lambda f, x: f(x, dim=1), [(3, 50, 4)]),
        ("layer_norm", lambda f, x, *p: f(x, (3, 9), *p), [(2, 70, 3, 9), (3, 9), (3, 9)]),
        ("rms_norm", lambda f, x, w: f(x, (40,), w), [(90, 40), (40,)]),
    ],
)
def test_the_librarys_layers(name, call, shapes):
    ours, theirs = (partial(call, getattr(space, name)) for space in (W, F))
    check(ours, theirs, *map(torch.randn, shapes))


@pytest.mark.parametrize("kind", ["plain", "causal", "masked"])
@pytest.mark.sampled(3)
def test_the_librarys_attention(kind):
    mask = torch.where(torch.rand(130, 200) < 0.3, -math.inf, torch.randn(130, 200))
    mask[0] = -math.inf
    options = {"causal": {"is_causal": True}, "masked": {"attn_mask": mask, "scale": 0.2}}.get(
        kind, {}
    )
    ours, theirs = (
        lambda *x, f=space.scaled_dot_product_attention: f(*x, **options, enable_gqa=True)
        for space in (W, F)
    )
    check(
        ours,
        theirs,
        torch.randn(2, 4, 130, 16),
        torch.randn(2, 2, 200, 16),
        torch.randn(2, 2, 200, 24),
    )


def test_attention_saves_nothing_quadratic():
    sizes, x = [], torch.randn(1, 1, 512, 8, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(
        lambda x: sizes.append(x.numel()) or x, lambda x: x
    ):
        W.wave_sdpa(x, x, x).sum().backward()
    assert sizes and max(sizes) == x.numel()


def test_a_layer_names_the_argument_that_is_wrong():
    x = torch.ones(2, 3)
    with pytest.raises(ArgumentError, match=r"'weight' is torch\.float64"):
        W.linear(x, x.double())
    with pytest.raises(ArgumentError, match="normalized_shape"):
        W.layer_norm(x, (2,))
    with pytest.raises(ArgumentError, match="dropout_p"):
        W.scaled_dot_product_attention(x, x, x, dropout_p=0.1)


def test_the_layers_compile_whole_with_dynamic_sizes():
    def model(f, x):
        return f.softmax(f.layer_norm(f.scaled_dot_product_attention(x, x, x), [8], eps=0.1), -1)

    compiled = torch.compile(partial(model, W), backend="aot_eager", fullgraph=True, dynamic=True)
    check(compiled, partial(model, F), torch.randn(2, 3, 9, 8))
