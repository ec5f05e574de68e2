"""Flash attention, with the meaning of `scaled_dot_product_attention`.

A layout is a string with a letter for each axis: B for the batch, H for heads, Q for queries, K
for keys, D for the depth of queries and keys, and V for the depth of values.
"""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch import Tensor

from wave_lang.frontend.constraints import TilingConstraint, WorkgroupConstraint
from wave_lang.frontend.symbols import get_workgroup_symbol, index_symbol, sym
from wave_lang.frontend.tracer import Tile
from wave_lang.ir.dtypes import DataType, f32, i1, i32
from wave_lang.language import tiles
from wave_lang.language.elementwise import cast
from wave_lang.language.memory import read, write
from wave_lang.library import flash
from wave_lang.library.factory import fitted, make_operator
from wave_lang.torch_ops.operator import KernelOperator

_TILE = fitted(64)


@dataclass(frozen=True)
class Attention:
    dtype: DataType
    query: str
    key: str
    value: str
    out: str
    scale: float
    is_causal: bool = False
    mask: tuple[str, DataType] | None = None
    """An `i1` mask says which keys are seen. Any other is added to the scores."""

    @property
    def batch(self) -> str:
        return "".join(dim for dim in "BH" if dim in self.query)

    def attention(self, query: Any, key: Any, value: Any, out: Any, mask: Any = None) -> None:
        queries = cast(read(query), f32) * self.scale
        softmax = flash.Softmax.begin([*map(index_symbol, self.batch), sym.Q], sym.V, flash.LOG2E)

        def scores() -> Tile:
            tile = softmax.products(sym.K, cast(read(key), f32), queries)
            if self.is_causal:
                is_past = tiles.self_index(sym.K, i32) <= tiles.self_index(sym.Q, i32)
                tile = flash.hidden_unless(is_past, tile)
            if self.mask and self.mask[1] == i1:
                return flash.hidden_unless(read(mask), tile)
            return tile + cast(read(mask), f32) if self.mask else tile

        write(softmax.over(sym.K, scores, lambda: cast(read(value), f32)).result(), out)

    def reference(
        self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None
    ) -> Tensor:
        def arranged(x: Tensor, have: str, want: str) -> Tensor:
            x = x.permute([have.index(dim) for dim in want if dim in have])
            for position in (i for i, dim in enumerate(want) if dim not in have):
                x = x.unsqueeze(position)
            return x

        batch = self.batch
        queries = arranged(query.float(), self.query, batch + "QD") * self.scale
        scores = queries @ arranged(key.float(), self.key, batch + "DK")
        if self.is_causal:
            rows, columns = (torch.arange(size) for size in scores.shape[-2:])
            scores = scores.masked_fill(columns > rows.unsqueeze(1), -math.inf)
        if mask is not None and self.mask:
            mask = arranged(mask, self.mask[0], batch + "QK")
            scores = torch.where(mask, scores, -math.inf) if self.mask[1] == i1 else scores + mask
        weights = scores.softmax(-1).masked_fill(scores.amax(-1, keepdim=True) == -math.inf, 0.0)
        result = weights @ arranged(value.float(), self.value, batch + "KV")
        return arranged(result, batch + "QV", self.out).to(query.dtype)


@functools.cache
def attention_operator(form: Attention) -> KernelOperator:
    steps = None
    if form.is_causal:
        steps = sympy.Min(get_workgroup_symbol(0) + 1, sympy.ceiling(sym.K / _TILE))
    constraints = [
        WorkgroupConstraint(sym.Q, _TILE, 0),
        WorkgroupConstraint(sym.V, _TILE, 1),
        *(WorkgroupConstraint(index_symbol(d), 1, 2 + i) for i, d in enumerate(form.batch[::-1])),
        TilingConstraint(sym.K, _TILE, iters=steps),
    ]
    parameters = {
        "query": (form.query, form.dtype),
        "key": (form.key, form.dtype),
        "value": (form.value, form.dtype),
        "mask": form.mask,
        "out": (form.out, form.dtype),
    }
    return make_operator(form.attention, form.reference, parameters, constraints)
