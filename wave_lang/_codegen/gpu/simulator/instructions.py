"""The MLIR that stands for one instruction of PTX, which it is run as."""

from __future__ import annotations

import functools
import re
from collections.abc import Sequence

import numpy as np

from wave_lang._codegen.gpu.simulator.arithmetic import Array, dtype_of
from wave_lang._codegen.gpu.simulator.program import Operation
from wave_lang._codegen.gpu.simulator.ptx import scalar, warps
from wave_lang._codegen.gpu.simulator.ptx.syntax import Instruction, unknown

_TYPES = {
    "f32.f32": "f32.f16.f16.f32",
    "bf16": "f32.bf16.bf16.f32",
    "tf32": "f32.tf32.tf32.f32",
    "s8": "s32.s8.s8.s32",
}
"""PTX's four, for the short forms that end an intrinsic's name."""


@functools.cache
def _instruction(opcode: str) -> Instruction:
    return Instruction(opcode, "", tuple(opcode.split(".")), ())


def of_one_value(op: Operation, x: Array) -> Array:
    rule = scalar.rule_for(_instruction(op.attributes["asm_string"].split()[0]))
    return rule.function(x.view(f"u{x.itemsize}")).view(dtype_of(op.types[0].element))


def of_words(op: Operation, operands: Sequence[Array]) -> list[Array]:
    """LLVM's intrinsic for an `mma`, on warps by lanes."""
    found = re.fullmatch(r"llvm\.nvvm\.(mma\.m(\d+)\w+\.row\.col)\.(.+)", op.attributes["intrin"])
    if found is None:
        raise unknown(op.attributes["intrin"])
    words = [np.ascontiguousarray(x).view("u4").reshape(x.shape[:2]) for x in operands]
    halves = int(found[2]) // 8
    ab, c = words[: -2 * halves], words[-2 * halves :]
    split = len(ab) // (halves + 1) * halves
    instruction = _instruction(f"{found[1]}.{_TYPES.get(found[3], found[3])}")
    return [
        x.view(operands[-1].dtype) for x in warps.multiplied(instruction, ab[:split], ab[split:], c)
    ]
