"""Places the fences that `wgmma` and TMA need, which reach shared memory by a path of their own.

A barrier does not order that path against a thread's loads and stores. So a thread that has been
where they go has a fence before its next barrier.
"""

from __future__ import annotations

from dataclasses import replace

from torch.fx import Node

from wave_lang._codegen.gpu.kernel import GpuKernel
from wave_lang._codegen.gpu.ops import (
    Barrier,
    Copy,
    Fence,
    Release,
    TmaCopy,
    TmaWait,
    WarpgroupMultiply,
)
from wave_lang._ir import ops
from wave_lang._ir.graph import Rewriter, op_of, walk


def place_fences(kernel: GpuKernel) -> GpuKernel:
    """Needs `places` and barriers. Gives a graph with its proxy fences."""
    everything, places = list(map(op_of, walk(kernel.body))), kernel.places
    read = {name for op in everything if isinstance(op, WarpgroupMultiply) for name in op.reads}
    written = {op.tile for op in everything if isinstance(op, TmaCopy)}

    def meet(own: frozenset[str], theirs: set[str]) -> bool:
        return any(places[a].overlaps(places[b]) for a in own & places.keys() for b in theirs)

    class Inserter(Rewriter):
        is_due = False

        def visit(self, node: Node, operands: list[Node]) -> Node:
            op = op_of(node)
            if isinstance(op, Barrier | Release | ops.Nested | ops.Yield):
                if self.is_due:
                    self.notes, self.is_due = {}, False
                    self.add(Fence())
                    self.follow(node)
            elif not isinstance(op, WarpgroupMultiply | Copy | TmaWait):  # a copy lands by its wait
                self.is_due |= meet(op.writes, read | written) or meet(op.reads, written)
            return self.copy(node, op, operands)

    return replace(kernel, body=Inserter().run(kernel.body))
