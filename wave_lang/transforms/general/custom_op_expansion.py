"""Expanding the uses of `CustomOp`s in any module."""

from iree.compiler import ir

from wave_lang._export.emit.implementations import expand_custom_ops
from wave_lang._export.mlir.module import Module

__all__ = ["ExpandCustomOpsPass"]


class ExpandCustomOpsPass:
    def __init__(self, root_op: ir.Operation) -> None:
        self.root_op = root_op

    def run(self) -> None:
        expand_custom_ops(Module(self.root_op))
