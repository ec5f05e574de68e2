"""Staggers a loop: half of the waves run one barrier behind the others.

Each barrier in it is then a pair, which orders accesses as one does elsewhere. The matmuls stand
between the two of a pair, so one half multiplies while the other moves data.
"""

from __future__ import annotations

from dataclasses import replace

from torch.fx import Node

from wave_lang._codegen.gpu.kernel import GpuKernel
from wave_lang._codegen.gpu.ops import Barrier, HalfBarrier, Multiply, Turn
from wave_lang._codegen.scheduling import Hint, Scheduling
from wave_lang._ir import ops
from wave_lang._ir.graph import Rewriter, notes_of, op_as, op_of, operands_of, walk


def _staggered(kernel: GpuKernel, scheduling: Scheduling) -> list[Node]:
    """The outermost of those that are asked for. Only CDNA has two waves take turns on a unit."""
    if (kernel.gpu.vendor, kernel.gpu.lanes) != ("amd", 64) or not kernel.waves:
        return []
    tags = {x.loop.tag for x in scheduling.manual if x.is_staggered}
    loops = [x for x in walk(kernel.body) if isinstance(op_of(x), ops.Iterate)]
    loops = [x for x in loops if notes_of(x).get("tag") in tags]
    inner = {x for loop in loops for x in walk(op_of(loop).regions[0])}
    return [x for x in loops if x not in inner]


def place_turns(kernel: GpuKernel, scheduling: Scheduling) -> GpuKernel:
    """Needs the final order. Gives matmuls that each stand in a `Turn`, and staggered loops.

    If the last is only carried on, the second half of its depth goes to the end of the step. So a
    tile is fetched before one turn and stored after it, and needs no second copy.
    """
    loops = _staggered(kernel, scheduling)
    matmuls = [
        [x for x in op_of(loop).regions[0].nodes if isinstance(op_of(x), Multiply)]
        for loop in loops
    ]
    turns = {x for own in matmuls for x in own}
    halved = {x for own in matmuls for x in own[-1:] if _can_be_halved(kernel, x)}

    class Placer(Rewriter):
        def turn(self, op: ops.Op, operands: list[Node]) -> Node:
            self.add(Turn())
            self.add(Hint(1))
            new = self.add(op, *operands)
            self.add(Hint(0))
            self.add(Turn(is_end=True))
            return new

        def visit(self, node: Node, operands: list[Node]) -> Node:
            op = op_of(node)
            if node in loops:
                self.add(Barrier())
                self.add(HalfBarrier(is_late=True))
                new = self.copy(node, op, operands)
                self.add(HalfBarrier(is_late=False))
                return new
            if isinstance(op, Multiply) and node in turns:
                return self.turn(replace(op, half=0) if node in halved else op, operands)
            for matmul in halved.intersection(node.all_input_nodes):
                self.follow(matmul)
                a, b, _, *scales = (self.new[x] for x in operands_of(matmul))
                first = self.new[matmul]
                rest = self.turn(replace(op_as(Multiply, matmul), half=1), [a, b, first, *scales])
                operands = [rest if x is first else x for x in operands]
                self.follow(node)
            return self.copy(node, op, operands)

    return replace(kernel, body=Placer().run(kernel.body)) if loops else kernel


def _can_be_halved(kernel: GpuKernel, node: Node) -> bool:
    op = op_as(Multiply, node)
    is_deep = kernel.dimensions[op.axis("k")].tile >= 2 * op.instruction.size("k")
    return is_deep and [type(op_of(x)) for x in node.users] == [ops.Yield]


def pair_barriers(kernel: GpuKernel) -> GpuKernel:
    """Needs barriers. Doubles those that a staggered loop has besides its turns."""

    class Doubler(Rewriter):
        is_staggered = False

        def visit(self, node: Node, operands: list[Node]) -> Node:
            if isinstance(op := op_of(node), HalfBarrier):
                self.is_staggered = op.is_late
            elif isinstance(op, Barrier) and self.is_staggered:
                self.add(op)
            return self.copy(node, op, operands)

    is_needed = any(isinstance(op_of(x), HalfBarrier) for x in walk(kernel.body))
    return replace(kernel, body=Doubler().run(kernel.body)) if is_needed else kernel
