"""Several programs that share their weights, and become the entry points of one module."""

from wave_lang._turbine.fx_programs import FxPrograms, FxProgramsBuilder

__all__ = ["FxPrograms", "FxProgramsBuilder"]
