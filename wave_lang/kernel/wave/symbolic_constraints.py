"""A dimension that is shared out like another."""

from wave_lang._language.constraints import SymbolicAlias

__all__ = ["SymbolicAlias"]
