"""Convolution and pooling of images whose channels come last, with a fused epilogue."""

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import sympy
import torch
import torch.nn.functional as F
from torch import Tensor

from wave_lang._ir.dtypes import DataType, f32, i32, to_torch
from wave_lang._language.annotations import Memory
from wave_lang._language.constraints import WorkgroupConstraint
from wave_lang._language.ops.elementwise import cast, maximum, select
from wave_lang._language.ops.memory import read, write
from wave_lang._language.ops.tiles import self_index
from wave_lang._language.symbols import IndexExpr, IndexLike, index_symbol, sym
from wave_lang._language.tracer import Tile
from wave_lang._library.convolution import delinearize
from wave_lang._library.factory import fitted, make_operator
from wave_lang._library.formula import Inputs, OnTensors, OnTiles
from wave_lang._library.gemms import mma_of, sum_over_k
from wave_lang._library.indexing import at, load, load_in_range
from wave_lang._library.terms import Term
from wave_lang._torch.operator import KernelOperator

B, C, G, K, N = sym.B, sym.C, sym.G, sym.K, sym.N


@dataclass(frozen=True)
class Window:
    """Each field has an entry for each axis of the image."""

    size: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[tuple[int, int], ...]
    dilation: tuple[int, ...]

    @property
    def image(self) -> list[IndexExpr]:
        return [index_symbol(f"S{axis}") for axis in range(len(self.size))]

    @property
    def result(self) -> list[IndexExpr]:
        axes = zip(self.image, self.size, self.stride, self.padding, self.dilation, strict=True)
        return [(n + sum(pad) - gap * (size - 1) - 1) // by + 1 for n, size, by, pad, gap in axes]

    @property
    def is_padded(self) -> bool:
        return any(map(any, self.padding))

    def padded(self, image: Tensor, filler: float) -> Tensor:
        sides = (side for pad in reversed(self.padding) for side in pad)
        return F.pad(image.float(), (0, 0, *sides), value=filler)

    def place(
        self, pixel: Sequence[IndexExpr | Tile], tap: Sequence[IndexLike]
    ) -> dict[IndexExpr, IndexExpr | Tile]:
        axes = zip(self.image, pixel, tap, self.stride, self.padding, self.dilation, strict=True)
        return {n: x * by + i * gap - pad[0] for n, x, i, by, pad, gap in axes}

    def max_pooled(self, image: Tensor) -> Tensor:
        padded = self.padded(image, -math.inf)
        (high, wide), (down, across), (y, x) = self.size, self.stride, self.dilation
        height, width = padded.shape[1] - y * (high - 1), padded.shape[2] - x * (wide - 1)
        taps = (
            padded[:, i * y : i * y + height : down, j * x : j * x + width : across]
            for i, j in itertools.product(range(high), range(wide))
        )
        return functools.reduce(torch.maximum, taps)

    def convolved(self, image: Tensor, filters: Tensor, groups: int) -> Tensor:
        """With channels last, but for those of the filters."""
        x, rank = self.padded(image, 0).movedim(-1, 1), len(self.size)
        if rank == 3:
            return F.conv3d(
                x, filters.float(), None, self.stride, 0, self.dilation, groups
            ).movedim(1, -1)
        steps = [(1,) * (2 - rank) + own for own in (self.stride, self.dilation)]
        if rank == 1:
            x, filters = x.unsqueeze(2), filters.unsqueeze(2)
        y = F.conv2d(x, filters.float(), None, steps[0], 0, steps[1], groups)
        return (y.squeeze(2) if rank == 1 else y).movedim(1, -1)


@functools.cache
def convolution_operator(
    window: Window,
    channels: int,
    is_planar: bool,
    inputs: Inputs,
    epilogue: Term,
    dtype: DataType,
    out_dtype: DataType,
) -> KernelOperator:
    """An implicit GEMM of the image's im2col matrix and the weight.

    Without padding, a CPU's microkernel reads that matrix from the image, and copies nothing.

    The result is `[M, G, N]`: pixels, groups and a group's filters, each of `channels`. The weight
    is `[G, N, K]`. Channels come last in `K` and in the image, or first if that `is_planar`.
    """
    pixels = B * math.prod(window.result)

    def convolution(image: Memory, weight: Memory, out: Memory, **given: Memory) -> None:
        batch, *pixel = delinearize(at(pixels), [B, *window.result])
        *tap, channel = delinearize(at(K), [*window.size, channels])
        if is_planar:
            channel, *tap = delinearize(at(K), [channels, *window.size])
        im2col = {B: batch, **window.place(pixel, tap), C: at(G) * channels + channel}

        def step(acc: Tile) -> Tile:
            patches = (load if window.is_padded else load_in_range)(image, [G, pixels, K], im2col)
            return mma_of(dtype, cast(patches, f32), cast(read(weight), f32), acc)

        acc = sum_over_k(step, [G, pixels, N])
        write(OnTiles(inputs, given, "N", {"M": pixels})(epilogue, acc), out)

    def reference(image: Tensor, weight: Tensor, **given: Tensor) -> Tensor:
        groups, count, _ = weight.shape
        filters = weight.reshape(groups * count, *window.size, channels).movedim(-1, 1)
        if is_planar:
            image, filters = image.movedim(1, -1), weight.reshape(filters.shape)
        acc = window.convolved(image, filters, groups).flatten(0, -2).unflatten(1, (groups, count))
        found: Tensor = OnTensors(inputs, given, "MGN")(epilogue, acc)
        return found.to(to_torch(out_dtype))

    parameters = {
        "image": ([B, C, *window.image] if is_planar else [B, *window.image, C], dtype),
        "weight": ("GNK", dtype),
        **inputs.parameters(),
        "out": ("MGN", out_dtype),
    }
    tiles = {N: fitted(64), pixels: fitted(64), G: 1}
    constraints = [WorkgroupConstraint(*x, axis) for axis, x in enumerate(tiles.items())]
    return make_operator(convolution, reference, parameters, constraints, aliases={"M": pixels})


def channelwise_axes(rank: int, is_planar: bool) -> str:
    """The letters of a result's axes. A planar image has its channels first."""
    return f"BN{'ZYX'[-rank:]}" if is_planar else f"B{'ZYX'[-rank:]}N"


@functools.cache
def channelwise_operator(
    window: Window,
    is_max: bool,
    is_planar: bool,
    inputs: Inputs,
    epilogue: Term,
    dtype: DataType,
    out_dtype: DataType,
) -> KernelOperator:
    """Max pooling, or a convolution with one filter for each channel: a column of the weight."""
    rank, pixels = len(window.size), window.result
    letters, aliases = (
        channelwise_axes(rank, is_planar),
        dict(zip("ZYX"[-rank:], pixels, strict=True)),
    )
    dims = [aliases.get(x) or index_symbol(x) for x in letters]
    pixel_of = load if window.is_padded else load_in_range

    def channelwise(
        image: Memory, out: Memory, weight: Memory | None = None, **given: Memory
    ) -> None:
        parts = []
        for number, tap in enumerate(itertools.product(*map(range, window.size))):
            x = cast(pixel_of(image, dims, window.place(list(map(at, pixels)), tap)), f32)
            if weight:
                x = x * cast(load_in_range(weight, [N], {K: sympy.Integer(number)}), f32)
            elif window.is_padded:
                place = window.place([self_index(dim, i32) for dim in pixels], tap)
                for size, position in place.items():
                    x = select((position >= 0) & (position < size), x, -math.inf)
            parts.append(x)
        acc = functools.reduce(maximum if is_max else Tile.__add__, parts)
        write(OnTiles(inputs, given, "N", aliases)(epilogue, acc), out)

    def reference(image: Tensor, weight: Tensor | None = None, **given: Tensor) -> Tensor:
        image = image.movedim(1, -1) if is_planar else image
        if weight is None:
            acc = window.max_pooled(image)
        else:
            filters = weight.t().reshape(-1, 1, *window.size)
            acc = window.convolved(image, filters, filters.shape[0])
        acc = acc.movedim(-1, 1) if is_planar else acc
        return OnTensors(inputs, given, letters)(epilogue, acc).to(to_torch(out_dtype))  # type: ignore[no-any-return]

    parameters = {
        "image": ([B, N, *window.image] if is_planar else [B, *window.image, N], dtype),
        "weight": None if is_max else ("KN", dtype),
        **inputs.parameters(),
        "out": (letters, out_dtype),
    }
    name = "max_pool" if is_max else "depthwise"
    return make_operator(channelwise, reference, parameters, aliases=aliases, name=name)
