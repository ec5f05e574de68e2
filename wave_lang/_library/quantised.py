"""Linear layers, convolutions and lookups on the weights of `blocks.py`."""

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor

from wave_lang._ir import dots, ops
from wave_lang._ir.dots import BLOCK, WORDS
from wave_lang._ir.dtypes import DataType, f32, i32, i64, to_torch
from wave_lang._language.annotations import Memory
from wave_lang._language.ops import tiles
from wave_lang._language.ops.elementwise import cast
from wave_lang._language.ops.memory import read, write
from wave_lang._language.ops.packed import bitcast
from wave_lang._language.symbols import IndexExpr, IndexLike, index_symbol, sym
from wave_lang._language.tracer import Tile, current
from wave_lang._library import blocks, hadamard
from wave_lang._library.blocks import PANEL
from wave_lang._library.convolution import delinearize
from wave_lang._library.factory import Declaration, make_cpu_operator
from wave_lang._library.formula import Inputs, OnTensors, OnTiles
from wave_lang._library.indexing import Place, at, load, load_in_range, store
from wave_lang._library.input_rounding import ROUNDED_WORDS, unrounded
from wave_lang._library.statistics import added
from wave_lang._library.terms import Term
from wave_lang._library.windows import Window
from wave_lang._torch.operator import KernelOperator

B, C = sym.B, sym.C
G, J, K, L, M, N, P, W = sym.G, sym.J, sym.K, sym.L, sym.M, sym.N, sym.P, sym.W


@dataclass(frozen=True)
class Format:
    bits: int
    scales: DataType
    has_zeros: bool = False
    """Whether a third tensor, like the scales, has what each block's level 0 stands for."""
    is_rotated: bool = False
    """Whether the blocks of both factors went through `hadamard.py`, and the input has headroom."""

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
        rows: Sequence[IndexExpr] = (M,),
        row: Place | None = None,
        first: IndexLike = 0,
    ) -> Tile:
        """Of `x`, rounded if its `kind` is i32, with a weight from its `first` row on.

        The tile has the dimensions `rows` and N, and `row` says where those lie in `x`. The weight
        may vary with all of the `rows` but the last.
        """
        row, n = row or {}, first + at(N)
        column, dims = {P: n // PANEL, L: n % PANEL}, [*rows[:-1], G, N]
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
        return tiles.sum(self._in_floats(own, words) * scale + added(own) * lowest, dim=G)

    def _by_dots(self, x: Sequence[Tile], words: Sequence[Tile]) -> Tile:
        *signed, scale, excess = x

        def dot(width: int, first: int) -> Tile:
            operands = (own._node for own in (*words[first : first + width], *signed))
            found = Tile(
                current().add(
                    ops.Elementwise(dots.DOTS[dots.Kind(width, self.is_rotated)]), *operands
                )
            )
            return found << first if first else found

        total = added(itertools.starmap(dot, blocks.parts(self.bits)))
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
        return added(added(terms) * 2.0**power for power, terms in alike.items())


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
        x, numbers = unrounded(x) if self.x == i32 else x.float(), range(self.count)
        weights = (blocks.dequantised(*self.weight.tensors(number, given)) for number in numbers)
        products = (x @ weight[: self.shape[0], : x.shape[1]].T for weight in weights)
        found: Tensor = OnTensors(self.inputs, given, "MN")(self.result, *products)
        return found


@functools.cache
def quantised_operator(form: QuantisedLinear) -> KernelOperator:
    parameters: dict[str, Declaration] = {"x": ("MGW" if form.x == i32 else "MK", form.x)}
    for number in range(form.count):
        parameters |= form.weight.parameters(number)
    parameters |= {**form.inputs.parameters(), "out": ("MN", form.result.dtype)}
    subs = {**dict(form.inputs.sizes), "N": form.shape[0]}
    return make_cpu_operator(form.quantised_linear, form.reference, parameters, subs=subs)


@functools.cache
def block_convolution_operator(
    window: Window, inputs: Inputs, epilogue: Term, weight: Format, filters: int, channels: int
) -> KernelOperator:
    """Each pixel is rounded by itself, to `channels` blocks, and the image is padded already.

    A row of the weight has as many blocks for each tap. The result is `[pixels, filters]`.
    """
    pixels, depth = B * math.prod(window.result), math.prod(window.size) * channels * BLOCK

    def quantised_convolution(x: Memory, out: Memory, **given: Memory) -> None:
        batch, *pixel = delinearize(at(pixels), [B, *window.result])
        *tap, block = delinearize(at(G), [*window.size, channels])
        row = {B: batch, **window.place(pixel, tap), C: block}
        found = weight.product(x, i32, 0, given, depth, [pixels], row)
        write(OnTiles(inputs, given, "N", {"M": pixels})(epilogue, found), out)

    def reference(x: Tensor, **given: Tensor) -> Tensor:
        image = unrounded(x.flatten(0, -3)).reshape(*x.shape[:-2], channels * BLOCK)
        rows = blocks.dequantised(*weight.tensors(0, given))[:filters]
        found = window.convolved(image, rows.reshape(filters, *window.size, -1).movedim(-1, 1), 1)
        result: Tensor = OnTensors(inputs, given, "MN")(epilogue, found.flatten(0, -2))
        return result

    parameters = {
        "x": ([B, *window.image, C, W], i32),
        **weight.parameters(0),
        **inputs.parameters(),
        "out": ("MN", epilogue.dtype),
    }
    subs = {**dict(inputs.sizes), "N": filters}
    return make_cpu_operator(
        quantised_convolution, reference, parameters, subs=subs, aliases={"M": pixels}
    )


@functools.cache
def block_lookup_operator(weight: Format, depth: int, dtype: DataType) -> KernelOperator:
    """The rows of a table. One that is out of range has any values."""

    dims = [M, G, J]

    def quantised_lookup(rows: Memory, out: Memory, **given: Memory) -> None:
        row, k = read(rows), tiles.self_index(J, i32)
        block: dict[IndexExpr, IndexExpr | Tile] = {P: row // PANEL, L: row % PANEL}

        def part(width: int, first: int) -> Tile:
            place = {**block, sym.I0: first + at(J) % WORDS * width // 8}
            shift = k // WORDS * 8 + k * width % 8
            field: Tile = (load(given["words0"], dims, place) >> shift) & 2**width - 1
            return field << first

        level = added(itertools.starmap(part, blocks.parts(weight.bits))) - 2 ** (weight.bits - 1)
        found = cast(level, f32) * cast(load(given["scales0"], [M, G], block), f32)
        found = hadamard.unrotated(found) if weight.is_rotated else found
        store(cast(found, dtype), out, dims, {K: BLOCK * at(G) + at(J)})

    def reference(rows: Tensor, **given: Tensor) -> Tensor:
        tensors = weight.tensors(0, given)
        rows = rows.clamp(0, tensors[0].shape[0] * PANEL - 1)
        own = (x.movedim(-1, 1)[rows // PANEL, rows % PANEL][..., None] for x in tensors)
        found = blocks.dequantised(*own)
        if weight.is_rotated:
            found = (found.unflatten(1, (-1, BLOCK)) @ hadamard.rotation(found.device).T).flatten(1)
        return found[:, :depth].to(to_torch(dtype))

    parameters = {"rows": ("M", i64), **weight.parameters(0), "out": ("MK", dtype)}
    return make_cpu_operator(quantised_lookup, reference, parameters, subs={"K": depth, "J": BLOCK})
