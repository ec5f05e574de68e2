"""Whether arrays share elements. Exact, where the launcher only compares address ranges."""

from __future__ import annotations

from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from wave_lang._runtime.arrays import Array

if TYPE_CHECKING:
    from torch import Tensor

_MOST_WORK = 100_000


def _addresses(array: Array) -> NDArray[Any]:
    """NumPy's array at the same addresses, never to be read."""
    if isinstance(array, np.ndarray):
        return array
    width = array.element_size()
    interface = {
        "version": 3,
        "data": (array.data_ptr(), True),
        "shape": tuple(array.shape),
        "strides": tuple(stride * width for stride in array.stride()),
        "typestr": f"|V{width}",
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def span_of(tensor: Tensor) -> int:
    """In elements, from the first to the last."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return 1 + sum((size - 1) * stride for size, stride in steps) if tensor.numel() else 0


def share_elements(a: Array, b: Array) -> bool:
    if 0 in a.shape or 0 in b.shape:
        return False
    try:
        return bool(np.shares_memory(_addresses(a), _addresses(b), max_work=_MOST_WORK))  # type: ignore[arg-type, unused-ignore]
    except np.exceptions.TooHardError:
        return True


def repeats_elements(array: Array) -> bool:
    """Two indices of one element first differ on some axis, and can be shifted to 0 there."""
    if 0 in array.shape:
        return False
    rest = _addresses(array)
    while rest.ndim:
        if share_elements(rest[:1], rest[1:]):
            return True
        rest = rest[0, ...]
    return False
