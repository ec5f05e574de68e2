"""`read`, `write` and `allocate`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from enum import IntFlag
from typing import TypeVar

from torch.fx import Node

from wave_lang._codegen.passes.placement import base
from wave_lang._ir import dtypes, ops
from wave_lang._ir.dtypes import DataType
from wave_lang._ir.graph import type_of
from wave_lang._ir.index import Expr
from wave_lang._ir.types import Buffer, show
from wave_lang._language.annotations import KernelBufferUsage, Memory, check_storable
from wave_lang._language.mapping import (
    IndexMapping,
    apply_mapping,
    dynamic_coordinates,
    with_scaled_keys,
)
from wave_lang._language.symbols import SHARED_ADDRESS_SPACE, IndexExpr, IndexLike
from wave_lang._language.tracer import (
    MemoryArgument,
    Operand,
    Tile,
    Trace,
    current,
    is_number,
    taggable,
)
from wave_lang._location import caller
from wave_lang.errors import DTypeError, MappingError, ShapeError, SignatureError

Bounds = Mapping[IndexExpr, IndexLike]
AccessOp = TypeVar("AccessOp", bound=ops.Access)


class MemoryAccessFlags(IntFlag):
    """No access moves past a `VOLATILE` one, and other workgroups see it. The other is a hint."""

    NONE = 0
    VOLATILE = 1
    NONTEMPORAL = 2


@taggable
def read(
    memory: Memory,
    elements_per_thread: IndexLike | None = None,
    mapping: IndexMapping | None = None,
    mapping_dynamic_vals: Sequence[Tile] = (),
    bounds: Bounds | None = None,
    source: Sequence[Operand] | None = None,
    target: Sequence[Operand] | None = None,
    *,
    flags: MemoryAccessFlags = MemoryAccessFlags.NONE,
    tag: str | None = None,
) -> Tile:
    """Load the current tile. Padding, and any address outside the tensor, reads 0.

    `bounds={dim: limit}` replaces the mask at the dimensions' extents. `source` and `target` are
    a mapping by position: the tensor's coordinates, and the iterators of the tile's dimensions.
    """
    trace = current()
    if source is not None or target is not None:
        mapping, mapping_dynamic_vals = _positional(trace, memory, mapping, target, source, False)
    op, dynamic = access(ops.Read, trace, memory, mapping, mapping_dynamic_vals, bounds, False)
    op = replace(op, volatile=_is_volatile(flags))
    return Tile(add_access(trace, op, dynamic, elements_per_thread))


@taggable
def write(
    register_: Operand,
    memory: Memory,
    elements_per_thread: IndexLike | None = None,
    mapping: IndexMapping | None = None,
    mapping_dynamic_vals: Sequence[Tile] = (),
    bounds: Bounds | None = None,
    source: Sequence[Operand] | None = None,
    target: Sequence[Operand] | None = None,
    *,
    flags: MemoryAccessFlags = MemoryAccessFlags.NONE,
    tag: str | None = None,
) -> None:
    """Store a tile, converting it if the memory holds floats. Padding is not written."""
    trace = current()
    if source is not None or target is not None:
        mapping, mapping_dynamic_vals = _positional(trace, memory, mapping, source, target, True)
    op, dynamic = access(ops.Write, trace, memory, mapping, mapping_dynamic_vals, bounds, True)
    op = replace(op, volatile=_is_volatile(flags))
    add_access(trace, op, [*dynamic, stored_value(trace, register_, op)], elements_per_thread)


def _is_volatile(flags: object) -> bool:
    if not isinstance(flags, MemoryAccessFlags):
        raise DTypeError(f"flags is {flags!r}", "pass members of tkw.MemoryAccessFlags")
    return MemoryAccessFlags.VOLATILE in flags


def stored_value(trace: Trace, register_: Operand, op: ops.Store) -> Node:
    if is_number(register_):
        return trace.number(register_, op.dtype)
    value = trace.squeezed(trace.node(register_, "the value to write"), op.dims)
    if dtypes.is_float(op.dtype) and type_of(value).dtype != op.dtype:
        return trace.add(ops.Cast(op.dtype), value)
    return value


def allocate(
    shape: Sequence[IndexExpr],
    distributed_shape: Sequence[IndexLike],
    dtype: DataType,
    address_space: IndexExpr = SHARED_ADDRESS_SPACE,
    padding: int = 0,
    *,
    tag: str | None = None,
) -> MemoryArgument:
    """Memory that the workgroup's waves share, with the sizes in `distributed_shape`.

    Its coordinates count from the workgroup's first. Barriers are placed where they are needed.
    """
    trace = current()
    dims = trace.dims(shape, "the shape of allocate")
    if not isinstance(distributed_shape, Sequence) or len(distributed_shape) != len(dims):
        raise ShapeError(
            f"allocate has the dimensions {show(dims)}, but the sizes {distributed_shape!r}",
            "give one size for each",
        )
    check_storable(trace.dtype(dtype), "the allocation")
    sizes = tuple(map(trace.resolver.index, distributed_shape))
    name = f"allocation.{len(trace.allocations)}"
    trace.allocations[name] = Buffer(name, dims, sizes, dtype, shared=True, location=caller())
    return MemoryArgument(trace.allocations[name], KernelBufferUsage.TEMPORARY)


def add_access(
    trace: Trace, op: ops.Access, operands: Sequence[Node], lane_width: IndexLike | None
) -> Node:
    node = trace.add(op, *operands)
    if lane_width is not None:
        trace.lane_widths.append((node, lane_width))
    return node


def buffer_of(memory: Memory, is_write: bool) -> Buffer:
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
    trace: Trace,
    memory: Memory,
    mapping: object,
    iterators: object,
    coordinates: object,
    is_write: bool,
) -> tuple[IndexMapping, list[Tile]]:
    """`source` and `target` as a mapping and its dynamic values."""
    dims = [trace.symbolic(dim) for dim in buffer_of(memory, is_write).dims]
    tile_side, memory_side = ("source", "target") if is_write else ("target", "source")
    if (
        mapping is not None
        or not isinstance(iterators, list | tuple)
        or not isinstance(coordinates, list | tuple)
    ):
        raise MappingError("source and target go together", "pass both as tuples, and no mapping")
    if len(coordinates) != len(dims):
        raise MappingError(
            f"{memory_side} has {len(coordinates)} coordinates, but the memory has {len(dims)}",
            f"give one for each of {dims}",
        )
    for symbol in iterators:
        if symbol not in trace.tiling.iterators:
            raise MappingError(
                f"{tile_side} has {symbol}, which is not an iterator",
                "bind a symbol to each dimension with tkw.IteratorBindings({m: M, ...})",
            )
    numbered = {symbol: IndexMapping.iterator(i) for i, symbol in enumerate(iterators)}
    tile = {trace.tiling.iterators[symbol]: iterator for symbol, iterator in numbered.items()}
    values: list[Tile] = []
    addresses = {}
    for dim, coordinate in zip(dims, coordinates, strict=True):
        if isinstance(coordinate, Tile):
            values.append(coordinate)
            coordinate = IndexMapping.dynamic_val(len(values) - 1)
        is_symbolic = hasattr(coordinate, "xreplace")
        addresses[dim] = coordinate.xreplace(numbered) if is_symbolic else coordinate
    sides = (tile, addresses) if is_write else (addresses, tile)
    return IndexMapping(len(iterators), *sides), values


def access(
    kind: Callable[..., AccessOp],
    trace: Trace,
    memory: Memory,
    mapping: IndexMapping | None,
    dynamic_values: Tile | Sequence[Tile],
    bounds: Bounds | None,
    is_write: bool,
) -> tuple[AccessOp, list[Node]]:
    """The operation and its dynamic values. `is_write` says which side of a mapping is which."""
    buffer = buffer_of(memory, is_write)
    if isinstance(dynamic_values, Tile):
        dynamic_values = [dynamic_values]
    dynamic = [trace.node(value, "a dynamic value") for value in dynamic_values]
    if mapping is not None:
        mapping = with_scaled_keys(mapping, [trace.symbolic(d) for d in buffer.dims], is_write)
        symbolic, index = apply_mapping(mapping, buffer, is_write, len(dynamic), trace.resolver)
        dims = trace.dims(symbolic, "the mapping")
        for position, node in enumerate(dynamic):
            own = type_of(node).dims
            where = dynamic_coordinates(mapping, position, own, is_write, trace.resolver)
            dynamic[position] = trace.squeezed(_indexed(trace, node, where), dims)
    elif dynamic:
        raise MappingError("there are mapping_dynamic_vals but no mapping", "pass mapping=")
    else:
        dims, index = buffer.dims, tuple(map(ops.coordinate, buffer.dims))
    is_allocated = buffer.name in trace.allocations
    if is_allocated:
        relative = {str(ops.coordinate(dim)): ops.coordinate(dim) - base(dim) for dim in dims}
        index = tuple(expr.substitute(relative) for expr in index)
    if bounds is None:
        # Padding passes through an allocation, but it is never combined with anything there.
        masked = () if is_allocated and kind in (ops.Read, ops.Write) else dims
        limits = tuple((dim, trace.extent(dim)) for dim in masked if dim not in trace.unmasked_dims)
    elif isinstance(bounds, Mapping):
        named = zip(trace.dims(list(bounds), "bounds"), bounds.values(), strict=True)
        limits = tuple((dim, trace.resolver.index(limit)) for dim, limit in named if dim in dims)
    else:
        raise MappingError(f"bounds is {bounds!r}", "map dimensions to limits, as in {M: 100}")
    return kind(buffer.name, buffer.dtype, dims, index, limits), dynamic


def _indexed(trace: Trace, value: Node, where: Mapping[str, Expr]) -> Node:
    """A dynamic value at the coordinates that its mapping gives."""
    moved = {dim: at for dim, at in where.items() if at != ops.coordinate(dim)}
    if len(moved) > 1 and any(d in ops.coordinates_in(at) for d in moved for at in moved.values()):
        raise MappingError(
            f"dynamic_val_mappings trades the dimensions {show(tuple(moved))} for each other",
            "read the dynamic value through a mapping of its own",
        )
    for dim, at in moved.items():
        value = trace.add(ops.Take(dim, at), value)
    return value
