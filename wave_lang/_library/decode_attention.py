"""Attention for one query in each head, whose time goes into reading the keys and values.

Besides the dimensions of `attention.py`, G has the heads that share the keys of one of H, and U the
splits of the keys, which threads take apart. A second kernel merges those.
"""

import functools

import sympy
import torch
from torch import Tensor

from wave_lang._ir.dtypes import DataType, f32, to_torch
from wave_lang._language.annotations import Memory
from wave_lang._language.constraints import TilingConstraint, WorkgroupConstraint
from wave_lang._language.ops import tiles
from wave_lang._language.ops.elementwise import exp, select
from wave_lang._language.ops.memory import read, write
from wave_lang._language.symbols import get_workgroup_symbol, index_symbol, sym
from wave_lang._library import flash
from wave_lang._library.attention import Attention
from wave_lang._library.factory import fitted, make_operator
from wave_lang._torch.operator import KernelOperator

SPLITS = 4
_ROWS = "BHG"
_STEP = fitted(64)
_PARTS = {"maxima": (_ROWS + "U", f32), "sums": (_ROWS + "U", f32), "totals": (_ROWS + "UV", f32)}


@functools.cache
def splits_operator(form: Attention) -> KernelOperator:
    """For each split, the state of an online softmax. The last also takes the later segments."""

    def attention_splits(maxima: Memory, sums: Memory, totals: Memory, **given: Memory) -> None:
        start = flash.Softmax.begin(list(map(index_symbol, "BHUG")), sym.V, flash.LOG2E, True)
        last = form.attended(start, given, "GD")
        for tile, memory in ((last.row_max, maxima), (last.row_sum, sums), (last.acc, totals)):
            write(tile, memory)

    def reference(**given: Tensor) -> tuple[Tensor, ...]:
        scores, values = form.scores_and_values(given, "BH", "G")
        largest = scores.amax(-1, keepdim=True).clamp(min=flash.LOWEST)
        weights, is_first = (scores - largest).exp(), torch.arange(SPLITS) == 0
        return (
            torch.where(is_first, largest, flash.LOWEST),
            torch.where(is_first, weights.sum(-1, keepdim=True), 0.0),
            torch.where(is_first[:, None], (weights @ values)[..., None, :], 0.0),
        )

    split, (first, *later) = get_workgroup_symbol(0), (index_symbol(x.dim) for x in form.segments)
    count = sympy.ceiling(first / _STEP)
    share = sympy.ceiling(count / SPLITS)
    own = sympy.Max(sympy.Min(share, count - split * share), 0)
    constraints = [
        *(WorkgroupConstraint(index_symbol(dim), 1, axis) for axis, dim in enumerate("UHB")),
        TilingConstraint(first, _STEP, iters=own, start=split * share * _STEP),
        *(
            TilingConstraint(x, _STEP, iters=sympy.ceiling(x / _STEP) * (split // (SPLITS - 1)))
            for x in later
        ),
    ]
    parameters, subs = form.inputs.parameters() | _PARTS, {**dict(form.inputs.sizes), "U": SPLITS}
    return make_operator(attention_splits, reference, parameters, constraints, subs=subs)


@functools.cache
def merging_operator(dtype: DataType, is_safe: bool) -> KernelOperator:
    def attention_merge(maxima: Memory, sums: Memory, totals: Memory, out: Memory) -> None:
        weights = exp(read(maxima) - tiles.max(read(maxima), dim=sym.U))
        total = tiles.sum(weights * read(sums), dim=sym.U)
        inverse = select(total == 0.0, 0.0, 1.0 / total) if is_safe else 1.0 / total
        write(tiles.sum(read(totals) * weights, dim=sym.U) * inverse, out)

    def reference(maxima: Tensor, sums: Tensor, totals: Tensor) -> Tensor:
        weights = (maxima - maxima.amax(-1, keepdim=True)).exp()
        total = (weights * sums).sum(-1, keepdim=True)
        inverse = torch.where(total == 0, 0.0, 1 / total) if is_safe else 1 / total
        return ((totals * weights[..., None]).sum(-2) * inverse).to(to_torch(dtype))

    return make_operator(attention_merge, reference, {**_PARTS, "out": (_ROWS + "V", dtype)})
