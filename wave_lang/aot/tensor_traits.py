"""Tags that tell the exporter where a tensor is to live."""

from wave_lang._runtime.parameters.traits import (
    DeviceAffinity,
    DeviceTensorTrait,
    ExternalTensorTrait,
)

__all__ = ["DeviceAffinity", "DeviceTensorTrait", "ExternalTensorTrait"]
