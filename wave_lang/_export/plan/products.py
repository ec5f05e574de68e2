"""Gives a GPU's remaining products a kernel, as IREE's own would use no matrix instructions.

Needs a module whose other kernels are expanded. Gives one with operators for `mm` and `bmm`,
also in groups, branches and loops.
"""

from __future__ import annotations

from wave_lang._export.emit.implementations import implementation_in_mlir, use_kernel
from wave_lang._export.graph.editing import FLOATS
from wave_lang._export.group.rewrite import GroupOperator
from wave_lang._export.mlir.building import attribute, defining_op, inside, ir
from wave_lang._export.mlir.module import MARK, Module, Use, replace
from wave_lang._export.types import TorchType
from wave_lang._ir import dtypes
from wave_lang._ir.dtypes import DataType
from wave_lang._library.products import product_operator

_PRODUCTS = "torch.aten.mm", "torch.aten.bmm"
_KEEPING_VALUES = ("_to_copy", "expand", "permute", "reshape", "slice.Tensor", "unsqueeze")


def use_product_kernels(module: Module) -> bool:
    """Whether there were any."""
    uses = list(filter(_is_wanted, module.uses(_PRODUCTS.__contains__)))
    for use in uses:
        (a, left), (b, right) = map(_as_stored, use.op.operands, ("MK", "KN"))
        narrow = _narrowest(a) if _narrowest(a) == _narrowest(b) else None
        operator = product_operator(left, right, _dtype_of(a), narrow)
        with inside(use.op):
            replace(use.op, [use_kernel(operator, [a, b], use.result_types[0])])
    return bool(uses)


def _is_wanted(use: Use) -> bool:
    """A library operator's reference stays whole, so that IREE can widen weights as it reads."""
    mark = attribute(use.op.parent, MARK)
    if mark is not None and implementation_in_mlir(mark.value, GroupOperator) is None:
        return False
    kind = use.operand_types[0]
    is_outer = (kind.shape or ())[-1] == 1  # which IREE fuses as elementwise work
    return kind.dtype in FLOATS and not is_outer


def _as_stored(x: ir.Value, axes: str) -> tuple[ir.Value, str]:
    """With its axes. A transposition is left to the kernel."""
    op, rank = defining_op(x), len(TorchType.of(x).shape or ())
    axes = f"B{axes}"[-rank:]
    if op is None or op.name != "torch.aten.permute":
        return x, axes
    order = [y.owner.attributes["value"].value % rank for y in op.operands[1].owner.operands]
    return op.operands[0], "".join(axes[order.index(axis)] for axis in range(rank))


def _dtype_of(x: ir.Value) -> DataType:
    return dtypes.FROM_TORCH[TorchType.of(x).dtype]


def _narrowest(x: ir.Value) -> DataType:
    """The dtype that an f32 value was widened from."""
    while _dtype_of(x) == dtypes.f32 and (op := defining_op(x)):
        if op.name.removeprefix("torch.aten.") not in _KEEPING_VALUES:
            break
        x = op.operands[0]
    return _dtype_of(x)
