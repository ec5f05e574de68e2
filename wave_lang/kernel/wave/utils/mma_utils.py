"""How many elements of a matrix instruction's tiles each lane holds."""

import re

from wave_lang._language.constraints import GenericDot, MMAType, ScaledMMAType
from wave_lang.errors import ConstraintError

__all__ = ["get_mfma_load_elems_per_thread", "get_mfma_store_elems_per_thread"]


def _shape(mfma_variant: MMAType) -> tuple[int, int, int, int]:
    """M, N, K and the number of lanes."""
    if not isinstance(mfma_variant, MMAType | ScaledMMAType):
        raise ConstraintError(f"{mfma_variant!r} is no matrix instruction", "use a tkw.MMAType")
    m, n, k = map(int, re.findall(r"(\d+)x(\d+)x(\d+)", mfma_variant.name)[0])
    return m, n, k, 32 if mfma_variant.name.startswith(("RDNA4", "GFX1250")) else 64


def get_mfma_load_elems_per_thread(mfma_variant: MMAType | GenericDot) -> int:
    if isinstance(mfma_variant, GenericDot):
        return mfma_variant.k_vec_size
    m, _, k, lanes = _shape(mfma_variant)
    return m * k // lanes


def get_mfma_store_elems_per_thread(mfma_variant: MMAType | GenericDot) -> int:
    if isinstance(mfma_variant, GenericDot):
        return mfma_variant.out_vec_size
    m, n, _, lanes = _shape(mfma_variant)
    return m * n // lanes
