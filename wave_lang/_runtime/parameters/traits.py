"""Tags that tell the exporter where a tensor is to live."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from torch import Tensor

from wave_lang._tensors import identity_of


@dataclass(frozen=True)
class DeviceAffinity:
    """A logical device, for an argument."""

    ordinal: int
    queues: Sequence[int | str] | None = None


@dataclass
class DeviceTensorTrait:
    """Puts a tensor's global on a logical device."""

    ordinal: int
    queues: Sequence[int | str] | None = None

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


# Tags are pickled with their tensors, so they go by their public names.
for _tag in (DeviceAffinity, DeviceTensorTrait, ExternalTensorTrait):
    _tag.__module__ = "wave_lang.aot.tensor_traits"


def externalize(tensors: Iterable[tuple[str, Tensor]], scope: str) -> None:
    """A tied weight is tagged with the first of its names."""
    names: dict[object, list[str]] = {}
    for name, tensor in tensors:
        own = vars(tensor)["_wave_names"] = names.setdefault(identity_of(tensor), [])
        own.append(name)
        ExternalTensorTrait(scope, own[0]).set(tensor)


def aliases_of(tensor: Tensor, trait: ExternalTensorTrait) -> list[str]:
    """The other names of a tied weight."""
    names = getattr(tensor, "_wave_names", [])
    return names[1:] if names[:1] == [trait.external_name] else []
