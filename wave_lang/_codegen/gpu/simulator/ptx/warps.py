"""The instructions in which a warp's lanes exchange bits. Values here are warps by lanes."""

from __future__ import annotations

import re
from collections.abc import Sequence

import numpy as np

from wave_lang._codegen.gpu.simulator.arithmetic import Array
from wave_lang._codegen.gpu.simulator.ptx import numbers
from wave_lang._codegen.gpu.simulator.ptx.syntax import Instruction, bytes_of, unknown

LANES = 32
_LANE = np.arange(LANES)


def shuffled(mode: str, x: Array, distance: Array, bounds: Array) -> tuple[Array, Array]:
    """The value, and whether its source was in range."""
    distance, bounds = distance.astype(int) & 31, bounds.astype(int)
    segment = bounds >> 8 & 31
    first = _LANE & segment
    last = first | bounds & 31 & ~segment
    source = {
        "up": _LANE - distance,
        "down": _LANE + distance,
        "bfly": _LANE ^ distance,
        "idx": first | distance & ~segment,
    }[mode]
    is_inside = source >= last if mode == "up" else source <= last
    return np.take_along_axis(x, np.where(is_inside, source, _LANE), 1), is_inside


def _elements(registers: Sequence[Array], kind: str) -> Array:
    """Warps by a lane's group of four, its place in that, its registers and their elements."""
    bits = np.stack(registers, -1).view(numbers.storage_of(kind))
    values = numbers.decoded(bits, kind).astype("f8")
    return values.reshape(len(bits), 8, 4, len(registers), -1)


def multiplied(x: Instruction, *fragments: Sequence[Array]) -> list[Array]:
    """`mma`. A group of four lanes has a row of a, a column of b, and a row of the result.

    Of a's registers and of the result's pairs, every other one is eight rows further down.
    """
    shape = re.search(r"m(\d+)n8k\d+\.row\.col", x.text)
    total, left, right, _ = x.types
    if shape is None or bytes_of(total) != 4:
        raise unknown(x.text)
    a, b, c = map(_elements, fragments, (left, right, total))
    warps, halves = len(a), int(shape[1]) // 8
    a = a.reshape(warps, 8, 4, -1, halves, a.shape[-1])
    products = np.einsum("wmtrhe,wntre->wmnh", a, b, optimize=True)
    sums = products.reshape(warps, 8, 4, 2, halves).swapaxes(3, 4).reshape(c.shape) + c
    if total == "s32":
        sums = (sums.clip(-(2**31), 2**31 - 1) if "satfinite" in x.words else sums).astype("i8")
    bits = sums.astype("i4" if total == "s32" else "f4").view("u4").reshape(warps, LANES, -1)
    return list(np.moveaxis(bits, 2, 0))
