"""Where an element lies in memory, and so how a vector of them can be fetched."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum

from torch.fx import Node

from wave_lang._ir import index, ops
from wave_lang._ir.graph import op_as, op_of, operands_of, type_of
from wave_lang._ir.index import Expr
from wave_lang._ir.kernel import Kernel
from wave_lang._ir.types import Buffer, Panels

_SHORTEST_RUN = 5  # that a few loads still fetch a vector from


class Pattern(Enum):
    DIRECT = "addresses so close that a load or two reach them"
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
    """Remainders become quotients, so that the digits of one number add up to it again."""
    if (key := tuple(at)) not in buffer.addresses:
        terms = (i * stride for i, stride in zip(at, buffer.strides, strict=True))
        buffer.addresses[key] = index.without_remainders(sum(terms, index.ZERO))
    return buffer.addresses[key]


@dataclass(frozen=True)
class Runs:
    """An address that grows by `slope`, and skips ahead where `length` divides `position`."""

    slope: int
    length: int
    position: Expr
    period: int
    """The longest of the lengths after which it skips."""


def runs_along(address: Expr, variable: str) -> Runs | None:
    jumps: list[tuple[Expr, int]] = []
    steady = address
    for monomial, factor in address.terms:
        term, atom = Expr([(monomial, factor)]), monomial[0]
        if isinstance(atom, index.Call) and len(monomial) == 1 and variable in term.variables:
            top, by = atom.args[0], atom.args[-1].value or 0
            if (
                atom.function != "floordiv"
                or top.slope(variable) != index.ONE
                or min(by, factor) < 1
            ):
                return None
            jumps.append((top, by))
            steady -= term
    slope = steady.slope(variable)
    if not jumps or slope is None or slope.value is None or slope.value < 0:
        return None
    position, length = min(jumps, key=lambda jump: jump[1])
    if any(by % length or (top - position) % length != index.ZERO for top, by in jumps):
        return None
    return Runs(slope.value, length, position, max(by for _, by in jumps))


def stride_along(kernel: Kernel, access: Node, dim: str) -> Expr | None:
    """The usual distance between neighbours along `dim`, or None if there is none."""
    op = op_as(ops.Access, access)
    buffer = kernel.memories[op.memory]
    if isinstance(buffer.layout, Panels) and buffer.dims[buffer.layout.axis] == dim:
        return index.ONE
    address = strided_address(buffer, op.index)
    for position, value in enumerate(operands_of(access)):
        if dim in type_of(value).dims and str(ops.operand(position)) in address.variables:
            return None
    runs = runs_along(address, str(ops.coordinate(dim)))
    if runs is not None and (runs.length >= _SHORTEST_RUN or not runs.slope):
        return index.wrap(runs.slope)
    return address.slope(str(ops.coordinate(dim)))


def consecutive_dim(kernel: Kernel, access: Node) -> str | None:
    """The tile's dimension that is consecutive in memory."""
    op = op_as(ops.Access, access)
    wide = [d for d in op.dims if kernel.dimensions[d].extent != index.ONE]
    return next((d for d in wide if stride_along(kernel, access, d) == index.ONE), None)


def pattern(kernel: Kernel, access: Node, lane: str | None) -> Pattern:
    stride = index.ZERO if lane is None else stride_along(kernel, access, lane)
    widest = 2 if isinstance(op_of(access), ops.Read) else 1
    if stride is not None and stride.value in range(widest + 1):
        return Pattern.DIRECT
    can_transpose = consecutive_dim(kernel, access) and not isinstance(op_of(access), ops.Atomic)
    return Pattern.TRANSPOSED if can_transpose else Pattern.SCATTERED
