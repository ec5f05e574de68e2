"""Instructions that add several narrow products, from one 32-bit word of each operand, to a lane.

They are written as assembly, so a kernel needs their CPU feature only if it has one of them.
"""

from __future__ import annotations

from dataclasses import dataclass

from wave_lang._codegen.mlir.code import Code, Value, listed
from wave_lang._ir import dtypes
from wave_lang._ir.dtypes import DataType

SIGN_BITS = -0x7F7F7F80
"""Of a word's four bytes. Flipping them adds 128 to each, and makes it unsigned."""


@dataclass(frozen=True)
class Dot:
    mnemonic: str
    feature: str
    """As Linux names it."""
    operand: DataType
    accumulator: DataType

    @property
    def is_biased(self) -> bool:
        """Whether it takes its first operand as unsigned."""
        return self.mnemonic.endswith("vpdpbusd")


def dots_of(cpu: str, features: frozenset[str]) -> tuple[Dot, ...]:
    known = {
        "x86-64-v4": [
            Dot("vpdpbusd", "avx512_vnni", dtypes.i8, dtypes.i32),
            Dot("vdpbf16ps", "avx512_bf16", dtypes.bf16, dtypes.f32),
        ],
        "x86-64-v3": [Dot("{vex} vpdpbusd", "avx_vnni", dtypes.i8, dtypes.i32)],
        "aarch64": [Dot("sdot", "asimddp", dtypes.i8, dtypes.i32)],
    }
    # Only on AMD's cores is the bf16 instruction known to beat two multiply-adds.
    usable = features if "sse4a" in features else features - {"avx512_bf16"}
    return tuple(dot for dot in known.get(cpu, ()) if dot.feature in usable)


def accumulate(code: Code, dot: Dot, acc: Value, first: Value, second: Value) -> Value:
    operands = [acc, code.splat(first, acc.lanes), code.splat(second, acc.lanes)]
    code.requirements.use(dot.feature)
    kind = "v" if acc.lanes == 16 else "x"
    assembly = f"{dot.mnemonic} $3, $2, $0"
    if dot.mnemonic == "sdot":
        kind, assembly = "w", ".arch_extension dotprod; sdot $0.4s, $2.16b, $3.16b //"
    text = (
        f'llvm.inline_asm "{assembly} # needs {dot.feature}", '
        f'"={kind},0,{kind},{kind}" {listed(operands)} '
        f": ({', '.join(x.type for x in operands)}) -> {acc.type}"
    )
    return code.pure(text, acc.element, acc.lanes, *operands)
