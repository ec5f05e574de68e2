"""`export`, and what it returns."""

from __future__ import annotations

import os
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram

from wave_lang._files import replacing, scratch_folder
from wave_lang.aot.compiled_module import CompiledModule, ExportTargetDef, ImportPhase
from wave_lang.aot.fx_programs import FxPrograms
from wave_lang.aot.support.ir_utils import ModuleBuilderOptions
from wave_lang.aot.tensor_traits import DeviceAffinity
from wave_lang.errors import ExportError, OptionError

# The compiler is imported inside the functions, so that a server that only loads can do without.

FilePath = str | os.PathLike[str]


class _NotAModel(ExportError, TypeError):
    pass


def export(
    mdl: torch.nn.Module | ExportedProgram | FxPrograms | type[CompiledModule],
    /,
    *example_args: Any,
    args: Sequence[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
    module_name: str | None = None,
    function_name: str | None = None,
    strict_export: bool = False,
    import_symbolic_shape_expressions: bool = False,
    arg_device: Mapping[int, DeviceAffinity] | None = None,
    weight_dtype: torch.dtype | None = None,
) -> ExportOutput:
    """Capture a model with `torch.export`, and import it with its weights as they are now."""
    from wave_lang.aot._capture import capture

    if example_args:
        if args is not None:
            raise OptionError("export got examples both by position and in args=", "use args=")
        warnings.warn("pass the examples as args=(...)", DeprecationWarning, stacklevel=2)
        args = example_args
    options = ModuleBuilderOptions(import_symbolic_shape_expressions, weight_dtype)
    if isinstance(mdl, type) and issubclass(mdl, CompiledModule):
        if weight_dtype:
            raise OptionError(
                "weight_dtype is given for a CompiledModule, which has options of its own",
                "declare the class with options=ModuleBuilderOptions(weight_dtype=...)",
            )
        return ExportOutput(None, mdl())
    if isinstance(mdl, torch.nn.Module):
        mdl = capture(mdl, args, kwargs, dynamic_shapes, strict_export)
    elif not isinstance(mdl, ExportedProgram | FxPrograms):
        raise _NotAModel(
            f"export cannot take a {type(mdl).__name__}",
            "pass an nn.Module, an ExportedProgram, FxPrograms or a subclass of CompiledModule",
        )
    elif args or kwargs or dynamic_shapes:
        raise OptionError(
            f"an {type(mdl).__name__} has its examples and shapes already",
            "give args, kwargs and dynamic_shapes where the model is captured",
        )
    if isinstance(mdl, FxPrograms):
        programs = mdl.programs
    else:
        programs = {function_name or "main": ExportTargetDef(mdl, arg_device=arg_device)}
    return ExportOutput(
        None, CompiledModule._of_programs(module_name or "module", programs, options)
    )


class ExportOutput:
    """An imported model, ready to compile."""

    def __init__(
        self, session: Any, compiled_module: CompiledModule, *, importer_uses_session: bool = False
    ) -> None:
        self._session, self.compiled_module = session, compiled_module
        self._module = CompiledModule.get_module_builder(compiled_module)._module

    @property
    def session(self) -> Any:
        """IREE's compiler session. The flags that are set on it are used by `compile`."""
        from wave_lang.bindings.module import new_session

        self._session = self._session or new_session()
        return self._session

    @property
    def mlir_module(self) -> Any:
        """The module's MLIR operation. Changes to it are compiled."""
        return self._module.operation

    def verify(self) -> None:
        self.mlir_module.verify()

    def print_readable(self, large_elements_limit: int = 50) -> None:
        print(self._module.text(large_elements_limit))

    def import_to(self, import_to: ImportPhase | str | None) -> None:
        CompiledModule.run_import(self.compiled_module, import_to)

    def save_mlir(self, file_path: FilePath) -> None:
        """Write MLIR that `iree-compile` accepts: bytecode for `.mlirbc`, else text."""
        CompiledModule.save_mlir(self.compiled_module, file_path)

    def compile(
        self,
        save_to: Any,
        *,
        target_backends: str | Sequence[str] | None = ("llvm-cpu",),
        target_cpu: str | None = None,
        target: str | None = None,
    ) -> Any:
        """Write a VMFB for this CPU, for `target_cpu`, or for the GPU that `target` names.

        `save_to` is a path or IREE's `Output`. With None, a new `Output` is returned, whose
        `map_memory()` is the VMFB.
        """
        from wave_lang.aot import _compile, _target
        from wave_lang.bindings.module import memory_output

        is_path = isinstance(save_to, str | os.PathLike)
        if not (is_path or save_to is None or hasattr(save_to, "map_memory")):
            raise OptionError(
                f"save_to is of type {type(save_to).__name__}", "give a path, or None"
            )
        flags = self._session.get_flags(non_default_only=True) if self._session else ()
        chosen = _target.choose(target, target_backends, target_cpu, flags)
        if is_path:
            with replacing(save_to) as draft:
                _compile.compile_module(self._module, chosen, draft)
            return None
        with scratch_folder() as folder:
            _compile.compile_module(self._module, chosen, path := Path(folder, "model.vmfb"))
            if save_to is None:
                return memory_output(path.read_bytes())
            save_to.write(path.read_bytes())
        save_to.keep()
        return None
