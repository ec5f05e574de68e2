"""`topk`, as a loop that takes out one maximum at a time."""

from torch.fx import Node

from wave_lang._ir import dtypes, ops
from wave_lang._ir.dtypes import i1, i32
from wave_lang._ir.graph import type_of
from wave_lang._language.ops import tiles
from wave_lang._language.ops.elementwise import select
from wave_lang._language.ops.loops import repeat_while
from wave_lang._language.symbols import IndexExpr
from wave_lang._language.tracer import Tile, current
from wave_lang.errors import ShapeError


def topk(
    arg: Tile, k_dim: IndexExpr, dim: IndexExpr, *, tag: str | None = None
) -> tuple[Tile, Tile]:
    """The largest values of the wave's tile along `dim`, in order, and their coordinates.

    `k_dim` takes the place of `dim`. NaN is largest, and of equal values the first comes first.
    Where the tile has too few elements, the value is the lowest there is and the coordinate -1.
    """
    trace = current()
    node, name = tiles.operand_and_dim("topk", arg, None, dim)
    (k_name,) = trace.dims([k_dim], "the k_dim of topk")
    tile = type_of(node)
    if k_name in tile.dims:
        raise ShapeError(
            f"the tile of topk already has the dimension {k_name}", "give k_dim a new symbol"
        )
    shape = [trace.symbolic(d) for d in tile.dims]
    result = [k_dim if d == name else s for d, s in zip(tile.dims, shape, strict=True)]
    lowest, nowhere = dtypes.limits(tile.dtype)[0], dtypes.limits(i32)[1]
    count = Tile(trace.add(ops.Index(trace.extent(k_name), i32)))

    def step(carried: list[Node]) -> list[Node]:
        rank, is_left, values, places = map(Tile, carried)
        best = tiles.max(select(is_left, arg, lowest), dim=dim)
        is_best = is_left & ((arg == best) | ~(arg == arg))
        here = tiles.self_index(dim, i32)
        place = tiles.min(select(is_best, here, nowhere), dim=dim)
        is_rank = tiles.self_index(k_dim, i32) == rank
        following = (
            rank + 1 < count,
            rank + 1,
            is_left & (here != place),
            select(is_rank, best, values),
            select(is_rank & (place != nowhere), place, places),
        )
        return [x._node for x in following]

    first = (
        tiles.scalar(0, i32),
        tiles.register(shape, i1, 1),
        tiles.register(result, tile.dtype, 0),
        tiles.register(result, i32, -1),
    )
    *_, values, places = repeat_while(trace, (count > 0)._node, [x._node for x in first], step)
    return Tile(values), Tile(places)
