"""Five kernels that PyTorch has no operator for, each with the same work in PyTorch."""

import math

import torch
import torch.nn.functional as F

import wave_lang.kernel.lang as tkl
import wave_lang.kernel.wave as tkw

B, M, N, K, D, E = tkl.sym.B, tkl.sym.M, tkl.sym.N, tkl.sym.K, tkl.sym.D, tkl.sym.E
f32, i32 = tkl.f32, tkl.i32
ROWS = [tkw.WorkgroupConstraint(M, 64, 0), tkw.TilingConstraint(N, 64)]


@tkw.wave()
def swiglu(
    x: tkl.Memory[M, K, f32],
    gate: tkl.Memory[N, K, f32],
    up: tkl.Memory[N, K, f32],
    out: tkl.Memory[M, N, f32],
):
    @tkw.iterate(K, init_args=[tkl.Register[M, N, f32](0.0)] * 2)
    def products(g, u):
        rows = tkw.read(x)
        return tkw.mma(rows, tkw.read(gate), g), tkw.mma(rows, tkw.read(up), u)

    g, u = products
    tkw.write(g * u / (1.0 + tkw.exp(-g)), out)


def swiglu_in_torch(x, gate, up):
    return F.silu(x @ gate.T) * (x @ up.T)


@tkw.wave(ROWS)
def linear_cross_entropy(
    x: tkl.Memory[M, K, f32],
    weight: tkl.Memory[N, K, f32],
    label: tkl.Memory[M, i32],
    loss: tkl.Memory[M, f32],
):
    rows, labels = tkw.read(x), tkw.read(label)

    @tkw.iterate(N, init_args=[tkl.Register[M, f32](v) for v in (-1e30, 0.0, 0.0)])
    def classes(top, total, chosen):
        logits = tkw.mma(rows, tkw.read(weight), tkl.Register[M, N, f32](0.0))
        new_top = tkw.max(logits, top, dim=N)
        total = tkw.sum(tkw.exp(logits - new_top), total * tkw.exp(top - new_top), dim=N)
        own = tkw.select(tkw.eq(tkw.self_index(N, i32), labels), logits, 0.0)
        return new_top, total, tkw.sum(own, chosen, dim=N)

    top, total, chosen = classes
    tkw.write(top + tkw.log(total) - chosen, loss)


def linear_cross_entropy_in_torch(x, weight, label):
    return F.cross_entropy(x @ weight.T, label.long(), reduction="none")


@tkw.wave([*ROWS, tkw.WorkgroupConstraint(B, 1, 1)])
def capped_attention(
    q: tkl.Memory[B, M, D, f32],
    k: tkl.Memory[B, N, D, f32],
    v: tkl.Memory[B, N, E, f32],
    out: tkl.Memory[B, M, E, f32],
):
    """Scores are capped softly at 30."""
    queries = tkw.read(q) * (1 / 8 / 30)
    lowest, none = tkl.Register[B, M, f32](-math.inf), tkl.Register[B, M, f32](0.0)

    @tkw.iterate(N, init_args=[lowest, none, tkl.Register[B, M, E, f32](0.0)])
    def keys(row_max, total, acc):
        scores = tkw.mma(queries, tkw.read(k), tkl.Register[B, M, N, f32](0.0))
        scores = tkw.tanh(scores) * (30 * math.log2(math.e))
        new_max = tkw.max(scores, row_max, dim=N)
        decay, weights = tkw.exp2(row_max - new_max), tkw.exp2(scores - new_max)
        total = tkw.sum(weights, total * decay, dim=N)
        return new_max, total, tkw.mma(weights, tkw.read(v), acc * decay)

    _, total, acc = keys
    tkw.write(acc / total, out)


def capped_attention_in_torch(q, k, v):
    return (30 * torch.tanh(q @ k.mT / 8 / 30)).softmax(-1) @ v


@tkw.wave(ROWS)
def nearest_distance(
    points: tkl.Memory[M, D, f32], centres: tkl.Memory[N, D, f32], out: tkl.Memory[M, f32]
):
    x = tkw.read(points)

    @tkw.iterate(N, init_args=[tkl.Register[M, f32](math.inf)])
    def best(least):
        c = tkw.read(centres)
        dots = tkw.mma(x, c, tkl.Register[M, N, f32](0.0))
        return tkw.min(tkw.sum(c * c, dim=D) - 2.0 * dots, least, dim=N)

    tkw.write(best + tkw.sum(x * x, dim=D), out)


def nearest_distance_in_torch(points, centres):
    partial = (centres * centres).sum(1) - 2 * points @ centres.T
    return partial.amin(1) + (points * points).sum(1)


@tkw.wave()
def add_norm_quantise(
    x: tkl.Memory[M, N, f32],
    residual: tkl.Memory[M, N, f32],
    weight: tkl.Memory[N, f32],
    out: tkl.Memory[M, N, tkl.i8],
):
    row = tkw.read(x) + tkw.read(residual)
    scale = tkw.rsqrt(tkw.sum(row * row, dim=N) / N + 1e-6)
    tkw.write(tkw.cast(tkw.roundeven(row * scale * tkw.read(weight) * 16.0), tkl.i8), out)


def add_norm_quantise_in_torch(x, residual, weight):
    normed = F.rms_norm(x + residual, weight.shape, weight, 1e-6)
    return (normed * 16).round().clamp(-128, 127).to(torch.int8)


def cases():
    """Each kernel, its peer, its inputs and its multiply-adds."""
    rows = torch.randn

    def weights(*shape):
        return torch.randn(shape) / math.sqrt(shape[-1])

    labels = torch.randint(0, 32000, (512,), dtype=torch.int32)
    yield swiglu, swiglu_in_torch, (rows(256, 576), *weights(2, 1536, 576)), 2 * 256 * 576 * 1536
    inputs = rows(512, 384), weights(32000, 384), labels
    yield linear_cross_entropy, linear_cross_entropy_in_torch, inputs, 512 * 384 * 32000
    inputs = tuple(rows(8, 1024, 64) for _ in "qkv")
    yield capped_attention, capped_attention_in_torch, inputs, 2 * 8 * 1024 * 1024 * 64
    inputs = rows(8192, 64), torch.randn(1024, 64)
    yield nearest_distance, nearest_distance_in_torch, inputs, 8192 * 1024 * 64
    inputs = rows(1024, 1024), rows(1024, 1024), torch.randn(1024)
    yield add_norm_quantise, add_norm_quantise_in_torch, inputs, 0
