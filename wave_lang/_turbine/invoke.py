"""Calling a function of a context that the caller has made."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from wave_lang._turbine.device import Device

if TYPE_CHECKING:
    import iree.runtime as rt


def invoke_vm_function(
    device: Device,
    is_async: bool,
    vm_context: rt.VmContext,
    vm_function: rt.VmFunction,
    arg_list: rt.VmVariantList,
    ret_list: rt.VmVariantList,
    *,
    timer: Callable[[], float] = lambda: 0.0,
) -> float:
    """It has finished when this returns. The result is the time that it took, by `timer`."""
    start = timer()
    device._opened.invoke(vm_context, vm_function, arg_list, ret_list, is_async)
    return timer() - start
