"""Places the shared tiles and the kernel's own allocations in shared memory, by live interval."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

from torch.fx import Node

from wave_lang._codegen.gpu.hardware import byte_size
from wave_lang._codegen.gpu.kernel import MBARRIERS, GpuKernel, Place
from wave_lang._codegen.gpu.tma import maps_of
from wave_lang._codegen.mlir.arithmetic import memory_type
from wave_lang._codegen.passes.liveness import Request, allocate
from wave_lang._codegen.pipeline import Misfit
from wave_lang._ir import index
from wave_lang._ir.graph import op_of, walk, walk_nested


def place_shared(kernel: GpuKernel, minimise: bool) -> GpuKernel | Misfit:
    """Needs the shared tiles' final sizes. Gives their `places`, if shared memory suffices.

    Tiles of one loop share memory only if they must, since that takes barriers in every step.
    """
    limit = kernel.gpu.shared_bytes
    for within_loops in (False, True):
        placed = replace(kernel, places=_places(kernel, minimise, within_loops))
        if (total := sum(placed.blocks.values())) <= limit:
            return placed
    largest = max(placed.places, key=lambda name: placed.places[name].size)
    dims = (kernel.shared.get(largest) or kernel.memories[largest]).dims
    error = kernel.too_large("bytes of shared memory", total, limit, dims)
    asked = [name for name, buffer in kernel.memories.items() if buffer.shared]
    own = (
        p.size for name, p in placed.places.items() if {name, name.rpartition(".")[0]} & {*asked}
    )
    return Misfit(error, is_authors=sum(own) > limit)


def _places(kernel: GpuKernel, minimise: bool, within_loops: bool) -> dict[str, Place]:
    sizes = {name: (tile.bytes, tile.dtype) for name, tile in kernel.shared.items()}
    for b in kernel.allocations:
        sizes[b.name] = index.product(b.shape).offset * byte_size(b.dtype), b.dtype
    times = {node: time for time, node in enumerate(walk(kernel.body))}
    uses: dict[str, list[tuple[Node, tuple[Node, ...]]]] = defaultdict(list)
    for node, around in walk_nested(kernel.body):
        op = op_of(node)
        for name in sorted((op.reads | op.writes) & sizes.keys()) if not op.regions else ():
            uses[name].append((node, around))

    blocks: dict[str, dict[str, Request]] = defaultdict(dict)
    for name, accesses in uses.items():
        live = [times[node] for node, _ in accesses] + [0, len(times) - 1] * (name in kernel.rings)
        for _, around in accesses:
            for depth, loop in enumerate(around, start=1):
                is_private = name in kernel.shared and all(loop in other for _, other in accesses)
                if not is_private or (depth == len(around) and not within_loops):
                    live += times[loop], times[list(walk(op_of(loop).regions[0]))[-1]]
        size, dtype = sizes[name]
        # SPIR-V cannot view memory as another type.
        block = memory_type(dtype) if kernel.gpu.vendor == "vulkan" else "i8"
        blocks[block][name] = Request(size, min(live), max(live))

    places = {}
    for block, requests in blocks.items():
        always = {name: Request(request.size, 0, 0) for name, request in requests.items()}
        offsets, _ = allocate(requests if minimise else always, kernel.alignment)
        for name, r in requests.items():
            places[name] = Place(block, offsets[name], r.size, r.first, r.last)
    if count := sum(kernel.shared[name].copies for name in maps_of(kernel)):
        end = -(-max(place.end for place in places.values()) // 8) * 8
        places[MBARRIERS] = Place(
            "i8", end, 8 * count * (1 + bool(kernel.rings)), 0, len(times) - 1
        )
    return places
