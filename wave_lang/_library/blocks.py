"""Weights of 4, 6 or 8 bits, with a scale for each block of 32 along a row.

A matrix lies in panels of 16 rows, as words `[P, G, bits, 16]` and scales `[P, G, 16]`, so that
a kernel reads both in order, with a row in each lane. Byte `b` of the `j`th plane of a block, as
`_ir/dots.py` has them, is its element `8 * b + j`. A field holds its level plus `2 ** (bits - 1)`.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from wave_lang._ir.dots import BLOCK, WORDS

PANEL = 16
PARTS = {4: (4,), 6: (2, 4), 8: (8,)}
"""The widths in which a field is stored, from its lowest bits."""
_AT_ONCE = 1 << 18  # elements, which stay in the cache
_SCALES = torch.bfloat16  # which has the range of any weight
_SMALLEST = torch.finfo(torch.float32).tiny


def _by_panels(function: Callable[..., Tensor], matrix: Tensor, *others: Tensor) -> Tensor:
    """`function` gets some panels of the matrix, as `[P, G, 16, 32]`, and of the others."""

    def own(rows: Tensor, *more: Tensor) -> Tensor:
        rows = F.pad(rows, (0, -rows.shape[1] % BLOCK, 0, -rows.shape[0] % PANEL))
        panels = rows.reshape(-1, PANEL, rows.shape[1] // BLOCK, BLOCK)
        return function(panels.transpose(1, 2), *more)

    if type(matrix) is not Tensor or matrix.is_meta:
        return own(matrix, *others)
    count = max(_AT_ONCE // (PANEL * matrix.shape[1]), 1)
    return torch.cat(list(map(own, matrix.split(PANEL * count), *(x.split(count) for x in others))))


def _levels(blocks: Tensor, scales: Tensor, bits: int) -> Tensor:
    inverse = torch.where(scales.abs() < _SMALLEST, 0.0, 1 / scales)
    return (blocks * inverse[..., None]).round_().clamp_(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)


def searched_scales(matrix: Tensor, bits: int) -> Tensor:
    """Of several that put a block's extreme near the lowest level, that of the least error.

    In few bits, the error of a large element counts for more.
    """
    half = 2 ** (bits - 1)
    shifts = (-0.9, -0.6, -0.3, 0, 0.3, 0.6, 0.9) if bits < 8 else (-2, -1, 0)

    def search(blocks: Tensor) -> Tensor:
        blocks = blocks.float().contiguous()
        low, high = blocks.amin(-1), blocks.amax(-1)
        extreme = torch.where(high > -low, high, low)
        best, most = extreme / -half, torch.zeros_like(extreme)
        squares = blocks * blocks
        importance = (squares + squares.mean(-1, keepdim=True)).sqrt_() if bits < 8 else 1
        weighted = blocks * importance
        for shift in shifts:
            levels = _levels(blocks, extreme / -(half + shift), bits)
            overlap = (levels * weighted).sum(-1)
            fitted = overlap / (levels.square_() * importance).sum(-1).clamp(min=_SMALLEST)
            gain = fitted * overlap  # what least squares takes off the block's energy
            best, most = torch.where(gain > most, fitted, best), torch.maximum(gain, most)
        return best.to(_SCALES)

    return _by_panels(search, matrix)


def rounded_words(matrix: Tensor, scales: Tensor, bits: int) -> Tensor:
    def rounded(blocks: Tensor, own: Tensor) -> Tensor:
        return _words(_levels(blocks.float(), own.float(), bits).nan_to_num(0), bits)

    return _by_panels(rounded, matrix, scales)


def packed_words(levels: Tensor, bits: int) -> Tensor:
    """Of a matrix that has been rounded already."""
    return _by_panels(lambda blocks: _words(blocks, bits), levels)


def in_panels(values: Tensor, depth: int) -> Tensor:
    """A value for each equal part of each row, such as a scale, as one for each block."""
    repeats = -(-depth // values.shape[1] // BLOCK)
    values = F.pad(values.repeat_interleave(repeats, 1), (0, 0, 0, -values.shape[0] % PANEL))
    return values.reshape(-1, PANEL, values.shape[1]).transpose(1, 2)


def _shifts(width: int, device: torch.device) -> Tensor:
    """For each byte, and each plane of a word."""
    bytes_, planes = (torch.arange(n, dtype=torch.int32, device=device) for n in (4, 8 // width))
    return 8 * bytes_[:, None, None] + width * planes


def _words(levels: Tensor, bits: int) -> Tensor:
    fields, words = levels.int() + 2 ** (bits - 1), []
    for width in PARTS[bits]:
        own = (fields & (2**width - 1)).unflatten(-1, (4, width, WORDS // width))
        words.append((own << _shifts(width, own.device)).sum((-3, -1), dtype=torch.int32))
        fields = fields >> width
    return torch.cat(words, -1).transpose(2, 3)


def dequantised(words: Tensor, scales: Tensor, zeros: Tensor | None = None) -> Tensor:
    """The f32 matrix, with its padding. `zeros` has what each block's level 0 stands for."""
    bits, done, parts = words.shape[2], 0, []
    for width in PARTS[bits]:
        own = words[:, :, done : done + width].transpose(2, 3)[..., None, :, None]
        parts.append(((own >> _shifts(width, own.device)) & (2**width - 1)).flatten(3) << done)
        done += width
    blocks = (sum(parts[1:], parts[0]) - 2 ** (bits - 1)).float() * scales[..., None].float()
    blocks = blocks if zeros is None else blocks + zeros[..., None].float()
    return blocks.transpose(1, 2).flatten(2).flatten(0, 1)
