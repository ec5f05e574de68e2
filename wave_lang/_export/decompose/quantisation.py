"""The operators that PT2E puts into a model, as the arithmetic that `fuse` looks for."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

Number = Tensor | float


def _along(x: Tensor, values: Tensor | None, axis: int) -> Number:
    return 0 if values is None else values.reshape(-1, *[1] * (x.ndim - 1 - axis % x.ndim))


def _in_f32(number: Number) -> Number:
    return number.float() if isinstance(number, Tensor) else number


def _quantised(
    x: Tensor, scale: Number, zero: Number, low: int, high: int, dtype: torch.dtype
) -> Tensor:
    steps = torch.round(x.float() * _in_f32(1.0 / scale))
    return torch.clamp(steps + _in_f32(zero), low, high).to(dtype)


def _dequantised(
    x: Tensor, scale: Number, zero: Number, *_: object, out_dtype: torch.dtype | None = None
) -> Tensor:
    return ((x.float() - _in_f32(zero)) * _in_f32(scale)).to(out_dtype or torch.float32)


def _per_channel(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def along_axis(
        x: Tensor, scales: Tensor, zeros: Tensor, axis: int, *rest: object, **named: object
    ) -> Tensor:
        return function(x, _along(x, scales, axis), _along(x, zeros, axis), *rest, **named)

    return along_axis


def _chosen(
    x: Tensor, low: int, high: int, eps: float, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """The scale and the zero point that cover the tensor, and 0."""
    least, most = x.amin().clamp(max=0), x.amax().clamp(min=0)
    scale = ((most - least) / float(high - low)).clamp(min=eps)
    zero = (low - torch.round(least / scale)).clamp(low, high)
    return scale.double().reshape(1), zero.long().reshape(1)


_BY_NAME: dict[str, Callable[..., object]] = {
    **dict.fromkeys(["quantize_per_tensor", "quantize_per_tensor.tensor"], _quantised),
    **dict.fromkeys(["dequantize_per_tensor", "dequantize_per_tensor.tensor"], _dequantised),
    "quantize_per_channel": _per_channel(_quantised),
    "dequantize_per_channel": _per_channel(_dequantised),
    "choose_qparams.tensor": _chosen,
}
OPERATORS = {f"quantized_decomposed::{name}": function for name, function in _BY_NAME.items()}
