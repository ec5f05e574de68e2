"""`IREE`: the operations on whole tensors that a traced function has of its own."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch

from wave_lang._export.types import element_of
from wave_lang._turbine.abstract import SCALARS, AbstractIndex, AbstractTensor
from wave_lang._turbine.traced import (
    TracedScalar,
    TracedTensor,
    TraceError,
    require,
    scalar,
    tensor,
    tracing,
    type_of,
)

if TYPE_CHECKING:
    from iree.compiler import ir

Size = int | TracedScalar
Operand = torch.Tensor | TracedTensor


def _static(size: Size) -> int | None:
    if isinstance(size, int) and size < 0:
        raise TraceError(f"a size or a position is {size}", "give 0 or more")
    return size if isinstance(size, int) else None


def _result(
    name: str, groups: Sequence[Sequence[ir.Value]], sizes: Sequence[Size], dtype: torch.dtype
) -> TracedTensor:
    """An operation of `flow`, whose last operands are the dynamic sizes of its result."""
    from wave_lang._export.mlir.building import create, segments

    abstract = AbstractTensor(*map(_static, sizes), dtype=dtype)
    dynamic = {axis: scalar(n, "index") for axis, n in enumerate(sizes) if _static(n) is None}
    for size in dynamic.values():
        require("sle", scalar(0, "index"), size, f"a size of tensor_{name} is negative")
    groups = [*groups, list(dynamic.values())]
    operands = [x for group in groups for x in group]
    counted = segments(*groups) if len(groups) > 2 else {}
    made = create(f"flow.tensor.{name}", operands, [type_of(abstract)], **counted)
    found = TracedTensor(made.result, abstract)
    found._sizes = dynamic
    return found


def _size_of(x: TracedTensor, axis: int) -> Size:
    size = x._shape[axis]
    return TracedScalar(x._size(axis), AbstractIndex) if size is None else size


def _require_inside(
    name: str, x: TracedTensor, starts: Sequence[Size], lengths: Sequence[Size]
) -> None:
    if not len(starts) == len(lengths) == x.rank:
        raise TraceError(f"{name} has a tensor of rank {x.rank}", "give a place for each axis")
    for axis, (start, length) in enumerate(zip(starts, lengths, strict=True)):
        size, message = _size_of(x, axis), f"{name} reaches outside axis {axis}"
        if None not in map(_static, (start, length, size)):
            if start + length > size:  # type: ignore[operator]
                raise TraceError(f"{message}, whose size is {size}", "stay inside the tensor")
            continue
        first, count, whole = (
            TracedScalar(scalar(n, "index"), AbstractIndex) for n in (start, length, size)
        )
        require("sle", scalar(0, "index"), first.ir_value, message)
        require("sle", first.ir_value, (whole - count).ir_value, message)


class _Intrinsics:
    """A size or a position is an int, or a traced integer that is checked at run time."""

    def tensor_dim(
        self, source: Operand, index: int, *, dtype: torch.dtype | None = None
    ) -> TracedScalar:
        source = tensor(source, "the source of tensor_dim")
        if index not in range(-source.rank, source.rank):
            raise TraceError(f"the tensor has no axis {index!r}", f"give one below {source.rank}")
        size = TracedScalar(source._size(index % source.rank), AbstractIndex)
        if dtype is None:
            return size
        if element_of(dtype) not in SCALARS:
            raise TraceError(f"no scalar has the dtype {dtype}", "use one of 32 or 64 bits")
        return TracedScalar(scalar(size, element_of(dtype)), SCALARS[element_of(dtype)])

    def tensor_empty(self, *dims: Size, dtype: torch.dtype = torch.float32) -> TracedTensor:
        tracing("tensor_empty")
        return _result("empty", [], dims, dtype)

    def tensor_splat(
        self, *dims: Size, value: float | TracedScalar, dtype: torch.dtype
    ) -> TracedTensor:
        tracing("tensor_splat")
        return _result("splat", [[scalar(value, element_of(dtype))]], dims, dtype)

    def tensor_reshape(self, source: Operand, *result_dims: Size) -> TracedTensor:
        source = tensor(source, "the source of tensor_reshape")
        own = [_size_of(source, axis) for axis in range(source.rank)]
        had, wanted = (functools.reduce(lambda a, b: a * b, x, 1) for x in (own, result_dims))
        message = "tensor_reshape asks for more elements than there are"
        if not isinstance(had, int) or not isinstance(wanted, int):
            require("sle", scalar(wanted, "index"), scalar(had, "index"), message)
        elif wanted > had:
            raise TraceError(message, f"give sizes whose product is {had}")
        return _result(
            "reshape", [[source.ir_value], source._dynamic_sizes()], result_dims, source.dtype
        )

    def tensor_slice(self, source: Operand, *indices: Size | tuple[Size, Size]) -> TracedTensor:
        """Each index is a start, for a length of 1, or a start and a length."""
        source = tensor(source, "the source of tensor_slice")
        pairs = [x if isinstance(x, tuple | list) else (x, 1) for x in indices]
        starts, lengths = [x[0] for x in pairs], [x[1] for x in pairs]
        _require_inside("tensor_slice", source, starts, lengths)
        index = functools.cache(lambda n: scalar(n, "index"))
        counts = list(map(index, lengths))
        groups = [
            [source.ir_value],
            source._dynamic_sizes(),
            [scalar(n, "index") for n in starts],
            counts,
        ]
        return _result("slice", groups, lengths, source.dtype)

    def tensor_update(self, target: Operand, update: Operand, *start_indices: Size) -> TracedTensor:
        from wave_lang._export.mlir.building import create, segments

        target = tensor(target, "an operand of tensor_update")
        update = tensor(update, "an operand of tensor_update")
        if target.dtype != update.dtype:
            raise TraceError(
                f"the update has dtype {update.dtype}", f"convert it to {target.dtype}"
            )
        lengths = [_size_of(update, axis) for axis in range(update.rank)]
        _require_inside("tensor_update", target, start_indices, lengths)
        starts = list(map(functools.cache(lambda n: scalar(n, "index")), start_indices))
        groups = (
            [target.ir_value],
            target._dynamic_sizes(),
            starts,
            [update.ir_value],
            update._dynamic_sizes(),
        )
        operands = [x for group in groups for x in group]
        made = create("flow.tensor.update", operands, [target.ir_value.type], **segments(*groups))
        found = TracedTensor(made.result, target._abstract)
        found._sizes = dict(target._sizes)
        return found

    def tensor_trace(self, key: str, *ts: Operand) -> None:
        from wave_lang._export.mlir.building import trace_tensors

        tracing("tensor_trace")
        trace_tensors(key, [tensor(x, "an operand of tensor_trace").ir_value for x in ts])


IREE = _Intrinsics()
