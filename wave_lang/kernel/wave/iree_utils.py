"""References to check kernels against. Despite the name, PyTorch computes them."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from wave_lang.compiler.options import WaveCompileOptions
from wave_lang.errors import OptionError

__all__ = ["generate_iree_ref"]


def _product(a: Tensor, b: Tensor, rounded: torch.dtype | None) -> Tensor:
    a, b = (x.to(rounded or x.dtype) for x in (a, b))
    wide = torch.float32 if a.is_floating_point() else torch.float64
    return a.to(wide) @ b.to(wide).mT


def _convolution(layout: str, x: Tensor, filters: Tensor, out: Tensor) -> Tensor:
    """The stride is the least that gives the shape of `out`."""
    if layout == "nhwc_hwcf":
        x, filters, out = x.movedim(3, 1), filters.permute(3, 2, 0, 1), out.movedim(3, 1)
    stride = max((x.shape[i] - filters.shape[i]) // out.shape[i] + 1 for i in (2, 3))
    result = torch.nn.functional.conv2d(x.float(), filters.float(), stride=stride)
    return result.movedim(1, 3) if layout == "nhwc_hwcf" else result


def generate_iree_ref(
    kernel_type: str,
    kernel_inputs: Sequence[Tensor],
    kernel_outputs: Sequence[Tensor],
    options: WaveCompileOptions | None = None,
) -> None:
    """Fill the output with the result of `mmt`, `bmmt`, `chain_mmt` or `conv_2d_<layout>`.

    With `_f8` after its name, a product first rounds its factors.
    """
    kind, (out,) = kernel_type.removesuffix("_f8"), kernel_outputs
    rounded = torch.float8_e4m3fnuz if kind != kernel_type else None
    if kind in ("mmt", "bmmt"):
        out.copy_(_product(kernel_inputs[0], kernel_inputs[1], rounded))
    elif kind == "chain_mmt":
        query, key, value = kernel_inputs
        out.copy_(_product(value, _product(query, key, rounded), rounded or value.dtype))
    elif kernel_type in ("conv_2d_nchw_fchw", "conv_2d_nhwc_hwcf"):
        x, filters = kernel_inputs
        out.copy_(_convolution(kernel_type.removeprefix("conv_2d_"), x, filters, out))
    else:
        raise OptionError(
            f"there is no reference for {kernel_type!r}",
            "choose mmt, bmmt, chain_mmt, conv_2d_nchw_fchw or conv_2d_nhwc_hwcf",
        )
