"""Calling a function of a context that the caller has made."""

from wave_lang._turbine.device import invoke_vm_function

__all__ = ["invoke_vm_function"]
