"""Export a PyTorch model, kernels included, to one file, and load it again."""

from wave_lang._runtime.model import LoadedModel, load
from wave_lang._turbine.exporter import ExportOutput, export
from wave_lang.aot import builtins, decompositions
from wave_lang.aot.builtins import (
    IREE,
    AbstractBool,
    AbstractF32,
    AbstractF64,
    AbstractI32,
    AbstractI64,
    AbstractIndex,
    AbstractTensor,
    abstractify,
    export_buffers,
    export_global,
    export_global_tree,
    export_parameters,
    jittable,
)
from wave_lang.aot.compiled_module import CompiledModule
from wave_lang.aot.decompositions import current_aot_decompositions, extend_aot_decompositions
from wave_lang.aot.fx_programs import FxPrograms, FxProgramsBuilder
from wave_lang.aot.params import (
    ParameterArchive,
    ParameterArchiveBuilder,
    ParameterArchiveEntry,
    externalize_module_parameters,
    save_module_parameters,
)
from wave_lang.aot.tensor_traits import DeviceAffinity, DeviceTensorTrait, ExternalTensorTrait

__all__ = [
    "IREE",
    "AbstractBool",
    "AbstractF32",
    "AbstractF64",
    "AbstractI32",
    "AbstractI64",
    "AbstractIndex",
    "AbstractTensor",
    "CompiledModule",
    "DeviceAffinity",
    "DeviceTensorTrait",
    "ExportOutput",
    "ExternalTensorTrait",
    "FxPrograms",
    "FxProgramsBuilder",
    "LoadedModel",
    "ParameterArchive",
    "ParameterArchiveBuilder",
    "ParameterArchiveEntry",
    "abstractify",
    "builtins",
    "current_aot_decompositions",
    "decompositions",
    "export",
    "export_buffers",
    "export_global",
    "export_global_tree",
    "export_parameters",
    "extend_aot_decompositions",
    "externalize_module_parameters",
    "jittable",
    "load",
    "save_module_parameters",
]
