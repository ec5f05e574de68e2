"""`export`, and what it returns. They check their arguments, and call `_export.pipeline`."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from torch.export import ExportedProgram

from wave_lang import _progress
from wave_lang._export.options import ImportPhase, ModuleBuilderOptions
from wave_lang._files import replacing, scratch_folder
from wave_lang._runtime._native import is_forked_child
from wave_lang._runtime.parameters.traits import DeviceAffinity
from wave_lang._runtime.report import Report
from wave_lang._turbine.compiled_module import CompiledModule, ExportTargetDef
from wave_lang._turbine.fx_programs import FxPrograms
from wave_lang.errors import ExportError, OptionError

if TYPE_CHECKING:
    from iree.compiler import ir
    from iree.compiler.api import Output, Session

# The compiler is imported inside the functions, so that a server that only loads can do without.

FilePath = str | os.PathLike[str]


class _NotAModel(ExportError, TypeError):
    pass


def export(
    mdl: torch.nn.Module | ExportedProgram | FxPrograms | type[CompiledModule],
    /,
    *example_args: object,
    args: Sequence[object] | None = None,
    kwargs: Mapping[str, object] | None = None,
    dynamic_shapes: object = None,
    module_name: str | None = None,
    function_name: str | None = None,
    strict_export: bool = False,
    import_symbolic_shape_expressions: bool = False,
    arg_device: Mapping[int, DeviceAffinity] | None = None,
    weight_dtype: torch.dtype | None = None,
    weight_format: str | None = None,
) -> ExportOutput:
    """Capture a model with `torch.export`, and import it with its weights as they are now."""
    from wave_lang._export import pipeline
    from wave_lang._export.capture.trace import capture

    if example_args:
        if args is not None:
            raise OptionError("export got examples both by position and in args=", "use args=")
        warnings.warn("pass the examples as args=(...)", DeprecationWarning, stacklevel=2)
        args = example_args
    options = ModuleBuilderOptions(import_symbolic_shape_expressions, weight_dtype, weight_format)
    of_capture = {
        "args": args,
        "kwargs": kwargs,
        "dynamic_shapes": dynamic_shapes,
        "strict_export": strict_export,
    }
    of_function = {"function_name": function_name, "arg_device": arg_device}
    if isinstance(mdl, type) and issubclass(mdl, CompiledModule):
        _refuse(of_capture | of_function, "a CompiledModule", "state it in the class's members")
        return ExportOutput(None, _instance(mdl, module_name, options))
    if isinstance(mdl, torch.nn.Module):
        with one_thread_if_forked(), _progress.step("Tracing the model"):
            mdl = capture(mdl, args, kwargs, dynamic_shapes, strict_export)
    elif isinstance(mdl, ExportedProgram | FxPrograms):
        what = f"an {type(mdl).__name__}, which has its examples and shapes already"
        _refuse(of_capture, what, "give it where the model is captured")
    else:
        raise _NotAModel(
            f"export cannot take a {type(mdl).__name__}",
            "pass an nn.Module, an ExportedProgram, FxPrograms or a subclass of CompiledModule",
        )
    if isinstance(mdl, FxPrograms):
        _refuse(of_function, "FxPrograms", "give name= and arg_device= to export_program")
        programs = {name: ExportTargetDef.of(x) for name, x in mdl.programs.items()}
    else:
        programs = {function_name or "main": ExportTargetDef(mdl, arg_device=arg_device)}
    name = module_name or "module"
    entries = {key: pipeline.EntryPoint(x.target, x.arg_device) for key, x in programs.items()}
    with one_thread_if_forked():
        exported = pipeline.export_programs(name, entries, options)
    return ExportOutput(None, CompiledModule._around(exported, name, programs))


def _refuse(arguments: Mapping[str, object], what: str, cure: str) -> None:
    for name, value in arguments.items():
        if isinstance(value, torch.Tensor) or value:
            raise OptionError(f"{name} is given for {what}", f"leave it out, and {cure}")


def _instance(
    kind: type[CompiledModule], name: str | None, options: ModuleBuilderOptions
) -> CompiledModule:
    """The name, and each option that is set, win over the class's own."""
    own = CompiledModule.get_class_info(kind)
    if name or options != ModuleBuilderOptions():
        options = replace(own.options, **{key: x for key, x in vars(options).items() if x})
        name = name or own.ir_module_name
        kind = type(kind.__name__, (kind,), {}, export_name=name, options=options)
    with one_thread_if_forked():
        return kind()


