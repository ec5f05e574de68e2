"""Chooses how an operator is taken apart: by a rule of ours, or else by one of PyTorch's."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from wave_lang import _pytorch
from wave_lang._export.decompose import primitives
from wave_lang._export.decompose.rules import RULES, complexes
from wave_lang._export.decompose.sizes import SYMBOLIC, Unsupported
from wave_lang._export.decompose.tracer import aten, untraced
from wave_lang._export.emit.operators import scalars
from wave_lang._export.types import shape_of
from wave_lang._pytorch import pytree

ELEMENTWISE = frozenset(
    overload
    for name in scalars.FUNCTIONS - {"copy", "trunc_divide"}
    for overload in getattr(aten, name).op_overloads()
    if overload._overloadname.removesuffix("_mode")
    in ("default", "Tensor", "Scalar", "Tensor_Tensor", "Tensor_Scalar", "Scalar_Tensor")
    and any(isinstance(x.type, torch.TensorType) for x in overload._schema.arguments)
)
BASIC = ELEMENTWISE | {
    # Lowered in `emit`
    aten._assert_scalar.default,
    aten._to_copy.default,
    aten.complex.default,
    aten.expand.default,
    aten.full.default,
    aten.reshape.default,
    aten.slice_scatter.default,
    aten.where.self,
    # Lowered by IREE
    aten.bmm.default,
    aten.cat.default,
    aten.constant_pad_nd.default,
    aten.convolution.default,
    aten.mm.default,
    aten.permute.default,
    aten.slice.Tensor,
    aten.squeeze.dim,
    aten.unsqueeze.default,
}


def _is_empty(x: Any) -> bool:
    return isinstance(x, Tensor) and 0 in shape_of(x.shape)


def _is_complex(x: Any) -> bool:
    return isinstance(x, complex) or (isinstance(x, Tensor) and x.is_complex())


def _is_foreign(func: Any) -> bool:
    is_described = func in _pytorch.decomposition_table or func in (
        primitives.strided,
        primitives.strided_scatter,
    )
    return func.namespace not in ("aten", "prims") and not is_described


def is_settled(func: Any, args: Sequence[Any], values: Sequence[Any]) -> bool:
    """Whether a node with these operands and results plainly stays as it is."""
    if _is_foreign(func):
        return True
    is_ordinary = not any(_is_empty(x) or _is_complex(x) for x in values)
    return func in BASIC and func not in RULES and is_ordinary and not _numbers(func, args)


def is_known(func: Any) -> bool:
    is_composite = func.has_kernel_for_dispatch_key(_pytorch.DispatchKey.CompositeImplicitAutograd)
    return func in BASIC or func in RULES or func in _pytorch.decomposition_table or is_composite


def expand(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """NotImplemented for a use of an operator that is basic."""
    operands = pytree.tree_leaves((args, kwargs))
    if any(isinstance(x, Tensor) and x.layout != torch.strided for x in operands):
        raise Unsupported("on a sparse tensor")
    if (found := _if_empty(func, args, kwargs, operands)) is not None:
        return found
    is_basic = func in BASIC or func.namespace == "wave_lang"
    is_complex = any(map(_is_complex, operands)) or getattr(
        kwargs.get("dtype"), "is_complex", False
    )
    if is_complex and (found := complexes.expand(func, args, kwargs)) is not NotImplemented:
        return found
    if func in RULES and (found := RULES[func](*args, **kwargs)) is not NotImplemented:
        return found
    if is_basic:
        if is_complex and func is not primitives.part:
            raise Unsupported("on complex numbers")
        return _with_tensors(func, args, kwargs) if func in ELEMENTWISE else NotImplemented
    if func.namespace == "prims" and hasattr(func, "impl_aten"):
        return func.impl_aten(*args, **kwargs)
    if func in _pytorch.decomposition_table:
        found = _pytorch.decomposition_table[func](*args, **kwargs)
    if func not in _pytorch.decomposition_table or found is NotImplemented:
        found = func.decompose(*args, **kwargs)
    if found is NotImplemented:
        raise Unsupported
    return found


def _if_empty(func: Any, args: Any, kwargs: Any, operands: Sequence[Any]) -> Any:
    """The results, if they have no elements."""
    if (
        not any(map(_is_empty, operands))
        or not func._schema.returns
        or func is aten.complex.default
    ):
        return None
    with untraced():
        found = func(*args, **kwargs)
    if not all(map(_is_empty, pytree.tree_leaves(found))):
        return None
    return pytree.tree_map(lambda x: torch.full(x.shape, 0, dtype=x.dtype), found)


def _numbers(func: Any, args: Sequence[Any]) -> set[int]:
    """Where a number stands for a tensor, but for the commonest uses, which IREE imports well."""
    found = {
        position
        for position, (parameter, x) in enumerate(zip(func._schema.arguments, args, strict=False))
        if isinstance(parameter.type, torch.TensorType) and not isinstance(x, Tensor)
    }
    common = (aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.div.Tensor)
    return set() if func in common and found == {1} else found


def _with_tensors(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if not (numbers := _numbers(func, args)):
        return NotImplemented
    dtype = torch.result_type(
        *(x.node.pytype() if isinstance(x, SYMBOLIC) else x for x in args[:2])
    )
    tensors = (torch.full([], x, dtype=dtype) if i in numbers else x for i, x in enumerate(args))
    return func(*tensors, **kwargs)
