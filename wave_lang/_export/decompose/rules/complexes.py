"""Operators on complex tensors, as operators on their parts.

A complex tensor is then left only where the model takes or returns one.
"""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from wave_lang import _pytorch
from wave_lang._export.decompose import primitives
from wave_lang._export.decompose.rules.common import aten, number
from wave_lang._export.decompose.tracer import Args, Kwargs, Operator, producer_of, untraced
from wave_lang._pytorch import pytree

Parts = tuple[Tensor, Tensor]

# These do the same to each part.
_LINEAR = {
    *(aten.permute.default, aten.slice.Tensor, aten.slice_scatter.default, aten.squeeze.dim),
    *(aten.unsqueeze.default, aten.expand.default, aten.reshape.default, aten.neg.default),
    *(primitives.take, primitives.leading),
}


def _parts(x: Tensor | complex, dtype: torch.dtype | None = None) -> Parts:
    if not isinstance(x, Tensor):
        found = (x.real, x.imag) if isinstance(x, complex) else (x, 0)
        return number(found[0], dtype or torch.float64), number(found[1], dtype or torch.float64)
    if not x.is_complex():
        real, imaginary = x, torch.zeros_like(x)
    else:
        func, args = producer_of(x)
        is_known = func == aten.complex.default and args[0].shape == args[1].shape
        real, imaginary = args if is_known else (primitives.part(x, name) for name in ("re", "im"))
    return real.to(dtype or real.dtype), imaginary.to(dtype or real.dtype)


def _multiply(times: Callable[..., Tensor], a: Parts, b: Parts) -> Parts:
    return times(a[0], b[0]) - times(a[1], b[1]), times(a[0], b[1]) + times(a[1], b[0])


def _sum(a: Parts, b: Parts, alpha: float = 1) -> Parts:
    return a[0] + alpha * b[0], a[1] + alpha * b[1]


def _difference(a: Parts, b: Parts, alpha: float = 1) -> Parts:
    return _sum(a, b, -alpha)


def _quotient(a: Parts, b: Parts) -> Parts:
    size = torch.hypot(*b)
    real, imaginary = _multiply(torch.mul, a, (b[0] / size, -b[1] / size))
    return real / size, imaginary / size


_ARITHMETIC: dict[str, Callable[..., Tensor | Parts]] = {
    "add": _sum,
    "sub": _difference,
    "mul": lambda a, b: _multiply(torch.mul, a, b),
    "mm": lambda a, b: _multiply(torch.mm, a, b),
    "bmm": lambda a, b: _multiply(torch.bmm, a, b),
    "div": _quotient,
    "eq": lambda a, b: (a[0] == b[0]) & (a[1] == b[1]),
    "ne": lambda a, b: (a[0] != b[0]) | (a[1] != b[1]),
}
_UNARY: dict[str, Callable[..., Tensor | Parts]] = {
    "abs": torch.hypot,
    "angle": lambda x, y: torch.atan2(y, x),
    "exp": lambda x, y: (x.exp() * y.cos(), x.exp() * y.sin()),
    "log": lambda x, y: (torch.hypot(x, y).log(), torch.atan2(y, x)),
    "real": lambda x, y: x,
    "imag": lambda x, y: y,
    "view_as_real": lambda x, y: torch.stack([x, y], -1),
    **dict.fromkeys(("conj", "_conj", "_conj_physical"), lambda x, y: (x, -y)),
}


def _each(
    func: Operator,
    args: Args,
    kwargs: Kwargs,
    is_split: Callable[[object], bool],
    dtype: torch.dtype | None,
) -> Parts:
    leaves, tree = pytree.tree_flatten(list(args))
    pairs = [_parts(x, dtype) if is_split(x) else (x, x) for x in leaves]
    real, imaginary = (func(*tree.unflatten([x[i] for x in pairs]), **kwargs) for i in (0, 1))
    return real, imaginary


def is_complex(x: object) -> bool:
    return isinstance(x, complex) or (isinstance(x, Tensor) and x.is_complex())


def _on_parts(func: Operator, args: Args, kwargs: Kwargs) -> object:
    name, first = func.overloadpacket.__name__, args[0]
    if name in _UNARY:
        return _UNARY[name](*_parts(first))
    if name in _ARITHMETIC and _pytorch.overload_name(func) in ("default", "Tensor", "Scalar"):
        dtype = torch.result_type(*args[:2]).to_real()
        if name in ("mul", "div") and not is_complex(args[1]):
            return tuple(func(x, args[1]) for x in _parts(first, dtype))
        return _ARITHMETIC[name](*(_parts(x, dtype) for x in args[:2]), *args[2:], **kwargs)
    if func == aten._to_copy.default:
        dtype = kwargs.get("dtype") or first.dtype
        if dtype == torch.bool:
            return first != 0
        return _parts(first, dtype.to_real()) if dtype.is_complex else _parts(first, dtype)[0]
    if func == aten.full.default:
        return tuple(x.expand(first) for x in _parts(args[1], kwargs["dtype"].to_real()))
    if func == aten.constant_pad_nd.default:
        values = complex(*args[2:])
        fills = zip(_parts(first), (values.real, values.imag), strict=True)
        return tuple(func(x, args[1], value) for x, value in fills)
    if func in (aten.where.self, aten.cat.default):
        with untraced():
            dtype = func(*args, **kwargs).dtype.to_real()
        return _each(func, args, kwargs, lambda x: isinstance(x, Tensor) and x is not first, dtype)
    combines = func in (primitives.reduce, primitives.scan, primitives.put)
    is_sum = combines and args[-1] in ("add", "copy", "place")
    return _each(func, args, kwargs, is_complex, None) if is_sum or func in _LINEAR else None


def expand(func: Operator, args: Args, kwargs: Kwargs) -> object:
    found = _on_parts(func, args, kwargs)
    if isinstance(found, tuple):
        return torch.complex(*torch.broadcast_tensors(*found))
    return NotImplemented if found is None else found
