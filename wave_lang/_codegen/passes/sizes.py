"""Refuses a tiled kernel whose tiles or allocations are past the limits."""

from __future__ import annotations

import math

from wave_lang._codegen.limits import ELEMENTS, UNCUT, check_parameters
from wave_lang._codegen.passes.dependence import dependent_dims
from wave_lang._ir import index, ops
from wave_lang._ir.graph import location_of, op_of, walk
from wave_lang._ir.kernel import Kernel
from wave_lang.errors import ConstraintError


def check_sizes(kernel: Kernel) -> None:
    check_parameters(kernel.name, kernel.parameters, kernel.location)
    check_uncut(kernel, UNCUT)
    for buffer in kernel.allocations:
        if (size := index.product(buffer.shape).offset) > ELEMENTS:
            raise ConstraintError(
                f"the allocation has {size:,} elements, and the limit is {ELEMENTS:,}",
                "make its distributed_shape smaller",
                buffer.location,
            )


def check_uncut(kernel: Kernel, most: int) -> None:
    """The usual cure for a large tile, a smaller one, would make this kernel wrong."""
    for node in walk(kernel.body):
        if not isinstance(op := op_of(node), ops.Store):
            continue
        whole = {d: dim.tile for d in op.dims if (dim := kernel.dimensions[d]).axis is None}
        if math.prod(whole.values()) <= most:
            continue
        uncut = dependent_dims(kernel.body, whole)
        if (size := math.prod(whole[dim] for dim in uncut)) > most:
            raise ConstraintError(
                f"{uncut[min(uncut)]} is written at one place along {' and '.join(sorted(uncut))} "
                f"and read or written at another, so one tile must hold {size:,} elements, "
                f"and the limit is {most:,}",
                "write the result to another tensor",
                location_of(node),
            )
