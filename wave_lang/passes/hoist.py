"""Moves what is the same in every step out of its loop."""

from __future__ import annotations

from dataclasses import replace

from torch.fx import Node

from wave_lang.ir.graph import Rewriter, axes_of, domain_of, op_of, walk_nested
from wave_lang.ir.kernel import Kernel


def hoist_invariants(kernel: Kernel) -> Kernel:
    """Safe even for a loop of no steps, since no operation traps and reads are masked."""
    loops_around = dict(walk_nested(kernel.body))

    class Hoister(Rewriter):
        def visit(self, node: Node, operands: list[Node]) -> Node:
            op = op_of(node)
            if op.is_structural or op.writes or op.reads & kernel.written:
                return self.copy(node, op, operands)
            axes = axes_of(loops_around[node])
            moving = [level + 1 for level, axis in enumerate(axes) if axis in domain_of(node)]
            defined = [self.regions.index(operand.graph) for operand in operands]
            return self.add(op, *operands, depth=max([0, *moving, *defined]))

    return replace(kernel, body=Hoister().run(kernel.body))
