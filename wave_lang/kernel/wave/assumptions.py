"""Promises about dynamic sizes."""

from wave_lang.frontend.constraints import Assumption

__all__ = ["Assumption"]
