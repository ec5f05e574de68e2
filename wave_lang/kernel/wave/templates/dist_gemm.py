"""A GEMM that may be shared out over devices."""

from collections.abc import Sequence

import torch

from wave_lang._language.annotations import torch_dtype_to_wave
from wave_lang._language.constraints import DeviceConstraint, MMAHint
from wave_lang._library.arguments import check_counts
from wave_lang._library.gemms import Gemm
from wave_lang._library.templates import M, N, Template
from wave_lang.kernel.wave.templates._common import gemm_template

__all__ = ["get_dist_gemm_kernel"]


def get_dist_gemm_kernel(
    shape: Sequence[int],
    dynamic_dims: bool | Sequence[bool],
    mfma_variant: MMAHint,
    dtype: torch.dtype = torch.float16,
    device_m: int = 1,
    device_n: int = 1,
) -> Template:
    """`kernel(a, b, c)` for the shape (M, N, K)."""
    check_counts(device_m=device_m, device_n=device_n)
    devices = [DeviceConstraint(M, M / device_m, 0), DeviceConstraint(N, N / device_n, 1)]
    form = Gemm(shape, mfma_variant, dtype=torch_dtype_to_wave(dtype), more=devices)
    return gemm_template(form, dynamic_dims)
