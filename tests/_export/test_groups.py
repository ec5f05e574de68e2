"""Whatever no library kernel takes is fused into kernels of its own."""

import math

import pytest
import torch
import torch.nn.functional as F
from helpers import Function, by_stock_iree, close, kernels_of, unverified
from torch import nn
from torch.export import Dim

from wave_lang import aot
from wave_lang._codegen import iree_compile
from wave_lang._codegen.cpu.target import CpuTarget
from wave_lang._export.group import rewrite
from wave_lang.errors import ArgumentError


def exported_as(function, *args, shapes=None):
    model = function if isinstance(function, nn.Module) else Function(function)
    return aot.export(model.eval(), args=args, dynamic_shapes=shapes and (shapes,))


def images(x):
    return x.permute(0, 3, 1, 2)


CASES = {
    "elementwise": (lambda x: torch.where(x > 0, x.sin(), x.flip(1) * 2).half(), "elementwise"),
    "integers": (lambda x: ((x * 9).long() % 5 << 2) // 3 + (x < 0), "elementwise"),
    "moves": (lambda x: F.pad(torch.cat([x, x[..., ::2]], 3), (1, 2)).transpose(1, 2), "copy"),
    "norm along channels": (lambda x: x * torch.rsqrt((x * x).mean(1, keepdim=True)), "reduction"),
    "softmax along rows": (lambda x: x.softmax(2), "reduction"),
    "everything": (lambda x: (x * x).sum(), "reduction (sum_in_double) (_to_copy)"),
    "argmax": (lambda x: x.argmax(1), "reduction"),
    "scan": (lambda x: (x + 1).cumsum(-1).relu(), "scan"),
    "a scan's end as an index": (lambda x: x[:, (x[0, :, 0, 0] > 0).cumsum(0)[-2:-1]] * 2, None),
    "two activations": (lambda x: (x.mT @ x.sigmoid()).tanh(), "matmul"),
    "resizing": (lambda x: F.interpolate(x, scale_factor=1.5, mode="bilinear"), None),
    "pooling": (lambda x: F.avg_pool2d(x, 3, 2, 1, count_include_pad=False), None),
    "softmax of a pool": (lambda x: F.max_pool2d(images(x)[:, :16], 2).softmax(1), None),
    "group norm": (lambda x: F.group_norm(images(x), 8).permute(0, 2, 3, 1), None),
}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("is_dynamic", [False, pytest.param(True, marks=pytest.mark.sampled(2))])
def test_a_group(name, is_dynamic):
    (function, expected), x = CASES[name], torch.randn(3, 20, 26, 32)
    sizes = dict.fromkeys([0, 1, 2], Dim.DYNAMIC)
    exported = exported_as(function, x, shapes=(sizes,) if is_dynamic else None)
    if expected and not is_dynamic:
        assert kernels_of(exported) == expected
    loaded = unverified(exported)
    for given in [x, torch.randn(2, 77, 5, 32)][: 1 + is_dynamic]:
        given[0, 1, 2, 3] = math.nan if name in ("argmax", "pooling") else 0
        close(loaded(given), function(given), 1e-3)


def test_a_group_has_a_plain_body_for_stock_iree(tmp_path):
    def function(x, rows):
        return (x[rows].t() + 1).softmax(0).cumsum(1), x.sort(0, descending=True)[1], x.topk(3)[0]

    args = torch.randn(90, 50), torch.randint(90, (70,))
    exported = exported_as(function, *args)
    assert {"sort", "topk"} < set(kernels_of(exported).split())
    close(unverified(exported)(*args), function(*args))
    close(by_stock_iree(exported, tmp_path)(*args), function(*args))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64, torch.int8, torch.bool])
@pytest.mark.sampled(2)
def test_small_groups_of_any_dtype_are_right(dtype, monkeypatch):
    def function(x, y):
        joined = torch.cat([x, y.t()]).roll(2, 0)
        return (
            joined.amax(0),
            joined.sum(1),
            (x * y.t() + x).float(),
            joined.cumsum(1),
            x == y[0, 0],
        )

    monkeypatch.setattr(rewrite, "FEWEST_ELEMENTS", 0)
    args = ((torch.randn(5, 7) * 3).round().to(dtype), (torch.randn(7, 5) * 3).round().to(dtype))
    exported = exported_as(function, *args)
    assert "(" not in kernels_of(exported)
    close(unverified(exported)(*args), function(*args))


def test_the_report_says_why_a_layer_has_no_kernel():
    class Scatter(nn.Module):
        def forward(self, x):
            return x.scatter(1, x.argmax(1, keepdim=True), 0.0)

    exported = exported_as(nn.Sequential(nn.Linear(8, 64), Scatter()), torch.randn(64, 8))
    report = exported.report()
    assert report[0].layer == "0" and report[0].kernel.startswith("linear")
    (scatter,) = (x for x in report if x.operator == "put")
    assert (scatter.layer, scatter.kernel) == ("1", None)
    assert f"put: no kernel, as {scatter.reason}" in str(report)


def test_a_second_export_takes_its_kernels_from_the_cache(monkeypatch):
    model = nn.Sequential(nn.Linear(24, 88), nn.Softmax(0), nn.Linear(88, 8))
    x = torch.randn(40, 24)
    first = unverified(exported_as(model, x))(x)
    monkeypatch.setattr(CpuTarget, "lower", lambda *_: pytest.fail("a kernel is lowered again"))
    monkeypatch.setattr(
        iree_compile, "object_of", lambda *_: pytest.fail("a kernel is compiled again")
    )
    assert torch.equal(unverified(exported_as(model, x))(x), first)
    close(first, model(x))


SCATTERS = {
    "rows": lambda x, at, y: x.index_add(0, at[:, 0], y * 2),
    "repeated places": lambda x, at, y: x.scatter_reduce(0, at[:, :1].expand_as(y), y, "amax"),
    "columns": lambda x, at, y: x.T.scatter_add(1, at.T, y.T),
    "the last of equal places": lambda x, at, y: x.scatter(0, at, y),
    "from the end": lambda x, at, y: x.index_put([-1 - at[:, 0]], y[0], accumulate=True),
}


@pytest.mark.parametrize("name", SCATTERS)
def test_scatters_keep_their_order_on_all_threads(name):
    def examples(rows, count):
        return torch.randn(rows, 70), torch.randint(rows, (count, 70)), torch.randn(count, 70)

    function, shapes = SCATTERS[name], ({0: Dim.DYNAMIC},) * 3
    exported = exported_as(function, *examples(9, 200), shapes=shapes if name == "rows" else None)
    assert "scatter" in kernels_of(exported)
    loaded, (x, at, y) = unverified(exported), examples(*(30, 7) if name == "rows" else (9, 200))
    close(loaded(x, at, y), function(x, at, y))
    at[3] = 99
    with pytest.raises(ArgumentError, match="out of range"):
        loaded(x, at, y)


@pytest.mark.parametrize("function", [F.elu, lambda x: torch.where(x < 0, x.tanh() * x, x)])
def test_a_costly_choice_is_right_whether_or_not_a_lane_wants_it(function):
    x = torch.rand(9, 1001)
    x[2], x[5, ::97], x[6, -1] = -x[2], -3, math.nan
    close(unverified(exported_as(function, x))(x), function(x))
