"""`x @ weight.T`, with the work that comes before and after it."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from wave_lang._ir.dtypes import DataType, f32, to_torch
from wave_lang._language.ops.elementwise import cast, maximum, minimum
from wave_lang._language.ops.memory import read, write
from wave_lang._language.ops.tiles import mma
from wave_lang._language.tracer import Tile
from wave_lang._library.factory import make_operator
from wave_lang._library.formula import FOLDS, Inputs, OnTensors, OnTiles, Term, parts_of
from wave_lang._library.gemms import sum_over_k
from wave_lang._torch.operator import KernelOperator


@dataclass(frozen=True)
class Linear:
    inputs: Inputs
    x: Term
    """Along M and K. It may fold R, which is as long as K."""
    weights: tuple[Term, ...]
    """Inputs along N and K, each of which makes a product with `x`."""
    result: Term
    dtype: DataType

    def _are_plain_factors(self, weight: Term) -> bool:
        """Whether both are whole matrices of one dtype, which need not be widened."""
        if self.x.name != "input":
            return False
        x, y = (self.inputs.tensors[factor.args[0]] for factor in (self.x, weight))
        return x.dtype == y.dtype and set(x.axes) == {"M", "K"}

    def linear(self, out: Any, **given: Any) -> None:
        before = OnTiles(self.inputs, given, "M")
        for part in parts_of(self.x):
            if part.name in FOLDS:
                before(part)

        def product(weight: Term) -> Tile:
            def step(total: Tile) -> Tile:
                if self._are_plain_factors(weight):
                    x, y = (read(given[f"x{x.args[0]}"]) for x in (self.x, weight))
                    return mma(x, y, total)
                values = OnTiles(self.inputs, given, "M")
                values.known |= before.known
                return mma(values.spread(values(self.x), "MK"), values(weight), total)

            return sum_over_k(step)

        write(OnTiles(self.inputs, given, "N")(self.result, *map(product, self.weights)), out)

    def reference(self, **given: Tensor) -> Tensor:
        before, weights = (OnTensors(self.inputs, given, dims) for dims in ("MKR", "KN"))
        x = before.whole(before(self.x), "MK")
        products = (x @ weights(weight) for weight in self.weights)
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
    """Both factors are divided by their scales and rounded to `narrow` before they multiply."""
    largest = torch.finfo(to_torch(narrow)).max

    def quantized(memory: Any, scale: float) -> Tile:
        return cast(maximum(minimum(cast(read(memory), f32) / scale, largest), -largest), narrow)

    def quantized_linear(x: Any, weight: Any, out: Any, bias: Any = None) -> None:
        total = sum_over_k(
            lambda acc: mma(quantized(x, input_scale), quantized(weight, weight_scale), acc)
        )
        y = total * (input_scale * weight_scale)
        write(y + cast(read(bias), f32) if bias else y, out)

    parameters = {
        "x": ("MK", dtype),
        "weight": ("NK", dtype),
        "bias": ("N", dtype) if has_bias else None,
        "out": ("MN", dtype),
    }
    return make_operator(quantized_linear, None, parameters)
