"""Helpers for a `CustomOp` that wraps a kernel's MLIR."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from iree.compiler import ir

__all__ = ["get_kernel_name", "get_wave_module_body_asm"]


def get_wave_module_body_asm(module: ir.Module) -> str:
    """The text of the operations in a parsed module, to be put into another."""
    return "\n".join(op.get_asm(use_local_scope=True) for op in module.body.operations)


def get_kernel_name(
    prefix: str,
    dims: Mapping[str, int],
    dtypes: Mapping[str, str],
    tensor_dim_orders: Mapping[str, Sequence[str]],
) -> str:
    """A name with each tensor's sizes and dtype in it. A negative size is dynamic."""
    parts = [prefix]
    for tensor, order in tensor_dim_orders.items():
        parts += (f"{dim}_{dims[dim] if dims[dim] >= 0 else 'dyn'}" for dim in order)
        parts.append(dtypes[tensor])
    return "_".join(parts)
