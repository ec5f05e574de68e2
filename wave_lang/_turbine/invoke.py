"""Calling a function of a context that the caller has made."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from wave_lang._turbine.device import Device


def invoke_vm_function(
    device: Device,
    is_async: bool,
    vm_context: Any,
    vm_function: Any,
    arg_list: Any,
    ret_list: Any,
    *,
    timer: Callable[[], float] = lambda: 0.0,
) -> float:
    """It has finished when this returns. The result is the time that it took, by `timer`."""
    start = timer()
    device._opened.invoke(vm_context, vm_function, arg_list, ret_list, is_async)
    return timer() - start
