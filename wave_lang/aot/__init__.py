"""Export a PyTorch model, kernels included, to one file, and load it again."""

import importlib
from typing import TYPE_CHECKING

from wave_lang._runtime.installation import require_compiler
from wave_lang._runtime.model import LoadedModel, load

if TYPE_CHECKING:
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
    from wave_lang.aot.exporter import ExportOutput, export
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

_MODULES = (
    "params",
    "tensor_traits",
    "exporter",
    "builtins",
    "compiled_module",
    "decompositions",
    "fx_programs",
)


def __getattr__(name: str) -> object:
    """The other names come when they are asked for, so that loading needs no PyTorch."""
    if name in __all__ or name in _MODULES:
        require_compiler(f"aot.{name}")
        for own in [name] if name in _MODULES else _MODULES:
            module = importlib.import_module(f"{__name__}.{own}")
            if own == name or name in module.__all__:
                return globals().setdefault(name, module if own == name else getattr(module, name))
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
