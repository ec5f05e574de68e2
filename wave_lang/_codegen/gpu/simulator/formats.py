"""Hopper's tensor maps, matrix descriptors and fragments, decoded by NVIDIA's rules for them."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from wave_lang._codegen.gpu.simulator.arithmetic import Array

_ELEMENT_BYTES = (1, 2, 4, 4, 8, 8, 2, 4, 8, 2)
"""In the order of `CUtensorMapDataType`."""


def swizzled(address: Array, span: Array | int) -> Array:
    """Within each `span` bytes, pieces of 16 trade places by the number of their line of 128."""
    return np.asarray(address ^ (address >> 7 & span // 16 - 1) << 4)


@dataclass(frozen=True)
class TensorMap:
    """The arguments of `cuTensorMapEncodeTiled`."""

    data_type: int
    rank: int
    address: int
    sizes: Sequence[int]
    strides: Sequence[int]
    box: Sequence[int]
    steps: Sequence[int]
    interleave: int
    swizzle: int
    promotion: int
    fill: int

    @property
    def element_bytes(self) -> int:
        return _ELEMENT_BYTES[self.data_type]

    @property
    def span(self) -> int:
        """Of its swizzle, in bytes. One of 16 moves nothing."""
        return 16 << self.swizzle

    @property
    def bytes(self) -> int:
        return math.prod(self.box) * self.element_bytes

    def faults(self) -> Iterator[str]:
        """Why the driver would refuse it, or the simulator cannot follow it."""
        lengths = len(self.sizes), len(self.strides) + 1, len(self.box), len(self.steps)
        row = self.box[0] * self.element_bytes
        rules = {
            "a rank from 1 to 5": 1 <= self.rank <= 5 and set(lengths) == {self.rank},
            "an address that is a multiple of 16": self.address % 16 == 0,
            "sizes from 1 to 2**32": all(0 < n <= 1 << 32 for n in self.sizes),
            "strides that are multiples of 16": all(n % 16 == 0 for n in self.strides),
            "strides below 2**40": all(0 <= n < 1 << 40 for n in self.strides),
            "a box with sides from 1 to 256": all(0 < n <= 256 for n in self.box),
            "rows of a multiple of 16 bytes": row % 16 == 0,
            "rows as long as its swizzle": self.swizzle in (0, 1, 2, 3)
            and (not self.swizzle or row == self.span),
            "plain steps and zeros outside": {*self.steps} == {1}
            and not self.interleave | self.fill,
        }
        return (rule for rule, holds in rules.items() if not holds)

    def places(self, corner: Sequence[int]) -> tuple[Array, Array]:
        """For each element of the box in turn, its offset in bytes, and whether it is inside."""
        at = np.indices(self.box[::-1]).reshape(self.rank, -1)[::-1].T + corner
        inside = np.asarray(((at >= 0) & (at < self.sizes)).all(1))
        return at @ np.array([self.element_bytes, *self.strides]), inside


def matrix_addresses(descriptors: Array, rows: int, is_transposed: bool) -> Array:
    """For each descriptor, the address of each 16-bit element of a matrix with 16 along k."""
    fields = descriptors[:, None, None]
    start, leading, stride = ((fields >> first & 0x3FFF) << 4 for first in (0, 16, 32))
    span = np.array([16, 128, 64, 32])[fields >> 62 & 3]
    row, k, is_plain = np.arange(rows)[:, None], np.arange(16), span == 16
    if is_transposed:
        along, down = np.where(is_plain, stride, leading), np.where(is_plain, leading, stride)
        offset = 2 * row % span + 2 * row // span * along + k % 8 * span + k // 8 * down
    else:
        offset = row % 8 * span + row // 8 * stride + k % 8 * 2
        offset = offset + k // 8 * np.where(is_plain, leading, 16)
    return swizzled(start + offset, span)


@functools.cache
def group_fragment(columns: int) -> tuple[Array, Array]:
    """The row and the column in each register of each of 128 threads, of the result or of a."""
    thread, register = np.arange(128)[:, None], np.arange(columns // 2)
    row = thread // 32 * 16 + thread % 32 // 4 + register // 2 % 2 * 8
    return row, thread % 4 * 2 + register % 2 + register // 4 * 8
