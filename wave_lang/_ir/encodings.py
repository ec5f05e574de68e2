"""The reference meaning of rounding to a dtype, and of its bits."""

from __future__ import annotations

import torch
from torch import Tensor

from wave_lang._ir import dtypes
from wave_lang._ir.dtypes import DataType

# Both have two exponent bits with a bias of 1, and neither infinity nor NaN.
_MANTISSA_BITS = {dtypes.f4e2m1fn: 1, dtypes.f6e2m3fn: 3}
_SIGNED_HOLDERS = {dtypes.u16: torch.int32, dtypes.u32: torch.int64, dtypes.u64: torch.int64}


def _sizes(dtype: DataType) -> Tensor:
    """The values without a sign, in the order of their bits."""
    steps = 1 << _MANTISSA_BITS[dtype]
    exponent, fraction = torch.arange(4 * steps) // steps, torch.arange(4 * steps) % steps / steps
    return torch.where(exponent == 0, fraction, (1 + fraction) * 2.0 ** (exponent - 1))


def _position(size: Tensor, dtype: DataType) -> Tensor:
    """Which of the sizes is nearest. A tie goes to the even one."""
    sizes, size = _sizes(dtype), size.contiguous()
    middles = (sizes[:-1] + sizes[1:]) / 2
    down, up = torch.bucketize(size, middles), torch.bucketize(size, middles, right=True)
    return torch.where(down % 2 == 0, down, up)


def nearest(x: Tensor, dtype: DataType) -> Tensor:
    """Rounded or wrapped to the dtype, and held in one for which PyTorch has operators.

    An 8-bit float is held in f32, `u16` and `u32` in wider integers, and a `u64` as its bits.
    """
    if dtype in _SIGNED_HOLDERS:
        x = x.to(_SIGNED_HOLDERS[dtype])
        return x if dtype == dtypes.u64 else x & int(dtypes.limits(dtype)[1])
    x = x.to(dtypes.to_torch(dtype))
    if dtype == dtypes.i4:
        return (x << 4) >> 4
    if dtype in _MANTISSA_BITS:
        return torch.where(x.isnan(), x, _sizes(dtype)[_position(x.abs(), dtype)].copysign(x))
    return x.float() if dtype in dtypes.EIGHT_BIT else x


def rounded(value: float, dtype: DataType) -> float:
    return nearest(torch.tensor(value, dtype=torch.float64), dtype).item()


def bitcast(x: Tensor, source: DataType, target: DataType) -> Tensor:
    if source == target:
        return x
    if source == dtypes.f4e2m1fn:
        return nearest(_position(x.abs(), source) + 8 * x.signbit(), target)
    if target == dtypes.f4e2m1fn:
        return _sizes(target)[(x & 7).long()].copysign(x.float())
    return nearest(x.to(dtypes.to_torch(source)).view(dtypes.to_torch(target)), target)
