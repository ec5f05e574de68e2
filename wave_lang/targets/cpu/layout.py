"""Where an element lies in memory, and so how a vector of them can be fetched."""

from __future__ import annotations

from collections.abc import Sequence
from enum import Enum

from torch.fx import Node

from wave_lang.ir import index, ops
from wave_lang.ir.graph import op_of, operands_of, type_of
from wave_lang.ir.index import Expr
from wave_lang.ir.kernel import Kernel
from wave_lang.ir.types import Buffer, Panels


class Pattern(Enum):
    DIRECT = "consecutive addresses, or one for all lanes"
    TRANSPOSED = "consecutive along another dimension of the tile"
    SCATTERED = "an address for each lane"


def panel_address(
    shape: Sequence[Expr | int], at: Sequence[Expr], layout: Panels, lane: Expr | int = 0
) -> Expr:
    """The address `lane` elements past `at`, which must not be in the next panel."""
    address = at[layout.axis] // layout.width
    for axis, (size, position) in enumerate(zip(shape, at, strict=True)):
        if axis != layout.axis:
            address = address * size + position
    return address * layout.width + at[layout.axis] % layout.width + lane


def strided_address(buffer: Buffer, at: Sequence[Expr]) -> Expr:
    return sum((i * stride for i, stride in zip(at, buffer.strides, strict=True)), index.ZERO)


def stride_along(kernel: Kernel, access: Node, dim: str) -> Expr | None:
    """The distance between neighbours along `dim`, or None if it varies."""
    op = op_of(access)
    assert isinstance(op, ops.Access)
    buffer = kernel.memories[op.memory]
    if isinstance(buffer.layout, Panels) and buffer.dims[buffer.layout.axis] == dim:
        return index.ONE
    address = strided_address(buffer, op.index)
    for position, value in enumerate(operands_of(access)):
        if dim in type_of(value).dims and str(ops.operand(position)) in address.variables:
            return None
    return address.slope(str(ops.coordinate(dim)))


def consecutive_dim(kernel: Kernel, access: Node) -> str | None:
    """The tile's dimension that is consecutive in memory."""
    op = op_of(access)
    assert isinstance(op, ops.Access)
    wide = [d for d in op.dims if kernel.dimensions[d].extent != index.ONE]
    return next((d for d in wide if stride_along(kernel, access, d) == index.ONE), None)


def pattern(kernel: Kernel, access: Node, lane: str | None) -> Pattern:
    if lane is None or stride_along(kernel, access, lane) in (index.ZERO, index.ONE):
        return Pattern.DIRECT
    can_turn = consecutive_dim(kernel, access) and not isinstance(op_of(access), ops.Atomic)
    return Pattern.TRANSPOSED if can_turn else Pattern.SCATTERED
