"""Export a PyTorch model, kernels included, to one file, and load it again."""

from wave_lang.aot._export import ExportOutput, export
from wave_lang.aot._load import LoadedModel, load

__all__ = ["ExportOutput", "LoadedModel", "export", "load"]
