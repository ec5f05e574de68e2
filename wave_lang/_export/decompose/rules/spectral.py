"""Fourier transforms, as matmuls with the transform's matrix."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from wave_lang._export.decompose.rules.common import aten, collapse, iota, pick, rule

_LONGEST_DIRECT = 64


def _twiddles(rows: int, columns: int, size: int, forward: bool, dtype: torch.dtype) -> Tensor:
    angle = (iota(rows, 0, 2) * iota(columns) % size).double() * (2 * math.pi) / size
    return torch.complex(angle.cos(), -angle.sin() if forward else angle.sin()).to(dtype)


def _transform(x: Tensor, forward: bool) -> Tensor:
    """Along the last axis. A static length is split into factors, as Cooley and Tukey do."""
    size = x.shape[-1]
    is_long = isinstance(size, int) and size > _LONGEST_DIRECT
    factor = max(n for n in range(1, math.isqrt(size) + 1) if size % n == 0) if is_long else 1
    if factor == 1:
        matrix = _twiddles(size, size, size, forward, x.dtype)
        return torch.mm(collapse(x, 0, x.ndim - 1), matrix).reshape(x.shape)
    columns = _transform(x.reshape([*x.shape[:-1], factor, size // factor]).mT, forward)
    columns = columns * _twiddles(size // factor, factor, size, forward, x.dtype)
    return _transform(columns.mT, forward).mT.reshape(x.shape)


@rule(aten._fft_c2c)
def complex_to_complex(x: Tensor, dims: Sequence[int], normalisation: int, forward: bool) -> Tensor:
    for dim in dims:
        x = _transform(x.movedim(dim, -1), forward).movedim(-1, dim)
        x = x / x.shape[dim] ** (normalisation / 2) if normalisation else x
    return x


@rule(aten._fft_r2c)
def real_to_complex(x: Tensor, dims: Sequence[int], normalisation: int, onesided: bool) -> Tensor:
    y = complex_to_complex(torch.complex(x, torch.zeros_like(x)), dims, normalisation, True)
    return aten.slice(y, dims[-1], 0, x.shape[dims[-1]] // 2 + 1) if onesided else y


@rule(aten._fft_c2r)
def complex_to_real(x: Tensor, dims: Sequence[int], normalisation: int, size: int) -> Tensor:
    half = complex_to_complex(x, dims[:-1], normalisation, False).movedim(dims[-1], -1)
    own = iota(size)
    whole = pick(half, -1, torch.minimum(own, size - own))
    whole = torch.where(own > size // 2, whole.conj(), whole)
    return complex_to_complex(whole, [-1], normalisation, False).real.movedim(-1, dims[-1])
