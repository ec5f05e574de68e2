"""`sort`, `topk`, `argmax` and `argmin`. NaN is largest, and of equals the first comes first."""

import numbers

from torch.fx import Node

from wave_lang._ir import dtypes, ops
from wave_lang._ir.dtypes import i1, i32, i64
from wave_lang._ir.graph import type_of
from wave_lang._language.ops import tiles
from wave_lang._language.ops.elementwise import cast, select
from wave_lang._language.ops.packed import bitcast
from wave_lang._language.symbols import IndexExpr
from wave_lang._language.tracer import Tile, current, taggable
from wave_lang.errors import DTypeError, ShapeError

_INFINITY_BITS = {i32: 0xFF << 23, i64: 0x7FF << 52}


def _key(node: Node, descending: bool) -> Node:
    """A signed integer that ascends as the values should."""
    x, dtype = Tile(node), type_of(node).dtype
    signed = i64 if dtype.bitwidth() == 64 else i32
    lowest, highest = dtypes.limits(signed)
    if dtypes.is_float(dtype):
        bits = bitcast(cast(x, dtypes.widened(dtype)), signed)
        size = bits & highest
        key = select(size > _INFINITY_BITS[signed], highest, select(bits < 0, -size, size))
    elif dtypes.is_unsigned(dtype) and dtype.bitwidth() >= 32:
        key = bitcast(x, signed) ^ lowest
    else:
        key = cast(x, signed)
    return (~key if descending else key)._node


@taggable
def sort(
    tile: Tile, dim: IndexExpr | None = None, descending: bool = False, *, tag: str | None = None
) -> tuple[Tile, Tile]:
    """The values of the wave's tile in order along `dim`, and their old `i32` coordinates."""
    trace = current()
    node, name = tiles.operand_and_dim("sort", tile, None, dim)
    if not isinstance(descending, bool):
        raise DTypeError(f"descending is {descending!r}", "pass True or False")
    key, coordinates = _key(node, descending), trace.add(ops.Index(ops.coordinate(name), i32))
    op, in_order = ops.Sort(name, trace.extent(name)), ops.Broadcast(type_of(node).dims)
    values, places = (trace.add(in_order, trace.add(op, key, x)) for x in (node, coordinates))
    return Tile(values), Tile(places)


@taggable
def topk(
    arg: Tile, k_dim: IndexExpr | int, dim: IndexExpr | None = None, *, tag: str | None = None
) -> tuple[Tile, Tile]:
    """The largest values of the wave's tile along `dim`, in order, and their coordinates.

    `k_dim`, a dimension or a number, takes the place of `dim`. Where the tile has too few elements,
    the value is the lowest there is and the coordinate -1.
    """
    trace = current()
    node, name = tiles.operand_and_dim("topk", arg, None, dim)
    (into,) = trace.dims([k_dim], "the k_dim of topk")
    tile = type_of(node)
    if into in tile.dims:
        is_number = isinstance(k_dim, numbers.Integral)
        raise ShapeError(
            f"the tile of topk already has the dimension {into}",
            f"{'name one of them by' if is_number else 'give k_dim'} a new symbol",
        )
    op, key = ops.PartialSort(name, trace.extent(name), into, trace.extent(into)), _key(node, True)
    from_one = trace.add(ops.Index(ops.coordinate(name) + 1, i32))
    in_order = ops.Broadcast(tuple(into if d == name else d for d in tile.dims))
    values, places = (Tile(trace.add(in_order, trace.add(op, key, x))) for x in (node, from_one))
    return select(places > 0, values, dtypes.limits(tile.dtype)[0]), places - 1


def _place_of(name: str, tile: Tile, dim: IndexExpr | None) -> Tile:
    node, _ = tiles.operand_and_dim(name, tile, None, dim)
    x = cast(tile, i32) if type_of(node).dtype == i1 else tile
    is_best = x == (tiles.max if name == "argmax" else tiles.min)(x, dim=dim)
    if dtypes.is_float(type_of(node).dtype):
        is_best |= x != x
    assert dim is not None
    return tiles.min(select(is_best, tiles.self_index(dim, i32), dtypes.limits(i32)[1]), dim=dim)


@taggable
def argmax(tile: Tile, dim: IndexExpr | None = None, *, tag: str | None = None) -> Tile:
    """The `i32` coordinate of the first largest value, or NaN, of the wave's tile along `dim`."""
    return _place_of("argmax", tile, dim)


@taggable
def argmin(tile: Tile, dim: IndexExpr | None = None, *, tag: str | None = None) -> Tile:
    """The `i32` coordinate of the first smallest value, or NaN, of the wave's tile along `dim`."""
    return _place_of("argmin", tile, dim)
