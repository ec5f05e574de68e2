"""Makes each workgroup's waves one tile, of a size that suits a GPU."""

from __future__ import annotations

import math
from dataclasses import replace

from wave_lang._codegen.gpu.kernel import GpuKernel
from wave_lang._codegen.gpu.layout import power_of_two_above
from wave_lang._codegen.limits import GPU_UNCUT, check_for_gpu
from wave_lang._codegen.passes.sizes import check_uncut
from wave_lang._codegen.passes.tiling_legality import free_grid_dims, resizable_dims, with_tiles
from wave_lang._codegen.passes.waves import merge_waves
from wave_lang._codegen.pipeline import Misfit
from wave_lang._ir.graph import result_dims, walk
from wave_lang._ir.kernel import Kernel
from wave_lang.errors import ConstraintError

_ELEMENTS = 4096
"""What a tile that the compiler supplies should hold at most."""


def join_waves(kernel: GpuKernel) -> GpuKernel | Misfit:
    """Needs the author's waves. Gives one tile for each workgroup, with those kept as a hint."""
    split = {dim.name: dim.waves for dim in kernel.dimensions.values() if dim.waves > 1}
    threads, gpu = math.prod(split.values()) * kernel.gpu.lanes, kernel.gpu
    if threads > gpu.threads:
        most = max(split, key=split.__getitem__)
        error = ConstraintError(
            f"{kernel.name} needs {threads:,} threads in a workgroup, "
            f"and the limit on {gpu.name} is {gpu.threads:,}",
            f"make the workgroup's tile of {most} smaller, or its waves' tiles larger",
            kernel.location,
        )
        return Misfit(error)
    merged = merge_waves(kernel)
    hinted = {}
    for name, waves in split.items():
        if f"{name}.wave" in merged.dimensions:
            hinted[f"{name}.wave"] = waves
        elif merged.dimensions[name].tile > kernel.dimensions[name].tile:
            hinted[name] = waves
    return replace(merged, hinted_waves=hinted)


def fit_tiles(kernel: GpuKernel, halvings: int) -> GpuKernel:
    """Needs merged waves. Gives supplied tiles that fit their extents and a thread's registers.

    The tuner's take their place. The longest tile whose size changes no result is then halved,
    `halvings` times.
    """
    resizable = free_grid_dims(kernel)
    free = [dim for dim in resizable if dim in kernel.supplied]
    tiles = {name: dim.tile for name, dim in kernel.dimensions.items()}
    for name in free:
        if extent := kernel.dimensions[name].extent.value:
            tiles[name] = min(tiles[name], power_of_two_above(extent))
    for dims in dict.fromkeys(map(result_dims, walk(kernel.body))):
        while math.prod(tiles[dim] for dim in dims) > _ELEMENTS:
            widest = max((d for d in dims if d in free), key=tiles.__getitem__, default=None)
            if widest is None or tiles[widest] == 1:
                break
            tiles[widest] //= 2
    tuned = {dim: n for dim, n in kernel.gpu.tiles if dim in resizable_dims(kernel)}
    tiles |= tuned
    for _ in range(halvings if resizable else 0):
        widest = max(resizable, key=tiles.__getitem__)
        tiles[widest] = -(-tiles[widest] // 2)
    return with_tiles(kernel, {name: tiles[name] for name in (*resizable, *tuned)})


def for_gpu(kernel: Kernel, **decided: object) -> GpuKernel:
    check_for_gpu(kernel.body)
    check_uncut(kernel, GPU_UNCUT)
    own = {name: getattr(kernel, name) for name in Kernel.__dataclass_fields__}
    return GpuKernel(**own, **decided)  # type: ignore[arg-type]
