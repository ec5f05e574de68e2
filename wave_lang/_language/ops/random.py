"""Random numbers that are a function of a seed and a counter, by Philox 4x32-10.

It is from Salmon, Moraes, Dror and Shaw, "Parallel random numbers: as easy as 1, 2, 3" (2011).
"""

import math
import numbers
from collections.abc import Sequence

import sympy

from wave_lang._ir import dtypes
from wave_lang._ir.dtypes import f32, i32, u64
from wave_lang._ir.graph import type_of
from wave_lang._language.ops.elementwise import cast
from wave_lang._language.ops.packed import bitcast
from wave_lang._language.ops.tiles import scalar
from wave_lang._language.symbols import IndexExpr
from wave_lang._language.tracer import Tile, current, taggable
from wave_lang.errors import DTypeError

Seed = Tile | int | IndexExpr

_ROUNDS = 10
_MULTIPLIERS = 0xD2511F53, 0xCD9E8D57
_KEY_STEPS = 0x9E3779B9, 0xBB67AE85
_WORD = 0xFFFFFFFF
# log(1 + x) / x, for 1 + x from sqrt(1/2) to sqrt(2), as a Chebyshev fit, to 4e-8.
_LOG = (
    *(0.999999974, -0.499999964, 0.333341933, -0.250013522, 0.199559334),
    *(-0.165779929, 0.149774013, -0.142692582, 0.0853331308),
)
_SQRT_HALF = 0x3F3504F3  # as an f32's bits


def philox(counter: Sequence[Tile], key: Sequence[Tile | int]) -> list[Tile]:
    """Four words from four and two. Each is the low half of a `u64`, whatever the high half holds.

    They stay wide throughout, so that a CPU multiplies them without moving them between lanes.
    """
    a, b, c, d = counter
    for done in range(_ROUNDS):
        first, second = (k + done * step for k, step in zip(key, _KEY_STEPS, strict=True))
        left, right = (a & _WORD) * _MULTIPLIERS[0], (c & _WORD) * _MULTIPLIERS[1]
        a, b, c, d = (right >> 32) ^ (b ^ first), right, (left >> 32) ^ (d ^ second), left
    return [a, b, c, d]


def _as_u64(value: Tile, what: str) -> Tile:
    dtype = type_of(current().node(value, what)).dtype
    if dtypes.kind(dtype) != "int":
        raise DTypeError(
            f"{what} must be of integers, but is of {dtype}",
            "declare a seed tkl.i64, and count with tkw.self_index(N, tkl.i64)",
        )
    return cast(value, u64)


def _key(seed: Seed, name: str) -> list[Tile | int]:
    if isinstance(seed, sympy.Basic):
        seed = scalar(seed, dtypes.i64)
    if isinstance(seed, Tile):
        bits = _as_u64(seed, f"the seed of {name}")
        return [bits, bits >> 32]
    if not isinstance(seed, numbers.Integral) or not -(1 << 63) <= int(seed) < 1 << 64:
        shown = repr(seed) if isinstance(seed, numbers.Real) else f"of type {type(seed).__name__}"
        raise DTypeError(
            f"the seed of {name} is {shown}",
            "pass an int of up to 64 bits, or an integer tile such as a parameter `seed: tkl.i64`",
        )
    return [int(seed) & _WORD, int(seed) >> 32 & _WORD]


def _words(seed: Seed, counters: Tile, name: str) -> list[Tile]:
    """As `i32`. The counter fills the first two words of Philox's, low bits first."""
    count, zero = _as_u64(counters, f"the tile of counters of {name}"), scalar(0, u64)
    return [cast(word, i32) for word in philox([count, count >> 32, zero, zero], _key(seed, name))]


@taggable
def rand(seed: Seed, counters: Tile, *, tag: str | None = None) -> Tile:
    """For each counter, an f32 that is uniform in [0, 1): a multiple of 2**-24."""
    word = _words(seed, counters, "rand")[0]
    return cast(word >> 8 & 0xFFFFFF, f32) * 2.0**-24


@taggable
def randn(seed: Seed, counters: Tile, *, tag: str | None = None) -> Tile:
    """For each counter, an f32 from the standard normal distribution, by Box and Muller's method.

    It is independent of `rand` with the same seed and counter.
    """
    *_, radial, angular = _words(seed, counters, "randn")
    uniform = cast(radial >> 1 & 0x7FFFFFFF | 1, f32) * 2.0**-31  # in (0, 1]
    quarter_turns = cast(angular >> 7 | 1, f32) * 2.0**-24  # in (-1, 1)
    return _times(_sqrt(_minus_two_log(uniform)), _sine(quarter_turns))


# The targets' own functions differ in their last bits. These only add and multiply, which every
# target rounds alike.


def _times(a: Tile, b: Tile | float) -> Tile:
    """The product without its last bit. Clearing that keeps it from being fused with a sum."""
    return bitcast(bitcast(a * b, i32) & -2, f32)


def _polynomial(x: Tile, coefficients: Sequence[float]) -> Tile:
    total = scalar(coefficients[-1], f32)
    for coefficient in reversed(coefficients[:-1]):
        total = _times(x, total) + coefficient
    return total


def _minus_two_log(x: Tile) -> Tile:
    bits = bitcast(x, i32)
    power = bits - _SQRT_HALF >> 23
    excess = bitcast(bits - (power << 23), f32) - 1.0
    near_one = _times(excess, _polynomial(excess, [2 * c for c in _LOG]))
    return _times(cast(-power, f32), 2 * math.log(2)) - near_one


def _sqrt(x: Tile) -> Tile:
    """Newton's method for the reciprocal, from a guess that halves and negates the exponent."""
    inverse, half = bitcast(0x5F3759DF - (bitcast(x, i32) >> 1), f32), _times(x, 0.5)
    for _ in range(3):
        inverse = _times(inverse, 1.5 - _times(_times(half, inverse), inverse))
    return _times(x, inverse)


def _sine(quarter_turns: Tile) -> Tile:
    series = [(-1) ** (n // 2) * (math.pi / 2) ** n / math.factorial(n) for n in range(1, 12, 2)]
    return _times(quarter_turns, _polynomial(_times(quarter_turns, quarter_turns), series))
