"""Lowers a gemv, or a matmul with only a few rows, to reductions along its depth.

Its large operand is then read once and in order, where packing it would cost more than multiplying.
"""

from __future__ import annotations

from dataclasses import replace

from torch.fx import Node

from wave_lang._codegen.cpu.layout import consecutive_dim
from wave_lang._codegen.cpu.pack import read_behind
from wave_lang._codegen.passes.tiling_legality import free_loop_dims
from wave_lang._ir import dtypes, functions, index, ops
from wave_lang._ir.graph import Rewriter, op_as, op_of, operands_of, type_of, walk
from wave_lang._ir.kernel import Kernel

FEW_ROWS = 4
_LEAST_DEPTH = 256  # for each row, to pay for adding up a vector's lanes


def sum_thin_products(kernel: Kernel) -> Kernel:
    """Needs simplified operands. Gives sums for all matmuls or none, as their blocks differ."""
    matmuls = [node for node in walk(kernel.body) if isinstance(op_of(node), ops.Mma)]
    if not matmuls or not all(_is_gemv(kernel, node) for node in matmuls):
        return kernel

    class Summer(Rewriter):
        def visit(self, node: Node, operands: list[Node]) -> Node:
            if not isinstance(op := op_of(node), ops.Mma):
                return self.copy(node, op, operands)
            lhs, rhs, acc = operands
            dtype = type_of(acc).dtype
            wide = [
                x if type_of(x).dtype == dtype else self.add(ops.Cast(dtype), x) for x in (lhs, rhs)
            ]
            terms = self.add(ops.Elementwise(functions.MUL), *wide)
            total = self.add(ops.Reduce(op.dim, op.limit, functions.SUM), terms)
            return self.add(ops.Elementwise(functions.ADD), acc, total)

    return replace(kernel, body=Summer().run(kernel.body))


def _is_gemv(kernel: Kernel, mma: Node) -> bool:
    op, dtype = op_as(ops.Mma, mma), type_of(mma).dtype
    dim = kernel.dimensions[op.dim]
    depth = dim.extent.value if op.dim in free_loop_dims(kernel) else dim.tile
    if dtype != dtypes.widened(dtype):
        return False
    uses = []
    for operand in operands_of(mma)[:2]:
        read = read_behind(operand)
        if read is None or consecutive_dim(kernel, read) != op.dim:
            return False
        if any(kernel.memories[name].constant for name in op_of(read).reads):
            return False  # it is prepacked
        lacking = (d for d in op.dims if d not in type_of(operand).dims)
        uses.append(index.product(kernel.dimensions[d].extent for d in lacking).value)
    most = FEW_ROWS if depth is None else min(FEW_ROWS, depth // _LEAST_DEPTH)
    return any(count and count <= most for count in uses)
