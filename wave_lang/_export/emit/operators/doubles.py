"""Transcendental functions of f64, which IREE lacks, as straight-line code from their series."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable

from wave_lang._codegen.mlir.code import Code, Operand, Value
from wave_lang._codegen.mlir.vector_math import (
    bits_of_inverse_pi,
    clamp,
    fma,
    odd_polynomial,
    polynomial,
)

# The first parts have few enough bits that their multiples are exact.
_LN2 = (0.6931471803691238, 1.9082149292705877e-10)
_PI = (3.1415926218032837, 3.1786509424591713e-08, 1.2246467991473532e-16)
_DIGIT = 30  # bits, so that two products of digits fit an i64


def _binary(name: str) -> Callable[[Code, Operand, Operand], Value]:
    return lambda code, a, b: code.op(name, a, b)


_add, _sub, _mul, _div = (_binary(f"arith.{name}f") for name in ("add", "sub", "mul", "div"))


def _power_of_two(code: Code, n: Value) -> Value:
    biased = code.convert("bitcast", _add(code, n, 2.0**52 + 1023), "i64")
    return code.convert("bitcast", code.op("arith.shli", biased, 52), "f64")


def exp(code: Code, x: Value) -> Value:
    x = clamp(code, x, -746.0, 710.0)
    n = code.op("math.floor", fma(code, x, 1 / math.log(2), 0.5))
    rest = fma(code, n, -_LN2[1], fma(code, n, -_LN2[0], x))
    y = polynomial(code, rest, [1 / math.factorial(k) for k in range(14)])
    # In two steps, to reach the subnormal numbers and the largest.
    half = code.op("math.floor", _mul(code, n, 0.5))
    y = _mul(code, y, _power_of_two(code, half))
    return _mul(code, y, _power_of_two(code, _sub(code, n, half)))


def exp2(code: Code, x: Value) -> Value:
    x = clamp(code, x, -1080.0, 1025.0)
    half = code.op("math.floor", _mul(code, x, 0.5))
    y = exp(code, _mul(code, fma(code, half, -2.0, x), math.log(2)))
    is_odd_whole = code.compare("oeq", fma(code, half, -2.0, x), 1.0)
    scale = _power_of_two(code, half)
    return _mul(code, _mul(code, code.select(is_odd_whole, 2.0, y), scale), scale)


def logarithm(code: Code, x: Value, base: float) -> Value:
    is_tiny = code.compare("olt", x, 2.0**-1022)
    bits = code.convert("bitcast", code.select(is_tiny, _mul(code, x, 2.0**54), x), "i64")
    power = code.op("arith.shrsi", code.op("arith.subi", bits, 0x3FE6A09E667F3BCD), 52)
    mantissa = code.op("arith.subi", bits, code.op("arith.shli", power, 52))
    m = code.convert("bitcast", mantissa, "f64")
    power = code.select(is_tiny, code.op("arith.subi", power, 54), power)
    ratio = _div(code, _sub(code, m, 1.0), _add(code, m, 1.0))
    rest = odd_polynomial(code, ratio, [2 / n / math.log(base) for n in range(1, 24, 2)])
    y = fma(code, code.convert("sitofp", power, "f64"), math.log(2, base), rest)
    y = code.select(code.compare("oeq", x, math.inf), math.inf, y)
    y = code.select(code.compare("oeq", x, 0.0), -math.inf, y)
    return code.select(code.compare("ult", x, 0.0), math.nan, y)


def _is_even(code: Code, x: Value) -> Value:
    halved = _mul(code, x, 0.5)
    return code.compare("oeq", halved, code.op("math.floor", halved))


def _near_angle(code: Code, x: Value, quarter_turns: int) -> tuple[Value, Value]:
    """Cody and Waite's reduction. Gives the angle that is left, and whether its sign holds."""
    turns = code.op("math.floor", fma(code, x, 1 / math.pi, quarter_turns / 2 + 0.5))
    offset = _sub(code, turns, quarter_turns / 2)
    for part in _PI:
        x = fma(code, offset, -part, x)
    return x, _is_even(code, turns)


