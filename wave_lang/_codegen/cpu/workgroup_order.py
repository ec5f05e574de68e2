"""Puts reordered workgroups back in their plain order, so that their tiles can be coarsened."""

from __future__ import annotations

import math
from dataclasses import replace

import torch

from wave_lang._codegen.interpreter.evaluate import evaluate_index
from wave_lang._ir import index
from wave_lang._ir.kernel import Kernel, workgroup_id

_MOST_WORKGROUPS = 1 << 20


def restore_order(kernel: Kernel) -> Kernel:
    """Needs a static grid. Gives the plain order if enumeration shows it covers the same tiles."""
    shared = [dim for dim in kernel.dimensions.values() if dim.axis is not None]
    plain = [replace(d, start=workgroup_id(d.axis or 0) * d.tile * d.waves) for d in shared]
    counts = [count.value or 0 for count in kernel.grid]
    ids = [str(workgroup_id(axis)) for axis in range(len(counts))]
    exprs = [*kernel.expressions(), *(dim.extent for dim in kernel.dimensions.values())]
    if (
        plain == shared
        or not 0 < math.prod(counts) <= _MOST_WORKGROUPS
        or not index.variables_in(exprs).isdisjoint(ids)
        or not index.variables_in(dim.start for dim in shared).issubset(ids)
    ):
        return kernel
    values = dict(
        zip(ids, torch.unravel_index(torch.arange(math.prod(counts)), counts), strict=True)
    )
    zeros = torch.zeros(math.prod(counts), dtype=torch.long)

    def corners(starts: list[index.Expr]) -> list[list[int]]:
        columns = [zeros + evaluate_index(start, lambda v: values[v.name]) for start in starts]
        return sorted(torch.stack(columns, 1).tolist())

    if corners([dim.start for dim in shared]) != corners([dim.start for dim in plain]):
        return kernel
    return replace(kernel, dimensions={**kernel.dimensions, **{dim.name: dim for dim in plain}})
