"""A sum, maximum or minimum along the middle axis of three, tiled for a GPU."""

import functools
import math

from wave_lang._codegen.gpu.layout import power_of_two_above
from wave_lang._ir.dtypes import DataType, widened
from wave_lang._language.annotations import Memory
from wave_lang._language.constraints import TilingConstraint, WorkgroupConstraint
from wave_lang._language.ops import tiles
from wave_lang._language.ops.elementwise import cast, maximum, minimum
from wave_lang._language.ops.loops import iterate
from wave_lang._language.ops.memory import read, write
from wave_lang._language.symbols import sym
from wave_lang._language.tracer import Tile
from wave_lang._library.factory import make_operator
from wave_lang._torch.operator import KernelOperator

A, R, B = sym.A, sym.R, sym.B
COMBINERS = {
    "add": (0.0, tiles.sum, Tile.__add__),
    "maximum": (-math.inf, tiles.max, maximum),
    "minimum": (math.inf, tiles.min, minimum),
}
_ELEMENTS, _WIDEST, _SHORT_STEP = 2048, 64, 256


def tiling(length: int | None, width: int | None) -> tuple[int, int, int]:
    """For these sizes of the last two axes, which are None if dynamic."""
    across = min(power_of_two_above(width or _WIDEST), _WIDEST)
    along = min(power_of_two_above(length or _SHORT_STEP), _ELEMENTS // across)
    return _ELEMENTS // (along * across), along, across


@functools.cache
def reduction_operator(
    combiner: str, dtype: DataType, result: DataType, tile: tuple[int, int, int]
) -> KernelOperator:
    """Each step's own part is taken in at least f32, and the steps are joined in the `result`."""
    identity, along, combine = COMBINERS[combiner]

    def reduction(x: Memory, out: Memory) -> None:
        @iterate(R, [tiles.register([A, B], result, identity)])
        def total(so_far: Tile) -> Tile:
            part = along(cast(read(x), widened(dtype)), dim=R)
            found: Tile = combine(so_far, cast(part, result))
            return found

        write(total, out)

    constraints = [
        WorkgroupConstraint(B, tile[2], 0),
        WorkgroupConstraint(A, tile[0], 1),
        TilingConstraint(R, tile[1]),
    ]
    return make_operator(reduction, None, {"x": ("ARB", dtype), "out": ("AB", result)}, constraints)
