"""The layouts in which an instruction takes its operands.

A sum has no order, so the bits of k may have any weights, as long as both operands agree.
"""

from __future__ import annotations

from collections.abc import Collection

from torch.fx import Node

from wave_lang._codegen.gpu.distribution import fragment_layout, usual_layout
from wave_lang._codegen.gpu.kernel import GpuKernel
from wave_lang._codegen.gpu.layout import Layout, lowest_bit, weights
from wave_lang._codegen.gpu.ops import Multiply
from wave_lang._ir.graph import op_of, operands_of, type_of


def operand_layouts(kernel: GpuKernel, node: Node, anchored: Collection[Node]) -> list[Layout]:
    """Of a and b, and then of their scales, if any."""
    op, operands = op_of(node), operands_of(node)
    assert isinstance(op, Multiply)
    instruction, depth = op.instruction, op.axis("k")
    if instruction.kind == "wgmma":  # whose b is in memory, where k has its own order
        pairs = zip((instruction.a, instruction.b), operands, strict=False)
        return [
            fragment_layout(kernel, op, x, (1, 2, 4, 8)).onto(type_of(y).dims) for x, y in pairs
        ]
    positions = [i for i, digit in enumerate(instruction.a.lanes) if digit and digit[0] == "k"]
    available = weights(1, lowest_bit(kernel.dimensions[depth].tile))
    first = len(weights(1, instruction.size("k"))) - len(positions)
    if instruction.kind == "mma.sync":
        first = len(weights(1, 32 // instruction.dtype.bitwidth()))  # the lanes have whole words
    elif instruction.kind != "scaled_mfma":
        widest = len(weights(1, kernel.gpu.widest(instruction.dtype)))
        first = max(first, min(widest, len(available) - len(positions)))
    in_lanes = available[first : first + len(positions)]
    for operand in (x for x in operands[:2] if x in anchored):
        bits = [usual_layout(kernel, type_of(operand).dims).bits[i] for i in positions]
        if all(bit and bit[0] == depth for bit in bits):
            in_lanes = [bit[1] for bit in bits if bit]
    digits = [instruction.a.lanes[i] for i in positions]
    taken = {digit[1]: weight for digit, weight in zip(digits, in_lanes, strict=True) if digit}
    rest = iter(weight for weight in available if weight not in in_lanes)
    depths = [taken.get(n) or next(rest) for n in range(len(weights(1, instruction.size("k"))))]
    layouts = [fragment_layout(kernel, op, x, depths) for x in (instruction.a, instruction.b)]
    for layout in layouts[: len(operands) - 3]:
        scales = depth.removesuffix("bytes") + "scales"  # a lane's 16 bytes have one
        bits = [(scales, bit[1] // 16) if bit and bit[0] == depth else bit for bit in layout.bits]
        layouts.append(Layout(tuple(bits)))
    ab_operands = (*operands[:2], *operands[3:])
    return [layout.onto(type_of(x).dims) for layout, x in zip(layouts, ab_operands, strict=True)]
