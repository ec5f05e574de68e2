"""Shifts and powers of integers. Every count and exponent has PyTorch's result, and none poison."""

from __future__ import annotations

from wave_lang._codegen.mlir.code import Code, Value
from wave_lang._ir import dots


def _width(x: Value) -> int:
    return int(x.element[1:])


def _shift_out(code: Code, name: str, a: Value, count: Value) -> Value:
    """A count that is negative or too large leaves nothing."""
    most = _width(a) - 1
    shifted = code.op(name, a, code.op("arith.andi", count, most))
    return code.select(code.compare("ugt", count, most), 0, shifted)


def shift_left(code: Code, a: Value, count: Value) -> Value:
    return _shift_out(code, "arith.shli", a, count)


def unsigned_shift_right(code: Code, a: Value, count: Value) -> Value:
    return _shift_out(code, "arith.shrui", a, count)


def signed_shift_right(code: Code, a: Value, count: Value) -> Value:
    """A count that is negative or too large leaves the sign."""
    return code.op("arith.shrsi", a, code.op("arith.minui", count, _width(a) - 1))


def unsigned_power(code: Code, base: Value, exponent: Value) -> Value:
    """By squaring, with a step for each bit."""
    total, square = code.constant(1, base.element), base
    for bit in range(_width(base)):
        digit = code.op("arith.andi", code.op("arith.shrui", exponent, bit), 1)
        total = code.op("arith.muli", total, code.select(code.compare("ne", digit, 0), square, 1))
        square = code.op("arith.muli", square, square)
    return total


def signed_power(code: Code, base: Value, exponent: Value) -> Value:
    """A negative exponent gives 0, unless the base is 1 or -1."""
    is_unit = code.op("arith.ori", code.compare("eq", base, 1), code.compare("eq", base, -1))
    is_whole = code.op("arith.ori", is_unit, code.compare("sge", exponent, 0))
    return code.select(is_whole, unsigned_power(code, base, exponent), 0)


def block_dot(bits: int, code: Code, *words: Value) -> Value:
    """As `_ir/dots.py` has it, one product at a time."""
    total = code.constant(0, "i32")
    for (word, shift), signed in zip(dots.planes(bits), words[bits:], strict=True):
        for byte in range(4):
            field = code.op("arith.shrui", words[word], 8 * byte + shift)
            factor = code.op("arith.shrsi", code.op("arith.shli", signed, 24 - 8 * byte), 24)
            product = code.op("arith.muli", code.op("arith.andi", field, 2**bits - 1), factor)
            total = code.op("arith.addi", total, product)
    return total
