"""`activation(x @ weight.T + bias) + residual`."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from wave_lang.frontend.tracer import Tile
from wave_lang.ir.dtypes import DataType, f32, to_torch
from wave_lang.language.elementwise import cast, erf, exp, maximum, minimum, tanh
from wave_lang.language.memory import read, write
from wave_lang.language.tiles import mma
from wave_lang.library.factory import make_operator
from wave_lang.library.gemms import sum_over_k
from wave_lang.torch_ops.operator import KernelOperator


def _gelu_tanh(x: Tile) -> Tile:
    """0.5 * (1 + tanh(u)) is the sigmoid of 2u."""
    return x / (1.0 + exp(-2 * math.sqrt(2 / math.pi) * x * (1.0 + 0.044715 * x * x)))


ACTIVATIONS: dict[str | None, tuple[Callable[[Tile], Tile], Callable[[Tensor], Tensor]]] = {
    None: (lambda x: x, lambda x: x),
    "relu": (lambda x: maximum(0.0, x), F.relu),
    "gelu": (lambda x: 0.5 * x * (1.0 + erf(x * math.sqrt(0.5))), F.gelu),
    "gelu_tanh": (_gelu_tanh, functools.partial(F.gelu, approximate="tanh")),
    "silu": (lambda x: x / (1.0 + exp(-x)), F.silu),
    "sigmoid": (lambda x: 1.0 / (1.0 + exp(-x)), torch.sigmoid),
    "tanh": (tanh, torch.tanh),
}


@functools.cache
def linear_operator(
    dtype: DataType, transposed: bool, has_bias: bool, activation: str | None, has_residual: bool
) -> KernelOperator:
    """The weight is [N, K], or [K, N] if it is `transposed` already."""
    activate, activate_reference = ACTIVATIONS[activation]

    def linear(x: Any, weight: Any, out: Any, bias: Any = None, residual: Any = None) -> None:
        total = sum_over_k(lambda acc: mma(read(x), read(weight), acc))
        y = activate(total + cast(read(bias), f32) if bias else total)
        write(y + cast(read(residual), f32) if residual else y, out)

    def reference(
        x: Tensor, weight: Tensor, bias: Tensor | None = None, residual: Tensor | None = None
    ) -> Tensor:
        y = activate_reference(F.linear(x, weight.t() if transposed else weight, bias))
        return y if residual is None else y + residual

    parameters = {
        "x": ("MK", dtype),
        "weight": ("KN" if transposed else "NK", dtype),
        "bias": ("N", dtype) if has_bias else None,
        "residual": ("MN", dtype) if has_residual else None,
        "out": ("MN", dtype),
    }
    return make_operator(linear, reference, parameters)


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
