"""PyTorch's operators in exported models. `benchmarks/operators.py` tries them all."""

import math
import random
import runpy

import pytest
import torch
import torch.nn.functional as F
from helpers import ROOT, Function, close, compiled, same
from sampling import seeds
from torch import nn
from torch.export import Dim
from torch.export.experimental import _export_forward_backward

from wave_lang import aot
from wave_lang.errors import ArgumentError, CompileError

OTHERS = (ROOT / "docs/operators.md").read_text().partition("## The table")[2].split("`")[1::2]


@pytest.fixture(scope="module")
def opinfo():
    return runpy.run_path(str(ROOT / "benchmarks/operators.py"))


@pytest.mark.parametrize("seed", seeds(7))
def test_an_entry_that_the_docs_count_as_passing(opinfo, seed):
    name = random.Random(seed).choice([x for x in opinfo["ENTRIES"] if x not in OTHERS])
    result = opinfo["check"](name, 2)
    assert result["status"] == "pass", result


def agree(function, *args, shapes=None, others=(), tolerance=1e-4):
    loaded = compiled(Function(function), *args, shapes=shapes)
    for given in (args, *others):
        close(loaded(*given), function(*given), tolerance)
    return loaded


def test_integers_are_exact():
    def function(big, small, signed):
        floors = big // 1, small // 2, signed // 2, signed % 3, torch.fmod(signed, 3), signed >> 1
        truths = (small > 100) & (signed < 0), torch.diff(small > 100), small.sum(), signed**3
        return *floors, *truths, small + 200, small.float(), small.max(), signed.abs().cumsum(0)

    big, small = torch.tensor([16777217, -(2**62) - 1]), torch.tensor([255, 7], dtype=torch.uint8)
    agree(function, big, small, torch.tensor([-7, 7], dtype=torch.int8), tolerance=0)


def test_histograms_and_expm1():
    def function(x):
        counts, edges = torch.histogramdd(x, [2, 3], weight=x[:, 0], density=True)
        return counts, *edges, torch.expm1(x * 1e-6) * 1e6, torch.expm1(x.double() - 0.5)

    agree(function, torch.rand(9, 2), tolerance=1e-5)


def test_nan_and_infinity_pass_through():
    def function(x):
        extremes = x.max(), x.argmin(), x.cummax(0)[0], x.sort(descending=True, stable=True)[1]
        pooled = F.max_pool1d(x[None], 2, return_indices=True)
        return x.clamp(0, 1), x.relu(), x * 0, x**3, 2**x, x.round(), x.log1p(), *extremes, *pooled

    agree(function, torch.tensor([math.inf, -2.5, math.nan, -math.inf, 0.5, -0.0]))


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-12), (torch.bfloat16, 2e-2)])
def test_a_model_keeps_its_dtype(dtype, tolerance):
    def function(linear, conv, x):
        y = conv(F.gelu(linear(x))[None])[0]
        curves = y.tanh(), y.sin(), y.cos(), y.abs().log(), y.abs() ** 1.7, y.atan(), y.exp2()
        return y.softmax(-1), y.sigmoid(), y % 0.3 if dtype == torch.float64 else y, *curves

    model = Function(function, nn.Linear(6, 9), nn.Conv1d(4, 3, 2)).to(dtype).requires_grad_(False)
    x = 3 * torch.randn(4, 6, dtype=dtype)
    close(compiled(model, x)(x), model(x), tolerance)


def test_sizes_that_depend_on_data():
    def function(x):
        positive = x[x > 0]
        return positive * 2, positive.sum(), x.round().unique(), torch.where(x < 0)[1]

    others = [(-torch.ones(5, 4),), (torch.randn(1, 4),)]
    agree(function, torch.randn(3, 4), shapes=({0: Dim("n")},), others=others)


def test_cond_and_while_loop():
    def function(x, limit):
        y = torch.cond(x.sum() > 0, lambda x: x.sin() + limit, lambda x: -x, (x,))
        count = torch.zeros((), dtype=torch.int64)
        return torch.while_loop(
            lambda n, y: y.abs().sum() < limit, lambda n, y: (n + 1, y * 2), (count, y)
        )

    others = [(-torch.ones(7), torch.tensor(100.0)), (torch.ones(2), torch.tensor(0.0))]
    agree(function, torch.rand(3), torch.tensor(50.0), shapes=({0: Dim("n")}, None), others=others)


