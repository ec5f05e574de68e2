"""A dimension that is shared out like another."""

from wave_lang.frontend.constraints import SymbolicAlias

__all__ = ["SymbolicAlias"]
