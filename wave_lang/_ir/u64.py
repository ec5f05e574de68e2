"""The reference meaning of what differs between `u64` and the `int64` that holds its bits."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

_TOP_BIT = -(1 << 63)


def in_signed_order(x: Tensor) -> Tensor:
    """Numbers that sort as the unsigned ones do. It is its own inverse."""
    return x ^ _TOP_BIT


def comparison(test: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda a, b: test(in_signed_order(a), in_signed_order(b))


def extreme(choose: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda a, b: in_signed_order(comparison(choose)(a, b))


def reduction(reduce: Callable[[Tensor, int], Tensor]) -> Callable[[Tensor, int], Tensor]:
    return lambda x, axis: in_signed_order(reduce(in_signed_order(x), axis))


def _half(x: Tensor) -> Tensor:
    return x >> 1 & ~_TOP_BIT


def shift_right(x: Tensor, count: Tensor) -> Tensor:
    return torch.where(count == 0, x, _half(x) >> count - 1)


def divide(a: Tensor, b: Tensor) -> Tensor:
    """Twice the quotient of half the dividend is at most 1 short. A divisor of 0 counts as 1."""
    b = torch.where(b == 0, 1, b)
    quotient = torch.where(b < 0, 0, _half(a) // b << 1)
    return quotient + comparison(torch.ge)(a - quotient * b, b)


def remainder(a: Tensor, b: Tensor) -> Tensor:
    return torch.where(b == 0, 0, a - divide(a, b) * b)


def power(base: Tensor, exponent: Tensor) -> Tensor:
    """To the power 2**63, an odd number wraps to 1 and an even one to 0."""
    return base ** (exponent & ~_TOP_BIT) * torch.where(exponent < 0, base & 1, 1)
