"""`export` and its result, where iree-turbine has them."""

from wave_lang.aot._export import ExportOutput, export

__all__ = ["ExportOutput", "export"]
