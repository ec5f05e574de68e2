"""Expanding the uses of `CustomOp`s in any module."""

from typing import Any

from wave_lang._export.mlir.module import Module
from wave_lang._turbine.custom_ops.expansion import expand_custom_ops

__all__ = ["ExpandCustomOpsPass"]


class ExpandCustomOpsPass:
    def __init__(self, root_op: Any) -> None:
        self.root_op = root_op

    def run(self) -> None:
        expand_custom_ops(Module(self.root_op))
