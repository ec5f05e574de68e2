"""`c = a @ b.T`, with `c` in f32."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from wave_lang._jit.kernel import WaveKernel
from wave_lang._language.annotations import torch_dtype_to_wave
from wave_lang._language.constraints import MMAHint
from wave_lang._language.symbols import sym
from wave_lang._library.arguments import check_counts
from wave_lang._library.factory import Subs
from wave_lang._library.gemms import Gemm
from wave_lang._library.stream_k import stream_k_gemm
from wave_lang._library.templates import Template
from wave_lang.kernel.wave.templates._common import gemm_template

__all__ = [
    "get_gemm_kernel",
    "get_gemm_kernel_transpose_a_b",
    "get_hybrid_streamk_gemm_kernel",
    "get_persistent_gemm_kernel",
    "get_persistent_reordering_kernel",
    "get_scaled_gemm_kernel",
    "get_splitk_gemm_kernel",
    "get_streamk_gemm_kernel",
]

_WORKGROUPS = 304
_LARGE_TILES = (128, 256, 64)


def get_gemm_kernel(
    shape: Sequence[int],
    dynamic_dims: bool | Sequence[bool],
    mfma_variant: MMAHint,
    dtype: torch.dtype = torch.float16,
    threads_per_wave: int = 64,
    block_shape: Sequence[int] | None = None,
    waves_per_block: Sequence[int] | None = None,
    n_service_waves: int = 0,
) -> Template:
    """`kernel(a, b, c)` for the shape (M, N, K). `n_service_waves` is a hint."""
    check_counts(0, n_service_waves=n_service_waves)
    form = _gemm(shape, mfma_variant, threads_per_wave, block_shape, waves_per_block, dtype)
    return gemm_template(form, dynamic_dims)


def _gemm(
    shape: Sequence[int],
    mma_type: MMAHint,
    threads: int,
    tiles: Sequence[int] | None,
    waves: Sequence[int] | None,
    dtype: torch.dtype = torch.float16,
) -> Gemm:
    tiles, waves = tiles or Gemm.tiles, waves or Gemm.waves
    form = Gemm(shape, mma_type, tiles, waves, torch_dtype_to_wave(dtype), threads_per_wave=threads)
    return replace(form, is_fitted=tiles is _LARGE_TILES)


def get_gemm_kernel_transpose_a_b(
    shape: Sequence[int],
    dynamic_dims: bool | Sequence[bool],
    mfma_variant: MMAHint,
    dtype: torch.dtype = torch.float16,
    threads_per_wave: int = 64,
) -> Template:
    """`c = a.T @ b`."""
    form = _gemm(shape, mfma_variant, threads_per_wave, None, None, dtype)
    return gemm_template(form, dynamic_dims, transposed=True)


def get_scaled_gemm_kernel(
    shape: Sequence[int],
    mfma_variant: MMAHint,
    block_shape: Sequence[int] | None = None,
    waves_per_block: Sequence[int] | None = None,
) -> tuple[WaveKernel, Subs]:
    """`kernel(a, a_scale, b, b_scale, c)` of MXFP4."""
    form = _gemm(shape, mfma_variant, 64, block_shape or (32, 32, 256), waves_per_block)
    return form.scaled(), form.subs()


def get_splitk_gemm_kernel(
    shape: Sequence[int],
    num_splits: int,
    mfma_variant: MMAHint,
    dtype: torch.dtype = torch.float16,
    threads_per_wave: int = 64,
    block_shape: Sequence[int] | None = None,
    waves_per_block: Sequence[int] | None = None,
) -> tuple[WaveKernel, Subs]:
    """Adds the product to `c`, with each part of K from a workgroup of its own."""
    form = _gemm(shape, mfma_variant, threads_per_wave, block_shape, waves_per_block, dtype)
    form = replace(form, splits=num_splits)
    return form.kernel(), form.subs()


def get_persistent_gemm_kernel(
    shape: Sequence[int],
    mfma_variant: MMAHint,
    threads_per_wave: int = 64,
    block_shape: Sequence[int] | None = None,
    waves_per_block: Sequence[int] | None = None,
    num_ctas: int | None = None,
) -> tuple[WaveKernel, Subs]:
    """`num_ctas` workgroups take the tiles of `c` in turn."""
    return get_persistent_reordering_kernel(
        shape, mfma_variant, threads_per_wave, block_shape, waves_per_block, num_ctas, 1
    )


def get_persistent_reordering_kernel(
    shape: Sequence[int],
    mfma_variant: MMAHint,
    threads_per_wave: int = 64,
    block_shape: Sequence[int] | None = None,
    waves_per_block: Sequence[int] | None = None,
    num_ctas: int | None = None,
    group_size_m: int = 4,
    num_xcds: int = 8,
    chunk_size: int = 2,
) -> tuple[WaveKernel, Subs]:
    """The same, finishing `group_size_m` rows of tiles at a time. The last two are hints."""
    check_counts(num_ctas=num_ctas, num_xcds=num_xcds, chunk_size=chunk_size)
    form = _gemm(
        shape, mfma_variant, threads_per_wave, block_shape or _LARGE_TILES, waves_per_block
    )
    return form.persistent(num_ctas or _WORKGROUPS, group_size_m), form.subs()


def get_streamk_gemm_kernel(
    shape: Sequence[int],
    mfma_variant: MMAHint,
    threads_per_wave: int = 64,
    block_shape: Sequence[int] | None = None,
    num_ctas: int | None = None,
) -> tuple[WaveKernel, Subs]:
    """`kernel(a, b, partial_buffer, lock_buffer, c)`, with equal shares of the steps along K."""
    return _stream_k(shape, mfma_variant, threads_per_wave, block_shape, num_ctas, None)


def _stream_k(
    shape: Sequence[int],
    mma_type: MMAHint,
    threads: int,
    tiles: Sequence[int] | None,
    num_ctas: int | None,
    most_split: int | None,
) -> tuple[WaveKernel, Subs]:
    check_counts(num_ctas=num_ctas)
    form = _gemm(shape, mma_type, threads, tiles or _LARGE_TILES, None)
    kernel = stream_k_gemm(form, num_ctas or _WORKGROUPS, most_split)
    return kernel, form.subs() | {sym.NUM_CTAS_SK_TILES: 1, sym.LOCK: 1}


def get_hybrid_streamk_gemm_kernel(
    shape: Sequence[int],
    mfma_variant: MMAHint,
    threads_per_wave: int = 64,
    block_shape: Sequence[int] | None = None,
    num_ctas: int | None = None,
    streamk_tiles: int | None = None,
) -> tuple[WaveKernel, Subs]:
    """The same for `streamk_tiles` of the tiles, or 2. The others are taken whole."""
    check_counts(0, streamk_tiles=streamk_tiles)
    most = 2 if streamk_tiles is None else streamk_tiles
    return _stream_k(shape, mfma_variant, threads_per_wave, block_shape, num_ctas, most)
