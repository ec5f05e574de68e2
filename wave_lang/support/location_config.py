"""How much of each operation's origin goes into the MLIR."""

from wave_lang._location import LocationCaptureConfig, LocationCaptureLevel

__all__ = ["LocationCaptureConfig", "LocationCaptureLevel"]
