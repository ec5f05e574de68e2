"""Tags that tell the exporter where a tensor is to live."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor


@dataclass(frozen=True)
class DeviceAffinity:
    """A logical device, for an argument."""

    ordinal: int
    queues: Sequence[Any] | None = None


@dataclass
class DeviceTensorTrait:
    """Puts a tensor's global on a logical device."""

    ordinal: int
    queues: Sequence[Any] | None = None

    @staticmethod
    def get(from_tensor: Tensor) -> DeviceTensorTrait | None:
        return getattr(from_tensor, "_wave_device", None)

    def set(self, to_tensor: Tensor) -> None:
        vars(to_tensor)["_wave_device"] = self


@dataclass
class ExternalTensorTrait:
    """Makes a tensor a reference to an entry of an archive. An empty scope is "model"."""

    external_scope: str
    external_name: str

    @staticmethod
    def get(from_tensor: Tensor) -> ExternalTensorTrait | None:
        return getattr(from_tensor, "_wave_external", None)

    def set(self, to_tensor: Tensor) -> None:
        vars(to_tensor)["_wave_external"] = self


def _aliases(tensor: Tensor, trait: ExternalTensorTrait) -> list[str]:
    """The other names of a tied weight."""
    names = getattr(tensor, "_wave_names", [])
    return names[1:] if names[:1] == [trait.external_name] else []
