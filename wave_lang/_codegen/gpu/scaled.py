"""Finds operands that are small floats times powers of two, which some instructions take packed."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace

from torch.fx import Node

from wave_lang._codegen.gpu import guards
from wave_lang._codegen.gpu.kernel import local_dimension
from wave_lang._ir import dtypes, functions, index, ops
from wave_lang._ir.graph import Builder, op_of, operands_of, type_of
from wave_lang._ir.kernel import Dimension

_VALUES_PER_BYTE, _VALUES_PER_SCALE = 2, 32


def _source(node: Node, kind: type[ops.Op]) -> Node | None:
    return operands_of(node)[0] if isinstance(op_of(node), kind) else None


def _values_and_scales(operand: Node) -> tuple[Node, Node] | None:
    if op_of(operand) != ops.Elementwise(functions.MUL) or type_of(operand).dtype != dtypes.f32:
        return None
    values, scales = (_source(x, ops.Cast) for x in operands_of(operand))
    if values is None or scales is None or type_of(scales).dtype != dtypes.f8e8m0fnu:
        return None
    dtype = type_of(values).dtype
    return (values, scales) if dtypes.is_float(dtype) and dtype.bitwidth() <= 8 else None


def fits_bf16(operand: Node) -> bool:
    """It has at most four significant bits, and bf16 has the exponents of f32."""
    return _values_and_scales(operand) is not None


def _bytes_of(values: Node, dim: str) -> Node | None:
    """The bytes whose low and high halves are the even and the odd values."""
    nibbles = _source(values, ops.Bitcast) if type_of(values).dtype == dtypes.f4e2m1fn else None
    shifted = nibbles and _source(nibbles, ops.Cast)
    if not shifted or op_of(shifted) != ops.Elementwise(functions.SHIFT_RIGHT):
        return None
    words, shift = operands_of(shifted)
    words = _source(words, ops.Bitcast) or words  # they may be read as u8
    return words if op_of(shift) == ops.Index(ops.coordinate(dim) % 2 * 4, dtypes.i8) else None


def _coarser(op: ops.Read, dim: str, name: str, step: int) -> ops.Read | None:
    """The read with one element for each `step` along `dim`, if those are all the same."""
    op = replace(op, dims=tuple(name if d == dim else d for d in op.dims))
    first, *others = (
        op.substitute({str(ops.coordinate(dim)): ops.coordinate(name) * step + offset})
        for offset in range(step)
    )
    accesses = {(x.index, guards.split(x.when)) for x in (first, *others)}
    return first if len(accesses) == 1 else None


def packed_operands(
    builder: Builder,
    dimensions: dict[str, Dimension],
    op: ops.Mma,
    ab_operands: Sequence[Node],
    changed: Collection[str],
) -> tuple[list[Node], list[Node], str] | None:
    """Reads of the fp4 bytes and of their scales, and the dimension of the bytes."""
    depth = dimensions[op.dim].tile
    ratios = {f"{op.dim}.bytes": _VALUES_PER_BYTE, f"{op.dim}.scales": _VALUES_PER_SCALE}
    if depth % 128:
        return None
    reads: list[ops.Read] = []
    for values, scales in filter(None, map(_values_and_scales, ab_operands)):
        sources = _bytes_of(values, op.dim), _source(scales, ops.Bitcast) or scales
        for source, (name, ratio) in zip(sources, ratios.items(), strict=True):
            if (
                source is None
                or operands_of(source)
                or not isinstance(read := op_of(source), ops.Read)
            ):
                return None
            if op.dim in read.dims and op.limit != index.wrap(depth):
                read = replace(read, when=guards.both(read.when, guards.below(op.dim, op.limit)))
            if read.memory in changed or not (coarser := _coarser(read, op.dim, name, ratio)):
                return None
            reads.append(coarser)
    dimensions.update({name: local_dimension(name, depth // n) for name, n in ratios.items()})
    nodes = [builder.add(read) for read in reads]
    return nodes[::2], nodes[1::2], next(iter(ratios))