def _digits_of_inverse_pi(code: Code, exponent: Value) -> list[Value]:
    """Of 2**exponent / pi modulo 2, the last first. The exponent is from -59 to 972."""
    width, count = 2 * _DIGIT, 21
    table = bits_of_inverse_pi(width * (count - 1))
    words = [code.constant((table >> width * i) % 2**width, "i64") for i in reversed(range(count))]
    start = code.op("arith.addi", exponent, width - 1)
    for stride in (16, 8, 4, 2, 1):
        is_later = code.compare("sge", start, stride * width)
        start = code.select(is_later, code.op("arith.subi", start, stride * width), start)
        moved = [code.select(is_later, *pair) for pair in zip(words[stride:], words, strict=False)]
        words = [*moved, *words[len(moved) :]][: stride + 3]
    digits = []
    for word, following in reversed(list(itertools.pairwise(words))):
        rest = code.op("arith.shrui", following, code.op("arith.subi", width, start))
        word = code.op("arith.ori", code.op("arith.shli", word, start), rest)
        digits += [_digit(code, word, 0), _digit(code, word, 1)]
    return digits


def _digit(code: Code, x: Value, place: int) -> Value:
    return code.op("arith.andi", code.op("arith.shrui", x, place * _DIGIT), 2**_DIGIT - 1)


