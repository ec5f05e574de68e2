"""`read` and `write`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from torch.fx import Node

from wave_lang.errors import DTypeError, MappingError, SignatureError
from wave_lang.frontend.annotations import KernelBufferUsage
from wave_lang.frontend.mapping import IndexMapping, apply_mapping
from wave_lang.frontend.symbols import IndexExpr
from wave_lang.frontend.tracer import MemoryArgument, Tile, Trace, current, is_number
from wave_lang.ir import dtypes, ops
from wave_lang.ir.graph import type_of
from wave_lang.ir.types import Buffer

Bounds = Mapping[IndexExpr, Any]


def read(
    memory: Any,
    elements_per_thread: Any = None,
    mapping: IndexMapping | None = None,
    mapping_dynamic_vals: Sequence[Tile] = (),
    bounds: Bounds | None = None,
    source: Sequence[Any] | None = None,
    target: Sequence[Any] | None = None,
    *,
    tag: str | None = None,
) -> Tile:
    """Load the current tile. Padding, and any address outside the tensor, reads 0.

    `bounds={dim: limit}` replaces the mask at the dimensions' extents. `source` and `target` are
    a mapping by position: the tensor's coordinates, and the iterators of the tile's dimensions.
    """
    trace = current()
    if source is not None or target is not None:
        mapping, mapping_dynamic_vals = _positional(trace, memory, mapping, target, source, False)
    op, dynamic = _access(ops.Read, trace, memory, mapping, mapping_dynamic_vals, bounds)
    return Tile(_add(trace, op, dynamic, elements_per_thread))


def write(
    register_: Any,
    memory: Any,
    elements_per_thread: Any = None,
    mapping: IndexMapping | None = None,
    mapping_dynamic_vals: Sequence[Tile] = (),
    bounds: Bounds | None = None,
    source: Sequence[Any] | None = None,
    target: Sequence[Any] | None = None,
    *,
    tag: str | None = None,
) -> None:
    """Store a tile, converting it if the memory holds floats. Padding is not written."""
    trace = current()
    if source is not None or target is not None:
        mapping, mapping_dynamic_vals = _positional(trace, memory, mapping, source, target, True)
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


def _buffer_of(memory: Any, is_write: bool) -> Buffer:
    if not isinstance(memory, MemoryArgument):
        raise DTypeError(
            f"{'write' if is_write else 'read'} needs a Memory parameter, "
            f"but got a value of type {type(memory).__name__}",
            "the order is tkw.write(value, memory)"
            if is_write
            else "pass a parameter that is annotated with tkl.Memory[...]",
        )
    if memory._usage == (KernelBufferUsage.INPUT if is_write else KernelBufferUsage.OUTPUT):
        raise SignatureError(
            f"{memory._buffer.name} is {'written' if is_write else 'read'}, "
            f"but is declared as {memory._usage.name.lower()} only",
            "annotate it with tkl.Memory",
        )
    return memory._buffer


def _positional(
    trace: Trace, memory: Any, mapping: Any, iterators: Any, coordinates: Any, is_write: bool
) -> tuple[IndexMapping, list[Tile]]:
    """`source` and `target` as a mapping and its dynamic values."""
    dims = [trace.symbolic_dims[dim][0] for dim in _buffer_of(memory, is_write).dims]
    tile_side, memory_side = ("source", "target") if is_write else ("target", "source")
    if mapping is not None or not all(
        isinstance(x, list | tuple) for x in (iterators, coordinates)
    ):
        raise MappingError("source and target go together", "pass both as tuples, and no mapping")
    if len(coordinates) != len(dims):
        raise MappingError(
            f"{memory_side} has {len(coordinates)} coordinates, but the memory has {len(dims)}",
            f"give one for each of {dims}",
        )
    for symbol in iterators:
        if symbol not in trace.iterators:
            raise MappingError(
                f"{tile_side} has {symbol}, which is not an iterator",
                "bind a symbol to each dimension with tkw.IteratorBindings({m: M, ...})",
            )
    numbered = {symbol: IndexMapping.iterator(i) for i, symbol in enumerate(iterators)}
    tile = {trace.iterators[symbol]: iterator for symbol, iterator in numbered.items()}
    values: list[Tile] = []
    addresses = {}
    for dim, coordinate in zip(dims, coordinates, strict=True):
        if isinstance(coordinate, Tile):
            values.append(coordinate)
            coordinate = IndexMapping.dynamic_val(len(values) - 1)
        addresses[dim] = (
            coordinate.xreplace(numbered) if hasattr(coordinate, "xreplace") else coordinate
        )
    sides = (tile, addresses) if is_write else (addresses, tile)
    return IndexMapping(len(iterators), *sides), values


def _access(
    kind: type[ops.Access],
    trace: Trace,
    memory: Any,
    mapping: IndexMapping | None,
    dynamic_values: Any,
    bounds: Bounds | None,
) -> tuple[ops.Access, list[Node]]:
    is_write = kind is ops.Write
    buffer = _buffer_of(memory, is_write)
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
        limits = tuple((dim, trace.extent(dim)) for dim in dims if dim not in trace.unmasked_dims)
    elif isinstance(bounds, Mapping):
        named = zip(trace.dims(list(bounds), "bounds"), bounds.values(), strict=True)
        limits = tuple((dim, trace.resolver.index(limit)) for dim, limit in named if dim in dims)
    else:
        raise MappingError(f"bounds is {bounds!r}", "map dimensions to limits, as in {M: 100}")
    dynamic = [trace.squeezed(trace.node(v, "a dynamic value"), dims) for v in dynamic_values]
    return kind(buffer.name, buffer.dtype, dims, index, limits), dynamic
