"""How the elements of an access lie in memory, and so how many a thread can move at once."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from wave_lang._codegen.gpu import guards
from wave_lang._codegen.gpu.kernel import GpuKernel
from wave_lang._ir import index, ops
from wave_lang._ir.index import Expr
from wave_lang._ir.types import Dims


def address_of(kernel: GpuKernel, op: ops.Access) -> Expr:
    """In elements."""
    pairs = zip(op.index, kernel.strides[op.memory], strict=True)
    return sum((at * stride for at, stride in pairs), index.ZERO)


def contiguous_dim(kernel: GpuKernel, op: ops.Access) -> str | None:
    """The dimension along which neighbouring elements are most often neighbours in memory."""
    for at, stride in zip(op.index[::-1], kernel.strides[op.memory][::-1], strict=True):
        along = [dim for dim in ops.coordinates_in(at) if dim in op.dims]
        if stride == index.ONE and along:
            return min(along, key=lambda dim: at.slope(str(ops.coordinate(dim))) != index.ONE)
    return None


@dataclass(frozen=True)
class Run:
    """Registers that lie in one aligned vector of memory, and have the same guards."""

    dim: str | None
    picks: tuple[int, ...] = (0,)
    """Where in the vector each is."""

    @property
    def width(self) -> int:
        return self.picks[-1] + 1


def run_of(
    kernel: GpuKernel, op: ops.Access, most: int, dynamic: Sequence[Dims] = (), exact: bool = False
) -> Run:
    """The longest of at most `most` registers along the contiguous dimension.

    `dynamic` has the dimensions of each dynamic value. Unless `exact`, elements may repeat.
    """
    dim = contiguous_dim(kernel, op)
    if dim is None or any(dim in dims for dims in dynamic):
        return Run(None)
    name, address, conditions = (
        str(ops.coordinate(dim)),
        address_of(kernel, op),
        guards.split(op.when),
    )
    is_tensor = op.memory in kernel.buffers
    alignment = kernel.multiples.get(f"{op.memory}.address", 1) if is_tensor else 16
    widest = min(alignment, kernel.gpu.widest(op.dtype))
    count = min(most, widest if exact else 2 * widest)
    while count > 1:
        places = [{name: ops.coordinate(dim) * count + i} for i in range(count)]
        first = address.substitute(places[0])
        steps = [(address.substitute(place) - first).value for place in places]
        width = (steps[-1] or 0) + 1
        is_dense = steps == [i * width // count for i in range(count)]
        is_aligned = width.bit_count() == 1 and 0 < width <= widest and first % width == index.ZERO
        if is_dense and is_aligned and (width == count or (not exact and width < count)):
            varying = [guard for guard in conditions if name in guard.variables]
            if len({guards.needed(g.substitute(place) for g in varying) for place in places}) == 1:
                return Run(dim, tuple(i * width // count for i in range(count)))
        count //= 2
    return Run(None)
