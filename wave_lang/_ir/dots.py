"""Dot products of 32 small integers that lie in 32-bit words, as elementwise functions.

The first operands hold unsigned fields of 2, 4 or 8 bits, and the last eight signed bytes. Each
plane of fields, which has one field in each byte of a word, meets the bytes of one of those.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from torch import Tensor

from wave_lang._ir.functions import Function

WORDS = 8
BLOCK = 4 * WORDS
HEADROOM = 128


class Kind(NamedTuple):
    bits: int
    has_headroom: bool = False
    """Whether the caller makes sure that four products add up in 16 bits.

    A quad is the same half of two neighbouring words of bytes, from an even one on. Neither its
    positive bytes nor its negative ones may add up to more than `HEADROOM`.
    """


def planes(bits: int) -> Iterator[tuple[int, int]]:
    """For each word of bytes in turn, the word of fields that it meets, and their shift."""
    return (divmod(number * bits, 8) for number in range(WORDS))


def _dot(bits: int, *words: Tensor) -> Tensor:
    products = (
        ((words[word] >> (8 * byte + shift)) & (2**bits - 1))
        * ((((signed >> 8 * byte) & 0xFF) ^ 0x80) - 0x80)
        for (word, shift), signed in zip(planes(bits), words[bits:], strict=True)
        for byte in range(4)
    )
    total: Tensor = sum(products, next(products))
    return total


DOTS = {
    x: Function(f"dot_u{x.bits}{'_quads' * x.has_headroom}", ("int",), partial(_dot, x.bits))
    for x in (Kind(2), Kind(4), Kind(8), Kind(8, has_headroom=True))
}
KINDS = {function: kind for kind, function in DOTS.items()}
