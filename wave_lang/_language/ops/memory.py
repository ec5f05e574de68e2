"""`read`, `write` and `allocate`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from enum import IntFlag
from typing import TypeVar

from torch.fx import Node

from wave_lang._codegen.passes.placement import base
from wave_lang._ir import dtypes, index, ops
from wave_lang._ir.dtypes import DataType
from wave_lang._ir.graph import type_of
from wave_lang._ir.index import Expr
from wave_lang._ir.types import Buffer, Dims, show
from wave_lang._language.annotations import KernelBufferUsage, Memory, check_storable
from wave_lang._language.mapping import (
    IndexMapping,
    apply_mapping,
    dynamic_coordinates,
    with_scaled_keys,
)
from wave_lang._language.ops.coordinates import Coordinates
from wave_lang._language.ops.elementwise import select
from wave_lang._language.symbols import LANE, SHARED_ADDRESS_SPACE, IndexExpr, IndexLike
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
At = Mapping[IndexExpr, Operand]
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
    at: At | None = None,
    mask: Operand | None = None,
    other: Operand | None = None,
    flags: MemoryAccessFlags = MemoryAccessFlags.NONE,
    tag: str | None = None,
) -> Tile:
    """Load the current tile, but from the coordinates that `at` gives some of the tensor's axes.

    Padding, an element whose `mask` is false and an address outside the tensor give `other`, or 0.
    `bounds={dim: limit}` replaces the mask at the dimensions' extents. `source` and `target` are
    a mapping by position: the tensor's coordinates, and the iterators of the tile's dimensions.
    """
    trace = current()
    if source is not None or target is not None:
        mapping, mapping_dynamic_vals = _positional(trace, memory, mapping, target, source, False)
    op, dynamic = access(ops.Read, trace, memory, mapping, mapping_dynamic_vals, bounds, False)
    op = placed(trace, op, dynamic, at, mask, mapping, bounds)
    op = replace(op, volatile=is_volatile(flags), may_stray=other is not None)
    found = Tile(add_access(trace, op, dynamic, elements_per_thread, is_mapped=at is None))
    if other is None or (isinstance(other, int | float) and repr(other) in ("0", "0.0")):
        return found
    return select(
        Tile(trace.add(ops.Index(_is_read(trace, op), dtypes.i1), *dynamic)), found, other
    )


def _is_read(trace: Trace, op: ops.Access) -> Expr:
    buffer = trace.allocations.get(op.memory) or trace.parameters[op.memory]
    assert isinstance(buffer, Buffer)
    is_allocated, axes = op.memory in trace.allocations, range(len(buffer.dims))
    sizes = buffer.shape if is_allocated else map(buffer.actual_size, axes)
    inside = (index.less(-1, i) * index.less(i, n) for i, n in zip(op.index, sizes, strict=True))
    below = (index.less(ops.coordinate(dim), limit) for dim, limit in op.bounds)
    return index.product([op.when, *inside, *below])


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
    at: At | None = None,
    mask: Operand | None = None,
    flags: MemoryAccessFlags = MemoryAccessFlags.NONE,
    tag: str | None = None,
) -> None:
    """Store a tile, converting it if the memory holds floats. `at` and `mask` are as for `read`.

    Padding is not written, nor is an element whose `mask` is false.
    """
    trace = current()
    if source is not None or target is not None:
        mapping, mapping_dynamic_vals = _positional(trace, memory, mapping, source, target, True)
    op, dynamic = access(ops.Write, trace, memory, mapping, mapping_dynamic_vals, bounds, True)
    op = replace(placed(trace, op, dynamic, at, mask, mapping, bounds), volatile=is_volatile(flags))
    operands = [*dynamic, stored_value(trace, register_, op)]
    add_access(trace, op, operands, elements_per_thread, is_mapped=at is None)


def is_volatile(flags: object) -> bool:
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
    check_storable(dtype := trace.dtype(dtype), "the allocation")
    sizes = tuple(map(trace.resolver.index, distributed_shape))
    name = f"allocation.{len(trace.allocations)}"
    trace.allocations[name] = Buffer(name, dims, sizes, dtype, shared=True, location=caller())
    return MemoryArgument(trace.allocations[name], KernelBufferUsage.TEMPORARY)


def add_access(
    trace: Trace,
    op: ops.Access,
    operands: Sequence[Node],
    lane_width: IndexLike | None,
    is_mapped: bool = True,
) -> Node:
    """Only a mapping lets a tensor have other sizes than the declared ones."""
    mapped = set(trace.mapped)
    node = trace.add(op, *operands)
    trace.mapped = trace.mapped if is_mapped else mapped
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
        symbolic, at = apply_mapping(mapping, buffer, is_write, len(dynamic), trace.resolver)
        dims = trace.dims(symbolic, "the mapping")
        for position, node in enumerate(dynamic):
            own = type_of(node).dims
            where = dynamic_coordinates(mapping, position, own, is_write, trace.resolver)
            dynamic[position] = trace.squeezed(_indexed(trace, node, where), dims)
    elif dynamic:
        raise MappingError("there are mapping_dynamic_vals but no mapping", "pass mapping=")
    else:
        dims, at = buffer.dims, tuple(map(ops.coordinate, buffer.dims))
    is_allocated = buffer.name in trace.allocations
    if is_allocated:
        relative = {str(ops.coordinate(dim)): ops.coordinate(dim) - base(dim) for dim in dims}
        at = tuple(expr.substitute(relative) for expr in at)
    # Padding passes through an allocation, but it is never combined with anything there.
    is_unmasked = bounds is None and is_allocated and kind in (ops.Read, ops.Write)
    limits = () if is_unmasked else _limits(trace, dims, bounds)
    return kind(buffer.name, buffer.dtype, dims, at, limits), dynamic


def _limits(trace: Trace, dims: Dims, bounds: object) -> ops.Bounds:
    if bounds is None:
        return tuple((dim, trace.extent(dim)) for dim in dims if dim not in trace.unmasked_dims)
    if not isinstance(bounds, Mapping):
        raise MappingError(f"bounds is {bounds!r}", "map dimensions to limits, as in {M: 100}")
    named = zip(trace.dims(list(bounds), "bounds"), bounds.values(), strict=True)
    return tuple((dim, trace.resolver.index(limit)) for dim, limit in named if dim in dims)


def placed(
    trace: Trace,
    op: AccessOp,
    dynamic: list[Node],
    at: At | None,
    mask: Operand | None,
    mapping: IndexMapping | None,
    bounds: Bounds | None = None,
    more: Dims = (),
) -> AccessOp:
    """Applies `at` and `mask`, which add to `dynamic`. With `at`, it gains `more` dimensions."""
    coordinates, dims = Coordinates(trace, dynamic), op.dims
    if at is not None:
        if mapping is not None or not isinstance(at, Mapping):
            raise MappingError(
                "at= comes with a mapping" if mapping else f"at is of type {type(at).__name__}",
                "pass at alone, as a dict from the tensor's dimensions, as in at={N: places}",
            )
        axes: dict[str, tuple[Expr, Dims]] = {
            dim: (i, (dim,)) for dim, i in zip(op.dims, op.index, strict=True)
        }
        for dim, value in zip(trace.dims(list(at), "at"), at.values(), strict=True):
            if dim not in axes:
                raise MappingError(
                    f"at gives a coordinate for {dim}, but {op.memory} has {show(op.dims)}",
                    "use the tensor's own dimensions as its keys",
                )
            axes[dim] = coordinates.position(value, f"the coordinate for {dim}")
        dims = tuple(dict.fromkeys([*(d for _, own in axes.values() for d in own), *more]))
        op = replace(op, index=tuple(i for i, _ in axes.values()))
    if mask is not None:
        when, own = coordinates.predicate(mask)
        for dim in (d for d in own if d not in (*dims, *trace.unit_dims, LANE) and op.writes):
            raise ShapeError(
                f"the mask has dimension {dim}, which is not among {show(dims)}",
                f"reduce it along {dim}",
            )
        dims, op = ops.union(dims, tuple(d for d in own if d != LANE)), replace(op, when=when)
    if at is None and set(dims) == set(op.dims):
        return op
    return replace(op, dims=dims, bounds=_limits(trace, dims, bounds))


def _indexed(trace: Trace, value: Node, where: Mapping[str, Expr]) -> Node:
    """A dynamic value at the coordinates that its mapping gives."""
    moved = {dim: at for dim, at in where.items() if at != ops.coordinate(dim)}
    if len(moved) > 1 and any(d in ops.coordinates_in(at) for d in moved for at in moved.values()):
        raise MappingError(
            f"dynamic_val_mappings trades the dimensions {show(tuple(moved))} for each other",
            "read the dynamic value through a mapping of its own",
        )
    for dim, at in moved.items():
        value = trace.add(ops.Take.along(dim, at), value)
    return value
