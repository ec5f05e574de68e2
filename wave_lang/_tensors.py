"""Telling when two tensors are one weight."""

from collections.abc import Hashable

import torch
from torch import Tensor


def identity_of(tensor: Tensor) -> Hashable:
    """Equal for tensors that are the same elements of the same memory."""
    if tensor.is_meta or not tensor.numel() or type(tensor) not in (Tensor, torch.nn.Parameter):
        return id(tensor)
    return (
        tensor.device,
        tensor.data_ptr(),
        tensor.shape,
        tensor.stride(),
        tensor.dtype,
        tensor.is_conj(),
        tensor.is_neg(),
    )
