"""References to check kernels against. IREE's own code multiplies; PyTorch convolves."""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from wave_lang._codegen.cpu.machine import machine_for
from wave_lang._codegen.iree_compile import vmfb_of
from wave_lang._jit.benchmark import benchmark
from wave_lang._jit.options import WaveCompileOptions
from wave_lang.errors import ArgumentError, OptionError

__all__ = ["generate_iree_ref"]


@functools.lru_cache(16)
def _compiled_matmul(
    batch: int, m: int, n: int, k: int, element: str
) -> Callable[..., Sequence[Tensor]]:
    from wave_lang._runtime.vm import CPU, Context, device_for, open_module

    a, b, c = (f"tensor<{batch}x{x}x{y}x{element}>" for x, y in ((m, k), (k, n), (m, n)))
    text = f"""func.func @product(%a: {a}, %b: {b}, %zeros: {c}) -> {c} {{
      %c = linalg.batch_matmul ins(%a, %b : {a}, {b}) outs(%zeros : {c}) -> {c}
      return %c : {c}
    }}"""
    flags = [*machine_for("host").iree_flags, "--iree-opt-data-tiling"]
    context = Context(open_module(vmfb_of(text, flags, "the reference")), device_for(CPU))
    return functools.partial(context.call, "product")


def _matmul(a: Tensor, b: Tensor, rounded: torch.dtype | None) -> Tensor:
    """`a @ b.mT`, in 32 bits."""
    wide, element = (torch.float32, "f32") if a.is_floating_point() else (torch.int32, "i32")
    if a.ndim not in (2, 3) or (*a.shape[:-2], a.shape[-1]) != (*b.shape[:-2], b.shape[-1]):
        raise ArgumentError(
            f"the factors have shapes {tuple(a.shape)} and {tuple(b.shape)}",
            "pass [M, K] and [N, K], with the same batch if any",
        )
    shape = (*a.shape[:-1], b.shape[-2])
    a, b = (x.to(rounded or x.dtype).to(wide)[(None,) * (3 - x.ndim)] for x in (a, b))
    zeros = a.new_zeros(*a.shape[:2], b.shape[1])
    function = _compiled_matmul(*zeros.shape, a.shape[2], element)
    result: Tensor = function([a, b.mT, zeros], [wide])[0]
    return result.view(shape)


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

    With `_f8` after its name, a matmul first rounds its operands.
    """
    (out,) = kernel_outputs
    if options and options.run_bench:
        benchmark(
            lambda x: _fill(kernel_type, kernel_inputs, x["out"]), {"out": out}, ["out"], options
        )
    _fill(kernel_type, kernel_inputs, out)


def _fill(kernel_type: str, kernel_inputs: Sequence[Tensor], out: Tensor) -> None:
    kind = kernel_type.removesuffix("_f8")
    rounded = torch.float8_e4m3fnuz if kind != kernel_type else None
    if kind in ("mmt", "bmmt"):
        out.copy_(_matmul(kernel_inputs[0], kernel_inputs[1], rounded))
    elif kind == "chain_mmt":
        query, key, value = kernel_inputs
        out.copy_(_matmul(value, _matmul(query, key, rounded), rounded or value.dtype))
    elif kernel_type in ("conv_2d_nchw_fchw", "conv_2d_nhwc_hwcf"):
        x, filters = kernel_inputs
        out.copy_(_convolution(kernel_type.removeprefix("conv_2d_"), x, filters, out))
    else:
        raise OptionError(
            f"there is no reference for {kernel_type!r}",
            "choose mmt, bmmt, chain_mmt, conv_2d_nchw_fchw or conv_2d_nhwc_hwcf",
        )