@pytest.mark.parametrize("shape", [(2, 6, 4), (3, 7)])
def test_singular_vectors_and_eigenvectors(shape):
    def function(x):
        return *torch.linalg.svd(x), *torch.linalg.eigh(x.mT @ x)

    x = torch.randn(shape)
    x[..., 1], x[..., 2, :] = x[..., 0], 0
    loaded = aot.load(aot.export(Function(function), args=(x,)).compile(None).map_memory())
    left, values, right, eigenvalues, vectors = loaded(x)
    count = values.shape[-1]
    close(values, torch.linalg.svdvals(x))
    close(left[..., :count] * values[..., None, :] @ right[..., :count, :], x)
    close(vectors * eigenvalues[..., None, :] @ vectors.mT, x.mT @ x)
    for basis in (left, right, vectors):
        close(basis @ basis.mT, torch.eye(basis.shape[-1]).expand_as(basis))


def test_unique_slices():
    def function(x):
        return *x.unique(True, True, True, 0), *x.unique_consecutive(True, True, 1)

    agree(function, torch.randint(2, (9, 3)), others=[(torch.randint(2, (9, 3)),)])


def test_images_of_any_size():
    def function(conv, up, x):
        y = F.max_pool2d(conv(F.pad(x, (1, 1, 1, 1), "reflect")), 3, 2, 1)
        larger = F.interpolate(y, scale_factor=2, mode="bilinear")
        return up(y), larger, F.adaptive_avg_pool2d(y, 3), F.avg_pool2d(y, 2, ceil_mode=True)

    model = Function(function, nn.Conv2d(2, 4, 3), nn.ConvTranspose2d(4, 2, 3, 2, 1, groups=2))
    free = ({0: Dim.DYNAMIC, 2: Dim.DYNAMIC, 3: Dim.DYNAMIC},)
    loaded = compiled(model.requires_grad_(False), torch.randn(2, 2, 12, 14), shapes=free)
    for x in (torch.randn(1, 2, 9, 21), torch.randn(3, 2, 16, 8)):
        close(loaded(x), model(x))


def test_long_and_dynamic_sorts():
    def function(x):
        values, order = x.sort(stable=True)
        return values, order, x.topk(2)[0], torch.searchsorted(values, x), x.logcumsumexp(1)

    others = [(torch.randn(2, n).round(decimals=1),) for n in (2, 64, 1001)]
    agree(function, torch.randn(2, 5), shapes=({1: Dim("n", min=2)},), others=others)


def test_linear_algebra_and_its_errors():
    def function(a, b):
        lower = torch.linalg.cholesky(a)
        solved = torch.linalg.solve_triangular(lower, b, upper=False), torch.linalg.solve(a, b)
        return lower, *solved, torch.linalg.inv(a), *torch.linalg.lu_factor(b), *torch.linalg.qr(b)

    a, b = torch.randn(2, 2, 7, 7)
    loaded = agree(function, a @ a.mT + torch.eye(7), b)
    with pytest.raises(ArgumentError, match="not positive-definite"):
        loaded(-torch.eye(7).expand(2, 7, 7), b)


def test_complex_numbers_and_a_long_transform():
    def function(x, turns):
        rotated = torch.view_as_real(torch.view_as_complex(x.view(-1, 2)) * turns)
        return rotated, torch.fft.rfft(x), torch.fft.ifft(turns).abs()

    agree(function, torch.randn(400), torch.polar(torch.ones(200), torch.rand(200)))


def test_a_backward_graph():
    def loss(conv, norm, table, x, ids):
        y = F.avg_pool2d(F.max_pool2d(conv(x).relu(), 2, 1), 2, padding=1).flatten(1)
        return F.cross_entropy(norm(y[:, :6] + table(ids)), ids)

    layers = nn.Conv2d(2, 4, 3, 2, 1, groups=2), nn.LayerNorm(6), nn.Embedding(5, 6)
    model, args = Function(loss, *layers), (torch.randn(3, 2, 8, 7), torch.tensor([1, 4, 1]))
    joint = _export_forward_backward(torch.export.export(model, args))
    value = model(*args)
    expected = value.detach(), *torch.autograd.grad(value, list(model.parameters()))
    close(aot.load(aot.export(joint).compile(None).map_memory())(*args), expected)


