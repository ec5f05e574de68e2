"""Rounds a matrix to the blocks of `blocks.py`.

Kernels do that for a tensor with data. The same arithmetic on any other traces what runs at load.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from wave_lang._ir import dtypes
from wave_lang._ir.dots import BLOCK, WORDS
from wave_lang._ir.dtypes import DataType, bf16, f32, i32
from wave_lang._jit.kernel import WaveKernel
from wave_lang._language.annotations import Memory
from wave_lang._language.ops import elementwise, tiles
from wave_lang._language.ops.elementwise import cast, select
from wave_lang._language.symbols import sym
from wave_lang._language.tracer import Tile
from wave_lang._library import blocks, factory, hadamard
from wave_lang._library.blocks import PANEL
from wave_lang._library.indexing import at, load, store

G, I, J, K, L, N, P = sym.G, sym.I, sym.J, sym.K, sym.L, sym.N, sym.P  # noqa: E741
ROTATED_BITS = 8
"""In this many, blocks go through `hadamard.py` first. In fewer, that costs accuracy."""
_SMALLEST = torch.finfo(torch.float32).tiny
_COLUMN = {P: at(N) // PANEL, L: at(N) % PANEL}
_BLOCKS = (K + BLOCK - 1) // BLOCK


class _Algebra(NamedTuple):
    """For tiles, or for tensors. The first two reduce a block."""

    sum: Callable[[Any], Any]
    max: Callable[[Any], Any]
    where: Callable[[Any, Any, Any], Any]
    round: Callable[[Any], Any]
    sqrt: Callable[[Any], Any]
    clamp: Callable[..., Any]


_TILES = _Algebra(
    functools.partial(tiles.sum, dim=J),
    functools.partial(tiles.max, dim=J),
    *(select, elementwise.roundeven, elementwise.sqrt, elementwise.clamp),
)
_TENSORS = _Algebra(
    functools.partial(torch.sum, dim=-1, keepdim=True),
    functools.partial(torch.amax, dim=-1, keepdim=True),
    *(torch.where, torch.round, torch.sqrt, torch.clamp),
)


def _levels(do: _Algebra, x: Any, scale: Any, bits: int) -> Any:
    inverse = do.where(abs(scale) < _SMALLEST, 0.0, 1.0 / scale)
    return do.clamp(do.round(x * inverse), -(2 ** (bits - 1)), 2 ** (bits - 1) - 1)


def _best_scale(do: _Algebra, x: Any, bits: int) -> Any:
    """Of several that put a block's extreme near the lowest level, that of the least error.

    In few bits, the error of a large element counts for more.
    """
    half, low, high = 2 ** (bits - 1), -do.max(-x), do.max(x)
    extreme = do.where(high > -low, high, low)
    best, most = extreme / -half, extreme * 0.0
    importance = do.sqrt(x * x + do.sum(x * x) * (1 / BLOCK)) if bits < 8 else 1.0
    for shift in range(-9, 10, 3) if bits < 8 else range(-60, 1, 10):
        levels = _levels(do, x, extreme / -(half + shift / 10), bits)
        overlap = do.sum(levels * importance * x)
        fitted = overlap / do.clamp(do.sum(levels * importance * levels), _SMALLEST)
        gain = fitted * overlap  # what least squares takes off the block's energy
        best, most = (do.where(gain > most, *pair) for pair in ((fitted, best), (gain, most)))
    return best


@functools.cache
def _kernel(dtype: DataType, bits: int, packs: bool) -> WaveKernel:
    column, dims = {**_COLUMN, G: at(_BLOCKS)}, [N, _BLOCKS]

    def blocks_of(matrix: Memory) -> Tile:
        x = cast(load(matrix, [*dims, J], {K: BLOCK * at(_BLOCKS) + at(J)}), f32)
        return hadamard.rotated(x)[0] if bits == ROTATED_BITS else x

    def search_scales(matrix: Memory, scales: Memory) -> None:
        store(_best_scale(_TILES, blocks_of(matrix), bits), scales, dims, column)

    def pack_words(matrix: Memory, scales: Memory, words: Memory) -> None:
        scale, k = cast(load(scales, dims, column), f32), tiles.self_index(J, i32)
        fields = cast(_levels(_TILES, blocks_of(matrix), scale, bits), i32) + 2 ** (bits - 1)
        for width, first in blocks.parts(bits):
            own = ((fields >> first) & 2**width - 1) << k // WORDS * 8 + k * width % 8
            for number in range(width):
                word = _TILES.sum(select(k % WORDS * width // 8 == number, own, 0))
                store(word, words, dims, {**column, I: first + number})

    parameters = {
        "matrix": factory.plain([N, K], dtype),
        "scales": factory.plain([P, G, L], bf16),  # which has the range of any weight
        "words": factory.plain([P, G, I, L], i32) if packs else None,
    }
    body = pack_words if packs else search_scales
    return WaveKernel(factory.definition(body.__name__, body, parameters, ()), {"J": BLOCK})


def _has_data(x: Tensor) -> bool:
    return type(x) is Tensor and x.is_cpu


def _blocks_of(matrix: Tensor, bits: int) -> Tensor:
    x = blocks.as_blocks(matrix).float()
    return x @ hadamard.rotation(x.device) if bits == ROTATED_BITS else x


def searched_scales(matrix: Tensor, bits: int) -> Tensor:
    if not _has_data(matrix):
        scales: Tensor = _best_scale(_TENSORS, _blocks_of(matrix, bits), bits)
        return scales[..., 0].bfloat16()
    rows, depth = matrix.shape
    scales = torch.zeros(-(-rows // PANEL), -(-depth // BLOCK), PANEL, dtype=torch.bfloat16)
    _kernel(dtypes.FROM_TORCH[matrix.dtype], bits, False)(matrix.contiguous(), scales)
    return scales


def rounded_words(matrix: Tensor, scales: Tensor, bits: int) -> Tensor:
    if not _has_data(matrix):
        own = _blocks_of(matrix, bits), scales[..., None].float()
        return blocks.words_of(_levels(_TENSORS, *own, bits).nan_to_num(0), bits)
    words = torch.zeros(*scales.shape[:2], bits, PANEL, dtype=torch.int32)
    _kernel(dtypes.FROM_TORCH[matrix.dtype], bits, True)(matrix.contiguous(), scales, words)
    return words
