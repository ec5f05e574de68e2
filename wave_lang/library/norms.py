"""Layer normalisation of the rows of a matrix."""

from __future__ import annotations

import functools
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from wave_lang.frontend.symbols import sym
from wave_lang.ir.dtypes import DataType, f32
from wave_lang.language import tiles
from wave_lang.language.elementwise import cast, rsqrt
from wave_lang.language.memory import read, write
from wave_lang.library.factory import make_operator
from wave_lang.torch_ops.operator import KernelOperator


@functools.cache
def layer_norm_operator(
    dtype: DataType, has_weight: bool, has_bias: bool, eps: float
) -> KernelOperator:
    def layer_norm(x: Any, out: Any, weight: Any = None, bias: Any = None) -> None:
        row = cast(read(x), f32)
        centred = row - tiles.sum(row, dim=sym.N) / sym.N
        y = centred * rsqrt(tiles.sum(centred * centred, dim=sym.N) / sym.N + eps)
        y = y * cast(read(weight), f32) if weight else y
        write(y + cast(read(bias), f32) if bias else y, out)

    def reference(x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None) -> Tensor:
        return F.layer_norm(x, x.shape[1:], weight, bias, eps)

    parameters = {
        "x": ("MN", dtype),
        "weight": ("N", dtype) if has_weight else None,
        "bias": ("N", dtype) if has_bias else None,
        "out": ("MN", dtype),
    }
    return make_operator(layer_norm, reference, parameters)
