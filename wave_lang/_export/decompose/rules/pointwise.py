"""Elementwise operators and conversions."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from wave_lang._export.decompose import primitives
from wave_lang._export.decompose.rules.common import (
    aten,
    in_double,
    in_single,
    is_true,
    number,
    polynomial,
    rule,
)
from wave_lang._export.decompose.sizes import Unsupported
from wave_lang._export.decompose.tracer import producer_of, require


@rule(aten._to_copy)
def to_copy(x: Tensor, *, dtype: torch.dtype | None = None, **more: object) -> object:
    if not isinstance(x, Tensor):  # `vmap` converts a number so
        return torch.full([], x, dtype=dtype)
    if dtype in (None, x.dtype):
        return x
    has_options = any(option is not None for option in more.values())
    return aten._to_copy(x, dtype=dtype) if has_options else NotImplemented


@rule(aten.clone, aten.alias, aten.detach, aten.lift_fresh, aten.lift_fresh_copy, aten.contiguous)
@rule(aten.alias_copy, aten.resolve_conj, aten.resolve_neg, aten._conj, aten._conj_physical)
def same(x: Tensor, **_: object) -> Tensor:
    return x


@rule(aten.copy.default)
def copy(target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    return number(source, target.dtype).expand(target.shape)


@rule(aten.view.dtype)
def view_as_dtype(x: Tensor, dtype: torch.dtype) -> Tensor:
    if dtype.itemsize != x.itemsize or torch.bool in (dtype, x.dtype):
        raise Unsupported("to a dtype of another width")
    return x if dtype == x.dtype else primitives.bitcast(x, dtype)


@rule(aten.where.self, aten.where.ScalarSelf, aten.where.ScalarOther, aten.where.Scalar)
def where(condition: Tensor, a: Tensor | float, b: Tensor | float) -> object:
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        return NotImplemented
    dtype = torch.result_type(a, b)
    return torch.where(condition, number(a, dtype), number(b, dtype))


@rule(aten.masked_fill)
def masked_fill(x: Tensor, mask: Tensor, value: Tensor | float) -> Tensor:
    return torch.where(mask, number(value, x.dtype), x)


def _logical(function: Callable[[Tensor, Tensor], Tensor], a: Tensor, b: Tensor) -> Tensor:
    return function(a.bool(), b.bool())


rule(aten.logical_and)(partial(_logical, torch.bitwise_and))
rule(aten.logical_or)(partial(_logical, torch.bitwise_or))
rule(aten.logical_xor)(partial(_logical, torch.bitwise_xor))
rule(aten.logical_not)(lambda x: x == 0)
rule(aten.bitwise_not)(lambda x: x == 0 if x.dtype == torch.bool else x ^ -1)
rule(aten.__lshift__)(torch.bitwise_left_shift)
rule(aten.__rshift__)(torch.bitwise_right_shift)
rule(aten.isnan)(lambda x: x != x)
rule(aten.isinf)(lambda x: x.abs() == math.inf if x.is_floating_point() else x != x)
rule(aten.sign, aten.sgn)(
    lambda x: x if x.dtype == torch.bool else (x > 0).to(x.dtype) - (x < 0).to(x.dtype)
)
rule(aten.signbit)(
    lambda x: (torch.copysign(number(1, x.dtype), x) if x.is_floating_point() else x) < 0
)
rule(aten.angle)(in_single(lambda x: torch.where(x != x, x, (x < 0) * number(math.pi, x.dtype))))
rule(aten.relu)(lambda x: torch.maximum(x, number(0, x.dtype)))
rule(aten.rsub)(lambda a, b, alpha=1: torch.sub(number(b, torch.result_type(a, b)), a, alpha=alpha))
rule(aten.fmax)(lambda a, b: torch.where((a >= b) | (b != b), a, b))
rule(aten.fmin)(lambda a, b: torch.where((a <= b) | (b != b), a, b))
rule(aten.sigmoid)(in_single(lambda x: torch.reciprocal(1 + torch.exp(-x))))
rule(aten.tan)(in_single(lambda x: torch.sin(x) / torch.cos(x)))
rule(aten.atan)(in_single(lambda x: torch.atan2(x, number(1, x.dtype))))
rule(aten.asin)(in_single(lambda x: torch.atan2(x, torch.sqrt((1 - x) * (1 + x)))))
rule(aten.acos)(in_single(lambda x: torch.atan2(torch.sqrt((1 - x) * (1 + x)), x)))
rule(aten.atanh)(in_single(lambda x: (torch.log1p(x) - torch.log1p(-x)) / 2))
rule(aten.ldexp)(in_single(lambda x, n: x * torch.exp2(n)))


@rule(aten.clamp)
def clamp(
    x: Tensor, low: Tensor | float | None = None, high: Tensor | float | None = None
) -> Tensor:
    for bound, function in ((low, torch.maximum), (high, torch.minimum)):
        if bound is not None:
            x = function(x, number(bound, torch.result_type(x, bound)))
    return x


rule(aten.clamp_min)(lambda x, low: clamp(x, low))
rule(aten.clamp_max)(lambda x, high: clamp(x, None, high))


@rule(aten.div.Tensor_mode, aten.div.Scalar_mode, aten.floor_divide, aten.remainder, aten.fmod)
def checked_division(
    a: Tensor | float, b: Tensor | float, *, rounding_mode: str | None = "floor"
) -> object:
    floats = (
        x.is_floating_point() if isinstance(x, Tensor) else isinstance(x, float | torch.SymFloat)
        for x in (a, b)
    )
    divisor = b
    if isinstance(b, Tensor) and (made := producer_of(b))[0] == aten.full.default:
        divisor = made[1][1]
    is_safe = not isinstance(divisor, Tensor) and is_true(divisor != 0)
    if rounding_mode and not any(floats) and not is_safe:
        require(number(b, torch.bool), "{} divides an integer by zero")
    return NotImplemented


@rule(aten.pow.Tensor_Scalar)
def power(x: Tensor, exponent: float) -> object:
    if exponent in (0.5, -0.5):
        return torch.sqrt(x) if exponent > 0 else torch.rsqrt(x)
    if not isinstance(exponent, int | float) or exponent not in range(-4, 9):
        return NotImplemented
    dtype = torch.result_type(x, exponent)
    wide = x.to(torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else dtype)
    rest = [wide] * (abs(int(exponent)) - 1)
    total = math.prod(rest, start=wide) if exponent else torch.ones_like(wide)
    return (torch.reciprocal(total) if exponent < 0 else total).to(dtype)


@rule(aten.round.decimals)
@in_single
def round_to(x: Tensor, *, decimals: int) -> Tensor:
    scale = 10.0 ** abs(decimals)
    return torch.round(x * scale) / scale if decimals >= 0 else torch.round(x / scale) * scale


@rule(aten.log1p)
@in_single
def log1p(x: Tensor) -> Tensor:
    """The quotient makes up for what the sum rounds away."""
    y = 1 + x
    return torch.where((y == 1) | (y == math.inf), x, torch.log(y) * (x / (y - 1)))


@rule(aten.gelu)
@in_single
def gelu(x: Tensor, *, approximate: str = "none") -> Tensor:
    if approximate == "none":
        return 0.5 * x * (1 + torch.erf(x * math.sqrt(0.5)))
    # 0.5 * (1 + tanh(u)) is the sigmoid of 2u.
    return x / (1 + torch.exp(-2 * math.sqrt(2 / math.pi) * x * (1 + 0.044715 * x * x)))


rule(aten.silu)(in_single(lambda x: x / (1 + torch.exp(-x))))
rule(aten.hardsigmoid)(in_single(lambda x: (x + 3).clamp(0, 6) * (1 / 6)))
rule(aten.hardswish)(in_single(lambda x: x * aten.hardsigmoid(x)))


@rule(aten.mish)
@in_single
def mish(x: Tensor) -> Tensor:
    """The tanh of a softplus is rational in one exponential, and is 1 from 20 on."""
    grown = torch.exp(x.clamp(max=20))
    square = grown * (grown + 2)
    return x * (square / (square + 2))


@rule(aten.expm1)
@in_single
def expm1(x: Tensor) -> Tensor:
    """A series near 0, where the difference would cancel."""
    last = 13 if x.dtype == torch.float64 else 7
    series = polynomial(x, [1 / math.factorial(n) for n in range(1, last + 1)])
    return torch.where(x.abs() < 0.35, x * series, torch.exp(x) - 1)


@rule(aten.cosh)
@in_single
def cosh(x: Tensor) -> Tensor:
    root = torch.exp(x.abs() / 2)
    half = root / 2 * root
    return half + 0.25 / half


rule(aten.sinh)(in_single(lambda x: torch.tanh(x) * torch.cosh(x)))


@rule(aten.asinh)
@in_single
def asinh(x: Tensor) -> Tensor:
    size = x.abs()
    near = torch.log1p(size + size * size / (1 + torch.sqrt(1 + size * size)))
    return torch.copysign(torch.where(size > 1e9, torch.log(size) + math.log(2), near), x)


@rule(aten.acosh)
@in_single
def acosh(x: Tensor) -> Tensor:
    near = torch.log1p(x - 1 + torch.sqrt(x - 1) * torch.sqrt(x + 1))
    return torch.where(x > 1e9, torch.log(x) + math.log(2), near)


@rule(aten.hypot)
@in_single
def hypot(a: Tensor, b: Tensor) -> Tensor:
    a, b = a.abs(), b.abs()
    long, short = torch.maximum(a, b), torch.minimum(a, b)
    length = torch.where(long == 0, long, long * torch.sqrt(1 + (short / long) ** 2))
    return torch.where((a == math.inf) | (b == math.inf), math.inf, length)


_BITS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


@rule(aten.nextafter)
def nextafter(a: Tensor, b: Tensor) -> Tensor:
    a, b = (x.to(torch.result_type(a, b)) for x in (a, b))
    bits = a.abs().view(_BITS[a.itemsize])
    size = torch.where((a == 0) | ((a < b) == (a > 0)), bits + 1, bits - 1).view(a.dtype)
    moved = torch.where(a == b, b, torch.copysign(size, torch.where(a == 0, b, a)))
    return torch.where((a != a) | (b != b), math.nan, moved)


@rule(aten.frexp.Tensor)
@in_double
def frexp(x: Tensor) -> tuple[Tensor, Tensor]:
    is_tiny = x.abs() < 2.0**-1022
    bits = torch.where(is_tiny, x * 2.0**54, x).view(torch.int64)
    exponent = ((bits >> 52) & 0x7FF) - torch.where(is_tiny, 1076, 1022)
    mantissa = ((bits & ~(0x7FF << 52)) | (1022 << 52)).view(torch.float64)
    is_plain = (x != 0) & (x.abs() < math.inf)
    return torch.where(is_plain, mantissa, x), torch.where(is_plain, exponent, 0).int()


@rule(aten._assert_async)
def assertion(condition: Tensor, message: str = "an assertion of the model fails") -> None:
    primitives.require(condition != 0, message)


rule(aten.view_as_complex)(lambda x: torch.complex(x[..., 0], x[..., 1]))
rule(aten.polar)(lambda size, angle: torch.complex(size * angle.cos(), size * angle.sin()))


@rule(aten.complex)
def complex_(real: Tensor, imaginary: Tensor) -> object:
    if real.itemsize < 4:
        raise Unsupported("on narrow floats")
    return NotImplemented
