"""A CPU has no waves: they become one larger tile, or workgroups of their own."""

from __future__ import annotations

from dataclasses import replace

from wave_lang.errors import UnsupportedError
from wave_lang.ir import index, ops
from wave_lang.ir.graph import axes_of, location_of, op_of, walk
from wave_lang.ir.kernel import Kernel, workgroup_id


def merge_waves(kernel: Kernel) -> Kernel:
    nodes = list(walk(kernel.body))
    dimensions, grid = dict(kernel.dimensions), list(kernel.grid)
    for name, dim in kernel.dimensions.items():
        if dim.waves == 1:
            continue
        folds = [node for node in nodes if op_of(node).folded_dim == name]
        joint = [n for n in folds if isinstance(op := op_of(n), ops.Reduce) and op.block]
        if len(joint) == len(folds) and name not in axes_of(nodes) and dim.wave_stride == dim.tile:
            tile = dim.tile * dim.waves
            dim = replace(dim, tile=tile, span=index.wrap(tile))
        elif not joint:
            dim = replace(dim, start=dim.start + workgroup_id(len(grid)) * dim.wave_stride)
            grid.append(index.wrap(dim.waves))
        else:
            raise UnsupportedError(
                f"the cpu target cannot join the waves of {name} here, "
                "because they also loop over it or fold it separately",
                f"remove the WaveConstraint of {name}, or give every reduction block=True",
                location_of(joint[0]),
            )
        dimensions[name] = replace(dim, waves=1, wave_stride=0)
    return replace(kernel, dimensions=dimensions, grid=tuple(grid))
