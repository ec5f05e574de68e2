"""Rounds the input of a product to 8 bits, in blocks of 32 along each row.

It becomes `[M, G, 10]` words: a block's bytes in eight, in the order of a weight's fields, then its
scale, and then what the fields' bias adds to its product.
"""

import functools
from collections.abc import Sequence

import sympy
import torch
import torch.nn.functional as F
from torch import Tensor

from wave_lang._ir import dots, dtypes
from wave_lang._ir.dots import BLOCK, WORDS
from wave_lang._ir.dtypes import f32, i32
from wave_lang._language.annotations import Memory
from wave_lang._language.ops import elementwise, tiles
from wave_lang._language.ops.elementwise import cast, maximum, select
from wave_lang._language.ops.packed import bitcast
from wave_lang._language.symbols import sym
from wave_lang._language.tracer import Tile
from wave_lang._library import hadamard
from wave_lang._library.factory import make_cpu_operator
from wave_lang._library.formula import Inputs, OnTensors, OnTiles
from wave_lang._library.indexing import at, store
from wave_lang._library.statistics import added
from wave_lang._library.terms import Statistic, Term, parts_of
from wave_lang._torch.operator import KernelOperator

G, J, M, W = sym.G, sym.J, sym.M, sym.W
ROUNDED_WORDS = WORDS + 2
_LARGEST = 127
_QUAD = dots.HEADROOM - 4
"""Each of the four may round up. A lone element becomes 32 of one size, which this leaves whole."""
_LEAST_EXTENT = 8 << 23  # the bits of 2 ** -119, whose inverse leaves room for a level
_ROUNDER, _ROUNDER_BITS = 1.5 * 2**23, 0x4B40_0000  # a sum with it has no bits for a fraction


def _extent(parts: Sequence[Tile], has_headroom: bool) -> Tile:
    """Of each block: its largest element, or the most that a quad's positives or negatives make."""
    sizes = list(map(elementwise.abs, parts))
    if has_headroom:

        def of_quad(own: Sequence[Tile]) -> Tile:
            return (pair := added(own)) + hadamard.partners(pair, 1)

        halves = slice(2), slice(2, 4)
        sizes = [(of_quad(sizes[x]) + abs(of_quad(parts[x]))) * 0.5 for x in halves]
    # As integers they keep their order, with a NaN on top, and are compared sooner.
    bits = functools.reduce(maximum, (bitcast(x, i32) for x in sizes))
    return bitcast(maximum(tiles.max(bits, dim=J), _LEAST_EXTENT), f32)


@functools.cache
def rounding_operator(
    inputs: Inputs, x: Term, depth: int, bits: int, rotates: bool
) -> KernelOperator:
    """`x` is along M and K, and may reduce R. If it is an i8 already, its scales are 1."""
    dims, bias, is_whole = [M, G, J], 2 ** (bits - 1), x.dtype == dtypes.i8
    top = _QUAD if rotates else _LARGEST

    def round_blocks(out: Memory, **given: Memory) -> None:
        rows, parts = OnTiles(inputs, given, "M"), []
        known = {y: rows(y) for y in parts_of(x) if isinstance(y.op, Statistic)}
        for byte in range(4):
            values = OnTiles(inputs, given, "M", {}, {"K": BLOCK * at(G) + 8 * byte + at(J)}, dims)
            values.known |= known
            own = values.spread(values(x.to(f32)), "MGJ")
            if depth % BLOCK:
                place = BLOCK * tiles.self_index(G, i32) + 8 * byte + tiles.self_index(J, i32)
                own = select(place < depth, own, 0.0)
            parts.append(own)
        parts = hadamard.rotated(*parts) if rotates else parts
        scale = tiles.register([M, G], f32, 1.0)
        if not is_whole:
            extent = _extent(parts, rotates)
            scale, inverse = extent * (1 / top), top / extent
            parts = [own * inverse for own in parts]
        levels = [bitcast(own + _ROUNDER, i32) - _ROUNDER_BITS for own in parts]
        words = added((own & 0xFF) << 8 * byte for byte, own in enumerate(levels))
        store(words, out, dims, {W: at(J)})
        excess = cast(tiles.sum(added(levels), dim=J) * bias, f32) * scale
        for number, own in enumerate((scale, excess), WORDS):
            store(bitcast(own, i32), out, [M, G], {W: sympy.Integer(number)})

    def reference(**given: Tensor) -> Tensor:
        values = OnTensors(inputs, given, "MKR")
        own = values.whole(values(x.to(f32)), "MK")
        own = sizes = F.pad(own, (0, -depth % BLOCK)).unflatten(1, (-1, BLOCK))
        if rotates:
            own = own @ hadamard.rotation(own.device)
            quads = own.unflatten(2, (2, 2, 4, 2))
            sizes = ((quads.abs().sum((3, 5)) + quads.sum((3, 5)).abs()) * 0.5).flatten(2)
        extent = sizes.abs().amax(2, keepdim=True)
        scale = torch.ones_like(extent) if is_whole else extent * (1 / top)
        levels = (own if is_whole else (own * (top / extent)).nan_to_num(0, 0, 0).round()).int()
        shifts = 8 * torch.arange(4, dtype=torch.int32)[:, None]
        words = ((levels.unflatten(2, (4, WORDS)) & 0xFF) << shifts).sum(2, dtype=torch.int32)
        excess = (levels.sum(2, keepdim=True) * bias).float() * scale
        return torch.cat([words, scale.view(torch.int32), excess.view(torch.int32)], 2)

    parameters = {**inputs.parameters(), "out": ("MGW", i32)}
    subs = {**dict(inputs.sizes), "G": -(-depth // BLOCK), "J": WORDS, "W": ROUNDED_WORDS}
    return make_cpu_operator(round_blocks, reference, parameters, subs=subs)


def unrounded(x: Tensor) -> Tensor:
    shifts = 8 * torch.arange(4, dtype=torch.int32)[:, None]
    levels = (((x[:, :, None, :WORDS] >> shifts) & 0xFF) ^ 0x80) - 0x80
    scales = x[:, :, WORDS, None].view(torch.float32)
    return (levels.flatten(2).float() * scales).flatten(1)
