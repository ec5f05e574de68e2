"""`bitcast` and `scaled_mma`, in which one element stands for several."""

from torch.fx import Node

from wave_lang._ir import dtypes, functions, ops
from wave_lang._ir.dtypes import DataType
from wave_lang._ir.graph import type_of
from wave_lang._ir.types import show
from wave_lang._language.constraints import ScaledMMAType
from wave_lang._language.ops.elementwise import cast
from wave_lang._language.ops.tiles import mma
from wave_lang._language.symbols import scale_of
from wave_lang._language.tracer import Tile, Trace, current, taggable
from wave_lang.errors import DTypeError, ShapeError


@taggable
def bitcast(arg: Tile, dtype: DataType, *, tag: str | None = None) -> Tile:
    """The same bits in another type. A narrower lengthens the last dimension, low bits first."""
    trace = current()
    node, dtype = trace.node(arg, "the operand of bitcast"), trace.dtype(dtype)
    dims, source = type_of(node).dims, type_of(node).dtype
    wide, narrow = dtypes.integer_like(source), dtypes.integer_like(dtype)
    if source == dtype:
        return arg
    if wide is None or narrow is None or narrow.bitwidth() > wide.bitwidth():
        raise DTypeError(
            f"bitcast cannot make {dtype} of {source}",
            "choose a type of 4, 8, 16, 32 or 64 bits that is no wider; tkw.cast converts values",
        )
    if ratio := wide.bitwidth() // narrow.bitwidth() * (wide != narrow):
        if not dims:
            raise ShapeError(
                f"one {source} holds {ratio} of {dtype}, but the tile has no dimension for them",
                "broadcast it first",
            )
        (longer,) = trace.dims([trace.symbolic(dims[-1]) * ratio], "the result of bitcast")
        if longer in dims:
            raise ShapeError(
                f"bitcast would give {show(dims)} the dimension {longer} twice",
                "name one of them differently",
            )
        at = ops.coordinate(longer)
        words = trace.add(ops.Take.along(dims[-1], at // ratio), trace.add(ops.Bitcast(wide), node))
        shift = trace.add(ops.Index(at % ratio * narrow.bitwidth(), wide))
        node = trace.add(ops.Elementwise(functions.SHIFT_RIGHT), words, shift)
        node = trace.add(ops.Cast(narrow), node)
    return Tile(trace.add(ops.Bitcast(dtype), node))


@taggable
def scaled_mma(
    lhs: Tile,
    lhs_scale: Tile,
    rhs: Tile,
    rhs_scale: Tile,
    acc: Tile,
    mma_type: ScaledMMAType | None = None,
    *,
    tag: str | None = None,
) -> Tile:
    """An `mma` whose operands are first multiplied by their scales.

    A scale with the dimension `K / 32` covers 32 elements along `K`.
    """
    trace = current()
    return mma(_scaled(trace, lhs, lhs_scale), _scaled(trace, rhs, rhs_scale), acc, mma_type)


def _scaled(trace: Trace, values: Tile, scales: Tile) -> Tile:
    tile = type_of(trace.node(values, "an operand of scaled_mma"))
    node: Node = trace.node(scales, "a scale of scaled_mma")
    for found in (tile.dtype, type_of(node).dtype):
        if not dtypes.is_float(found):
            raise DTypeError(
                f"scaled_mma needs floats, but got {found}",
                "tkw.bitcast packed values to tkl.f4e2m1fn, and scales to tkl.f8e8m0fnu",
            )
    node = trace.squeezed(node, (*tile.dims, *type_of(node).dims[-1:]))
    for dim in [dim for dim in type_of(node).dims if dim not in tile.dims]:
        factor, whole = scale_of(trace.symbolic(dim))
        if str(whole) not in tile.dims or factor.p != 1:
            raise ShapeError(
                f"a scale has dimension {dim}, which is no fraction of one in {show(tile.dims)}",
                "declare the scales like Memory[M, K / 32, i8]",
            )
        node = trace.add(ops.Take.along(dim, ops.coordinate(str(whole)) // int(factor.q)), node)
    return cast(values, dtypes.f32) * cast(Tile(node), dtypes.f32)
