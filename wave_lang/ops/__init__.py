"""Ready-made custom operators."""

from wave_lang.ops import iree

__all__ = ["iree"]
