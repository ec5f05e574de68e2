"""Whether tensors share elements. Exact, where the launcher only compares address ranges."""

from __future__ import annotations

from types import SimpleNamespace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_MOST_WORK = 100_000


def _addresses(tensor: Tensor) -> NDArray[np.void]:
    """An array at the tensor's addresses, never to be read."""
    width = tensor.element_size()
    interface = {
        "version": 3,
        "data": (tensor.data_ptr(), True),
        "shape": tuple(tensor.shape),
        "strides": tuple(stride * width for stride in tensor.stride()),
        "typestr": f"|V{width}",
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def span_of(tensor: Tensor) -> int:
    """In elements, from the first to the last."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return 1 + sum((size - 1) * stride for size, stride in steps) if tensor.numel() else 0


def share_elements(a: Tensor, b: Tensor) -> bool:
    if not a.numel() or not b.numel():
        return False
    try:
        return bool(np.shares_memory(_addresses(a), _addresses(b), max_work=_MOST_WORK))  # type: ignore[arg-type, unused-ignore]
    except np.exceptions.TooHardError:
        return True


def repeats_elements(tensor: Tensor) -> bool:
    """Two indices of one element first differ on some axis, and can be shifted to 0 there."""
    rest = tensor.detach()
    while rest.ndim and rest.numel():
        if share_elements(rest[:1], rest[1:]):
            return True
        rest = torch.select(rest, 0, 0)
    return False
