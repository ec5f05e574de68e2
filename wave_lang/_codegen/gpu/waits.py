"""Counts the asynchronous copies that each wait can leave running."""

from __future__ import annotations

from dataclasses import replace

from torch import fx
from torch.fx import Node

from wave_lang._codegen.gpu.kernel import GpuKernel
from wave_lang._codegen.gpu.layout import layout_of
from wave_lang._codegen.gpu.ops import Copy, Drain, TmaCopy, TmaWait, Wait
from wave_lang._ir import index, ops
from wave_lang._ir.graph import Rewriter, op_of


def count_waits(kernel: GpuKernel) -> GpuKernel:
    """Needs the final order. Gives each wait the number of later copies that may still run.

    On AMD a masked copy is not counted, since a wave that skips it issues nothing.
    """
    counts: dict[Node, int] = {}

    def weight(node: Node, op: Copy) -> int:
        if kernel.gpu.vendor != "amd":
            return 1
        is_certain = op.when == index.ONE and None not in layout_of(node).bits
        return layout_of(node).count(kernel.sizes(op.dims)) // op.width * is_certain

    def region(graph: fx.Graph, issued: list[tuple[str, int]]) -> None:
        for node in graph.nodes:
            op = op_of(node)
            if isinstance(op, TmaCopy | TmaWait):
                continue  # each has an mbarrier of its own
            if isinstance(op, Copy):
                issued.append((op.tile, weight(node, op)))
            elif isinstance(op, Wait):
                own = next(i for i, (tile, _) in enumerate(issued) if tile == op.tile)
                later = sum(count for _, count in issued[own + 1 :])
                counts[node] = min(counts.get(node, 63), later)
                issued[own] = "", issued[own][1]
            elif isinstance(op, Drain):
                issued[:] = [("" if tile in op.tiles else tile, count) for tile, count in issued]
            elif isinstance(op, ops.Nested):
                # It may not run at all, so what it issues does not count afterwards.
                inner = list(issued)
                for _ in range(1 + max((t.copies for t in kernel.shared.values()), default=1)):
                    region(op.body, inner)

    region(kernel.body, [])

    class Counter(Rewriter):
        def visit(self, node: Node, operands: list[Node]) -> Node:
            op = op_of(node)
            op = replace(op, pending=counts.get(node, 0)) if isinstance(op, Wait) else op
            return self.copy(node, op, operands)

    return replace(kernel, body=Counter().run(kernel.body))
