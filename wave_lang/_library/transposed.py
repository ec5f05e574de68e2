"""Transposed convolution, as a plain one for each phase of the stride, with a fused epilogue."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from wave_lang._ir.dtypes import DataType, f32, to_torch
from wave_lang._language.annotations import Memory
from wave_lang._language.constraints import WorkgroupConstraint
from wave_lang._language.ops.elementwise import cast
from wave_lang._language.ops.memory import read
from wave_lang._language.ops.tiles import register
from wave_lang._language.symbols import IndexExpr, index_symbol, sym
from wave_lang._language.tracer import Tile
from wave_lang._library.convolution import delinearize
from wave_lang._library.factory import fitted, make_operator
from wave_lang._library.formula import Inputs, OnTensors, OnTiles
from wave_lang._library.gemms import accumulate, mma_of
from wave_lang._library.indexing import at, load_in_range, store
from wave_lang._library.terms import Term
from wave_lang._library.windows import Window
from wave_lang._torch.operator import KernelOperator

B, C, G, N = sym.B, sym.C, sym.G, sym.N


@dataclass(frozen=True)
class Axis:
    """The result has a *cell* of `stride` pixels for each pixel of the image, and a few more."""

    size: int
    stride: int
    padding: int
    dilation: int
    output_padding: int

    @property
    def excess(self) -> int:
        """The result's length, less `stride` times the image's."""
        reach = self.dilation * (self.size - 1) + 1
        return reach + self.output_padding - 2 * self.padding - self.stride

    @property
    def more_cells(self) -> int:
        return -(-self.excess // self.stride)

    def taps(self, phase: int) -> dict[int, int]:
        """Those that reach that pixel of a cell, each with its pixel's distance from the cell."""
        gaps = {tap: phase + self.padding - tap * self.dilation for tap in range(self.size)[::-1]}
        return {tap: gap // self.stride for tap, gap in gaps.items() if gap % self.stride == 0}

    @property
    def border(self) -> tuple[int, int]:
        """The zeros that the image needs around it."""
        distances = [x for phase in range(self.stride) for x in self.taps(phase).values()]
        return max(-min(distances), 0), max(max(distances) + self.more_cells, 0)


@dataclass(frozen=True)
class Phase:
    axes: tuple[Axis, ...]
    offsets: tuple[int, ...]
    """Of its pixel in a cell."""

    @property
    def taps(self) -> list[dict[int, int]]:
        return list(map(Axis.taps, self.axes, self.offsets))

    @property
    def window(self) -> Window:
        """Over the image with its border, of which it leaves some out."""
        distances = [list(x.values()) for x in self.taps]
        padding = (
            (-axis.border[0] - own[0], own[-1] + axis.more_cells - axis.border[1])
            for axis, own in zip(self.axes, distances, strict=True)
        )
        gaps = tuple(x.dilation // math.gcd(x.dilation, x.stride) for x in self.axes)
        return Window(tuple(map(len, distances)), (1,) * len(gaps), tuple(padding), gaps)


def phases_of(axes: Sequence[Axis]) -> Iterator[Phase]:
    cell = itertools.product(*(range(x.stride) for x in axes))
    return (Phase(tuple(axes), offsets) for offsets in cell)


@functools.cache
def transposed_operator(
    axes: tuple[Axis, ...],
    channels: int,
    inputs: Inputs,
    epilogue: Term,
    dtype: DataType,
    out_dtype: DataType,
) -> KernelOperator:
    """The image has its border. Each phase with taps has a weight `[G, N, K]`, as in a plain one.

    The result has the batch, the pixels, `G` and `N`.
    """
    phases, letters = list(phases_of(axes)), "ZYX"[-len(axes) :]
    live = {phase: f"weight{i}" for i, phase in enumerate(phases) if all(phase.taps)}
    image_dims = next(iter(live)).window.image
    sides = [n - sum(x.border) for n, x in zip(image_dims, axes, strict=True)]
    counts = [n + x.more_cells for n, x in zip(sides, axes, strict=True)]
    lengths = [n * x.stride + x.excess for n, x in zip(sides, axes, strict=True)]
    aliases, cells = dict(zip(letters, lengths, strict=True)), B * math.prod(counts)
    dims = [G, cells, N]

    def depth_of(phase: Phase) -> IndexExpr:
        return index_symbol(f"K{phases.index(phase)}")

    def product(phase: Phase, image: Memory, weight: Memory) -> Tile:
        (batch, *cell), depth = delinearize(at(cells), [B, *counts]), depth_of(phase)
        *tap, channel = delinearize(at(depth), [*phase.window.size, channels])
        im2col = {B: batch, **phase.window.place(cell, tap), C: at(G) * channels + channel}

        def step(acc: Tile) -> Tile:
            patches = load_in_range(image, [G, cells, depth], im2col)
            return mma_of(dtype, cast(patches, f32), cast(read(weight), f32), acc)

        return accumulate(depth, dims, step)

    def transposed_convolution(image: Memory, out: Memory, **given: Memory) -> None:
        batch, *cell = delinearize(at(cells), [B, *counts])
        for phase in phases:
            acc = (
                product(phase, image, given[live[phase]])
                if phase in live
                else register(dims, f32, 0.0)
            )
            pixel = [
                x * own.stride + i for x, own, i in zip(cell, axes, phase.offsets, strict=True)
            ]
            places = {"B": batch, **dict(zip(letters, pixel, strict=True))}
            found = OnTiles(inputs, given, "N", aliases, places, dims)(epilogue, acc)
            store(found, out, dims, {B: batch, **dict(zip(lengths, pixel, strict=True))})

    def reference(image: Tensor, **given: Tensor) -> Tensor:
        parts = {}
        for phase, name in live.items():
            groups, count, _ = given[name].shape
            filters = given[name].reshape(groups * count, *phase.window.size, channels)
            parts[phase] = phase.window.convolved(image, filters.movedim(-1, 1), groups)
        zeros = next(iter(parts.values())).new_zeros([]).expand_as(next(iter(parts.values())))
        acc = torch.stack([parts.get(x, zeros) for x in phases], -2)
        acc = acc.unflatten(-2, [x.stride for x in axes])
        for axis, own in enumerate(axes, 1):
            acc = acc.movedim(len(axes) + 1, axis + 1).flatten(axis, axis + 1)
            acc = acc.narrow(axis, 0, acc.shape[axis] + own.excess - own.more_cells * own.stride)
        found: Tensor = OnTensors(inputs, given, f"B{letters}GN")(
            epilogue, acc.unflatten(-1, (groups, count))
        )
        return found.to(to_torch(out_dtype))

    parameters = {
        "image": ([B, *image_dims, C], dtype),
        **{name: ([G, N, depth_of(phase)], dtype) for phase, name in live.items()},
        **inputs.parameters(),
        "out": (f"B{letters}GN", out_dtype),
    }
    tiles = {N: fitted(64), cells: fitted(64), G: 1}
    constraints = [WorkgroupConstraint(*x, axis) for axis, x in enumerate(tiles.items())]
    operator = make_operator(
        transposed_convolution, reference, parameters, constraints, aliases=aliases
    )
    operator.writes_all = True
    return operator