def _far_angle(code: Code, size: Value, quarter_turns: int) -> tuple[Value, Value]:
    """Payne and Hanek's reduction of a positive number: a long multiplication by 1 / pi."""
    bits = code.convert("bitcast", code.select(code.compare("ogt", size, 1.0), size, 1.0), "i64")
    mantissa = code.op("arith.ori", code.op("arith.andi", bits, 2**52 - 1), 2**52)
    exponent = code.op("arith.subi", code.op("arith.shrui", bits, 52), 1075)
    low, high = _digit(code, mantissa, 0), _digit(code, mantissa, 1)
    carry, product = code.constant(0, "i64"), []
    for digit in _digits_of_inverse_pi(code, exponent):
        column = code.op("arith.addi", code.op("arith.muli", low, digit), carry)
        product.append(_digit(code, column, 0))
        carry = code.op("arith.shrui", column, _DIGIT)
        carry = code.op("arith.addi", carry, code.op("arith.muli", high, digit))
    # The first bit counts half turns. With a quarter more, it counts the nearest number of them.
    half_turn = 2 ** (_DIGIT - 1)
    top = code.op("arith.addi", product.pop(), (quarter_turns + 1) * half_turn // 2)
    first = code.op("arith.subi", code.op("arith.andi", top, half_turn - 1), half_turn // 2)
    parts = (
        _mul(code, code.convert("sitofp", code.convert("trunci", x, "i32"), "f64"), 2.0**-place)
        for x, place in zip([first, *reversed(product)], itertools.count(_DIGIT - 1, _DIGIT))
    )
    angle = _mul(code, functools.reduce(functools.partial(_add, code), parts), math.pi)
    return angle, code.compare("eq", code.op("arith.andi", top, half_turn), 0)


def sine(code: Code, x: Value, quarter_turns: int) -> Value:
    """sin(x + quarter_turns * pi / 2), for 0 or 1 of them."""
    size = code.op("math.absf", x)
    is_far = code.op(
        "arith.andi", code.compare("ogt", size, 2.0**10), code.compare("olt", size, math.inf)
    )
    near, far = (
        code.select(is_even, angle, code.op("arith.negf", angle))
        for angle, is_even in (f(code, size, quarter_turns) for f in (_near_angle, _far_angle))
    )
    series = [(-1) ** n / math.factorial(2 * n + 1) for n in range(12)]
    y = odd_polynomial(code, code.select(is_far, far, near), series)
    return y if quarter_turns else _mul(code, y, code.op("math.copysign", 1.0, x))


def tanh(code: Code, x: Value) -> Value:
    size = clamp(code, code.op("math.absf", x), 0.0, 20.0)
    sinh = odd_polynomial(code, size, [1 / math.factorial(n) for n in range(1, 20, 2)])
    near = _div(code, sinh, code.op("math.sqrt", fma(code, sinh, sinh, 1.0)))
    far = _sub(code, 1.0, _div(code, 2.0, _add(code, exp(code, _add(code, size, size)), 1.0)))
    return code.op("math.copysign", code.select(code.compare("olt", size, 1.0), near, far), x)


def scaled_erfc(code: Code, x: Value) -> Value:
    """exp(x * x) * erfc(x) from 2 upwards, as a continued fraction."""
    tail = x
    for n in range(60, 0, -1):
        tail = _add(code, x, _div(code, n / 2, tail))
    return _div(code, 1 / math.sqrt(math.pi), tail)


def erf(code: Code, x: Value) -> Value:
    size = clamp(code, code.op("math.absf", x), 0.0, 7.0)
    decay = exp(code, code.op("arith.negf", _mul(code, size, size)))
    series = [2 ** (n + 1) / math.prod(range(1, 2 * n + 2, 2)) / math.pi**0.5 for n in range(34)]
    near = _mul(code, decay, odd_polynomial(code, size, series))
    far = _sub(code, 1.0, _mul(code, decay, scaled_erfc(code, size)))
    return code.op("math.copysign", code.select(code.compare("olt", size, 2.0), near, far), x)


def atan2(code: Code, y: Value, x: Value) -> Value:
    height, width = code.op("math.absf", y), code.op("math.absf", x)
    is_steep = code.compare("ogt", height, width)
    ratio = code.select(is_steep, _div(code, width, height), _div(code, height, width))
    ratio = code.select(code.compare("oeq", height, width), 1.0, ratio)
    ratio = code.select(code.compare("oeq", _add(code, height, width), 0.0), 0.0, ratio)
    for _ in range(2):  # each halves the angle
        hypotenuse = code.op("math.sqrt", fma(code, ratio, ratio, 1.0))
        ratio = _div(code, ratio, _add(code, hypotenuse, 1.0))
    angle = odd_polynomial(code, ratio, [4 * (-1) ** n / (2 * n + 1) for n in range(12)])
    angle = code.select(is_steep, _sub(code, math.pi / 2, angle), angle)
    is_left = code.compare("slt", code.convert("bitcast", x, "i64"), 0)
    return code.op("math.copysign", code.select(is_left, _sub(code, math.pi, angle), angle), y)


def _halves(code: Code, x: Value) -> tuple[Value, Value]:
    """Two numbers of about half the bits each, whose sum is `x`."""
    bits = code.op("arith.andi", code.convert("bitcast", x, "i64"), -(1 << 27))
    high = code.convert("bitcast", bits, "f64")
    return high, _sub(code, x, high)


def fmod(code: Code, a: Value, b: Value) -> Value:
    """Exact for quotients up to 2**100. Each round takes off a multiple whose product is exact."""
    rest, size = code.op("math.absf", a), code.op("math.absf", b)
    high, low = _halves(code, size)
    for _ in range(5):
        times = _halves(code, code.op("math.floor", _div(code, rest, size)))[0]
        less = _sub(code, _sub(code, rest, _mul(code, times, high)), _mul(code, times, low))
        rest = code.select(code.compare("oeq", times, 0.0), rest, less)
    rest = code.select(code.compare("olt", rest, 0.0), _add(code, rest, size), rest)
    return code.op("math.copysign", rest, a)


def power(code: Code, x: Value, y: Value) -> Value:
    size = code.op("math.absf", x)
    result = exp(code, _mul(code, y, logarithm(code, size, math.e)))
    is_one = code.op("arith.ori", code.compare("oeq", y, 0.0), code.compare("oeq", size, 1.0))
    result = code.select(is_one, 1.0, result)
    is_whole = code.compare("oeq", y, code.op("math.floor", y))
    signed = code.select(_is_even(code, y), result, code.op("math.copysign", result, x))
    is_complex = code.op(
        "arith.andi", code.compare("olt", x, 0.0), code.compare("ogt", x, -math.inf)
    )
    return code.select(is_whole, signed, code.select(is_complex, math.nan, result))
