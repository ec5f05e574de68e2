"""What keeps the gradient of an interpreted kernel right: padding must not reach it.

Padding may hold anything, and has a gradient of 0, but 0 times NaN would be NaN.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor


class _Context(Protocol):
    function: Callable[..., Tensor]
    saved_tensors: tuple[Tensor, ...]
    save_for_backward: Callable[..., None]


class _Guarded(torch.autograd.Function):
    @staticmethod
    def forward(context: _Context, function: Callable[..., Tensor], *operands: Tensor) -> Tensor:
        context.function = function
        context.save_for_backward(*operands)
        return function(*operands)

    @staticmethod
    def backward(context: _Context, gradient: Tensor) -> tuple[Tensor | None, ...]:
        with torch.enable_grad():
            operands = [x.detach().requires_grad_() for x in context.saved_tensors]
            found = torch.autograd.grad(context.function(*operands), operands, gradient)
        is_unused = gradient == 0
        is_unused = is_unused if found[0].ndim == gradient.ndim else is_unused[..., None]
        return None, *(x.masked_fill(is_unused, 0) for x in found)


def guarded(function: Callable[..., Tensor], *operands: Tensor) -> Tensor:
    """For an elementwise function, or a reduction of the last axis."""
    if not any(x.requires_grad for x in operands):
        return function(*operands)
    result: Tensor = _Guarded.apply(function, *torch.broadcast_tensors(*operands))
    return result


class _Dot(torch.autograd.Function):
    @staticmethod
    def forward(context: _Context, a: Tensor, b: Tensor) -> Tensor:
        context.save_for_backward(a, b)
        return _dot(a, b)

    @staticmethod
    def backward(context: _Context, gradient: Tensor) -> tuple[Tensor | None, ...]:
        with torch.enable_grad():
            finite = [
                x.detach().nan_to_num(0, 0, 0).requires_grad_() for x in context.saved_tensors
            ]
            return torch.autograd.grad(_dot(*finite), finite, gradient)


def _dot(a: Tensor, b: Tensor) -> Tensor:
    return torch.einsum("...k,...k->...", a, b)


def dot(a: Tensor, b: Tensor) -> Tensor:
    """Summed along the last axis."""
    return _Dot.apply(a, b) if a.requires_grad or b.requires_grad else _dot(a, b)


def one_writer(address: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """Of the elements that go to one address, only the last is kept, and so gets its gradient."""
    if not values.requires_grad:
        return address, values
    ordered, order = address.sort(stable=True)
    kept = order[ordered.diff(append=ordered[-1:] + 1) != 0]
    return address[kept], values[kept]
