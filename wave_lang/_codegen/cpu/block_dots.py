"""The functions of `_ir/dots.py`, by a CPU's instructions for products of bytes."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial, reduce

from wave_lang._codegen.cpu import dot_instructions
from wave_lang._codegen.cpu.machine import Machine
from wave_lang._codegen.mlir.code import Code, Value, vector_type
from wave_lang._ir import dots, dtypes

# By the CPU and its lanes: pmaddubsw, which adds pairs of products in 16 bits, and pmaddwd.
_X86 = {
    ("x86-64-v2", 4): ("ssse3.pmadd.ub.sw.128", "sse2.pmadd.wd"),
    ("x86-64-v3", 8): ("avx2.pmadd.ub.sw", "avx2.pmadd.wd"),
    ("x86-64-v4", 16): ("avx512.pmaddubs.w.512", "avx512.pmaddw.d.512"),
}
Pairs = Sequence[tuple[Value, Value]]


def block_dot(code: Code, machine: Machine, bits: int, operands: Sequence[Value]) -> Value | None:
    """None if the machine has no such instruction."""
    dot = next((x for x in machine.dots if x.operand == dtypes.i8), None)
    intrinsics = _X86.get((machine.cpu, machine.lanes))
    if not any(x.lanes for x in operands) or not (dot or intrinsics):
        return None
    words = [code.splat(x, machine.lanes) for x in operands]

    def pairs(width: int, first: int) -> Pairs:
        """With that many bits of each field, from the `first`."""
        mask = (2**width - 1) * 0x01010101
        fields = (
            code.op("arith.andi", code.op("arith.shrui", words[word], shift + first), mask)
            if width < 8
            else words[word]
            for word, shift in dots.planes(bits)
        )
        return list(zip(fields, words[bits:], strict=True))

    if dot:
        total = partial(_by_dots, code, dot)
    else:
        assert intrinsics
        total = partial(_in_16_bits, code, intrinsics)
    if bits < 8 or (dot and dot.is_biased):
        return total(pairs(bits, 0), 1)
    # A whole byte would saturate 16 bits, or be taken as signed.
    return code.op("arith.addi", total(pairs(4, 0), 1), total(pairs(4, 4), 16))


def _by_dots(code: Code, dot: dot_instructions.Dot, pairs: Pairs, factor: int) -> Value:
    total = code.constant(0, "i32", pairs[0][0].lanes)
    for fields, signed in pairs:
        total = dot_instructions.accumulate(code, dot, total, fields, signed)
    return code.op("arith.muli", total, factor)


def _in_16_bits(code: Code, intrinsics: tuple[str, str], pairs: Pairs, factor: int) -> Value:
    """Sixteen products of four bits and a byte cannot overflow."""
    lanes = pairs[0][0].lanes

    def call(name: str, element: str, count: int, a: Value, b: Value) -> Value:
        types = f"({a.type}, {b.type}) -> {vector_type(element, count)}"
        text = f'llvm.call_intrinsic "llvm.x86.{name}"({a}, {b}) : {types}'
        return code.pure(text, element, count, a, b)

    def as_bytes(x: Value) -> Value:
        text = f"vector.bitcast {x} : {x.type} to {vector_type('i8', 4 * lanes)}"
        return code.pure(text, "i8", 4 * lanes, x)

    sums = (call(intrinsics[0], "i16", 2 * lanes, *map(as_bytes, pair)) for pair in pairs)
    total = reduce(partial(code.op, "arith.addi"), sums)
    return call(intrinsics[1], "i32", lanes, total, code.constant(factor, "i16", 2 * lanes))
