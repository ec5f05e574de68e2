"""Wave's own layers: `WaveLinear`, `WaveQuantLinear` and `wave_sdpa`. There is no kernel here."""

import functools
import math
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import torch
from torch import Tensor

from wave_lang._ir.dtypes import EIGHT_BIT, DataType
from wave_lang._language.annotations import torch_dtype_to_wave
from wave_lang._language.constraints import MMAType
from wave_lang._library import flash
from wave_lang._library.layers import scaled_dot_product_attention
from wave_lang._library.linear import quantized_linear_operator
from wave_lang._library.shapes import AttentionShape
from wave_lang._library.templates import K2, B, M, N, dense_template, single_head
from wave_lang._library.training import linear_layer
from wave_lang._torch.operator import KernelOperator
from wave_lang._torch.torch_op import torch_op
from wave_lang.errors import ArgumentError, OptionError

_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
_SCALES = ("input_scale", "weight_scale")


class _Linear(torch.nn.Module):
    """Not a subclass of `nn.Linear`, which other tools would replace by their own."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        dtype = dtype or torch.float16
        if dtype not in _DTYPES:
            raise OptionError(
                f"{type(self).__name__} does not support dtype {dtype}", f"use one of {_DTYPES}"
            )
        layer = torch.nn.Linear(in_features, out_features, bias, device, dtype)
        self.in_features, self.out_features, self.weight = in_features, out_features, layer.weight
        self.bias: Tensor | None
        self.register_parameter("bias", layer.bias)

    reset_parameters = torch.nn.Linear.reset_parameters
    extra_repr = torch.nn.Linear.extra_repr

    def _operator(self, dtype: DataType) -> KernelOperator:
        raise NotImplementedError

    def forward(self, input: Tensor) -> Tensor:
        if not input.ndim or input.shape[-1] != self.in_features:
            raise ArgumentError(
                f"the input of {type(self).__name__} has shape {tuple(input.shape)}",
                f"make its last size {self.in_features}",
            )
        operator = self._operator(torch_dtype_to_wave(self.weight.dtype))
        rows = input.reshape(math.prod(input.shape[:-1]), self.in_features)
        bias = [] if self.bias is None else [self.bias]
        result: Tensor = operator.overload(rows, self.weight, *bias)
        return result.view(*input.shape[:-1], self.out_features)


class WaveLinear(_Linear):
    """`nn.Linear`, in f16 unless `dtype` says otherwise."""

    def _operator(self, dtype: DataType) -> KernelOperator:
        return linear_layer(dtype, self.bias is not None)


class WaveQuantLinear(_Linear):
    """The same, with input and weight divided by a scale each and rounded to an 8-bit float.

    `quant_params` has `weight_scale`, `input_scale` and `qdtype`.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        quant_params: Mapping[str, Any],
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(in_features, out_features, bias, device, dtype)
        for name in sorted({"weight_scale", "input_scale", "qdtype"} - quant_params.keys()):
            raise OptionError(f"quant_params has no {name!r}", "add it")
        for name, value in quant_params.items():
            _check_quant_param(name, value)
        self.qdtype = quant_params["qdtype"]
        if torch_dtype_to_wave(self.qdtype) not in EIGHT_BIT[:4]:
            raise OptionError(f"qdtype is {self.qdtype}", "use one such as torch.float8_e4m3fnuz")
        self.input_scale, self.weight_scale = (quant_params[name] for name in _SCALES)

    def __setattr__(self, name: str, value: Any) -> None:
        """A scale is a constant of the kernel, so it is also kept as a number."""
        if name in _SCALES:
            value = _scale(name, value)
            super().__setattr__(f"_{name}", value.item())
        super().__setattr__(name, value)

    def _operator(self, dtype: DataType) -> KernelOperator:
        scales = (getattr(self, f"_{name}") for name in _SCALES)
        narrow = torch_dtype_to_wave(self.qdtype)
        return quantized_linear_operator(dtype, narrow, *scales, self.bias is not None)


def _check_quant_param(name: str, value: Any) -> None:
    """Brevitas's other entries may only say what is so anyway."""
    if name in (*_SCALES, "qdtype"):
        return
    is_single = name.endswith("_shape") and math.prod(value) == 1
    is_symmetric = name.endswith(("_zp", "_zero_point")) and not torch.as_tensor(value).any()
    if not is_single and not is_symmetric:
        raise OptionError(
            f"quant_params has {name!r}: {value!r}, which WaveQuantLinear cannot honour",
            "quantise with one scale for each whole tensor and no zero point, and leave it out",
        )


def _scale(name: str, value: object) -> Tensor:
    scale = torch.as_tensor(value).detach().clone()
    if scale.numel() != 1 or not 0 < scale.item() < math.inf:
        raise OptionError(f"{name} is {scale}", "give one positive scale for the whole tensor")
    return scale


@functools.cache
def _attention_operator(depth: int, **variant: Hashable) -> Callable[..., Tensor]:
    form = single_head(MMAType.F32_16x16x16_F16, **variant)
    kernel, subs, _ = dense_template(form, AttentionShape(1, 1, depth, 0), {B: 1}, [B, M, N, K2])
    return torch_op(kernel, subs)


def _attend(query: Tensor, key: Tensor, value: Tensor, scale: float, **variant: Hashable) -> Tensor:
    inputs = {"query": query, "key": key, "value": value}
    for name, x in inputs.items():
        if not isinstance(x, Tensor) or x.ndim < 2 or x.shape[:-2] != query.shape[:-2]:
            found = tuple(x.shape) if isinstance(x, Tensor) else type(x).__name__
            raise ArgumentError(
                f"argument '{name}' is {found}",
                "pass tensors of [..., tokens, depth] that agree in their leading sizes",
            )
    if not query.is_floating_point() or query.dtype == torch.float64:
        raise ArgumentError(f"argument 'query' has dtype {query.dtype}", "pass f16, bf16 or f32")
    batch, depth = query.shape[:-2], int(query.shape[-1])
    bits = scale * max(depth, 1) ** -0.5 * flash.LOG2E
    operator = _attention_operator(
        depth, dtype=torch_dtype_to_wave(query.dtype), bits_per_product=bits, **variant
    )
    result = operator(*(x.reshape(math.prod(batch), *x.shape[-2:]) for x in inputs.values()))
    return result.view(*batch, *result.shape[-2:])


def wave_sdpa(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    is_causal: bool = False,
    is_v_transposed: bool = False,
    sliding_window_size: int = -1,
) -> Tensor:
    """With a window, each query sees itself and that many earlier keys."""
    inputs = query, key, value
    trains = torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in inputs)
    if trains and sliding_window_size < 0 and all(getattr(x, "ndim", 0) > 1 for x in inputs):
        values = value.mT if is_v_transposed else value
        return scaled_dot_product_attention(
            query.float(), key.float(), values.float(), is_causal=is_causal
        )
    layout = (B, N, K2) if is_v_transposed else (B, K2, N)
    return _attend(query, key, value, 1, v=layout, is_causal=is_causal, window=sliding_window_size)


def wave_sdpa_fp8(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    q_scale: float,
    k_scale: float,
    v_scale: float,
    quant_dtype: torch.dtype = torch.float8_e4m3fnuz,
    is_causal: bool = False,
) -> Tensor:
    """Each input comes divided by its scale, and is rounded to `quant_dtype`."""
    return _attend(
        query,
        key,
        value,
        float(q_scale * k_scale),
        v=(B, K2, N),
        is_causal=is_causal,
        quantized=torch_dtype_to_wave(quant_dtype),
        value_scale=float(v_scale),
    )
