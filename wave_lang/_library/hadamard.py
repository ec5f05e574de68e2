"""An orthogonal transform of a block of 32, which spreads a large element over all of it.

A product of two blocks is the same after it, but far less is lost in rounding them. Some signs are
flipped first, so that a block's mean is spread out too.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from wave_lang._ir import ops
from wave_lang._ir.dots import BLOCK
from wave_lang._ir.dtypes import i32
from wave_lang._language.ops.elementwise import select
from wave_lang._language.ops.tiles import self_index
from wave_lang._language.symbols import sym
from wave_lang._language.tracer import Tile, current

_FLIPS = 0x3993F55F
"""A bit for each element: a quadratic form of its position, whose spectrum is nearly flat."""
_NORM = BLOCK**-0.5
J = sym.J


def partners(x: Tile, distance: int) -> Tile:
    return Tile(current().add(ops.Take.butterfly(str(J), distance), x._node))


def _flipped(x: Tile, first: int) -> Tile:
    return x * select((_FLIPS >> first + self_index(J, i32)) & 1 == 1, -_NORM, _NORM)


def _spread(parts: Sequence[Tile], length: int) -> list[Tile]:
    """Walsh and Hadamard's butterflies: between the parts, and then along each one's `length`."""
    if half := len(parts) // 2:
        pairs = list(zip(parts[:half], parts[half:], strict=True))
        sums, differences = [a + b for a, b in pairs], [a - b for a, b in pairs]
        return _spread(sums, length) + _spread(differences, length)
    (x,) = parts
    while length := length // 2:
        x = x * select(self_index(J, i32) & length == 0, 1.0, -1.0) + partners(x, length)
    return [x]


def rotated(*parts: Tile) -> list[Tile]:
    """Of f32 blocks in equal parts, each of which runs along J."""
    length = BLOCK // len(parts)
    return _spread([_flipped(x, i * length) for i, x in enumerate(parts)], length)


def unrotated(x: Tile) -> Tile:
    return _flipped(_spread([x], BLOCK)[0], 0)


def rotation(device: torch.device) -> Tensor:
    """The matrix that multiplies a row of 32 from the right."""
    places = torch.arange(BLOCK, device=device)
    shared = places[:, None] & places
    flips = sum((shared >> bit for bit in range(5)), _FLIPS // 2 ** places[:, None])
    return torch.where(flips & 1 == 1, -_NORM, _NORM).float()
