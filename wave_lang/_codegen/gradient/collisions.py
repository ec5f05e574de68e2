"""Which elements of a kernel's accesses may have the same address."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterable, Sequence

from torch.fx import Node

from wave_lang._codegen.passes.dependence import fixed_by_address
from wave_lang._ir import index, ops
from wave_lang._ir.graph import op_as, op_of, operands_of, type_of, walk
from wave_lang._ir.kernel import Kernel
from wave_lang._ir.types import Dims


def accesses_of(kernel: Kernel, memory: str) -> list[Node]:
    return [x for x in walk(kernel.body) if getattr(op_of(x), "memory", None) == memory]


def addressed_dims(op: ops.Access, dynamic: Iterable[Node]) -> set[str]:
    """Those along which it matters where an element is: any other only repeats the access."""
    named = {dim for expr in op.expressions() for dim in ops.coordinates_in(expr)}
    named.update(dim for dim, limit in op.bounds if any(x[0] in "@#" for x in limit.variables))
    return named.union(*(type_of(x).dims for x in dynamic))


def colliding_dims(op: ops.Access, dynamic: Sequence[Node], units: Collection[str]) -> set[str]:
    """Along which two elements of one tile may differ, and yet have one address."""
    determined: dict[str, Dims] = {name: () for name in op.variables if name[0] not in "@#"}
    determined |= {str(ops.coordinate(dim)): () for dim in units}
    for position, value in enumerate(dynamic):
        wide = tuple(dim for dim in type_of(value).dims if dim not in units)
        determined[str(ops.operand(position))] = wide
    fixed = fixed_by_address(op, op, determined)
    return set() if fixed is None else set(op.dims) - fixed - set(units)


def collides_within_tile(kernel: Kernel, access: Node) -> bool:
    op = op_as(ops.Access, access)
    dynamic = operands_of(access)[: -1 if op.writes else None]
    units = [dim for dim in op.dims if kernel.dimensions[dim].tile == 1]
    return bool(colliding_dims(op, dynamic, units))


def may_meet(kernel: Kernel, first: Node, second: Node) -> bool:
    return _fixed(kernel, first, second) is not None


def _fixed(kernel: Kernel, first: Node, second: Node) -> frozenset[str] | None:
    sizes = dict.fromkeys(kernel.dynamic, ())
    return fixed_by_address(op_as(ops.Access, first), op_as(ops.Access, second), sizes)


def _own_dims(kernel: Kernel, accesses: Sequence[Node]) -> frozenset[str]:
    """Those whose coordinate follows from the address, whichever workgroup or step has it."""
    pairs = itertools.combinations_with_replacement(accesses, 2)
    found = (fixed for pair in pairs if (fixed := _fixed(kernel, *pair)) is not None)
    return frozenset(kernel.dimensions).intersection(*found)


def colliding_axes(kernel: Kernel, accesses: Sequence[Node]) -> list[int]:
    """The axes of the grid along which two workgroups may reach one address."""
    looped = {op.axis for op in map(op_of, walk(kernel.body)) if isinstance(op, ops.Iterate)}
    own = (kernel.dimensions[dim] for dim in _own_dims(kernel, accesses) - looped)
    apart = {dim.axis for dim in own if kernel.tiles_exactly(dim)}
    return [axis for axis, n in enumerate(kernel.grid) if axis not in apart and n != index.ONE]


def collides_between_steps(kernel: Kernel, access: Node, loops: Sequence[Node]) -> bool:
    own = _own_dims(kernel, [access])
    repeating = (op for op in (op_as(ops.Iterate, x) for x in loops) if op.count.interval()[1] > 1)
    return any(op.axis not in own for op in repeating)
