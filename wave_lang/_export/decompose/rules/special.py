"""Special functions, in f64, from their series and recurrences."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from wave_lang._export.decompose import primitives
from wave_lang._export.decompose.rules.common import aten, in_double, iota, number, polynomial, rule
from wave_lang._export.decompose.tracer import for_loop, while_loop

Step = Callable[..., Tensor]
# The Bernoulli numbers from the second, every other one.
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6)
_SHIFT = 12
"""How far a recurrence moves the argument before an asymptotic series takes over."""


def _terms(count: int, x: Tensor) -> Tensor:
    """0 to `count` - 1, along a new first axis."""
    return iota(count, 0, x.ndim + 1).to(x.dtype)


def _from_nearest_whole(x: Tensor) -> Tensor:
    return math.pi * (x - torch.round(x))


@rule(aten.special_erfcx)
@in_double
def erfcx(x: Tensor) -> Tensor:
    return torch.where(x > 2, primitives.scaled_erfc(x), torch.exp(x * x) * (1 - torch.erf(x)))


@rule(aten.erfc)
@in_double
def erfc(x: Tensor) -> Tensor:
    return torch.where(x > 2, primitives.scaled_erfc(x) * torch.exp(-x * x), 1 - torch.erf(x))


def _inverse_erfc(y: Tensor) -> Tensor:
    """For `y` up to 1, by Newton's method on the logarithm."""
    target = torch.log(y)

    def improve(_: Tensor, x: Tensor) -> list[Tensor]:
        scaled = erfcx(x)
        return [x + (torch.log(scaled) - x * x - target) * scaled * (math.pi**0.5 / 2)]

    return torch.where(y == 0, math.inf, for_loop(6, improve, torch.sqrt(-target))[0])


@rule(aten.erfinv)
@in_double
def erfinv(y: Tensor) -> Tensor:
    near = y * polynomial(y * y, [math.pi**0.5 / 2, math.pi**1.5 / 24, 7 * math.pi**2.5 / 960])
    return torch.where(y.abs() < 2e-3, near, torch.copysign(_inverse_erfc(1 - y.abs()), y))


@rule(aten.special_ndtri)
@in_double
def ndtri(p: Tensor) -> Tensor:
    return torch.copysign(2**0.5 * _inverse_erfc(2 * torch.minimum(p, 1 - p)), p - 0.5)


@rule(aten.lgamma)
@in_double
def lgamma(x: Tensor) -> Tensor:
    y = torch.where(x < 0, 1 - x, x)
    z = y + _SHIFT
    series = [b / (2 * k * (2 * k - 1)) for k, b in enumerate(_BERNOULLI, 1)]
    found = (z - 0.5) * torch.log(z) - z + math.log(2 * math.pi) / 2
    found = found + polynomial(1 / (z * z), series) / z - torch.log(y + _terms(_SHIFT, y)).sum(0)
    mirrored = torch.log(math.pi / torch.sin(_from_nearest_whole(x)).abs()) - found
    found = torch.where((x == 1) | (x == 2), 0, torch.where(x < 0, mirrored, found))
    return torch.where(x.abs() == math.inf, math.inf, found)


@rule(aten.digamma)
@in_double
def digamma(x: Tensor) -> Tensor:
    y = torch.where(x < 0, 1 - x, x)
    z = y + _SHIFT
    series = [0, *(b / (2 * k) for k, b in enumerate(_BERNOULLI, 1))]
    found = torch.log(z) - 0.5 / z - polynomial(1 / (z * z), series)
    found = found - torch.reciprocal(y + _terms(_SHIFT, y)).sum(0)
    angle = _from_nearest_whole(x)
    mirrored = torch.where(angle == 0, math.nan, found - math.pi / torch.tan(angle))
    return torch.where(x == 0, -1 / x, torch.where(x < 0, mirrored, found))


