"""The functions of `_ir/dots.py`, by a CPU's instructions for products of bytes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial, reduce
from itertools import starmap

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
Operands = Callable[[int], Value]
"""A function's, by position. Each is loaded only when it is asked for."""


def accumulators_for(machine: Machine, bits: int) -> int:
    """How many registers a dot keeps while it is under way. 0 if the machine has no instruction.

    A whole byte would saturate 16 bits, or be taken as signed, so it goes in two halves.
    """
    dot = _dot_of(machine)
    if not dot and (machine.cpu, machine.lanes) not in _X86:
        return 0
    return 1 if bits < 8 or (dot and dot.is_biased) else 2


def _dot_of(machine: Machine) -> dot_instructions.Dot | None:
    return next((x for x in machine.dots if x.operand == dtypes.i8), None)


def block_dots(code: Code, machine: Machine, jobs: Sequence[tuple[int, Operands]]) -> list[Value]:
    """Each job has its bits. All go word by word, so that a word that they share dies soon."""
    dot, lanes = _dot_of(machine), machine.lanes
    sums: list[dict[int, Value]] = [{} for _ in jobs]

    def intrinsic(number: int, element: str, count: int, a: Value, b: Value) -> Value:
        name, kind = _X86[machine.cpu, lanes][number], vector_type(element, count)
        text = f'llvm.call_intrinsic "llvm.x86.{name}"({a}, {b}) : ({a.type}, {b.type}) -> {kind}'
        return code.pure(text, element, count, a, b)

    def as_bytes(x: Value) -> Value:
        text = f"vector.bitcast {x} : {x.type} to {vector_type('i8', 4 * lanes)}"
        return code.pure(text, "i8", 4 * lanes, x)

    def added(total: Value | None, fields: Value, signed: Value) -> Value:
        """Sixteen products of four bits and a byte cannot overflow 16 bits."""
        if dot:
            total = total or code.constant(0, "i32", lanes)
            return dot_instructions.accumulate(code, dot, total, fields, signed)
        pairs = intrinsic(0, "i16", 2 * lanes, as_bytes(fields), as_bytes(signed))
        return code.op("arith.addi", total, pairs) if total else pairs

    def widened(first: int, total: Value) -> Value:
        if dot:
            return code.op("arith.shli", total, first)
        return intrinsic(1, "i32", lanes, total, code.constant(1 << first, "i16", 2 * lanes))

    for number in range(dots.WORDS):
        for (bits, operand), own in zip(jobs, sums, strict=True):
            word, shift = list(dots.planes(bits))[number]
            width = bits // accumulators_for(machine, bits)
            for first in range(0, bits, width):
                fields = code.op("arith.shrui", code.splat(operand(word), lanes), shift + first)
                if width < 8:
                    fields = code.op("arith.andi", fields, (2**width - 1) * 0x01010101)
                own[first] = added(
                    own.get(first), fields, code.splat(operand(bits + number), lanes)
                )
    return [reduce(partial(code.op, "arith.addi"), starmap(widened, x.items())) for x in sums]
