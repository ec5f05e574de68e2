"""What no library layer takes, exported for a GPU: products, reductions and loops."""

import math
import re

import pytest
import torch
import torch.nn.functional as F
from helpers import Function, close
from torch import nn
from torch.export import Dim

from wave_lang import aot


def first(layer):
    return Function(lambda f, x: f(x)[0], layer)


def loaded_for(target, model, args, dynamic=()):
    shapes = (tuple(dict.fromkeys(dynamic, Dim.DYNAMIC) for _ in args),)
    exported = aot.export(model.eval(), args=tuple(args), dynamic_shapes=shapes)
    return aot.load(exported.compile(None, target=target, verify=False).map_memory())


def kernels_of(gpu, name):
    code = {x.symbol: x.text for x in gpu.handles if not isinstance(x, str)}
    own = {x for x in gpu.launches if x.startswith(f"wave_{name}")}
    return [code[x].split(f".entry {x}")[1].split(".entry")[0] for x in own]


def deep_attention(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)


def in_a_branch(a, b):
    return torch.cond(a.max() > 0, torch.mm, lambda a, b: -a @ b, (a, b))


PRODUCTS = {
    "batched": (torch.bmm, [(3, 20, 24), (3, 24, 40)], ()),
    "transposed": (lambda a, b: torch.einsum("bkm,bnk->bmn", a, b), [(2, 33, 9), (2, 17, 33)], ()),
    "dynamic": (lambda a, b: a @ b.T, [(10, 24), (19, 24)], (0, 1)),
    "widened": (lambda a, b: (a.float() @ b.float().mT).half(), [(3, 9, 16)] * 2, (0, 1, 2)),
    "in a branch": (in_a_branch, [(16, 24), (24, 16)], ()),
    "deep attention": (deep_attention, [(1, 4, 9, 264), *[(1, 2, 11, 264)] * 2], ()),
}


@pytest.mark.sampled(3)
@pytest.mark.parametrize("name", PRODUCTS)
def test_any_narrow_product_uses_matrix_instructions(gpu, name):
    function, shapes, dynamic = PRODUCTS[name]
    args = [torch.randn(shape).half() for shape in shapes]
    loaded = loaded_for("sm_80", Function(function), args, dynamic)
    close(loaded(*map(gpu.tensor, args)), function(*args), 4e-3)
    products = kernels_of(gpu, "product")
    assert products and all(re.search(r"mma\.sync\S+\.f32\.f16\.f16", x) for x in products)


def test_the_scale_of_attention_is_not_rounded_into_its_queries(gpu):
    args = (6 * torch.randn(3, 2, 2, 16, 24)).bfloat16().unbind()
    loaded = loaded_for("sm_80", Function(F.scaled_dot_product_attention), args)
    exact = F.scaled_dot_product_attention(*(x.float() for x in args))
    torch.testing.assert_close(loaded(*args).float(), exact, rtol=0.01, atol=0.05)


def test_a_factor_that_was_computed_in_f32_is_not_rounded(gpu):
    def function(a, b):
        return (a.float() / 3) @ b.float()

    args = torch.randn(2, 2, 16, 16).half().unbind()
    close(loaded_for("sm_80", Function(function), args)(*args), function(*args), 1e-5)


@pytest.mark.sampled(1)
@pytest.mark.parametrize("settings", [{"proj_size": 16}, {"bidirectional": True}], ids=str)
def test_a_recurrent_layer_uses_matrix_instructions_and_never_waits(gpu, settings):
    model, x = first(nn.LSTM(8, 24, **settings)).half(), torch.randn(3, 2, 8).half()
    with torch.no_grad():
        loaded, given = loaded_for("sm_80", model, [x], (0, 1)), gpu.tensor(torch.cat([x, -x], 1))
        loaded(given)
        with gpu.capture() as replay:
            result = loaded(given)
        replay()
        close(result, model(given), 3e-3)
    products = kernels_of(gpu, "product")
    assert products and all("mma.sync" in x for x in products)


def statistics(x):
    return x.mean((2, 3)), x.sum((0, 2)), x.sum(), x.amax((1, 2)), x.amin(-1), F.group_norm(x, 2)


@pytest.mark.parametrize("dynamic", [(), (0, 2, 3)], ids=["static", "dynamic"])
def test_long_reductions_get_a_kernel(gpu, dynamic):
    x = torch.randn(3, 4, 8, 32) - 5
    loaded = loaded_for("sm_80", Function(statistics), [x], dynamic)
    close(loaded(x), statistics(x), 1e-5)
    x = torch.randn(2, 4, 19, 37) if dynamic else x
    x[0, 0, 0, 0], x[1, 3, 2, 1] = math.nan, -math.inf
    close(loaded(x), statistics(x), 1e-4)
    assert len(kernels_of(gpu, "reduction")) >= 5


def test_a_dynamic_size_that_the_guards_make_1(gpu):
    def function(x):
        return F.max_pool3d(x, 3, 2, 0, (1, 2, 1), return_indices=True)

    shapes = ((dict.fromkeys(range(4), Dim.AUTO),),)
    exported = aot.export(
        Function(function), args=(torch.randn(2, 3, 6, 5),), dynamic_shapes=shapes
    )
    loaded = aot.load(exported.compile(None, target="sm_80", verify=False).map_memory())
    close(loaded(x := torch.randn(3, 4, 5, 9)), function(x))


def test_products_and_reductions_on_vulkan():
    def function(x):
        return (x @ x.mT).amax(-1), x.sum((0, 2)), x.mean()

    x = torch.randn(3, 20, 700) + 1
    close(loaded_for("vulkan", Function(function), [x], (0,))(x), function(x), 1e-5)