def _hurwitz(s: Tensor, q: Tensor) -> Tensor:
    """By Euler and Maclaurin, once the terms with a small or negative `q` are summed."""
    s, q = torch.broadcast_tensors(s, q)
    is_sound = (s > 1) & ((q > 0) | ((q != torch.floor(q)) & (s == torch.floor(s))))

    def add_term(total: Tensor, z: Tensor) -> list[Tensor]:
        is_due = z < _SHIFT
        total, z = total + torch.where(is_due, z**-s, 0), z + is_due
        return [(z < _SHIFT).any(), total, z]

    first = torch.where(is_sound, q, _SHIFT)
    total, z = while_loop(add_term, number(True, torch.bool), torch.zeros_like(q), first)
    tail, factor = z / (s - 1) + 0.5, s / z
    for k, b in enumerate(_BERNOULLI, 1):
        tail = tail + factor * (b / math.factorial(2 * k))
        factor = factor * (s + (2 * k - 1)) * (s + 2 * k) / (z * z)
    is_pole = (s == 1) | ((s > 1) & (q == torch.floor(q)))
    found = total + torch.where(z == math.inf, 0, tail * z**-s)
    return torch.where(is_sound, found, torch.where(is_pole, math.inf, math.nan))


rule(aten.special_zeta)(
    in_double(lambda s, q: _hurwitz(*(number(x, torch.float64) for x in (s, q))))
)


@rule(aten.polygamma)
@in_double
def polygamma(n: int, x: Tensor) -> Tensor:
    if n == 0:
        return digamma(x)
    return _hurwitz(number(n + 1, x.dtype), x) * float((-1) ** (n + 1) * math.factorial(n))


def _hankel(order: int, count: int) -> list[float]:
    """The coefficients of the expansions of Bessel functions for large arguments."""
    return [
        math.prod((4 * order**2 - (2 * j - 1) ** 2) / (8 * j) for j in range(1, k + 1))
        for k in range(count)
    ]


_POINTS = 48


def _angles(x: Tensor) -> Tensor:
    """The midpoint rule is all but exact for a smooth function's whole period."""
    return (_terms(_POINTS, x) + 0.5) * (math.pi / _POINTS)


def _scaled_i(order: int, x: Tensor) -> Tensor:
    size, t = x.abs(), _angles(x)
    weight = torch.sin(t) ** 2 * size if order else 1
    near = (torch.exp(size * (torch.cos(t) - 1)) * weight).mean(0)
    far = polynomial(-1 / size, _hankel(order, 12)) * torch.rsqrt(2 * math.pi * size)
    found = torch.where(size < 40, near, far)
    return torch.copysign(found, x) if order else found


def _j(order: int, x: Tensor) -> Tensor:
    size, t = x.abs(), _angles(x)
    weight = torch.sin(t) ** 2 * size if order else 1
    near = (torch.cos(size * torch.cos(t)) * weight).mean(0)
    series, phase = _hankel(order, 12), size - (order / 2 + 0.25) * math.pi
    even, odd = (polynomial(-1 / (size * size), series[first::2]) for first in (0, 1))
    far = (even * torch.cos(phase) - odd / size * torch.sin(phase)) * torch.rsqrt(
        math.pi / 2 * size
    )
    found = torch.where(size < 40, near, far)
    return torch.where(x < 0, -found, found) if order else found


def _y(order: int, x: Tensor) -> Tensor:
    harmonic = [0.0, *itertools.accumulate(1 / k for k in range(1, 42))]
    coefficients = [
        (harmonic[k] + harmonic[k + order]) / (math.factorial(k) * math.factorial(k + order))
        for k in range(40)
    ]
    rest = polynomial(-x * x / 4, coefficients)
    rest = 2 / x + x / 2 * rest if order else rest
    near = (2 * (torch.log(x / 2) + np.euler_gamma) * _j(order, x) - rest) / math.pi
    series, phase = _hankel(order, 24), x - (order / 2 + 0.25) * math.pi
    even, odd = (polynomial(-1 / (x * x), series[first::2]) for first in (0, 1))
    far = (even * torch.sin(phase) + odd / x * torch.cos(phase)) * torch.rsqrt(math.pi / 2 * x)
    return torch.where(x == 0, -math.inf, torch.where(x < 14, near, far))


def _scaled_k(order: int, x: Tensor) -> Tensor:
    """The integral of exp(-x (cosh t - 1)) cosh(order t), as far as that counts."""
    step = torch.acosh(1 + 45 / x) / 256
    t = (_terms(256, x) + 0.5) * step
    values = torch.exp(-2 * x * torch.sinh(t / 2) ** 2) * (torch.cosh(t) if order else 1)
    return torch.where(x == 0, math.inf, torch.where(x == math.inf, 0, values.sum(0) * step))


def _i(order: int, x: Tensor) -> Tensor:
    return _scaled_i(order, x) * torch.exp(x.abs())


def _k(order: int, x: Tensor) -> Tensor:
    return _scaled_k(order, x) * torch.exp(-x)


