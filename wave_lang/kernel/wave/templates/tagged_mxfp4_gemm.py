"""GEMMs of MXFP4, called as `kernel(a, a_scale, b, b_scale, c)`.

The order of workgroups and `b_address_space` are hints. Each factory returns options.
"""

import functools
from collections.abc import Sequence

from wave_lang._ir.dtypes import DataType, bf16, f32
from wave_lang._jit.kernel import WaveKernel
from wave_lang._jit.options import WaveCompileOptions
from wave_lang._language.constraints import MMAHint, ScaledMMAType
from wave_lang._language.symbols import SHARED_ADDRESS_SPACE, IndexExpr, sym
from wave_lang._library.gemms import Gemm
from wave_lang.kernel.wave.templates._common import gemm_options

__all__ = [
    "get_tagged_mxfp4_gemm",
    "get_tagged_mxfp4_gemm_preshuffle_b",
    "get_tagged_mxfp4_gemm_preshuffle_b_wide_store",
    "get_tagged_mxfp4_gemm_preshuffle_scales",
    "get_tagged_mxfp4_gemm_preshuffle_scales_and_B",
    "get_tagged_splitk_mxfp4_gemm",
    "get_tagged_splitk_mxfp4_gemm_preshuffle_b",
    "get_tagged_splitk_mxfp4_gemm_preshuffle_scales",
]

Compilable = tuple[WaveKernel, WaveCompileOptions]
_MMA = ScaledMMAType.F32_16x16x128_F8F6F4
_SCALES = ("a_scale", "b_scale")


def _compilable(form: Gemm, shuffled: Sequence[str], address_space: IndexExpr) -> Compilable:
    options = gemm_options(form)
    options.subs = {**options.subs, sym.ADDRESS_SPACE: address_space}
    return form.scaled(shuffled), options


def get_tagged_mxfp4_gemm(
    shape: Sequence[int] = (1024, 1024, 8192),
    block_shape: Sequence[int] = (256, 256, 256),
    wave_shape: Sequence[int] = (2, 2),
    mfma_variant: MMAHint = _MMA,
    a_address_space: IndexExpr = SHARED_ADDRESS_SPACE,
    b_address_space: IndexExpr = SHARED_ADDRESS_SPACE,
    reorder_workgroups: bool = True,
    group_size_n: int = 32,
    output_dtype: DataType = f32,
) -> Compilable:
    """Nothing is shuffled."""
    form = Gemm(shape, mfma_variant, block_shape, wave_shape, output_dtype=output_dtype)
    return _compilable(form, (), a_address_space)


def get_tagged_mxfp4_gemm_preshuffle_scales(
    shape: Sequence[int] = (1024, 1024, 8192),
    block_shape: Sequence[int] = (256, 256, 256),
    wave_shape: Sequence[int] = (2, 2),
    mfma_variant: MMAHint = _MMA,
    a_address_space: IndexExpr = SHARED_ADDRESS_SPACE,
) -> Compilable:
    """Both scales come from `e8m0_shuffle`."""
    form = Gemm(shape, mfma_variant, block_shape, wave_shape)
    return _compilable(form, _SCALES, a_address_space)


def get_tagged_mxfp4_gemm_preshuffle_scales_and_B(
    shape: Sequence[int] = (1024, 1024, 8192),
    block_shape: Sequence[int] = (256, 256, 256),
    wave_shape: Sequence[int] = (2, 2),
    mfma_variant: MMAHint = _MMA,
    a_address_space: IndexExpr = SHARED_ADDRESS_SPACE,
    b_address_space: IndexExpr | None = None,
    output_dtype: DataType = f32,
) -> Compilable:
    """Both scales come from `e8m0_shuffle`, and `b` from `b_preshuffle`."""
    form = Gemm(shape, mfma_variant, block_shape, wave_shape, output_dtype=output_dtype)
    return _compilable(form, ("b", *_SCALES), a_address_space)


def get_tagged_mxfp4_gemm_preshuffle_b(
    shape: Sequence[int] = (1024, 1024, 8192),
    block_shape: Sequence[int] = (256, 256, 256),
    wave_shape: Sequence[int] = (2, 2),
    mfma_variant: MMAHint = _MMA,
    a_address_space: IndexExpr = SHARED_ADDRESS_SPACE,
    a_scale_preshuffle: bool = True,
    reorder_workgroups: bool = True,
    group_size_n: int = 32,
    output_dtype: DataType = f32,
) -> Compilable:
    """`b` and its scales are shuffled, and so by default are the scales of `a`."""
    form = Gemm(shape, mfma_variant, block_shape, wave_shape, output_dtype=output_dtype)
    return _compilable(form, ("b", *_SCALES[not a_scale_preshuffle :]), a_address_space)


get_tagged_mxfp4_gemm_preshuffle_b_wide_store = functools.partial(
    get_tagged_mxfp4_gemm_preshuffle_b, output_dtype=bf16
)


def get_tagged_splitk_mxfp4_gemm(
    shape: Sequence[int] = (1024, 1024, 8192),
    num_splits: int = 2,
    block_shape: Sequence[int] = (128, 128, 256),
    wave_shape: Sequence[int] = (2, 2),
    mfma_variant: MMAHint = _MMA,
    a_address_space: IndexExpr = SHARED_ADDRESS_SPACE,
    output_type: DataType = f32,
) -> Compilable:
    """Adds the product to `c`."""
    form = Gemm(
        shape, mfma_variant, block_shape, wave_shape, output_dtype=output_type, splits=num_splits
    )
    return _compilable(form, (), a_address_space)


def get_tagged_splitk_mxfp4_gemm_preshuffle_scales(
    shape: Sequence[int] = (1024, 1024, 8192),
    num_splits: int = 2,
    block_shape: Sequence[int] = (128, 128, 256),
    wave_shape: Sequence[int] = (2, 2),
    mfma_variant: MMAHint = _MMA,
    a_address_space: IndexExpr = SHARED_ADDRESS_SPACE,
    output_type: DataType = f32,
) -> Compilable:
    """The same, with both scales from `e8m0_shuffle`."""
    form = Gemm(
        shape, mfma_variant, block_shape, wave_shape, output_dtype=output_type, splits=num_splits
    )
    return _compilable(form, _SCALES, a_address_space)


def get_tagged_splitk_mxfp4_gemm_preshuffle_b(
    shape: Sequence[int] = (1024, 1024, 8192),
    num_splits: int = 2,
    block_shape: Sequence[int] = (128, 128, 256),
    wave_shape: Sequence[int] = (2, 2),
    mfma_variant: MMAHint = _MMA,
    a_address_space: IndexExpr = SHARED_ADDRESS_SPACE,
    output_type: DataType = f32,
) -> Compilable:
    """The same, with `b` from `b_preshuffle` too."""
    form = Gemm(
        shape, mfma_variant, block_shape, wave_shape, output_dtype=output_type, splits=num_splits
    )
    return _compilable(form, ("b", *_SCALES), a_address_space)
