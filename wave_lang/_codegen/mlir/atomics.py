"""What the atomics of every target share."""

from __future__ import annotations

from wave_lang._codegen.mlir.code import Code, Value
from wave_lang._ir import dtypes, functions, ops

_SIGNED = {functions.ADD: "addi", functions.MINIMUM: "mins", functions.MAXIMUM: "maxs"}
_UNSIGNED = {functions.ADD: "addi", functions.MINIMUM: "minu", functions.MAXIMUM: "maxu"}


def instruction_for(op: ops.Atomic) -> str | None:
    """The kind of `memref.atomic_rmw`. Any other atomic retries until nothing has come between."""
    if op.function == functions.EXCHANGE:
        return None if op.expected else "assign"
    if dtypes.is_float(op.dtype):
        return None
    return (_UNSIGNED if dtypes.is_unsigned(op.dtype) else _SIGNED).get(op.function)


def swapped(code: Code, old: Value, new: Value, expected: Value) -> Value:
    """What a compare-and-swap leaves in memory. Both values are as memory holds them."""
    bits = code.convert("bitcast", old, "i" + old.element[1:])
    is_expected = code.compare("eq", bits, code.convert("index_cast", expected, bits.element))
    return code.select(is_expected, new, old)
