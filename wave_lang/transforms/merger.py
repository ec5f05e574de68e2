"""Moving the contents of one module into another."""

from wave_lang._turbine.merger import Merger

__all__ = ["Merger"]
