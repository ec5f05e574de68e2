"""Direct, transposed and Winograd convolutions, and torchvision's operators."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from helpers import Function, by_stock_iree, close, compiled, kernels_of, unverified
from torch import nn
from torch.export import Dim

from wave_lang import aot

WINOGRAD = "winograd_patches winograd_products winograd_pixels"
LAYERS = {
    "stem": (lambda: nn.Conv2d(3, 20, 3, 2, 1), (2, 3, 35, 33), "convolution"),
    "odd runs": (lambda: nn.Conv2d(7, 9, (2, 5), padding=(0, 3)), (2, 7, 19, 14), "convolution"),
    "deep": (lambda: nn.Conv1d(700, 17, 3, 2), (1, 700, 21), "convolution"),
    "grouped": (lambda: nn.Conv3d(12, 6, 3, 1, 2, 2, groups=2), (1, 12, 5, 6, 7), "convolution"),
    "depthwise": (lambda: nn.Conv2d(19, 19, 5, 1, 2, groups=19), (2, 19, 9, 18), "depthwise"),
    "planar": (lambda: nn.Conv2d(3, 3, 3, 1, 1, groups=3), (2, 3, 11, 45), "depthwise"),
    "winograd": (lambda: nn.Conv2d(40, 44, 3, padding=1), (2, 40, 17, 22), WINOGRAD),
    "few patches": (lambda: nn.Conv2d(200, 200, 3), (1, 200, 9, 9), WINOGRAD),
    "even phases": (lambda: nn.ConvTranspose2d(6, 10, 4, 2, 3, 1, 2), (2, 6, 9, 8), "convolution"),
    "uneven phases": (lambda: nn.ConvTranspose2d(6, 10, 3, 2, 1, 1, 2), (2, 6, 9, 8), "transposed"),
    "empty phases": (
        lambda: nn.ConvTranspose1d(5, 4, 2, 3, 2, 2, dilation=3),
        (2, 5, 9),
        "transposed",
    ),
    "volumes": (
        lambda: nn.ConvTranspose3d(2, 3, (3, 1, 2), (2, 1, 1)),
        (1, 2, 3, 4, 5),
        "transposed",
    ),
}


def activated(layer, x):
    return F.mish(layer(x)) + 1


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize(
    "way",
    [
        "static",
        *(pytest.param(x, marks=pytest.mark.sampled(4)) for x in ("dynamic", "f16", "stock")),
    ],
)
def test_a_convolution(name, way, tmp_path):
    (make, shape, expected), dtype = LAYERS[name], torch.half if way == "f16" else torch.float
    model, x = (
        Function(activated, make().to(dtype)).requires_grad_(False),
        torch.randn(shape).to(dtype),
    )
    sizes = dict.fromkeys([0, *range(2, x.ndim)], Dim.AUTO) if way == "dynamic" else None
    exported = aot.export(model, args=(x,), dynamic_shapes=((sizes,),))
    assert expected in kernels_of(exported) or way == "f16"
    loaded = by_stock_iree(exported, tmp_path) if way == "stock" else unverified(exported)
    if way == "dynamic":
        x = torch.randn(*shape[:2], *(n + 3 for n in shape[2:]))
    close(loaded(x), model(x), 1e-2 if way == "f16" else 1e-4)


def test_winograd_keeps_a_nan_or_an_infinity_where_it_belongs(tmp_path):
    def forward(convolution, norm, x):
        return (norm(convolution(x)) + x).relu()

    model = Function(forward, nn.Conv2d(48, 48, 3, padding=1), nn.BatchNorm2d(48)).eval()
    for tensor in (*model.layers[1].parameters(), model.layers[1].running_var):
        tensor.data.uniform_(0.5, 2)
    x = torch.randn(1, 48, 24, 24)
    aot.externalize_module_parameters(model.requires_grad_(False))
    exported = aot.export(model, args=(x,))
    assert WINOGRAD in kernels_of(exported)
    loaded = unverified(exported, parameters=model.state_dict())
    assert (loaded(x) - model.double()(x.double())).abs().max() < 3e-5
    x[0, 3, 5, 5], x[0, 0, 23, 0], x[0, 7, 12:14, 20] = math.nan, math.inf, 3e38
    close(loaded(x), model.float()(x))


@pytest.fixture(scope="module")
def torchvision():
    """Its operators' schemas, so that the tests need no build of it."""
    library = torch.library.Library("torchvision", "FRAGMENT")
    sizes = "float scale, SymInt h, SymInt w, int ratio, bool aligned"
    library.define(f"roi_align(Tensor x, Tensor rois, {sizes}) -> Tensor")
    tensors = "Tensor x, Tensor w, Tensor at, Tensor mask, Tensor b"
    numbers = ", ".join(f"SymInt n{i}" for i in range(8))
    library.define(f"deform_conv2d({tensors}, {numbers}, bool uses) -> Tensor")
    fakes = {
        "roi_align": lambda x, rois, _, h, w, *rest: x.new_empty(rois.shape[0], x.shape[1], h, w),
        "deform_conv2d": lambda x, w, at, *_: x.new_empty(x.shape[0], w.shape[0], *at.shape[2:]),
    }
    for name, fake in fakes.items():
        torch.library.register_fake(f"torchvision::{name}", fake, lib=library)
    yield torch.ops.torchvision


