"""Small helpers that kernel factories use."""

import functools
import gc
import math
import warnings
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch

from wave_lang._language.annotations import torch_dtype_to_wave
from wave_lang._language.symbols import IndexExpr, IndexLike
from wave_lang.kernel.lang import global_symbols

__all__ = [
    "ceildiv",
    "check_leaks",
    "clamp",
    "delinearize_index",
    "get_default_scheduling_params",
    "run_test",
    "torch_dtype_range",
    "torch_dtype_to_wave",
]

_Result = TypeVar("_Result")


def ceildiv(a: IndexLike, b: IndexLike) -> IndexLike:
    return -(-a // b)


def clamp(x: float, low: float, high: float) -> float:
    return max(low, min(x, high))


def get_default_scheduling_params() -> dict[IndexExpr, IndexLike]:
    """A value for each of a GPU scheduler's costs, to add to `subs`."""
    names = (name for name in global_symbols.__all__ if name.endswith(("_DELAY", "_UNITS")))
    return {getattr(global_symbols, name): 1 if name.endswith("_DELAY") else 2 for name in names}


def torch_dtype_range(torch_dtype: torch.dtype) -> list[float]:
    """The lowest and the highest finite value."""
    info = torch.finfo(torch_dtype) if torch_dtype.is_floating_point else torch.iinfo(torch_dtype)
    return [info.min, info.max]


def delinearize_index(index: IndexLike, shape: Sequence[IndexLike]) -> list[IndexLike]:
    """The coordinates of a flat index in a row-major array. Both may be symbolic."""
    return [index // math.prod(shape[axis + 1 :]) % size for axis, size in enumerate(shape)]


def run_test(func: Callable[[], None]) -> Callable[[], None]:
    """A decorator that runs the function at once, between its name and a rule, for FileCheck."""
    print(func.__name__)
    func()
    print("-" * 5)
    return func


def check_leaks(f: Callable[..., _Result]) -> Callable[..., _Result]:
    """A decorator that warns if more tensors are alive after a call than before it."""

    def count() -> int:
        gc.collect()
        return sum(issubclass(type(x), torch.Tensor) for x in gc.get_objects())

    @functools.wraps(f)
    def counting(*args: object, **kwargs: object) -> _Result:
        before, result = count(), f(*args, **kwargs)
        if (more := count() - before) > 0:
            warnings.warn(f"{f.__name__} left {more} tensors alive", RuntimeWarning, stacklevel=2)
        return result

    return counting
