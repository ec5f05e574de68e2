"""`CompiledModule`: a class whose members become the globals and functions of one module."""

from wave_lang._export.options import ImportPhase
from wave_lang._turbine.compiled_module import CompiledModule, ExportTargetDef

__all__ = ["CompiledModule", "ExportTargetDef", "ImportPhase"]
