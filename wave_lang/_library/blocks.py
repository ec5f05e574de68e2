"""Weights of 4, 6 or 8 bits, with a scale for each block of 32 along a row.

A matrix lies in panels of 16 rows, as words `[P, G, bits, 16]` and scales `[P, G, 16]`, so that
a kernel reads both in order, with a row in each lane. Byte `b` of the `j`th plane of a block, as
`_ir/dots.py` has them, is its element `8 * b + j`. A field holds its level plus `2 ** (bits - 1)`.
"""

import itertools
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from wave_lang._ir.dots import BLOCK, WORDS

PANEL = 16
_WIDTHS = {4: (4,), 6: (2, 4), 8: (8,)}


def parts(bits: int) -> Iterator[tuple[int, int]]:
    """A field is stored in parts. Each has a width, and a first bit that is also its first word."""
    return zip(_WIDTHS[bits], itertools.accumulate((0, *_WIDTHS[bits])), strict=False)


def as_blocks(matrix: Tensor) -> Tensor:
    """`[P, G, 16, 32]`, padded with zeros."""
    rows = F.pad(matrix, (0, -matrix.shape[1] % BLOCK, 0, -matrix.shape[0] % PANEL))
    return rows.reshape(-1, PANEL, rows.shape[1] // BLOCK, BLOCK).transpose(1, 2)


def in_panels(values: Tensor, depth: int) -> Tensor:
    """A value for each equal part of each row, such as a scale, as one for each block."""
    repeats = -(-depth // values.shape[1] // BLOCK)
    values = F.pad(values.repeat_interleave(repeats, 1), (0, 0, 0, -values.shape[0] % PANEL))
    return values.reshape(-1, PANEL, values.shape[1]).transpose(1, 2)


def _shifts(width: int, device: torch.device) -> Tensor:
    """For each byte, and each plane of a word."""
    bytes_, planes = (torch.arange(n, dtype=torch.int32, device=device) for n in (4, 8 // width))
    return 8 * bytes_[:, None, None] + width * planes


def words_of(levels: Tensor, bits: int) -> Tensor:
    """Of levels that are `as_blocks`."""
    fields, words = levels.int() + 2 ** (bits - 1), []
    for width, first in parts(bits):
        own = ((fields >> first) & (2**width - 1)).unflatten(-1, (4, width, WORDS // width))
        words.append((own << _shifts(width, own.device)).sum((-3, -1), dtype=torch.int32))
    return torch.cat(words, -1).transpose(2, 3)


def dequantised(words: Tensor, scales: Tensor, zeros: Tensor | None = None) -> Tensor:
    """The f32 matrix, with its padding. `zeros` has what each block's level 0 stands for."""
    bits, fields = words.shape[2], []
    for width, first in parts(bits):
        own = words[:, :, first : first + width].transpose(2, 3)[..., None, :, None]
        fields.append(((own >> _shifts(width, own.device)) & (2**width - 1)).flatten(3) << first)
    levels: Tensor = sum(fields[1:], fields[0]) - 2 ** (bits - 1)
    blocks = levels.float() * scales[..., None].float()
    blocks = blocks if zeros is None else blocks + zeros[..., None].float()
    return blocks.transpose(1, 2).flatten(2).flatten(0, 1)
