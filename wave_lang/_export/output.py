"""`export`, and what it returns."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch.export import ExportedProgram

from wave_lang._export.options import ModuleBuilderOptions
from wave_lang._export.tensor_traits import DeviceAffinity
from wave_lang._files import replacing, scratch_folder
from wave_lang._turbine.compiled_module import CompiledModule, ExportTargetDef, ImportPhase
from wave_lang._turbine.fx_programs import FxPrograms
from wave_lang.errors import CompileError, ExportError, OptionError
from wave_lang.support.logging import aot_logger

if TYPE_CHECKING:
    from wave_lang._export.compile.target import Target
    from wave_lang._export.verify.check import Disagreement

# The compiler is imported inside the functions, so that a server that only loads can do without.

FilePath = str | os.PathLike[str]
_PROCESS = os.getpid()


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
    from wave_lang._export.capture.trace import capture

    if example_args:
        if args is not None:
            raise OptionError("export got examples both by position and in args=", "use args=")
        warnings.warn("pass the examples as args=(...)", DeprecationWarning, stacklevel=2)
        args = example_args
    options = ModuleBuilderOptions(import_symbolic_shape_expressions, weight_dtype)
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
        with _one_thread_if_forked():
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
        programs = mdl.programs
    else:
        programs = {function_name or "main": ExportTargetDef(mdl, arg_device=arg_device)}
    with _one_thread_if_forked():
        module = CompiledModule._of_programs(module_name or "module", programs, options)
    return ExportOutput(None, module)


def _refuse(arguments: Mapping[str, Any], what: str, cure: str) -> None:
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
    with _one_thread_if_forked():
        return kind()


@contextmanager
def _one_thread_if_forked() -> Iterator[None]:
    """A forked child would wait for ever for its parent's OpenMP threads."""
    count = torch.get_num_threads() if os.getpid() != _PROCESS else 1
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
        self, session: Any, compiled_module: CompiledModule, *, importer_uses_session: bool = False
    ) -> None:
        self._session, self.compiled_module = session, compiled_module
        builder = CompiledModule.get_module_builder(compiled_module)
        self._module, self._evidence = builder._module, builder._evidence

    @property
    def session(self) -> Any:
        """IREE's compiler session. The flags that are set on it are used by `compile`."""
        from wave_lang._export.mlir.module import new_session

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
        verify: bool = True,
    ) -> Any:
        """Write a VMFB for this CPU, for `target_cpu`, or for the GPU that `target` names.

        `save_to` is a path or IREE's `Output`. With None, a new `Output` is returned, whose
        `map_memory()` is the VMFB. With `verify`, nothing is written unless the compiled model
        gives PyTorch's results on the examples.
        """
        from wave_lang._export.compile import target as _target
        from wave_lang._export.mlir.module import memory_output

        is_path = isinstance(save_to, str | os.PathLike)
        if not (is_path or save_to is None or hasattr(save_to, "map_memory")):
            raise OptionError(
                f"save_to is of type {type(save_to).__name__}", "give a path, or None"
            )
        flags = self._session.get_flags(non_default_only=True) if self._session else ()
        chosen = _target.choose(target, target_backends, target_cpu, flags)
        if is_path:
            with replacing(save_to) as draft:
                self._write(chosen, draft, verify)
            return None
        with scratch_folder() as folder:
            self._write(chosen, path := Path(folder, "model.vmfb"), verify)
            if save_to is None:
                return memory_output(path.read_bytes())
            save_to.write(path.read_bytes())
        save_to.keep()
        return None

    def _write(self, target: Target, path: Path, verify: bool) -> None:
        from wave_lang._export.compile.vmfb import compile_module
        from wave_lang._export.verify.check import Unverifiable, find_disagreement

        with _one_thread_if_forked():
            compile_module(self._module, target, path)
            if not verify:
                return
            try:
                found = find_disagreement(self._evidence, self._module, target, path)
            except Unverifiable as reason:
                aot_logger.warning("the compiled model is not verified: %s", reason)
                return
            if found:
                raise CompileError(
                    f"the compiled model disagrees with PyTorch on its examples: {found.problem}\n"
                    f"  {self._first_difference(found, target)}",
                    "mend that custom operator or decomposition, or else report this and write "
                    "the line another way. verify=False, or --no-verify, skips the check",
                )
            for gap in self._evidence.gaps:
                aot_logger.warning("a part of the compiled model is not verified: %s", gap)

    def _first_difference(self, found: Disagreement, target: Target) -> str:
        from wave_lang._export.verify.bisect import first_difference
        from wave_lang._export.verify.check import find_disagreement, weights_of

        def differs(model: torch.nn.Module, args: tuple[Any, ...], shapes: Any) -> bool:
            dtype = torch.int8 if self._evidence.quantises else None
            part = export(model, args=args, dynamic_shapes=shapes, weight_dtype=dtype)
            with scratch_folder() as folder:
                part._write(target, path := folder / "part.vmfb", verify=False)
                return find_disagreement(part._evidence, part._module, target, path) is not None

        context = self._evidence.context.copy()
        return context.run(first_difference, found, weights_of(self._module), differs)