@contextmanager
def one_thread_if_forked() -> Iterator[None]:
    """A forked child would wait for ever for its parent's OpenMP threads."""
    count = torch.get_num_threads() if is_forked_child() else 1
    if count > 1:
        torch.set_num_threads(1)
    try:
        yield
    finally:
        if count > 1:
            torch.set_num_threads(count)


class ExportOutput:
    """An imported model, ready to compile."""

    def __init__(
        self,
        session: Session | None,
        compiled_module: CompiledModule,
        *,
        importer_uses_session: bool = False,
    ) -> None:
        self._session, self.compiled_module = session, compiled_module
        self._export = CompiledModule.get_info(compiled_module).export

    @property
    def session(self) -> Session:
        """IREE's compiler session. The flags that are set on it are used by `compile`."""
        from wave_lang._export.mlir.module import new_session

        self._session = self._session or new_session()
        return self._session

    @property
    def mlir_module(self) -> ir.Operation:
        """The module's MLIR operation. Changes to it are compiled."""
        return self._export.module.operation

    def report(self) -> Report:
        """For each layer, its kernels on a CPU, or the reason that it has none."""
        return self._export.report()

    def verify(self) -> None:
        self.mlir_module.verify()

    def print_readable(self, large_elements_limit: int = 50) -> None:
        print(self._export.module.text(large_elements_limit))

    def import_to(self, import_to: ImportPhase | str | None) -> None:
        CompiledModule.run_import(self.compiled_module, import_to)

    def save_mlir(self, file_path: FilePath) -> None:
        """Write MLIR that `iree-compile` accepts: bytecode for `.mlirbc`, else text."""
        CompiledModule.save_mlir(self.compiled_module, file_path)

    def compile(
        self,
        save_to: FilePath | Output | None,
        *,
        target_backends: str | Sequence[str] | None = ("llvm-cpu",),
        target_cpu: str | Sequence[str] | None = None,
        target: str | None = None,
        verify: bool = True,
    ) -> Output:
        """Write a VMFB for this CPU, for `target_cpu`, or for the GPU that `target` names.

        With a list of CPUs the file has code for each, and loading chooses the best.
        `save_to` is a path or IREE's `Output`. With None, a new `Output` is returned, whose
        `map_memory()` is the VMFB. With `verify`, nothing is written unless the compiled model
        gives PyTorch's results on the examples.
        """
        from wave_lang._export.compile import target as _target
        from wave_lang._export.mlir.module import memory_output

        if not (isinstance(save_to, str | os.PathLike | None) or hasattr(save_to, "map_memory")):
            raise OptionError(
                f"save_to is of type {type(save_to).__name__}", "give a path, or None"
            )
        flags = self._session.get_flags(non_default_only=True) if self._session else ()
        chosen = _target.choose(target, target_backends, target_cpu, flags)
        if isinstance(save_to, str | os.PathLike):
            with replacing(save_to) as draft, one_thread_if_forked():
                self._export.compile(chosen, draft, verify)
            return None
        with scratch_folder() as folder, one_thread_if_forked():
            self._export.compile(chosen, path := folder / "model.vmfb", verify)
            if save_to is None:
                return memory_output(path.read_bytes())
            save_to.write(path.read_bytes())
        save_to.keep()
        return None
