"""Arithmetic on sizes, which runs in IREE's VM. That lacks some of a kernel's operations on f64."""

from __future__ import annotations

import torch

from wave_lang._codegen.mlir.code import Code, Value
from wave_lang._export.emit.operators import scalars

_BUILT_IN = {
    **{name: name for name in ("atan", "cos", "exp", "log", "log2", "sin", "tanh")},
    "pow": "powf",
    "round": "roundeven",
}
ON_FLOATS = frozenset(["div", "sqrt", *_BUILT_IN]) - {"pow", "round"}
"""The functions that take an integer as a float."""


def apply(code: Code, function: str, *operands: Value) -> Value:
    """Of i64 or of f64."""
    x = operands[0]
    if x.element != "f64":
        return scalars.apply(code, function, *operands)
    if function in _BUILT_IN:
        return code.op(f"math.{_BUILT_IN[function]}", *operands)
    if function == "trunc":
        is_negative = code.compare("olt", x, 0.0)
        return code.select(is_negative, code.op("math.ceil", x), code.op("math.floor", x))
    if function == "floor_divide":
        rest = apply(code, "remainder", *operands)
        multiple = code.op("arith.subf", x, rest)
        return apply(code, "round", code.op("arith.divf", multiple, operands[1]))
    if function == "remainder":
        rest, divisor = code.op("arith.remf", *operands), operands[1]
        is_opposed = code.compare("olt", code.op("arith.mulf", rest, divisor), 0.0)
        return code.select(is_opposed, code.op("arith.addf", rest, divisor), rest)
    return scalars.apply(code, function, *operands)


def convert(code: Code, x: Value, source: torch.dtype, target: torch.dtype) -> Value:
    if source == torch.float64 and target == torch.int64:
        return _truncated(code, x)
    return scalars.convert(code, x, source, target)


def _truncated(code: Code, x: Value) -> Value:
    """The significand, shifted by the exponent."""
    bits = code.convert("bitcast", code.op("math.absf", x), "i64")
    significand = code.op("arith.ori", code.op("arith.andi", bits, (1 << 52) - 1), 1 << 52)
    shift = code.op("arith.subi", code.op("arith.shrui", bits, 52), 1023 + 52)
    left, right = (
        code.op("arith.minsi", code.op("arith.maxsi", n, 0), 63)
        for n in (shift, code.op("arith.subi", 0, shift))
    )
    size = code.op("arith.shrui", code.op("arith.shli", significand, left), right)
    return code.select(code.compare("olt", x, 0.0), code.op("arith.subi", 0, size), size)
