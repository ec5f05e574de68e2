"""A device of IREE's runtime, with what is needed to compile for it."""

from wave_lang._turbine.device import Device, DeviceState, get_device_from_torch, get_vm_instance

__all__ = ["Device", "DeviceState", "get_device_from_torch", "get_vm_instance"]
