"""Checks a vector of indices against the size of the axis that they index."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from wave_lang.frontend.symbols import sym
from wave_lang.frontend.tracer import Tile
from wave_lang.ir.dtypes import DataType, i1, i64
from wave_lang.language import tiles
from wave_lang.language.elementwise import cast, select
from wave_lang.language.loops import iterate
from wave_lang.language.memory import read, write
from wave_lang.library.factory import make_operator
from wave_lang.torch_ops.operator import KernelOperator


@functools.cache
def check_indices_operator(dtype: DataType, wraps: bool) -> KernelOperator:
    """Gives the indices with 0 for each bad one, and whether all were good.

    If it `wraps`, a negative index counts from the end.
    """

    def repaired(indices: Any, size: Any, where: Callable[..., Any]) -> tuple[Any, Any]:
        indices = where(indices < 0, indices + size, indices) if wraps else indices
        is_bad = (indices < 0) | (indices >= size)
        return where(is_bad, 0, indices), where(is_bad, 1, 0)

    def check_indices(indices: Any, size: Any, safe: Any, all_good: Any) -> None:
        @iterate(sym.N, init_args=[tiles.scalar(0, i64)])
        def faults(count: Tile) -> Tile:
            good, bad = repaired(cast(read(indices), i64), read(size), select)
            write(good, safe)
            return tiles.sum(cast(bad, i64), count, dim=sym.N)

        write(faults == 0, all_good)

    def reference(indices: Tensor, size: Tensor) -> tuple[Tensor, Tensor]:
        good, bad = repaired(indices.long(), size, torch.where)
        return good, bad.sum() == 0

    parameters = {
        "indices": ("N", dtype),
        "size": ("", i64),
        "safe": ("N", i64),
        "all_good": ("", i1),
    }
    return make_operator(check_indices, reference, parameters)
