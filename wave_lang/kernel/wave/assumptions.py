"""Promises about dynamic sizes."""

from wave_lang._language.constraints import Assumption

__all__ = ["Assumption"]
