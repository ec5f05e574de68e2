"""Floats of 8 bits, converted in software to and from the f32 that holds them."""

from __future__ import annotations

import math
from dataclasses import dataclass

from wave_lang.ir import dtypes
from wave_lang.targets.mlir import Code, Value


@dataclass(frozen=True)
class Format:
    mantissa_bits: int
    bias: int
    largest: float
    overflow: float
    """What a larger size becomes, as in PyTorch."""
    nan: int
    """A NaN's bits. Where they are the sign bit alone, there is no negative zero."""

    @property
    def _least_normal(self) -> float:
        return 2.0 ** (1 - self.bias)

    @property
    def _shift(self) -> int:
        return 23 - self.mantissa_bits

    def decode(self, code: Code, byte: Value) -> Value:
        bits = code.convert("extui", byte, "i32")
        low = code.op("arith.andi", bits, 0x7F)
        normal = code.op("arith.shli", low, self._shift)
        normal = code.convert(
            "bitcast", code.op("arith.addi", normal, 127 - self.bias << 23), "f32"
        )
        step = self._least_normal / 2**self.mantissa_bits
        tiny = code.op("arith.mulf", code.convert("sitofp", low, "f32"), step)
        size = code.select(code.compare("slt", low, 1 << self.mantissa_bits), tiny, normal)
        if self.nan == 0x80:
            size = code.select(code.compare("eq", bits, 0x80), math.nan, size)
        else:
            size = code.select(code.compare("ogt", size, self.largest), math.nan, size)
        if self.overflow == math.inf:
            size = code.select(code.compare("eq", low, 0x7C), math.inf, size)
        return code.select(code.compare("eq", bits, low), size, code.op("arith.negf", size))

    def encode(self, code: Code, x: Value) -> Value:
        """`x` is rounded already."""
        size = code.op("math.absf", x)
        normal = code.op("arith.subi", code.convert("bitcast", size, "i32"), 127 - self.bias << 23)
        steps = code.op("arith.mulf", size, 2**self.mantissa_bits / self._least_normal)
        low = code.select(
            code.compare("olt", size, self._least_normal),
            code.convert("fptosi", steps, "i32"),
            code.op("arith.shrui", normal, self._shift),
        )
        low = code.select(code.compare("oeq", size, math.inf), 0x7C, low)
        sign = code.op("arith.shrui", code.convert("bitcast", x, "i32"), 31)
        bits = code.op("arith.ori", low, code.op("arith.shli", sign, 7))
        return code.convert("trunci", code.select(code.compare("uno", x, x), self.nan, bits), "i8")

    def round(self, code: Code, x: Value) -> Value:
        """Adding a power of two whose last bit is the format's last makes the hardware round."""
        size = code.op("math.absf", x)
        size = code.select(code.compare("ogt", size, 2 * self.largest), 2 * self.largest, size)
        scale = code.select(code.compare("ogt", size, self._least_normal), size, self._least_normal)
        power = code.op("arith.andi", code.convert("bitcast", scale, "i32"), 0xFF << 23)
        large = code.convert("bitcast", code.op("arith.addi", power, self._shift << 23), "f32")
        size = code.op("arith.subf", code.op("arith.addf", size, large), large)
        size = code.select(code.compare("ogt", size, self.largest), self.overflow, size)
        result = code.op("math.copysign", size, x)
        return code.op("arith.addf", result, 0.0) if self.nan == 0x80 else result


FORMATS = {
    dtypes.f8e4m3fn: Format(3, 7, 448.0, 448.0, 0x7F),
    dtypes.f8e4m3fnuz: Format(3, 8, 240.0, math.nan, 0x80),
    dtypes.f8e5m2: Format(2, 15, 57344.0, math.inf, 0x7F),
    dtypes.f8e5m2fnuz: Format(2, 16, 57344.0, math.nan, 0x80),
}
