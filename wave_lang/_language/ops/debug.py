"""`debug_log`: a write to a tensor that each call makes, and reports afterwards."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from wave_lang._ir import dtypes, index, ops
from wave_lang._ir.graph import type_of
from wave_lang._ir.index import Expr
from wave_lang._ir.types import Buffer, Log
from wave_lang._language.annotations import KernelBufferUsage
from wave_lang._language.mapping import IndexMapping
from wave_lang._language.ops.memory import access
from wave_lang._language.symbols import IndexExpr, dim_name
from wave_lang._language.tracer import MemoryArgument, Tile, Trace, current
from wave_lang._location import caller
from wave_lang.errors import KernelError, MappingError


def debug_log(
    register_: Tile,
    label: str | None = None,
    extra_iteration_dimensions: Sequence[tuple[IndexExpr, IndexExpr, int]] | None = None,
    mapping: IndexMapping | None = None,
    mapping_dynamic_vals: Sequence[Tile] = (),
    printer: Callable[[str, Tensor], object] | None = print,
    handler: Callable[[dict[str, Any]], object] | None = None,
    *,
    tag: str | None = None,
) -> None:
    """Gather every program's tile into one tensor, and after the call `printer(label, tensor)`.

    Each `(name, axis, size)` adds a leading dimension that keeps the steps of the loop over `axis`.
    `handler` gets all the logs of the call, as `debug_logs=` does.
    """
    trace = current()
    label = f"debug_log_output_{len(trace.logs)}" if label is None else str(label)
    if any(log.label == label for log in trace.logs):
        raise KernelError(f"two logs have the label {label!r}", "give each its own")
    node = trace.node(register_, "the value to log")
    node = trace.squeezed(node, tuple(d for d in type_of(node).dims if d not in trace.walked))
    dtype = type_of(node).dtype
    if dtype in dtypes.SUB_BYTE:
        dtype = dtypes.FROM_TORCH[dtypes.to_torch(dtype)]
        node = trace.add(ops.Cast(dtype), node)
    dims = type_of(node).dims
    if isinstance(mapping, IndexMapping):
        dims = trace.dims(list(mapping.output_mapping), "the mapping")
    sizes = tuple(map(trace.declared_extent, dims))
    buffer = Buffer(f"$log{len(trace.logs)}", dims, sizes, dtype, location=caller())
    memory = MemoryArgument(buffer, KernelBufferUsage.OUTPUT)
    op, dynamic = access(ops.Write, trace, memory, mapping, mapping_dynamic_vals, None, True)

    extra = [_kept_steps(trace, item) for item in extra_iteration_dimensions or ()]
    names = tuple(name for name, _, _ in extra)
    trace.parameters[buffer.name] = replace(
        buffer,
        dims=(*map(str, names), *dims),
        declared=(*(size for _, size, _ in extra), *sizes),
    )
    op = replace(op, index=(*(at for _, _, at in extra), *op.index))
    trace.add(op, *dynamic, trace.squeezed(node, op.dims))
    shape = (*names, *(trace.symbolic(dim) for dim in dims))
    trace.logs.append(Log(buffer.name, label, shape, names, printer, handler))


def _kept_steps(trace: Trace, item: object) -> tuple[IndexExpr, Expr, Expr]:
    """The name, the size and the coordinate. The last place takes all the steps left over."""
    if not isinstance(item, Sequence) or len(item) != 3:
        raise MappingError(
            f"extra_iteration_dimensions has {item!r}", "list triples like (tkl.sym.STEP, K, 4)"
        )
    name, axis, size = item[0], dim_name(item[1]), item[2]
    size = trace.resolver.count(size, f"the size of {name}", caller())
    if axis not in (*trace.open_axes, *trace.walks):
        raise MappingError(
            f"the log is to keep the steps over {axis}, but is in no loop over it",
            f"move it into tkw.iterate({axis}, ...)",
        )
    step = trace.walks[axis].offset if axis in trace.walks else ops.step_number(axis)
    return name, index.wrap(size), index.minimum(step, size - 1)


def report(logs: Sequence[Log], arguments: Mapping[str, object], found: dict[str, Any]) -> None:
    for log in logs:
        found[log.label] = {
            "value": arguments[log.parameter],
            "symbolic_shape": log.symbolic_shape,
            "iteration_dimensions": list(log.iteration_dimensions),
        }
    for log in logs:
        if log.printer:
            log.printer(log.label, arguments[log.parameter])
    for log in logs:
        if log.handler:
            log.handler(found)