def sampled(image, rows, columns, padding):
    """Of `[C, H, W]`, at places in pixels."""
    height, width = image.shape[1:]
    grid = torch.stack(torch.broadcast_tensors(columns / (width - 1), rows / (height - 1)), -1)
    return F.grid_sample(image[None], grid[None] * 2 - 1, "bilinear", padding, True)[0]


@pytest.mark.parametrize(("ratio", "aligned"), [(2, False), (-1, True)])
def test_roi_align(torchvision, ratio, aligned):
    def expected(x, box):
        left, top, right, bottom = box[1:] * 0.5 - 0.5 * aligned
        places, counts = [], []
        for start, end, bins in ((top, bottom, 3), (left, right, 2)):
            span = end - start if aligned else (end - start).clamp(min=1)
            counts.append(ratio if ratio > 0 else math.ceil(span / bins))
            places.append(
                start + (torch.arange(bins * counts[-1]) + 0.5) * span / (bins * counts[-1])
            )
        rows, columns = places[0][:, None], places[1]
        is_near = (rows >= -1) & (rows <= 9) & (columns >= -1) & (columns <= 11)
        return F.avg_pool2d(sampled(x[int(box[0])], rows, columns, "border") * is_near, counts)

    x = torch.randn(2, 4, 9, 11)
    boxes = torch.tensor([[0, 1, 2, 15, 13], [1, -7, 3.5, 30, 25], [1, 4, 4, 4.5, 5]])
    model = Function(lambda *args: torchvision.roi_align(*args, 0.5, 3, 2, ratio, aligned))
    loaded = compiled(model, x, boxes[:2], shapes=(None, {0: Dim("boxes")}))
    close(loaded(x, boxes), torch.stack([expected(x, box) for box in boxes]))
    assert loaded(x, boxes[:0]).shape == (0, 4, 3, 2)


def test_deform_conv2d(torchvision):
    x, weight, bias = torch.randn(1, 4, 7, 8), torch.randn(6, 2, 3, 2), torch.randn(6)
    offsets, mask = torch.randn(2, 3, 2, 2, 4, 6) * 2, torch.rand(2, 3, 2, 4, 6)
    expected = bias[:, None, None]
    for i, j in itertools.product(range(3), range(2)):
        rows, columns = torch.arange(4)[:, None] * 2 + i - 1, torch.arange(6) + 2 * j
        planes = zip(x[0].chunk(2), offsets[:, i, j], mask[:, i, j], strict=True)
        taps = [
            sampled(own, rows + y, columns + z, "zeros") * share for own, (y, z), share in planes
        ]
        expected = expected + F.conv2d(
            torch.cat(taps)[None], weight[..., i, j, None, None], groups=2
        )
    args = x, weight, offsets.view(1, -1, 4, 6), mask.view(1, -1, 4, 6), bias
    model = Function(lambda *own: torchvision.deform_conv2d(*own, 2, 1, 1, 0, 1, 2, 2, 2, True))
    close(compiled(model, *args)(*args), expected)
