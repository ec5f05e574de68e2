"""From an operator in MLIR to what implements it: a kernel, a prepack, or its author's own MLIR.

A module may have been edited, or read from text, so it has only PyTorch's name for an operator.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch

from wave_lang._export.mlir.building import create, ir, quoted
from wave_lang._export.mlir.module import Module, Use
from wave_lang._export.types import TorchType
from wave_lang._torch.implementations import implementation_of
from wave_lang._torch.operator import KernelOperator

T = TypeVar("T")


@dataclass(frozen=True)
class Expansion:
    """What implements a `CustomOp`. `expand` puts its MLIR in the place of one use."""

    expand: Callable[[Module, Use], None]


def implementation_in_mlir(operator: str, kind: type[T]) -> T | None:
    """`operator` is like `torch.wave_kernels.matmul_0`."""
    dialect, *path = f"{operator}.default".split(".")[:4]
    found: object = torch.ops
    # `getattr` would make a namespace of any name. What carries an implementation is there already.
    for part in path:
        found = getattr(found, "__dict__", {}).get(part)
    return implementation_of(found, kind) if dialect == "torch" else None


def use_kernel(kernel: KernelOperator, operands: Sequence[ir.Value], result: TorchType) -> ir.Value:
    """At the current insertion point."""
    name = quoted(f"torch.{kernel.overload}".removesuffix(".default"))
    return create("torch.operator", operands, [result.text], name=name).result


def uses_of(module: Module, kind: type[T]) -> list[tuple[Use, T]]:
    uses = module.uses(lambda operator: implementation_in_mlir(operator, kind) is not None)
    return [(use, found) for use in uses if (found := implementation_in_mlir(use.operator, kind))]


def expand_custom_ops(module: Module) -> None:
    uses = uses_of(module, Expansion)
    for use, expansion in uses:
        expansion.expand(module, use)
    if uses:
        module.remove_unused()
