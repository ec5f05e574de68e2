"""`read` and `write`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from torch.fx import Node

from wave_lang.errors import DTypeError, MappingError
from wave_lang.frontend.mapping import IndexMapping, apply_mapping
from wave_lang.frontend.symbols import IndexExpr
from wave_lang.frontend.tracer import MemoryArgument, Tile, Trace, current, is_number
from wave_lang.ir import dtypes, ops
from wave_lang.ir.graph import type_of

Bounds = Mapping[IndexExpr, Any]


def read(
    memory: Any,
    elements_per_thread: Any = None,
    mapping: IndexMapping | None = None,
    mapping_dynamic_vals: Sequence[Tile] = (),
    bounds: Bounds | None = None,
    *,
    tag: str | None = None,
) -> Tile:
    """Load the current tile. Padding, and any address outside the tensor, reads 0.

    `bounds={dim: limit}` replaces the mask at the dimensions' extents.
    """
    trace = current()
    op, dynamic = _access(ops.Read, trace, memory, mapping, mapping_dynamic_vals, bounds)
    return Tile(_add(trace, op, dynamic, elements_per_thread))


def write(
    register_: Any,
    memory: Any,
    elements_per_thread: Any = None,
    mapping: IndexMapping | None = None,
    mapping_dynamic_vals: Sequence[Tile] = (),
    bounds: Bounds | None = None,
    *,
    tag: str | None = None,
) -> None:
    """Store a tile, converting it if the memory holds floats. Padding is not written."""
    trace = current()
    op, dynamic = _access(ops.Write, trace, memory, mapping, mapping_dynamic_vals, bounds)
    if is_number(register_):
        value = trace.number(register_, op.dtype)
    else:
        value = trace.squeezed(trace.node(register_, "the value to write"), op.dims)
    if dtypes.is_float(op.dtype) and type_of(value).dtype != op.dtype:
        value = trace.add(ops.Cast(op.dtype), value)
    _add(trace, op, [*dynamic, value], elements_per_thread)


def _add(trace: Trace, op: ops.Access, operands: Sequence[Node], lane_width: Any) -> Node:
    node = trace.add(op, *operands)
    if lane_width is not None:
        trace.lane_widths.append((node, lane_width))
    return node


def _access(
    kind: type[ops.Access],
    trace: Trace,
    memory: Any,
    mapping: IndexMapping | None,
    dynamic_values: Any,
    bounds: Bounds | None,
) -> tuple[ops.Access, list[Node]]:
    is_write = kind is ops.Write
    if not isinstance(memory, MemoryArgument):
        raise DTypeError(
            f"{'write' if is_write else 'read'} needs a Memory parameter, "
            f"but got a value of type {type(memory).__name__}",
            "the order is tkw.write(value, memory)"
            if is_write
            else "pass a parameter that is annotated with tkl.Memory[...]",
        )
    buffer = memory._buffer
    if isinstance(dynamic_values, Tile):
        dynamic_values = [dynamic_values]
    if mapping is not None:
        symbolic, index = apply_mapping(
            mapping, buffer, is_write, len(dynamic_values), trace.resolver
        )
        dims = trace.dims(symbolic, "the mapping")
    elif dynamic_values:
        raise MappingError("there are mapping_dynamic_vals but no mapping", "pass mapping=")
    else:
        dims, index = buffer.dims, tuple(map(ops.coordinate, buffer.dims))

    if bounds is None:
        limits = tuple((dim, trace.extent(dim)) for dim in dims)
    elif isinstance(bounds, Mapping):
        named = zip(trace.dims(list(bounds), "bounds"), bounds.values(), strict=True)
        limits = tuple((dim, trace.resolver.index(limit)) for dim, limit in named if dim in dims)
    else:
        raise MappingError(f"bounds is {bounds!r}", "map dimensions to limits, as in {M: 100}")
    dynamic = [trace.squeezed(trace.node(v, "a dynamic value"), dims) for v in dynamic_values]
    return kind(buffer.name, buffer.dtype, dims, index, limits), dynamic
