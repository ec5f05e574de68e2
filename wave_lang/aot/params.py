"""Weights that stay outside the VMFB, and the files that hold them."""

from wave_lang._runtime.parameters.archive import (
    ParameterArchive,
    ParameterArchiveBuilder,
    ParameterArchiveEntry,
    externalize_module_parameters,
    save_module_parameters,
)

__all__ = [
    "ParameterArchive",
    "ParameterArchiveBuilder",
    "ParameterArchiveEntry",
    "externalize_module_parameters",
    "save_module_parameters",
]
