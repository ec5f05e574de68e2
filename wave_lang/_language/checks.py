"""Mistakes that show only when a graph and its tiling are seen together."""

from torch import fx

from wave_lang._codegen.passes.building import KernelRewriter
from wave_lang._codegen.passes.sizes import check_sizes
from wave_lang._ir import index, ops
from wave_lang._ir.graph import (
    carried_of,
    domain_of,
    location_of,
    op_of,
    operands_of,
    walk,
    yielded_of,
)
from wave_lang._ir.index import Expr
from wave_lang._ir.kernel import Kernel, workgroup_id
from wave_lang._ir.types import is_hidden
from wave_lang._language.tiling import Tiling
from wave_lang._language.tracer import Trace
from wave_lang.errors import ConstraintError, KernelError


def check(kernel: Kernel, trace: Trace, tiling: Tiling) -> None:
    if not kernel.written:
        raise KernelError(
            f"{kernel.name} writes nothing",
            "store its result with tkw.write(value, memory)",
            kernel.location,
        )
    for buffer in kernel.buffers.values():
        for dim, size in zip(buffer.dims, buffer.declared, strict=True):
            if size.interval()[1] < 0:
                raise ConstraintError(
                    f"dimension {dim} of {buffer.name} has the size {size}",
                    "give it a size of 0 or more",
                    buffer.location,
                )
    for buffer in kernel.allocations:
        for dim, size in zip(buffer.dims, buffer.shape, strict=True):
            if (size.value or 0) < 1:
                raise ConstraintError(
                    f"the allocation has the size {size} for {dim}",
                    "give it a size of at least 1 that is known when compiling",
                    buffer.location,
                )
    check_sizes(kernel)
    _check_lane_widths(kernel, trace, tiling)
    _check_partial_results(kernel)
    _Reshapes(kernel, trace).rewritten()


class _Reshapes(KernelRewriter[Kernel]):
    """Refuses a slice or a reshape of a tile that needs elements of another program or step."""

    def __init__(self, kernel: Kernel, trace: Trace) -> None:
        super().__init__(kernel)
        self.trace = trace

    def rewritten(self) -> Kernel:
        has_any = any(getattr(op_of(x), "must_hit", False) for x in walk(self.kernel.body))
        return super().rewritten() if has_any else self.kernel

    def visit(self, node: fx.Node, operands: list[fx.Node]) -> fx.Node:
        op = op_of(node)
        for dim, at in op.at if isinstance(op, ops.Take) and op.must_hit else ():
            if self.trace.tiling.is_cut(dim) and not self._hits(dim, at):
                raise ConstraintError(
                    f"this needs elements along {dim} that are not in the same tile of it",
                    f"leave {dim} without a constraint, so that one tile holds it; or name the "
                    f"new dimension after it, as {dim} / 2 is; or do this straight after the read",
                    location_of(node),
                )
        return self.copy(node, op, operands)

    def _hits(self, dim: str, at: Expr) -> bool:
        extent = self.trace.extent(dim)
        named = {d: ops.coordinate(d) for d in ops.coordinates_in(at)}
        position = at.substitute({str(x): x + self.origin(d) for d, x in named.items()})
        known = {str(x): (0, self.tile(d) - 1) for d, x in named.items()}
        low, high = (position - self.origin(dim)).interval(known)
        return extent.interval()[1] <= self.tile(dim) or 0 <= low <= high < self.tile(dim)


def _check_lane_widths(kernel: Kernel, trace: Trace, tiling: Tiling) -> None:
    """Outside mma kernels, `elements_per_thread` says how much of a row a wave touches."""
    threads = tiling.threads_per_wave
    has_mma = any(isinstance(op_of(node), ops.Mma) for node in walk(kernel.body))
    for node, stated in trace.lane_widths:
        width = trace.resolver.count(stated, "elements_per_thread", location_of(node))
        if threads is None or has_mma:
            continue
        for dim in kernel.dimensions.keys() & domain_of(node)[-1:]:
            chunk = kernel.dimensions[dim].tile
            if (shape := tiling.vector_shapes.get(dim)) and shape.is_Integer:
                chunk = min(chunk, int(shape))
            if width * threads < chunk:
                raise ConstraintError(
                    f"elements_per_thread is {width}, so {threads} threads cover "
                    f"{width * threads} of the {chunk} elements in a tile of {dim}",
                    f"raise it to {-(-chunk // threads)}, or leave it out",
                    location_of(node),
                )


def _is_partial(kernel: Kernel, op: ops.Op) -> bool:
    """Whether the operation reduces a dimension of which other programs hold other parts."""
    if not isinstance(op, ops.ReductionLike):
        return False
    dim = kernel.dimensions[op.dim]
    if dim.axis is None:
        return False
    joins_waves = op.block
    if dim.waves > 1 and not joins_waves and index.less(dim.wave_stride, dim.extent) != index.ZERO:
        return True
    return bool(dim.start.variables) and kernel.grid[dim.axis].value not in (0, 1)


def _partial_reductions(kernel: Kernel) -> dict[fx.Node, dict[str, fx.Node]]:
    """For each value, the partial reductions that reach it, by dimension."""
    partial: dict[fx.Node, dict[str, fx.Node]] = {node: {} for node in walk(kernel.body)}
    changed = True
    while changed:
        before = sum(map(len, partial.values()))
        for node, reductions in partial.items():
            op, sources = op_of(node), operands_of(node)
            if isinstance(op, ops.Result):
                sources = (carried_of(sources[0])[op.position],)
            elif isinstance(op, ops.Loop):
                slots = zip(carried_of(node), sources, yielded_of(node), strict=True)
                for slot, first, last in slots:
                    partial[slot].update(partial[first] | partial[last])
            for source in sources:
                reductions.update(partial[source])
            if isinstance(op, ops.ReductionLike) and _is_partial(kernel, op):
                reductions[op.dim] = node
        changed = sum(map(len, partial.values())) > before
    return partial


def _check_partial_results(kernel: Kernel) -> None:
    """Programs that each hold a part of a sum must not all write it to one place."""
    for node, reductions in _partial_reductions(kernel).items():
        op = op_of(node)
        if not isinstance(op, ops.Write) or len(operands_of(node)) > 1:
            continue
        if op.memory not in kernel.buffers or is_hidden(op.memory):
            continue
        used = index.variables_in([*op.index, *(kernel.dimensions[d].origin for d in op.dims)])
        for name, reduction in reductions.items():
            axis = kernel.dimensions[name].axis
            if axis is not None and str(workgroup_id(axis)) not in used and name not in op.dims:
                raise ConstraintError(
                    f"{op_of(reduction).name} sees only one program's tile of {name}, "
                    f"and every program writes its part to the same place in {op.memory}",
                    f"loop over {name} with tkw.iterate and a TilingConstraint instead of sharing "
                    "it out; to combine the waves of one workgroup, reduce with block=True",
                    location_of(reduction),
                )
