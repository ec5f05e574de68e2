"""Whether two results differ by more than rounding explains."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from wave_lang._export.verify.reference import Unspecified

_ALLOWANCE = {torch.float32: 2e-4, torch.float64: 1e-8}
"""Relative to an element and to the mean size of all. A narrower float gets four ulps."""
_MARGIN = 4
"""On what noise was seen to do."""


def _as_tensor(x: object) -> Any:
    dtype = torch.float32 if isinstance(x, float) else None
    return torch.tensor(x, dtype=dtype) if isinstance(x, int | float) else x


def _wide(x: Tensor) -> Tensor:
    return x if x.is_complex() or x.itemsize >= 4 else x.float()


class Comparison:
    """Of our result with PyTorch's. `widen` takes PyTorch's results under noise."""

    def __init__(self, found: object, expected: object) -> None:
        self._found, self._expected = _as_tensor(found), _as_tensor(expected)
        self._is_unspecified = isinstance(expected, Unspecified)
        self._spread = 0.0
        """How far noise has moved a float, or how many other elements it has changed."""

    def widen(self, noisy: object) -> None:
        noisy, expected = _as_tensor(noisy), self._expected
        if self._is_unspecified or not isinstance(expected, Tensor):
            return
        if isinstance(noisy, Unspecified) or noisy.shape != expected.shape:
            self._is_unspecified = True
        elif self._is_discrete:
            self._spread = max(self._spread, int((noisy != expected).sum()))
        else:
            self._spread = max(self._spread, _largest(self._errors(noisy)[self._ordinary]))

    @property
    def _is_discrete(self) -> bool:
        return not (self._expected.is_floating_point() or self._expected.is_complex())

    @property
    def _ordinary(self) -> Tensor:
        """Not those that stand for an infinity, as in a mask."""
        return _wide(self._expected).abs() < torch.finfo(self._expected.dtype).max / 4

    def _errors(self, x: Tensor) -> Tensor:
        return (_wide(x) - _wide(self._expected)).abs().nan_to_num(math.inf, math.inf)

    def problem(self) -> str | None:
        found, expected = self._found, self._expected
        if self._is_unspecified:
            return None
        if not isinstance(found, Tensor) or not isinstance(expected, Tensor):
            is_same = type(found) is type(expected) and found == expected
            return None if is_same else f"is {found!r}, not {expected!r}"
        if (found.shape, found.dtype) != (expected.shape, expected.dtype):
            kinds = (f"{x.dtype} of shape {tuple(x.shape)}" for x in (found, expected))
            return "is {}, not {}".format(*kinds)
        if self._is_discrete:
            count = int((found != expected).sum())
            is_explained = count <= _MARGIN * self._spread
            return None if is_explained else f"differs in {count} of {found.numel()} elements"
        limits, sizes = torch.finfo(expected.dtype), _wide(expected).abs()
        typical = float(sizes[self._ordinary].double().mean().nan_to_num(0))
        allowance = _ALLOWANCE.get(expected.dtype.to_real(), 4 * limits.eps)
        tolerance = allowance * (sizes + typical) + (_MARGIN * self._spread + limits.tiny)
        errors = self._errors(found)
        # Whether an overflow gives an infinity, a NaN or a number depends on the order of work.
        if not (is_wrong := (errors > tolerance) & sizes.isfinite()).any():
            return None
        return (
            f"is off by up to {_largest(errors[is_wrong]):.3g} in {int(is_wrong.sum())} of "
            f"{found.numel()} elements, where rounding explains {_largest(tolerance[is_wrong]):.3g}"
        )


def _largest(x: Tensor) -> float:
    return float(x.max()) if x.numel() else 0.0
