"""Operations that combine a tile with memory, one element at a time."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Protocol

from torch.fx import Node

from wave_lang._ir import dtypes, functions, ops
from wave_lang._ir.graph import op_of, operands_of, type_of
from wave_lang._ir.types import Dims
from wave_lang._language.annotations import Memory
from wave_lang._language.mapping import IndexMapping
from wave_lang._language.ops.memory import (
    At,
    MemoryAccessFlags,
    access,
    add_access,
    buffer_of,
    is_volatile,
    placed,
    stored_value,
)
from wave_lang._language.symbols import LANE, IndexLike, dim_name
from wave_lang._language.tracer import Operand, Tile, Trace, current, is_number, taggable
from wave_lang.errors import MappingError


class _Atomic(Protocol):
    def __call__(
        self,
        lhs: Operand,
        rhs: Memory,
        elements_per_thread: IndexLike | None = None,
        mapping: IndexMapping | None = None,
        mapping_dynamic_vals: Sequence[Tile] = (),
        *,
        at: At | None = None,
        mask: Operand | None = None,
        tag: str | None = None,
    ) -> Tile: ...


def _atomic(name: str, function: functions.Function, effect: str) -> _Atomic:
    def operation(
        lhs: Operand,
        rhs: Memory,
        elements_per_thread: IndexLike | None = None,
        mapping: IndexMapping | None = None,
        mapping_dynamic_vals: Sequence[Tile] = (),
        *,
        at: At | None = None,
        mask: Operand | None = None,
        tag: str | None = None,
    ) -> Tile:
        trace, values = current(), mapping_dynamic_vals
        buffer_of(rhs, is_write=True)
        values = [values] if isinstance(values, Tile) else values
        if isinstance(mapping, IndexMapping) and values:
            mapping, lhs = _over_indices(trace, mapping, trace.node(values[0], "an index"), lhs)
        kind = partial(ops.Atomic, function=function)
        op, dynamic = access(kind, trace, rhs, mapping, values, None, is_write=False)
        op = placed(trace, op, dynamic, at, mask, mapping, more=_dims_of(trace, lhs))
        operands = [*dynamic, stored_value(trace, lhs, op)]
        return Tile(add_access(trace, op, operands, elements_per_thread, is_mapped=at is None))

    operation.__name__ = operation.__qualname__ = name
    operation.__doc__ = f"{effect}, and return what was there. It is addressed like a read."
    return taggable(operation)


atomic_add = _atomic("atomic_add", functions.ADD, "Add the tile `lhs` to the memory `rhs`")
atomic_max = _atomic(
    "atomic_max", functions.MAXIMUM, "Keep the larger of `lhs` and the memory `rhs`"
)
atomic_min = _atomic(
    "atomic_min", functions.MINIMUM, "Keep the smaller of `lhs` and the memory `rhs`"
)


@taggable
def atomic_cas(
    expected: Operand,
    value: Operand,
    memory: Memory,
    *,
    at: At | None = None,
    mask: Operand | None = None,
    flags: MemoryAccessFlags = MemoryAccessFlags.NONE,
    tag: str | None = None,
) -> Tile:
    """Store `value` where the memory has the bits of `expected`, and return what was there.

    For a lock, pass `VOLATILE`: no other access then moves past it.
    """
    trace = current()
    buffer_of(memory, is_write=True)
    kind = partial(ops.Atomic, function=functions.EXCHANGE, volatile=is_volatile(flags))
    op, dynamic = access(kind, trace, memory, None, (), None, is_write=False)
    more = ops.union(_dims_of(trace, expected), _dims_of(trace, value))
    op = placed(trace, op, dynamic, at, mask, None, more=more)
    stored, compared = (stored_value(trace, x, op) for x in (value, expected))
    op.result([type_of(compared)])
    bits = trace.add(ops.Bitcast(dtypes.integer_like(op.dtype) or op.dtype), compared)
    op = replace(op, expected=ops.operand(len(dynamic)))
    return Tile(add_access(trace, op, [*dynamic, bits, stored], None, is_mapped=False))


def _dims_of(trace: Trace, value: Operand) -> Dims:
    return () if is_number(value) else type_of(trace.node(value, "the value of an atomic")).dims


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
