"""A GEMM whose workgroups finish a group of rows at a time."""

import torch

from wave_lang._jit.kernel import WaveKernel
from wave_lang._language.annotations import torch_dtype_to_wave
from wave_lang._language.constraints import MMAHint
from wave_lang._language.symbols import sym
from wave_lang._library.arguments import check_counts
from wave_lang._library.factory import Subs
from wave_lang._library.gemms import Gemm, grouped_workgroups
from wave_lang.kernel.wave.templates._common import gemm_template

__all__ = ["get_reordered_matmul"]


def get_reordered_matmul(
    m_size: int,
    n_size: int,
    k_size: int,
    block_m_size: int,
    block_n_size: int,
    block_k_size: int,
    group_m_size: int,
    mfma_variant: MMAHint,
    input_dtype: torch.dtype = torch.float16,
    output_dtype: torch.dtype = torch.float32,
) -> tuple[WaveKernel, Subs]:
    """`kernel(a, b, c)` computes `c = a @ b.T`."""
    check_counts(group_m_size=group_m_size)
    form = Gemm(
        (m_size, n_size, k_size),
        mfma_variant,
        (block_m_size, block_n_size, block_k_size),
        waves=(4, 2),
        dtype=torch_dtype_to_wave(input_dtype),
        output_dtype=torch_dtype_to_wave(output_dtype),
        more=grouped_workgroups(sym.GROUP_SIZE_M),
    )
    kernel, subs, _ = gemm_template(form, False)
    return kernel, subs | {sym.GROUP_SIZE_M: group_m_size}
