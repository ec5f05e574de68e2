"""Chooses how an operator is decomposed: by a rule of ours, or else by one of PyTorch's."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from wave_lang import _pytorch
from wave_lang._export.decompose import primitives
from wave_lang._export.decompose.rules import complexes, rule_for, rule_table
from wave_lang._export.decompose.sizes import SYMBOLIC, Unsupported
from wave_lang._export.decompose.tracer import Args, Kwargs, Operator, aten, untraced
from wave_lang._export.types import shape_of
from wave_lang._pytorch import pytree

_FINAL = primitives.take, primitives.put
"""Their rules serve only the uses in other rules."""
_FUNCTIONAL = ("default", "Tensor", "Scalar", "Tensor_Tensor", "Tensor_Scalar", "Scalar_Tensor")
_OTHER_PRIMITIVES = {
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


@functools.cache
def _elementwise() -> frozenset[Operator]:
    return frozenset(
        overload
        for name in primitives.ELEMENTWISE
        for overload in getattr(aten, name).op_overloads()
        if _pytorch.overload_name(overload).removesuffix("_mode") in _FUNCTIONAL
        and any(map(_is_tensor, _pytorch.schema_of(overload).arguments))
    )


def _is_tensor(parameter: torch.Argument) -> bool:
    return isinstance(parameter.type, torch.TensorType)


def _is_primitive(func: Operator) -> bool:
    return func in _OTHER_PRIMITIVES or func in _elementwise()


def _is_empty(x: object) -> bool:
    return isinstance(x, Tensor) and 0 in shape_of(x.shape)


def _is_foreign(func: Operator) -> bool:
    is_described = func not in _FINAL and (rule_for(func) or func in _pytorch.decomposition_table)
    return func.namespace not in ("aten", "prims") and not is_described


def is_legal(func: Operator, args: Args, values: Sequence[object]) -> bool:
    """Whether a node with these operands and results plainly stays as it is."""
    if _is_foreign(func):
        return True
    is_ordinary = not any(_is_empty(x) or complexes.is_complex(x) for x in values)
    is_final = _is_primitive(func) and func not in rule_table()
    return is_final and is_ordinary and not _numbers(func, args)


def is_known(func: Operator) -> bool:
    is_composite = func.has_kernel_for_dispatch_key(_pytorch.DispatchKey.CompositeImplicitAutograd)
    has_rule = func in rule_table() or func in _pytorch.decomposition_table
    return _is_primitive(func) or has_rule or is_composite


def expand(func: Operator, args: Args, kwargs: Kwargs) -> object:
    """NotImplemented for a use of a primitive that stays."""
    operands = pytree.tree_leaves((args, kwargs))
    if any(isinstance(x, Tensor) and x.layout != torch.strided for x in operands):
        raise Unsupported("on a sparse tensor")
    if (found := _if_empty(func, args, kwargs, operands)) is not None:
        return found
    gives_complex = getattr(kwargs.get("dtype"), "is_complex", False)
    is_complex = gives_complex or any(map(complexes.is_complex, operands))
    if is_complex and (found := complexes.expand(func, args, kwargs)) is not NotImplemented:
        return found
    if (rule := rule_for(func)) and (found := rule(*args, **kwargs)) is not NotImplemented:
        return found
    if _is_primitive(func) or func.namespace == "wave_lang":
        if is_complex and func is not primitives.part:
            raise Unsupported("on complex numbers")
        return _with_tensors(func, args, kwargs) if func in _elementwise() else NotImplemented
    if func.namespace == "prims" and hasattr(func, "impl_aten"):
        return func.impl_aten(*args, **kwargs)
    if func in _pytorch.decomposition_table:
        found = _pytorch.decomposition_table[func](*args, **kwargs)
    if func not in _pytorch.decomposition_table or found is NotImplemented:
        found = func.decompose(*args, **kwargs)
    if found is NotImplemented:
        raise Unsupported
    return found


def _if_empty(func: Operator, args: Args, kwargs: Kwargs, operands: Sequence[object]) -> object:
    """The results, if they have no elements."""
    has_empty = any(map(_is_empty, operands))
    if not has_empty or not _pytorch.schema_of(func).returns or func is aten.complex.default:
        return None
    with untraced():
        found = func(*args, **kwargs)
    if not all(map(_is_empty, pytree.tree_leaves(found))):
        return None
    return pytree.tree_map(lambda x: torch.full(x.shape, 0, dtype=x.dtype), found)


def _numbers(func: Operator, args: Args) -> set[int]:
    """Where a number stands for a tensor, but for the commonest uses, which IREE imports well."""
    pairs = enumerate(zip(_pytorch.schema_of(func).arguments, args, strict=False))
    found = {i for i, (formal, x) in pairs if _is_tensor(formal) and not isinstance(x, Tensor)}
    common = (aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.div.Tensor)
    return set() if func in common and found == {1} else found


def _with_tensors(func: Operator, args: Args, kwargs: Kwargs) -> object:
    if not (numbers := _numbers(func, args)):
        return NotImplemented
    stand_ins = (x.node.pytype() if isinstance(x, SYMBOLIC) else x for x in args[:2])
    dtype = torch.result_type(*stand_ins)
    tensors = (torch.full([], x, dtype=dtype) if i in numbers else x for i, x in enumerate(args))
    return func(*tensors, **kwargs)
