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


def accumulators_for(machine: Machine, kind: dots.Kind) -> int:
    """How many registers a dot keeps while it is under way. 0 if the machine has no instruction.

    A whole byte that would saturate 16 bits, or be taken as signed, goes in two halves.
    """
    dot = _dot_of(machine)
    if not dot and (machine.cpu, machine.lanes) not in _X86:
        return 0
    return 1 if kind.bits < 8 or (dot.is_biased if dot else kind.has_headroom) else 2


def _dot_of(machine: Machine) -> dot_instructions.Dot | None:
    return next((x for x in machine.dots if x.operand == dtypes.i8), None)


def block_dots(
    code: Code, machine: Machine, jobs: Sequence[tuple[dots.Kind, Operands]]
) -> list[Value]:
    """All go word by word, so that a word that they share dies soon."""
    dot, lanes = _dot_of(machine), machine.lanes
    sums: list[dict[int, Value]] = [{} for _ in jobs]

    def intrinsic(number: int, element: str, count: int, a: Value, b: Value) -> Value:
        name, kind = _X86[machine.cpu, lanes][number], vector_type(element, count)
        text = f'llvm.call_intrinsic "llvm.x86.{name}"({a}, {b}) : ({a.type}, {b.type}) -> {kind}'
        return code.pure(text, element, count, a, b)

    def as_bytes(x: Value) -> Value:
        text = f"vector.bitcast {x} : {x.type} to {vector_type('i8', 4 * lanes)}"
        return code.pure(text, "i8", 4 * lanes, x)

    def settled(x: Value) -> Value:
        """LLVM would regroup a chain of sums, and then lack the registers for it."""
        text = f'llvm.inline_asm has_side_effects "", "=v,0" {x} : ({x.type}) -> {x.type}'
        return code.pure(text, x.element, x.lanes, x)

    def widened(first: int, total: Value) -> Value:
        if total.element == "i32":
            return code.op("arith.shli", total, first)
        return intrinsic(1, "i32", lanes, total, code.constant(1 << first, "i16", 2 * lanes))

    def added(total: Value | None, pairs: Sequence[tuple[Value, Value]], width: int) -> Value:
        """Sixteen products of four bits and a byte cannot overflow 16 bits."""
        if dot:
            total = total or code.constant(0, "i32", lanes)
            return reduce(lambda x, y: dot_instructions.accumulate(code, dot, x, *y), pairs, total)
        parts = [intrinsic(0, "i16", 2 * lanes, *map(as_bytes, pair)) for pair in pairs]
        part = reduce(add, parts)
        part = widened(0, part) if width == 8 else part
        return settled(add(total, part) if total else part)

    def factors(
        bits: int, operand: Operands, first: int, width: int, n: int
    ) -> tuple[Value, Value]:
        word, shift = list(dots.planes(bits))[n]
        fields = code.op("arith.shrui", code.splat(operand(word), lanes), shift + first)
        if width < 8:
            fields = code.op("arith.andi", fields, (2**width - 1) * 0x01010101)
        return fields, code.splat(operand(bits + n), lanes)

    add = partial(code.op, "arith.addi")
    for n in range(dots.WORDS):
        for (kind, operand), own in zip(jobs, sums, strict=True):
            width = kind.bits // accumulators_for(machine, kind)
            step = 2 if width == 8 else 1
            for first in range(0, kind.bits, width) if n % step == 0 else ():
                pairs = [factors(kind.bits, operand, first, width, n + i) for i in range(step)]
                own[first] = added(own.get(first), pairs, width)
    return [reduce(add, starmap(widened, x.items())) for x in sums]