def test_a_sum_that_is_used_along_two_axes():
    agree(lambda x: (lambda s: s[:, None] * s)(x.sum(1)), torch.randn(6, 2))


def test_random_numbers_have_their_distribution():
    def function(weights):
        picks = torch.multinomial(weights, 4000, replacement=True)
        return picks, F.dropout(torch.ones(4000), 0.25), torch.rand(4000), torch.rand(4000)

    loaded = compiled(Function(function), torch.ones(3))
    picks, kept, first, second = loaded(torch.tensor([1.0, 0.0, 3.0]))
    close(picks.bincount() / 4000, torch.tensor([0.25, 0, 0.75]), 0.04)
    close((kept > 0).float().mean(), torch.tensor(0.75), 0.04)
    assert (first != second).any() and (first != loaded(torch.ones(3))[2]).any()


def test_what_pytorch_raises_is_an_error_here_too():
    def function(x, at, divisor):
        return F.one_hot(at, 3), x.index_put([at], x[:1] + 1), at // divisor

    x, at, two = torch.arange(5.0), torch.tensor([2]), torch.tensor(2)
    loaded = agree(function, x, at, two, shapes=({0: Dim("n")}, None, None), tolerance=0)
    for args, problem in [
        ((x, at + 1, two), "one_hot"),
        ((x[:2], at, two), "index_put.* is out of range"),
        ((x[:0], at, two), "empty tensor"),
        ((x, at, two * 0), "divides an integer by zero"),
    ]:
        with pytest.raises(ArgumentError, match=problem):
            loaded(*args)


class Spectrum(nn.Module):
    def forward(self, x):
        return torch.linalg.eigvals(x + 1).real


def test_an_operator_is_refused_by_its_name_and_line():
    with pytest.raises(
        CompileError, match=r"test_operators.py:\d+: aten.linalg_eig.*\n.*eigvals\(x"
    ):
        compiled(Spectrum(), torch.ones(3, 3))


def test_the_table_of_decompositions():
    model, args, gelu = Function(F.gelu), (torch.randn(5),), torch.ops.aten.gelu
    assert "aten.gelu" not in str(aot.export(model, args=args).mlir_module)
    with aot.extend_aot_decompositions(remove_ops=[gelu]) as table:
        assert table == aot.current_aot_decompositions()
        exported = aot.export(model, args=args)
    assert "torch.aten.gelu" in str(exported.mlir_module)
    close(aot.load(exported.compile(None).map_memory())(*args), model(*args))
    with aot.extend_aot_decompositions(from_current=False, add_ops=[gelu.default]) as table:
        table[gelu.default] = lambda x, approximate="none": x * 2
        same(compiled(model, *args)(*args), args[0] * 2)


def test_reductions_of_what_is_constant_along_their_axes():
    def sums(x):
        alike = torch.ones_like(x), torch.full(x.shape, 2), x[:1, :, :, :1].expand(x.shape)
        alike += (torch.arange(2)[:, None, None].expand(x.shape), x * 0 + 3)
        return [(y.sum((0, -1)), y.prod(0), y.sum()) for y in alike]

    model, x = Function(sums), torch.randn(3, 2, 1, 2)
    close(compiled(model, x)(x), model(x))


def test_a_guard_on_indices_that_are_also_used_at_dynamic_sizes():
    model = Function(lambda f, kinds, i: f(i) + f(kinds.gather(1, i)), torch.nn.Embedding(5, 8))
    kinds, i = torch.randint(5, (2, 3, 9)).unbind()
    sizes = {0: Dim.DYNAMIC, 1: Dim.DYNAMIC}
    close(compiled(model, kinds, i, shapes=(sizes, sizes))(kinds, i), model(kinds, i).detach())


def test_a_named_result_is_returned_as_a_tuple():
    model, x = Function(lambda x: {"best": x.topk(2)}), torch.randn(3, 5)
    close(compiled(model, x)(x), {"best": tuple(x.topk(2))})


def test_a_dozen_loops_in_a_row():
    def unpack(factors, pivots):
        return [tuple(torch.lu_unpack(*x)) for x in zip(factors, pivots, strict=True)]

    model, args = (
        Function(unpack),
        [x.contiguous() for x in torch.linalg.lu_factor(torch.randn(13, 3, 3))],
    )
    close(compiled(model, *args)(*args), model(*args))
