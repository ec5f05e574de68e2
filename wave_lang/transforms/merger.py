"""Moving the contents of one module into another."""

from wave_lang.bindings.merger import Merger

__all__ = ["Merger"]
