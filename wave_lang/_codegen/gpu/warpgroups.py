"""Gives matmuls to `wgmma`, which a warpgroup of four waves runs, on 64 rows at a time.

Which waves form a warpgroup is fixed, so all matmuls must have their rows along one dimension.
"""

from __future__ import annotations

from dataclasses import replace

from torch.fx import Node

from wave_lang._codegen.gpu.hardware import WARPGROUP_ROWS
from wave_lang._codegen.gpu.kernel import GpuKernel
from wave_lang._codegen.gpu.ops import Multiply
from wave_lang._ir.graph import Rewriter, op_of, walk


def group_waves(kernel: GpuKernel) -> GpuKernel:
    """Needs `Multiply`s. Gives `wgmma` to those that suit it, and sets `warpgroup_rows`."""
    forms = {x.dtype: x for x in kernel.gpu.warpgroup_instructions}
    matmuls = [op for op in map(op_of, walk(kernel.body)) if isinstance(op, Multiply)]

    def suits(op: Multiply) -> bool:
        return op.instruction.kind == "mma.sync" and op.instruction.dtype in forms

    common = (
        dim
        for op in filter(suits, matmuls)
        for dim in op.axes[:2]
        if kernel.dimensions[dim].tile % WARPGROUP_ROWS == 0
        and all(dim in other.axes[:2] for other in matmuls)
    )
    if (rows := next(common, None)) is None:
        return kernel

    class Grouper(Rewriter):
        def visit(self, node: Node, operands: list[Node]) -> Node:
            op = op_of(node)
            if isinstance(op, Multiply):
                m, n, k = op.axes
                if n == rows:
                    op, operands[:2] = replace(op, axes=(n, m, k)), operands[1::-1]
                if suits(op):
                    op = replace(op, instruction=forms[op.instruction.dtype])
            return self.copy(node, op, operands)

    return replace(kernel, body=Grouper().run(kernel.body), warpgroup_rows=rows)
