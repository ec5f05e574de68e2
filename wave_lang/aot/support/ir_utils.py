"""Options of a module and of its globals."""

from wave_lang._export.options import GlobalAttributes, ModuleBuilderOptions

__all__ = ["GlobalAttributes", "ModuleBuilderOptions"]
