"""Convolution in two dimensions, without padding."""

from wave_lang._ir.dtypes import DataType
from wave_lang._jit.kernel import WaveKernel
from wave_lang._language.symbols import SHARED_ADDRESS_SPACE, IndexSymbol, sym
from wave_lang._library.arguments import check_counts
from wave_lang._library.convolution import convolution_kernel
from wave_lang._library.factory import Subs, settings
from wave_lang.errors import OptionError

__all__ = ["get_igemm_conv2d"]


def get_igemm_conv2d(
    layout: str,
    n: int,
    h: int,
    w: int,
    c: int,
    hf: int,
    wf: int,
    nf: int,
    stride: int,
    input_dtype: DataType,
    output_dtype: DataType,
    mem_space: IndexSymbol = SHARED_ADDRESS_SPACE,
    block_m: int | None = None,
    block_n: int | None = None,
    block_k: int | None = None,
    ratio_m: int | None = None,
    ratio_n: int | None = None,
) -> tuple[WaveKernel, Subs]:
    """`kernel(x, we, out)`, in the layout `"nchw_fchw"` or `"nhwc_hwcf"`."""
    if stride < 1 or not (0 < hf <= h and 0 < wf <= w):
        raise OptionError(
            f"a {hf} by {wf} filter cannot cross a {h} by {w} image in steps of {stride}",
            "give a stride of at least 1, and a filter that fits",
        )
    check_counts(block_m=block_m, block_n=block_n, block_k=block_k)
    check_counts(ratio_m=ratio_m, ratio_n=ratio_n)
    sizes = {sym.N: n, sym.H: h, sym.W: w, sym.C: c, sym.HF: hf, sym.WF: wf, sym.NF: nf}
    tiles = {sym.M: block_m or 64, sym.N: block_n or 128, sym.K: block_k or 32}
    kernel = convolution_kernel(
        layout, stride, input_dtype, output_dtype, (ratio_m or 2, ratio_n or 2)
    )
    return kernel, settings(sizes, tiles) | {sym.ADDRESS_SPACE: mem_space}
