"""Linear layers and lookups on the weights of `blocks.py`, and the rounding of their inputs.

An input is rounded to `[M, G, 10]` words: a block's bytes in eight, in the order of a weight's
fields, then its scale, and then what the fields' bias adds to its product.
"""

import functools
import itertools
import operator
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import sympy
import torch
import torch.nn.functional as F
from torch import Tensor

from wave_lang._ir import dots, dtypes, ops
from wave_lang._ir.dots import BLOCK, WORDS
from wave_lang._ir.dtypes import DataType, f32, i32, i64, to_torch
from wave_lang._language.annotations import Memory
from wave_lang._language.ops import elementwise, tiles
from wave_lang._language.ops.elementwise import cast, maximum, select
from wave_lang._language.ops.memory import read, write
from wave_lang._language.ops.packed import bitcast
from wave_lang._language.symbols import IndexExpr, index_symbol, sym
from wave_lang._language.tracer import Tile, current
from wave_lang._library import blocks
from wave_lang._library.blocks import PANEL
from wave_lang._library.factory import Declaration, make_operator
from wave_lang._library.formula import Inputs, OnTensors, OnTiles
from wave_lang._library.indexing import at, load, load_in_range, store
from wave_lang._library.terms import Statistic, Term, parts_of
from wave_lang._torch.operator import KernelOperator

G, J, K, L, M, N, P, W = sym.G, sym.J, sym.K, sym.L, sym.M, sym.N, sym.P, sym.W
ROUNDED_WORDS = WORDS + 2
_LARGEST = 127


def _total(parts: Iterable[Tile]) -> Tile:
    return functools.reduce(operator.add, parts)


def _for_cpus(found: KernelOperator) -> KernelOperator:
    found.is_for_cpus = found.writes_all = True
    return found


