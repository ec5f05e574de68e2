"""Operations that combine a tile with memory, one element at a time."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from torch.fx import Node

from wave_lang._ir import functions, ops
from wave_lang._ir.graph import op_of, operands_of, type_of
from wave_lang._language.annotations import Memory
from wave_lang._language.mapping import IndexMapping
from wave_lang._language.ops.memory import access, add_access, buffer_of, stored_value
from wave_lang._language.symbols import LANE, IndexLike, dim_name
from wave_lang._language.tracer import Operand, Tile, Trace, current, taggable
from wave_lang.errors import MappingError


@taggable
def atomic_add(
    lhs: Operand,
    rhs: Memory,
    elements_per_thread: IndexLike | None = None,
    mapping: IndexMapping | None = None,
    mapping_dynamic_vals: Sequence[Tile] = (),
    *,
    tag: str | None = None,
) -> Tile:
    """Add the tile `lhs` to the memory `rhs`, and return what was there. Map it like a read."""
    return _atomic(functions.ADD, lhs, rhs, elements_per_thread, mapping, mapping_dynamic_vals)


@taggable
def atomic_min(
    lhs: Operand,
    rhs: Memory,
    elements_per_thread: IndexLike | None = None,
    mapping: IndexMapping | None = None,
    mapping_dynamic_vals: Sequence[Tile] = (),
    *,
    tag: str | None = None,
) -> Tile:
    """Keep the smaller of `lhs` and the memory `rhs`, and return what was there."""
    return _atomic(functions.MINIMUM, lhs, rhs, elements_per_thread, mapping, mapping_dynamic_vals)


def _atomic(
    function: functions.Function,
    value: Operand,
    memory: Memory,
    width: IndexLike | None,
    mapping: IndexMapping | None,
    values: Tile | Sequence[Tile],
) -> Tile:
    trace = current()
    buffer_of(memory, is_write=True)
    values = [values] if isinstance(values, Tile) else values
    if isinstance(mapping, IndexMapping) and values:
        mapping, value = _over_indices(trace, mapping, trace.node(values[0], "an index"), value)
    kind = partial(ops.Atomic, function=function)
    op, dynamic = access(kind, trace, memory, mapping, values, None, is_write=False)
    return Tile(add_access(trace, op, [*dynamic, stored_value(trace, value, op)], width))


def _over_indices(
    trace: Trace, mapping: IndexMapping, indices: Node, value: Operand
) -> tuple[IndexMapping, Operand]:
    """A histogram's mapping may name its bins where it means its indices. Then those count."""
    tile, have = mapping.output_mapping, type_of(trace.squeezed(indices, ())).dims
    stated = {dim_name(dim) for side in (tile, *mapping._dynamic) for dim in side}
    if len(tile) != 1 or len(have) != 1 or have[0] in (*stated, LANE):
        return mapping, value
    if isinstance(value, Tile) and isinstance(op_of(value._node), ops.Broadcast):
        value = Tile(operands_of(value._node)[0])
    (iterator,) = tile.values()
    outputs = {trace.symbolic(have[0]): iterator}
    return IndexMapping(mapping.num_iterators, mapping.input_mapping, outputs), value


@taggable
def scatter_add(
    register_src: Operand,
    register_idx: Tile,
    dim: int,
    memory: Memory,
    mapping: IndexMapping | None = None,
    elements_per_thread: IndexLike | None = None,
    *,
    tag: str | None = None,
) -> None:
    """Add atomically where a write would store, but at `register_idx` along axis number `dim`."""
    trace = current()
    kind = partial(ops.Atomic, function=functions.ADD)
    op, _ = access(kind, trace, memory, mapping, (), None, is_write=True)
    rank = len(op.index)
    if not isinstance(dim, int) or not -rank <= dim < rank:
        raise MappingError(
            f"the dim of scatter_add is {dim!r}, and the memory has {rank} axes",
            f"give an axis's position, from 0 to {rank - 1}",
        )
    index = list(op.index)
    index[dim] = ops.operand(0)
    op = replace(op, index=tuple(index))
    indices = trace.squeezed(trace.node(register_idx, "the index of scatter_add"), op.dims)
    add_access(trace, op, [indices, stored_value(trace, register_src, op)], elements_per_thread)
