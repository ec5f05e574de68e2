"""The table of decompositions that export applies first."""

from wave_lang._export.decompose.table import current_aot_decompositions, extend_aot_decompositions

__all__ = ["current_aot_decompositions", "extend_aot_decompositions"]
