"""Operators that speak to IREE. In eager mode they compute nothing."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor

from wave_lang._export.mlir import building
from wave_lang._turbine.custom_ops.builders import KernelBuilder
from wave_lang._turbine.custom_ops.custom import CustomOp, def_library
from wave_lang._turbine.custom_ops.selection import KernelSelection
from wave_lang.support import debugging

_register = CustomOp.register(library=def_library("iree"))


class _Trace(CustomOp):
    signature = "trace_tensor(str trace_key, Tensor tensor) -> ()"

    def eager_execute(self, *args: Any) -> None:
        debugging.trace_tensor_callback(*args)

    def select(self, sel: KernelSelection) -> None:
        sel.attr_str(0)
        sel.arg_tensor(1)

    def generate(self, ksel: KernelSelection, kb: KernelBuilder) -> None:
        building.trace_tensors(ksel.arg_descs[0].v, [kb.arg_value(1)])
        kb.yield_results()


def _marker(name: str, operation: str, has_device: bool) -> Callable[..., Tensor]:
    """An operator that gives its tensor back, through one of IREE's."""

    class Marker(CustomOp):
        signature = f"{name}({'str moniker, ' * has_device}Tensor tensor) -> Tensor"

        def eager_execute(self, *args: Tensor) -> Tensor:
            return args[-1].clone()

        def select(self, sel: KernelSelection) -> None:
            if has_device:
                sel.attr_str(0)
            given = sel.arg_tensor(int(has_device))
            given.specialize_all_dims()
            sel.return_tensor(given.t).specialize_all_dims()

        def generate(self, ksel: KernelSelection, kb: KernelBuilder) -> None:
            x = kb.arg_value(int(has_device))
            where = {"target": building.promise(ksel.arg_descs[0].v)} if has_device else {}
            made = building.create(operation, [x, *building.dynamic_sizes(x)], [x.type], **where)
            kb.yield_results(made.result)

    operator: Callable[..., Tensor] = _register(Marker)
    return operator


trace_tensor = _register(_Trace)
transfer_to_logical_device = _marker("transfer_to_logical_device", "flow.tensor.transfer", True)
barrier_on_logical_device = _marker("barrier_on_logical_device", "flow.tensor.barrier", True)
compute_barrier_start = _marker(
    "compute_barrier_start", "iree_tensor_ext.compute_barrier.start", False
)
compute_barrier_end = _marker("compute_barrier_end", "iree_tensor_ext.compute_barrier.end", False)
