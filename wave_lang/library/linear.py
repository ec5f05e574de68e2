"""`activation(x @ weight.T + bias) + residual`."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from wave_lang.frontend.symbols import sym
from wave_lang.frontend.tracer import Tile
from wave_lang.ir.dtypes import DataType, f32
from wave_lang.language.elementwise import cast, erf, exp, maximum, tanh
from wave_lang.language.loops import iterate
from wave_lang.language.memory import read, write
from wave_lang.language.tiles import mma, register
from wave_lang.library.factory import make_operator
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
        @iterate(sym.K, init_args=[register([sym.M, sym.N], f32, 0.0)])
        def total(acc: Tile) -> Tile:
            return mma(read(x), read(weight), acc)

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
