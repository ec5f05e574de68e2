"""Makes tensors on the device that kernels run on."""

from collections.abc import Callable, Sequence

import torch

from wave_lang._runtime import drivers
from wave_lang.kernel.wave.utils.run_utils import get_default_arch

__all__ = [
    "device_arange",
    "device_empty",
    "device_full",
    "device_ones",
    "device_randint",
    "device_randn",
    "device_randperm",
    "device_tensor",
    "device_zeros",
    "get_default_device",
    "quantized_tensor",
    "to_default_device",
]


def get_default_device() -> str:
    return "cuda" if drivers.visible_target() and get_default_arch()[:2] in ("sm", "gf") else "cpu"


def to_default_device(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(get_default_device())


def quantized_tensor(shape: Sequence[int], dtype: torch.dtype, scale: float) -> torch.Tensor:
    """Random whole numbers: normal ones times `scale`, limited to that size and rounded up."""
    return (device_randn(shape, dtype=dtype).clamp(-1, 1) * scale).ceil()


def _on_device(factory: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    def make(*args: object, **kwargs: object) -> torch.Tensor:
        return to_default_device(factory(*args, **kwargs))

    return make


device_arange = _on_device(torch.arange)
device_empty = _on_device(torch.empty)
device_full = _on_device(torch.full)
device_ones = _on_device(torch.ones)
device_randint = _on_device(torch.randint)
device_randn = _on_device(torch.randn)
device_randperm = _on_device(torch.randperm)
device_tensor = _on_device(torch.tensor)
device_zeros = _on_device(torch.zeros)
