"""`Launchable`: a module that is called on PyTorch's tensors, and is loaded for each device."""

from wave_lang._turbine.launchable import Launchable

__all__ = ["Launchable"]
