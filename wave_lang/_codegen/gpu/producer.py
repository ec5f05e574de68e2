"""Gives TMA's copies to a producer: a thread of one more wave, which only starts them.

Each tile is then a ring of copies. The producer runs ahead until the ring is full, and the other
threads release each copy after their last use of it.
"""

from __future__ import annotations

from dataclasses import replace

from torch import fx
from torch.fx import Node

from wave_lang._codegen.gpu.hardware import WARPGROUP_THREADS
from wave_lang._codegen.gpu.kernel import GpuKernel
from wave_lang._codegen.gpu.ops import (
    Release,
    TmaCopy,
    TmaWait,
    WarpgroupMultiply,
)
from wave_lang._codegen.scheduling import Scheduling
from wave_lang._ir import index, ops
from wave_lang._ir.graph import (
    Rewriter,
    carried_of,
    lets_in,
    op_as,
    op_of,
    operands_of,
    type_of,
    walk,
    walk_nested,
    yielded_of,
)
from wave_lang._ir.kernel import workgroup_id

_MOST_COPIES, _SPARE_BYTES = 4, 2 << 10


def producers_work(kernel: GpuKernel) -> set[Node] | None:
    """The copies, the loops around them and the scalars that they need. None if they need more."""
    around = dict(walk_nested(kernel.body))
    parents = {x: node for node in around for own in op_of(node).regions for x in own.nodes}
    pending, lets = [x for x in around if isinstance(op_of(x), TmaCopy)], lets_in(kernel.body)
    found = set[Node]()
    while pending:
        if (node := pending.pop()) in found:
            continue
        found.add(node)
        op = op_of(node)
        if isinstance(op, ops.Iterate | ops.Conditional):
            variables = index.variables_in(op.expressions())
        elif isinstance(op, TmaCopy | ops.Let) or _is_own_scalar(kernel, node):
            variables, pending = op.variables, [*pending, *operands_of(node)]
        else:
            return None
        pending += [lets[name] for name in variables & lets.keys()]
        pending += [parents[node]] if node in parents else []
    return found


def _is_own_scalar(kernel: GpuKernel, node: Node) -> bool:
    """Whether a thread can compute it alone."""
    op, plain = op_of(node), ops.Index | ops.Constant | ops.Argument | ops.Cast | ops.Elementwise
    is_input = isinstance(op, ops.Read) and op.memory in kernel.buffers.keys() - kernel.changed
    return (is_input or isinstance(op, plain | ops.Select)) and not type_of(node).dims


def choose_producer(kernel: GpuKernel, scheduling: Scheduling) -> GpuKernel:
    """Needs the copies. Gives `rings`, if a loop has one and no schedule says where they go.

    Beside more than two warpgroups, a producer would leave them too few registers.
    """
    copies = {x: loops for x, loops in walk_nested(kernel.body) if isinstance(op_of(x), TmaCopy)}
    is_free = scheduling.kind == "PREFETCH" and not scheduling.manual and scheduling.edited is None
    suits = kernel.threads in (WARPGROUP_THREADS, 2 * WARPGROUP_THREADS) and any(copies.values())
    if kernel.gpu.has_producer and is_free and suits and not kernel.waits:
        names = (op.tile for op in map(op_of, copies) if isinstance(op, TmaCopy))
        return replace(kernel, rings=frozenset(names if producers_work(kernel) else ()))
    return kernel


def make_rings(kernel: GpuKernel, scheduling: Scheduling) -> GpuKernel:
    """Needs the final order. Gives each ring its copies and its release, and a persistent grid."""
    if not kernel.rings:
        return kernel
    waits = ((op_of(x), loops) for x, loops in walk_nested(kernel.body))
    looped = {op.tile for op, loops in waits if isinstance(op, TmaWait) and loops}
    each = sum(kernel.shared[name].bytes for name in looped)
    others = sum(tile.bytes for tile in kernel.shared.values()) - each
    # A warpgroup needs another beside it, which multiplies while it does not.
    room = kernel.gpu.shared_bytes * kernel.threads // (2 * WARPGROUP_THREADS)
    fitting = (room - _SPARE_BYTES - others) // each
    copies = max(scheduling.copies or min(fitting, _MOST_COPIES), 2)
    tiles = {name: replace(kernel.shared[name], copies=copies) for name in looped}
    return replace(
        kernel,
        body=_Releaser(kernel).run(kernel.body),
        shared={**kernel.shared, **tiles},
        is_persistent=_are_tiles_alike(kernel),
    )


def _are_tiles_alike(kernel: GpuKernel) -> bool:
    """Otherwise the hardware shares them out better, as each workgroup ends."""
    counts = (op.count for op in map(op_of, walk(kernel.body)) if isinstance(op, ops.Iterate))
    own = {*lets_in(kernel.body), *(str(workgroup_id(axis)) for axis in range(len(kernel.grid)))}
    return own.isdisjoint(index.variables_in(counts))


def _in_flight(kernel: GpuKernel, loop: Node) -> Node | None:
    """The loop's only `wgmma`, if nothing in it but its next step needs the result or the tiles."""
    if not isinstance(op := op_of(loop), ops.Iterate) or op.count.interval()[1] <= 1:
        return None
    matmuls = [x for x in walk(op.body) if isinstance(op_of(x), WarpgroupMultiply)]
    if len(matmuls) != 1 or (matmul := matmuls[0]) not in yielded_of(loop):
        return None
    slot, tiles = carried_of(loop)[yielded_of(loop).index(matmul)], op_of(matmul).reads
    own = {x.tile for x in map(op_of, op.body.nodes) if isinstance(x, TmaWait)}
    is_alone = list(slot.users) == [matmul] and yielded_of(loop).count(matmul) == 1
    is_chain = operands_of(matmul) == (slot,) and is_alone and len(matmul.users) == 1
    return matmul if is_chain and tiles <= own & kernel.rings else None


def _last_reader(graph: fx.Graph, tile: str) -> Node:
    readers: list[Node] = [x for x in graph.nodes if tile in op_of(x).reads]
    return readers[-1]


class _Releaser(Rewriter):
    def __init__(self, kernel: GpuKernel) -> None:
        super().__init__()
        nodes = list(walk(kernel.body))
        self.in_flight = {loop: x for loop in nodes if (x := _in_flight(kernel, loop))}
        self.releases: dict[Node, list[Release]] = {}
        """Those that follow each node."""
        for node in nodes:
            if isinstance(op := op_of(node), TmaWait):
                self._plan(node, op.tile)

    def _plan(self, wait: Node, tile: str) -> None:
        last, release = _last_reader(wait.graph, tile), Release(tile)
        for loop, matmul in self.in_flight.items():
            if matmul.graph is wait.graph and tile in op_of(matmul).reads:
                op = op_as(ops.Iterate, loop)
                release = Release(tile, 1, index.less(0, ops.step_number(op.axis)))
                self.releases.setdefault(loop, []).append(Release(tile, 0, index.less(0, op.count)))
        self.releases.setdefault(last, []).append(release)

    def visit(self, node: Node, operands: list[Node]) -> Node:
        op = op_of(node)
        if isinstance(op, WarpgroupMultiply) and node in self.in_flight.values():
            op = replace(op, is_awaited=False)
        new = self.copy(node, op, operands)
        for release in self.releases.get(node, ()):
            self.add(release)
        return new
