"""Loop-invariant code motion. It is safe for a loop of no steps, since no operation traps."""

from __future__ import annotations

from dataclasses import replace

from torch.fx import Node

from wave_lang._ir import ops
from wave_lang._ir.graph import Rewriter, axes_of, domain_of, lets_in, op_of, walk_nested
from wave_lang._ir.kernel import AnyKernel


def hoist_invariants(kernel: AnyKernel) -> AnyKernel:
    """Needs nothing. Gives each pure operation in the outermost loop in which it varies."""
    loops_around = dict(walk_nested(kernel.body))
    let_depths = {name: len(loops_around[let]) for name, let in lets_in(kernel.body).items()}

    class Hoister(Rewriter):
        def visit(self, node: Node, operands: list[Node]) -> Node:
            op = op_of(node)
            if op.is_structural or op.writes or op.reads & kernel.changed:
                return self.copy(node, op, operands)
            moving = [
                level
                for level, around in enumerate(loops_around[node], start=1)
                for axis in axes_of([around])
                if axis in domain_of(node) or str(ops.step_number(axis)) in op.variables
            ]
            defined = [self.regions.index(operand.graph) for operand in operands]
            defined += (let_depths[name] for name in op.variables & let_depths.keys())
            depth, around = max([0, *moving, *defined]), loops_around[node]
            while depth < len(around) and isinstance(op_of(around[depth]), ops.Conditional):
                depth += 1  # leaving that alone would only do the work more often
            return self.add(op, *operands, depth=depth)

    return replace(kernel, body=Hoister().run(kernel.body))
