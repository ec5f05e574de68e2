"""`export` and its result, where iree-turbine has them."""

from wave_lang._turbine.exporter import ExportOutput, export

__all__ = ["ExportOutput", "export"]
