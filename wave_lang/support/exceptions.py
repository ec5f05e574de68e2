"""The errors that iree-turbine names. Each is a `WaveError`."""

from wave_lang.errors import WaveError

__all__ = ["MismatchedDeviceSetClearError", "NoCurrentDeviceError", "UnsupportedTorchDeviceError"]


class MismatchedDeviceSetClearError(WaveError, AssertionError):
    """A `Device` is cleared that is not the current one."""


class NoCurrentDeviceError(WaveError):
    """No `Device` is set in this thread."""


class UnsupportedTorchDeviceError(WaveError, ValueError):
    """No target runs on a PyTorch device."""
