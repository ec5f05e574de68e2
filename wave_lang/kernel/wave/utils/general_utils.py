"""Small helpers that kernel factories use."""

from typing import Any

import torch

from wave_lang.errors import DTypeError
from wave_lang.ir.dtypes import FROM_TORCH, DataType
from wave_lang.kernel.lang import global_symbols

__all__ = ["ceildiv", "clamp", "get_default_scheduling_params", "torch_dtype_to_wave"]


def ceildiv(a: Any, b: Any) -> Any:
    return -(-a // b)


def clamp(x: Any, low: Any, high: Any) -> Any:
    return max(low, min(x, high))


def get_default_scheduling_params() -> dict[Any, int]:
    """A value for each of a GPU scheduler's costs, to add to `subs`."""
    names = (name for name in global_symbols.__all__ if name.endswith(("_DELAY", "_UNITS")))
    return {getattr(global_symbols, name): 1 if name.endswith("_DELAY") else 2 for name in names}


def torch_dtype_to_wave(torch_dtype: torch.dtype) -> DataType:
    if torch_dtype not in FROM_TORCH:
        known = ", ".join(map(str, FROM_TORCH))
        raise DTypeError(f"kernels have no dtype for {torch_dtype}", f"use one of {known}")
    return FROM_TORCH[torch_dtype]
