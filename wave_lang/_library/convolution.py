"""Convolution as an implicit GEMM: the im2col matrix is gathered by tiles, and never stored."""

from collections.abc import Sequence

from wave_lang._ir.dtypes import DataType
from wave_lang._jit.kernel import WaveKernel
from wave_lang._language.annotations import Memory
from wave_lang._language.constraints import (
    MMAType,
    TilingConstraint,
    WaveConstraint,
    WorkgroupConstraint,
)
from wave_lang._language.ops.tiles import mma
from wave_lang._language.symbols import IndexExpr, IndexLike, sym
from wave_lang._language.tracer import Tile
from wave_lang._library.factory import Dims, hardware, make_kernel, tensor
from wave_lang._library.gemms import accumulate
from wave_lang._library.indexing import at, load, store
from wave_lang.errors import OptionError

N, C, H, W, NF, HF, WF = sym.N, sym.C, sym.H, sym.W, sym.NF, sym.HF, sym.WF


def delinearize(flat: IndexExpr, sizes: Sequence[IndexLike]) -> list[IndexExpr]:
    """The coordinates of a row-major position."""
    coordinates = []
    for size in reversed(sizes[1:]):
        coordinates.append(flat % size)
        flat = flat // size
    return [flat, *reversed(coordinates)]


def _coordinates(flat: IndexExpr, dims: Dims) -> dict[IndexExpr, IndexExpr]:
    return dict(zip(dims, delinearize(flat, dims), strict=True))


def convolution_kernel(
    layout: str, stride: int, dtype: DataType, output_dtype: DataType, waves: Sequence[int]
) -> WaveKernel:
    """Pixels and taps are numbered in the order of memory, so that runs of them are consecutive."""
    rows, columns = (H - HF) // stride + 1, (W - WF) // stride + 1
    if layout == "nchw_fchw":
        image, filters, result = [N, C, H, W], [NF, C, HF, WF], [N, NF, rows, columns]
    elif layout == "nhwc_hwcf":
        image, filters, result = [N, H, W, C], [HF, WF, C, NF], [N, rows, columns, NF]
    else:
        raise OptionError(f"layout is {layout!r}", 'choose "nchw_fchw" or "nhwc_hwcf"')
    pixels, taps = N * rows * columns, C * HF * WF
    pixel = _coordinates(at(pixels), [N, rows, columns])
    tap = _coordinates(at(taps), [d for d in filters if d != NF])
    row, column = pixel[rows] * stride + tap[HF], pixel[columns] * stride + tap[WF]
    im2col = {**pixel, **tap, H: row, W: column}

    def conv(x: Memory, we: Memory, out: Memory) -> None:
        def step(acc: Tile) -> Tile:
            return mma(load(x, [pixels, taps], im2col), load(we, [NF, taps], tap), acc)

        store(accumulate(taps, [pixels, NF], step), out, [pixels, NF], pixel)

    constraints = [
        WorkgroupConstraint(NF, sym.BLOCK_N, 0),
        WorkgroupConstraint(pixels, sym.BLOCK_M, 1),
        WaveConstraint(pixels, sym.BLOCK_M / waves[0]),
        WaveConstraint(NF, sym.BLOCK_N / waves[1]),
        TilingConstraint(taps, sym.BLOCK_K),
        hardware(MMAType.F32_16x16x16_F16),
    ]
    parameters = {
        "x": tensor(image, dtype, staged=True),
        "we": tensor(filters, dtype, staged=True),
        "out": tensor(result, output_dtype),
    }
    return make_kernel(conv, parameters, constraints)
