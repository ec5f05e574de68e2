"""Floats of 8 bits or fewer, converted in software to and from the f32 that holds them."""

from __future__ import annotations

import math
from dataclasses import dataclass

from wave_lang._codegen.mlir.code import Code, Value
from wave_lang._ir import dtypes


@dataclass(frozen=True)
class Format:
    mantissa_bits: int
    bias: int
    largest: float
    overflow: float
    """What a larger size becomes, as in PyTorch."""
    nan: int | None
    """A NaN's bits. Where they are the sign bit alone, there is no negative zero."""
    bits: int = 8

    @property
    def _least_normal(self) -> float:
        return 2.0 ** (1 - self.bias)

    @property
    def _shift(self) -> int:
        return 23 - self.mantissa_bits

    def decode(self, code: Code, byte: Value) -> Value:
        bits = code.op("arith.andi", code.convert("extui", byte, "i32"), (1 << self.bits) - 1)
        low = code.op("arith.andi", bits, (1 << self.bits - 1) - 1)
        normal = code.op("arith.shli", low, self._shift)
        normal = code.convert(
            "bitcast", code.op("arith.addi", normal, 127 - self.bias << 23), "f32"
        )
        step = self._least_normal / 2**self.mantissa_bits
        tiny = code.op("arith.mulf", code.convert("sitofp", low, "f32"), step)
        size = code.select(code.compare("slt", low, 1 << self.mantissa_bits), tiny, normal)
        if self.nan == 0x80:
            size = code.select(code.compare("eq", bits, 0x80), math.nan, size)
        elif self.nan:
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
        sign = code.op("arith.shli", sign, self.bits - 1)
        nan = self.nan or code.op("arith.ori", sign, (1 << self.bits - 1) - 1)
        bits = code.select(code.compare("uno", x, x), nan, code.op("arith.ori", low, sign))
        return code.convert("trunci", bits, "i8")

    def round(self, code: Code, x: Value) -> Value:
        """Adding a power of two whose last bit is the format's last makes the hardware round."""
        size = code.op("math.absf", x)
        size = code.select(code.compare("ogt", size, 2 * self.largest), 2 * self.largest, size)
        scale = code.select(code.compare("ogt", size, self._least_normal), size, self._least_normal)
        power = code.op("arith.andi", code.convert("bitcast", scale, "i32"), 0xFF << 23)
        large = code.op("arith.addi", power, self._shift << 23)
        total = code.op("arith.addf", size, code.convert("bitcast", large, "f32"))
        # It is taken off again as an integer, since a Vulkan driver would cancel the two.
        steps = code.op("arith.subi", code.convert("bitcast", total, "i32"), large)
        step = code.convert(
            "bitcast", code.op("arith.subi", power, self.mantissa_bits << 23), "f32"
        )
        rounded = code.op("arith.mulf", code.convert("sitofp", steps, "f32"), step)
        size = code.select(code.compare("uno", x, x), math.nan, rounded)
        size = code.select(code.compare("ogt", size, self.largest), self.overflow, size)
        result = code.op("math.copysign", size, x)
        if self.nan != 0x80:
            return result
        bits = code.convert("bitcast", result, "i32")
        return code.convert(
            "bitcast", code.select(code.compare("eq", bits, -(2**31)), 0, bits), "f32"
        )


class Exponent:
    """A power of two, without a sign or a zero. Its bits are those of an f32's exponent."""

    def decode(self, code: Code, byte: Value) -> Value:
        bits = code.convert("extui", byte, "i32")
        power = code.op("arith.maxsi", code.op("arith.shli", bits, 23), 1 << 22)
        value = code.convert("bitcast", power, "f32")
        return code.select(code.compare("eq", bits, 0xFF), math.nan, value)

    def encode(self, code: Code, x: Value) -> Value:
        bits = code.op("arith.andi", code.convert("bitcast", x, "i32"), 0x7FFFFFFF)
        # Halves round up, but for the least value, which looks like one.
        half = code.select(code.compare("eq", bits, 1 << 22), 0, code.constant(1 << 22, "i32"))
        exponent = code.op("arith.shrui", code.op("arith.addi", bits, half), 23)
        return code.convert("trunci", code.op("arith.minsi", exponent, 0xFF), "i8")

    def round(self, code: Code, x: Value) -> Value:
        return self.decode(code, self.encode(code, x))


FORMATS: dict[dtypes.DataType, Format | Exponent] = {
    dtypes.f4e2m1fn: Format(1, 1, 6.0, 6.0, None, bits=4),
    dtypes.f6e2m3fn: Format(3, 1, 7.5, 7.5, None, bits=6),
    dtypes.f8e8m0fnu: Exponent(),
    dtypes.f8e4m3fn: Format(3, 7, 448.0, 448.0, 0x7F),
    dtypes.f8e4m3fnuz: Format(3, 8, 240.0, math.nan, 0x80),
    dtypes.f8e5m2: Format(2, 15, 57344.0, math.inf, 0x7F),
    dtypes.f8e5m2fnuz: Format(2, 16, 57344.0, math.nan, 0x80),
}