for _order in (0, 1):
    for _name, _function in {
        "special_i{}e": _scaled_i,
        "special_modified_bessel_i{}": _i,
        "special_bessel_j{}": _j,
        "special_bessel_y{}": _y,
        "special_scaled_modified_bessel_k{}": _scaled_k,
        "special_modified_bessel_k{}": _k,
    }.items():
        rule(getattr(aten, _name.format(_order)))(in_double(partial(_function, _order)))
rule(aten.i0)(in_double(partial(_i, 0)))
rule(aten.special_i1)(in_double(partial(_i, 1)))
rule(aten.special_spherical_bessel_j0)(
    in_double(lambda x: torch.where(x == 0, 1, torch.where(x.abs() == math.inf, 0, x.sin() / x)))
)


def _incomplete_gamma(a: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    """The lower part from its series, or the upper from its continued fraction."""
    a, x = torch.broadcast_tensors(a, x)
    is_low = x < a + 1

    def level(n: Tensor, series: Tensor, fraction: Tensor) -> list[Tensor]:
        fraction = x + (2 * n - 1) - a - n * (n - a) / fraction
        return [n > 1, n - 1, 1 + series * x / (a + n), fraction]

    depth = (100 + 10 * torch.where(a < 1e8, a, 0).clamp(min=0).amax().sqrt()).ceil()
    _, series, fraction = while_loop(
        level, depth > 0, depth, torch.ones_like(x), x + 2 * depth + 1 - a
    )
    part = torch.exp(a * torch.log(x) - x - lgamma(a)) * torch.where(
        is_low, series / a, 1 / fraction
    )
    part = torch.where((a == math.inf) ^ (x == math.inf), 0, part)
    part = torch.where((a == 0) & (x > 0), 1.0 * is_low, part)
    part = torch.where((a < 0) | (x < 0) | ((a >= 1e8) & ((x / a - 1).abs() < 0.5)), math.nan, part)
    return torch.where(is_low, part, 1 - part), torch.where(is_low, 1 - part, part)


rule(aten.igamma)(in_double(lambda a, x: _incomplete_gamma(a, x)[0]))
rule(aten.igammac)(in_double(lambda a, x: _incomplete_gamma(a, x)[1]))


def _recurrence(
    first: Step, following: Step, point: Tensor | float, degree: Tensor | int
) -> Tensor:
    """By its three-term recurrence. The polynomial of degree 0 is 1, and of a negative degree 0."""
    x, n = torch.broadcast_tensors(number(point, torch.float64), number(degree, torch.int64))

    def step(k: Tensor, older: Tensor, old: Tensor) -> list[Tensor]:
        return [k + 1 < n.amax(), k + 1, old, torch.where(k < n, following(k, x, old, older), old)]

    found = while_loop(step, n.amax() > 1, number(1, torch.int64), torch.ones_like(x), first(x))[-1]
    return torch.where(n > 0, found, n == 0)


_POLYNOMIALS: dict[str, tuple[Step, Step]] = {
    "hermite_polynomial_h": (lambda x: 2 * x, lambda k, x, p, q: 2 * x * p - 2 * k * q),
    "hermite_polynomial_he": (lambda x: x, lambda k, x, p, q: x * p - k * q),
    "laguerre_polynomial_l": (
        lambda x: 1 - x,
        lambda k, x, p, q: ((2 * k + 1 - x) * p - k * q) / (k + 1),
    ),
    "legendre_polynomial_p": (
        lambda x: x,
        lambda k, x, p, q: ((2 * k + 1) * x * p - k * q) / (k + 1),
    ),
}


def _add_chebyshev(kind: str, slope: int, offset: int) -> None:
    _POLYNOMIALS[f"chebyshev_polynomial_{kind}"] = (
        lambda x: slope * x + offset,
        lambda k, x, p, q: 2 * x * p - q,
    )
    _POLYNOMIALS[f"shifted_chebyshev_polynomial_{kind}"] = (
        lambda x: slope * (2 * x - 1) + offset,
        lambda k, x, p, q: (4 * x - 2) * p - q,
    )


for _kind in (("t", 1, 0), ("u", 2, 0), ("v", 2, -1), ("w", 2, 1)):
    _add_chebyshev(*_kind)
for _name, _parts in _POLYNOMIALS.items():
    rule(getattr(aten, f"special_{_name}"))(in_double(partial(_recurrence, *_parts)))
