"""Which primitives can be part of a group, and why the others cannot."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.fx import Node

from wave_lang._export.decompose import primitives
from wave_lang._export.decompose.legalise import REFUSED, UNKNOWN
from wave_lang._export.graph.editing import arguments, aten, value
from wave_lang._export.graph.positions import behind
from wave_lang._export.types import shape_of
from wave_lang._ir import functions as f
from wave_lang._ir.index import ZERO

RESHAPES = (aten.reshape.default, aten.squeeze.dim, aten.unsqueeze.default)
VIEWS = (*RESHAPES, aten.expand.default, aten.permute.default, aten.slice.Tensor)
GENERATORS = (aten.full.default, primitives.iota)
FOLDS = (primitives.reduce, primitives.sum_in_double)
MATMULS = (aten.mm.default, aten.bmm.default)
_OTHERS = (
    *(aten._to_copy.default, aten.where.self, aten.cat.default, aten.constant_pad_nd.default),
    *(primitives.take, primitives.scan, primitives.bitcast),
)
FUNCTIONS = {x.name: x for x in f.ALL if x.name in primitives.ELEMENTWISE} | {
    "round": f.ROUNDEVEN,
    "remainder": f.REM,
    "floor_divide": f.FLOOR_DIV,
    "bitwise_and": f.AND,
    "bitwise_or": f.OR,
    "bitwise_xor": f.XOR,
    "bitwise_left_shift": f.SHIFT_LEFT,
    "bitwise_right_shift": f.SHIFT_RIGHT,
}
DTYPES = (
    *(torch.float32, torch.float64, torch.float16, torch.bfloat16),
    *(torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool),
)
_MOST_PIECES = 16
_MOST_BLOCKS = 3  # along the first axis, where copying each piece whole is quicker than choosing


def function_name(node: Node) -> str:
    """That of an elementwise primitive, or else empty."""
    space, name, *_ = f"{node.target}.".split(".")
    name = name if space == "aten" and name in primitives.ELEMENTWISE else ""
    mode = node.kwargs.get("rounding_mode") if name == "div" else None
    return f"{mode}_divide" if mode else name


def number_in(operand: object) -> object:
    """The number that fills it, if there is one."""
    is_filled = isinstance(operand, Node) and operand.target == aten.full.default
    return operand.args[1] if isinstance(operand, Node) and is_filled else operand


def _depends_on_data(size: int | torch.SymInt) -> bool:
    return isinstance(size, torch.SymInt) and size.node.hint is None


def refusal(node: Node) -> str | None:
    """Why no group can have the node."""
    is_known = node.target in (*VIEWS, *GENERATORS, *FOLDS, *MATMULS, *_OTHERS)
    name = function_name(node)
    if not (is_known or name in FUNCTIONS or name == "trunc") or node.op != "call_function":
        return "no kernel has this operator"
    if node.meta.keys() & {REFUSED, UNKNOWN} or not isinstance(result := value(node), Tensor):
        return "no kernel has this form of the operator"
    for x in (result, *map(value, node.all_input_nodes)):
        if isinstance(x, bool | torch.SymBool):
            return "it takes a bool that is known only at run time"
        if isinstance(x, Tensor) and x.dtype not in DTYPES:
            return f"it works on {x.dtype}"
        if isinstance(x, Tensor) and 0 in shape_of(x.shape):
            return "it works on an empty tensor"
        if isinstance(x, Tensor) and any(map(_depends_on_data, x.shape)):
            return "a size depends on data"
    return _refusal_of_arguments(node, name, result)


def _is_updated(node: Node) -> bool:
    return any(
        _is_updated(x) if x.target in RESHAPES else x.target == aten.slice_scatter.default
        for x in node.users
        if x.args and x.args[0] is node
    )


def _refusal_of_arguments(node: Node, name: str, result: Tensor) -> str | None:
    if node.target == aten.slice.Tensor and not behind(node, (ZERO,) * result.ndim, {}):
        return "a slice begins at a dynamic position"
    if node.target == aten.slice.Tensor and _is_updated(node):
        return "it is a part that is updated in place"
    if node.target == aten.cat.default:
        given = arguments(node)
        most = _MOST_PIECES if given["dim"] % result.ndim else _MOST_BLOCKS
        if len(given["tensors"]) > most:
            return f"it joins more than {most} tensors"
    if node.target == aten.constant_pad_nd.default and len(node.all_input_nodes) > 1:
        return "its padding is dynamic"
    if result.is_floating_point():
        return None
    if name in ("floor_divide", "remainder"):
        divisor = number_in(node.args[1])
        is_plain = type(divisor) is int and 0 < divisor <= torch.iinfo(result.dtype).max
        return None if is_plain else "it divides by integers that may not be positive"
    is_refused = name in ("fmod", "pow") or node.target in MATMULS
    return "no kernel has this operator for integers" if is_refused else None