@functools.cache
def rounding_operator(inputs: Inputs, x: Term, depth: int, bits: int) -> KernelOperator:
    """`x` is along M and K, and may reduce R. If it is an i8 already, its scales are 1."""
    dims, bias, is_whole = [M, G, J], 2 ** (bits - 1), x.dtype == dtypes.i8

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
        scale = tiles.register([M, G], f32, 1.0)
        if not is_whole:
            largest = tiles.max(functools.reduce(maximum, map(elementwise.abs, parts)), dim=J)
            scale, inverse = largest * (1 / _LARGEST), _LARGEST / largest
            parts = [elementwise.roundeven(own * inverse) for own in parts]
        levels = [cast(own, i32) for own in parts]
        words = _total((own & 0xFF) << 8 * byte for byte, own in enumerate(levels))
        store(words, out, dims, {W: at(J)})
        excess = cast(tiles.sum(_total(levels), dim=J) * bias, f32) * scale
        for number, own in enumerate((scale, excess), WORDS):
            store(bitcast(own, i32), out, [M, G], {W: sympy.Integer(number)})

    def reference(**given: Tensor) -> Tensor:
        values = OnTensors(inputs, given, "MKR")
        own = values.whole(values(x.to(f32)), "MK")
        own = F.pad(own, (0, -depth % BLOCK)).unflatten(1, (-1, BLOCK))
        largest = own.abs().amax(2, keepdim=True)
        scale = torch.ones_like(largest) if is_whole else largest * (1 / _LARGEST)
        levels = (own if is_whole else (own * (_LARGEST / largest)).nan_to_num(0).round()).int()
        shifts = 8 * torch.arange(4, dtype=torch.int32)[:, None]
        words = ((levels.unflatten(2, (4, WORDS)) & 0xFF) << shifts).sum(2, dtype=torch.int32)
        excess = (levels.sum(2, keepdim=True) * bias).float() * scale
        return torch.cat([words, scale.view(torch.int32), excess.view(torch.int32)], 2)

    parameters = {**inputs.parameters(), "out": ("MGW", i32)}
    subs = {**dict(inputs.sizes), "G": -(-depth // BLOCK), "J": WORDS, "W": ROUNDED_WORDS}
    return _for_cpus(make_operator(round_blocks, reference, parameters, subs=subs))


def unrounded(x: Tensor) -> Tensor:
    shifts = 8 * torch.arange(4, dtype=torch.int32)[:, None]
    levels = (((x[:, :, None, :WORDS] >> shifts) & 0xFF) ^ 0x80) - 0x80
    scales = x[:, :, WORDS, None].view(torch.float32)
    return (levels.flatten(2).float() * scales).flatten(1)


@dataclass(frozen=True)
class Format:
    bits: int
    scales: DataType
    has_zeros: bool = False
    """Whether a third tensor, like the scales, has what each block's level 0 stands for."""

    def parameters(self, number: int) -> dict[str, Declaration]:
        names = ["scales", "zeros"][: 1 + self.has_zeros]
        words = {f"words{number}": (["P", "G", f"I{number}", "L"], i32)}
        return words | {f"{name}{number}": ("PGL", self.scales) for name in names}

    def tensors(self, number: int, given: Mapping[str, Tensor]) -> list[Tensor]:
        return [given[name] for name in self.parameters(number)]

    def product(
        self,
        x: Memory,
        kind: DataType,
        number: int,
        given: Mapping[str, Memory],
        depth: int,
        expert: tuple[IndexExpr, IndexExpr] | None = None,
    ) -> Tile:
        """Of `x`, rounded if its `kind` is i32, with a weight.

        For an `expert`, with the first row of each, the tile has E and R in place of M.
        """
        outer, rows = ([sym.E], [sym.E, sym.R]) if expert else ([], [M])
        row, n = ({M: expert[0] + at(sym.R)}, expert[1] + at(N)) if expert else ({}, at(N))
        column, dims = {P: n // PANEL, L: n % PANEL}, [*outer, G, N]
        scale, *zero = (
            cast(load_in_range(given[name], dims, column), f32)
            for name in list(self.parameters(number))[1:]
        )
        places = ({**column, index_symbol(f"I{number}"): i} for i in range(self.bits))
        words = [load_in_range(given[f"words{number}"], dims, own) for own in places]
        if kind == i32:
            own = [load_in_range(x, [*rows, G], {**row, W: i}) for i in range(ROUNDED_WORDS)]
            return tiles.sum(self._by_dots(own, words) * scale, dim=G)
        fetch = load if depth % BLOCK else load_in_range
        own = [cast(fetch(x, [*rows, G], {**row, K: BLOCK * at(G) + k}), f32) for k in range(BLOCK)]
        lowest = scale * -(2.0 ** (self.bits - 1))
        lowest = lowest + zero[0] if zero else lowest
        return tiles.sum(self._in_floats(own, words) * scale + _total(own) * lowest, dim=G)

    def _by_dots(self, x: Sequence[Tile], words: Sequence[Tile]) -> Tile:
        *signed, scale, excess = x

        def dot(width: int, first: int) -> Tile:
            operands = (own._node for own in (*words[first : first + width], *signed))
            found = Tile(current().add(ops.Elementwise(dots.DOTS[width]), *operands))
            return found << first if first else found

        total = _total(itertools.starmap(dot, blocks.parts(self.bits)))
        return cast(total, f32) * bitcast(scale, f32) - bitcast(excess, f32)

    def _in_floats(self, x: Sequence[Tile], words: Sequence[Tile]) -> Tile:
        """A field is converted where it lies in half a word. Those alike are summed first."""
        alike: dict[int, list[Tile]] = defaultdict(list)
        for width, first in blocks.parts(self.bits):
            for byte, (plane, (word, shift)) in itertools.product(
                range(4), enumerate(dots.planes(width))
            ):
                half, shift = divmod(8 * byte + shift, 16)
                own = words[first + word] >> 16 if half else words[first + word]
                field = cast(own & (2**width - 1) << shift, f32)
                alike[first - shift].append(field * x[WORDS * byte + plane])
        return _total(_total(terms) * 2.0**power for power, terms in alike.items())


@dataclass(frozen=True)
class QuantisedLinear:
    inputs: Inputs
    result: Term
    """The epilogue, of a product for each weight."""
    weight: Format
    count: int
    shape: tuple[int, int]
    """Each weight's."""
    x: DataType
    """i32 for an input that is rounded. Any other is a matrix, which is multiplied in f32."""

    def quantised_linear(self, x: Memory, out: Memory, **given: Memory) -> None:
        products = [
            self.weight.product(x, self.x, number, given, self.shape[1])
            for number in range(self.count)
        ]
        write(OnTiles(self.inputs, given, "N")(self.result, *products), out)

    def reference(self, x: Tensor, **given: Tensor) -> Tensor:
        (width, depth), numbers = self.shape, range(self.count)
        x = unrounded(x)[:, :depth] if self.x == i32 else x.float()
        weights = (blocks.dequantised(*self.weight.tensors(number, given)) for number in numbers)
        products = (x @ weight[:width, :depth].T for weight in weights)
        found: Tensor = OnTensors(self.inputs, given, "MN")(self.result, *products)
        return found


@functools.cache
def quantised_operator(form: QuantisedLinear) -> KernelOperator:
    parameters: dict[str, Declaration] = {"x": ("MGW" if form.x == i32 else "MK", form.x)}
    for number in range(form.count):
        parameters |= form.weight.parameters(number)
    parameters |= {**form.inputs.parameters(), "out": ("MN", form.result.dtype)}
    subs = {**dict(form.inputs.sizes), "N": form.shape[0]}
    return _for_cpus(make_operator(form.quantised_linear, form.reference, parameters, subs=subs))


@functools.cache
def block_lookup_operator(weight: Format, depth: int, dtype: DataType) -> KernelOperator:
    """The rows of a table. One that is out of range has any values."""

    def quantised_lookup(rows: Memory, out: Memory, **given: Memory) -> None:
        row, k = read(rows), tiles.self_index(K, i32)
        block: dict[IndexExpr, IndexExpr | Tile] = {
            P: row // PANEL,
            L: row % PANEL,
            G: at(K) // BLOCK,
        }

        def part(width: int, first: int) -> Tile:
            place = {**block, sym.I0: first + at(K) % WORDS * width // 8}
            shift = k % BLOCK // WORDS * 8 + k * width % 8
            field: Tile = (load(given["words0"], [M, K], place) >> shift) & 2**width - 1
            return field << first

        level = _total(itertools.starmap(part, blocks.parts(weight.bits))) - 2 ** (weight.bits - 1)
        write(cast(level, f32) * cast(load(given["scales0"], [M, K], block), f32), out)

    def reference(rows: Tensor, **given: Tensor) -> Tensor:
        tensors = weight.tensors(0, given)
        rows = rows.clamp(0, tensors[0].shape[0] * PANEL - 1)
        own = (x.movedim(-1, 1)[rows // PANEL, rows % PANEL][..., None] for x in tensors)
        return blocks.dequantised(*own)[:, :depth].to(to_torch(dtype))

    parameters = {"rows": ("M", i64), **weight.parameters(0), "out": ("MK", dtype)}
    return _for_cpus(make_operator(quantised_lookup, reference, parameters, subs={"K": depth}))
