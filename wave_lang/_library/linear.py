"""`x @ weight.T`, with a fused prologue and epilogue."""

import functools
from dataclasses import dataclass

import torch
from torch import Tensor

from wave_lang._ir.dtypes import DataType, f32, to_torch
from wave_lang._language.annotations import Memory
from wave_lang._language.ops.elementwise import cast, maximum, minimum
from wave_lang._language.ops.memory import read, write
from wave_lang._language.ops.tiles import mma
from wave_lang._language.tracer import Tile
from wave_lang._library.factory import make_operator
from wave_lang._library.formula import Inputs, OnTensors, OnTiles
from wave_lang._library.gemms import mma_of, sum_over_k
from wave_lang._library.terms import Operand, Statistic, Term, parts_of
from wave_lang._torch.operator import KernelOperator


@dataclass(frozen=True)
class Linear:
    inputs: Inputs
    x: Term
    """Along M and K. It may reduce R, which is as long as K."""
    weights: tuple[Term, ...]
    """Inputs along N and K, each of which is an operand of a matmul with `x`."""
    result: Term
    """The epilogue."""
    dtype: DataType
    precision: DataType | None = None
    """That of the model's own product."""

    def _are_plain_operands(self, weight: Term) -> bool:
        """Whether both are whole matrices of one dtype, which need not be widened."""
        if not isinstance(self.x.op, Operand) or self.x.dtype != weight.dtype:
            return False
        return set(self.inputs.tensors[self.x.op.number].axes) == {"M", "K"}

    def linear(self, out: Memory, **given: Memory) -> None:
        prologue = OnTiles(self.inputs, given, "M")
        for part in parts_of(self.x):
            if isinstance(part.op, Statistic):
                prologue(part)

        def matmul(weight: Term) -> Tile:
            def step(acc: Tile) -> Tile:
                values = OnTiles(self.inputs, given, "M")
                values.known |= prologue.known
                dtype = weight.dtype if self._are_plain_operands(weight) else f32
                x, y = (values(own.to(dtype)) for own in (self.x, weight))
                return mma_of(self.precision, values.spread(x, "MK"), y, acc)

            return sum_over_k(step)

        write(OnTiles(self.inputs, given, "N")(self.result, *map(matmul, self.weights)), out)

    def reference(self, **given: Tensor) -> Tensor:
        prologue, weights = (OnTensors(self.inputs, given, dims) for dims in ("MKR", "KN"))
        x = prologue.whole(prologue(self.x.to(f32)), "MK")
        products = (x @ weights(weight.to(f32)) for weight in self.weights)
        result: Tensor = OnTensors(self.inputs, given, "MN")(self.result, *products)
        return result.to(to_torch(self.dtype))


@functools.cache
def linear_operator(form: Linear) -> KernelOperator:
    parameters = {**form.inputs.parameters(), "out": ("MN", form.dtype)}
    return make_operator(form.linear, form.reference, parameters, subs=dict(form.inputs.sizes))


@functools.cache
def quantized_linear_operator(
    dtype: DataType, narrow: DataType, input_scale: float, weight_scale: float, has_bias: bool
) -> KernelOperator:
    """Both operands are divided by their scales and rounded to `narrow` before they multiply."""
    largest = torch.finfo(to_torch(narrow)).max

    def quantized(memory: Memory, scale: float) -> Tile:
        return cast(maximum(minimum(cast(read(memory), f32) / scale, largest), -largest), narrow)

    def quantized_linear(
        x: Memory, weight: Memory, out: Memory, bias: Memory | None = None
    ) -> None:
        def step(acc: Tile) -> Tile:
            return mma(quantized(x, input_scale), quantized(weight, weight_scale), acc)

        y = sum_over_k(step) * (input_scale * weight_scale)
        write(y + cast(read(bias), f32) if bias else y, out)

    parameters = {
        "x": ("MK", dtype),
        "weight": ("NK", dtype),
        "bias": ("N", dtype) if has_bias else None,
        "out": ("MN", dtype),
    }
    return make_operator(quantized_linear, None, parameters)
