"""`CompiledModule`: a class whose members become the globals and functions of one module."""

from __future__ import annotations

import inspect
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar

from torch.export import ExportedProgram

from wave_lang._export.options import ImportPhase, ModuleBuilderOptions
from wave_lang._runtime.parameters.traits import DeviceAffinity
from wave_lang._turbine.abstract import GlobalsDef
from wave_lang._turbine.jittable import jittable as _jittable
from wave_lang._turbine.traced import TraceError
from wave_lang.errors import OptionError

if TYPE_CHECKING:
    from iree.compiler import ir

    from wave_lang._export.emit.builder import ModuleBuilder
    from wave_lang._export.pipeline import Export


@dataclass
class ExportTargetDef:
    """A function or a program, with the devices of its arguments."""

    target: Any
    arg_device: Mapping[int, DeviceAffinity] | None = field(default=None, kw_only=True)

    @staticmethod
    def of(member: object) -> ExportTargetDef:
        return member if isinstance(member, ExportTargetDef) else ExportTargetDef(member)


@dataclass
class _ClassInfo:
    ir_module_name: str
    all_exports: dict[str, object]
    options: ModuleBuilderOptions


@dataclass
class _Info:
    class_info: _ClassInfo
    export: Export

    @property
    def module_builder(self) -> ModuleBuilder:
        self.export.attach_references()
        return self.export.builder

    @property
    def current_import_phase(self) -> ImportPhase:
        return self.export.phase


def _check_member(name: str, member: object) -> None:
    from wave_lang._turbine.procedure import parameters_of

    target = ExportTargetDef.of(member).target
    if inspect.isfunction(target):
        parameters_of(name, target)
    elif not isinstance(member, GlobalsDef | _jittable) and not isinstance(target, ExportedProgram):
        raise TraceError(
            f"member '{name}' is of type {type(target).__name__}",
            "a CompiledModule holds functions, jittables, programs and export_* globals",
        )


class CompiledModule:
    """Making an instance traces the class. The static methods are used through this class."""

    jittable = _jittable
    __class_info: ClassVar[_ClassInfo]

    def __init_subclass__(
        cls, *, export_name: str | None = None, options: ModuleBuilderOptions | None = None
    ) -> None:
        members = {
            name: member
            for base in reversed(cls.__mro__)
            if base is not CompiledModule and issubclass(base, CompiledModule)
            for name, member in vars(base).items()
            if not (name.startswith("__") and name.endswith("__"))
            and not isinstance(member, _ClassInfo)
        }
        for name, member in members.items():
            _check_member(name, member)
        words = re.sub(r"(?<!^)(?=[A-Z])", "_", cls.__name__.removesuffix("Module") or "Module")
        cls.__class_info = _ClassInfo(
            export_name or words.lower(), members, options or ModuleBuilderOptions()
        )

    def __init__(
        self,
        *,
        context: ir.Context | None = None,
        module_op: ir.Operation | None = None,
        import_to: ImportPhase | str | None = "import",
    ) -> None:
        if context is not None and module_op is not None:
            raise OptionError("both context and module_op are given", "give one of them")
        if type(self) is CompiledModule:
            raise OptionError("CompiledModule has no members", "make an instance of a subclass")
        self.__info = _trace(CompiledModule.get_class_info(type(self)), context, module_op)
        CompiledModule.run_import(self, import_to)

    @staticmethod
    def _around(export: Export, name: str, members: Mapping[str, object]) -> CompiledModule:
        """With no class of its own, which would keep the weights until a collection of cycles."""
        found = CompiledModule.__new__(CompiledModule)
        found.__info = _Info(_ClassInfo(name, dict(members), export.options), export)
        return found

    @staticmethod
    def create_from_dict(
        name: str,
        dct: Mapping[str, object],
        *,
        export_name: str | None = None,
        options: ModuleBuilderOptions | None = None,
    ) -> type[CompiledModule]:
        return type(name, (CompiledModule,), dict(dct), export_name=export_name, options=options)

    @staticmethod
    def signature_info(
        *, arg_device: Mapping[int, DeviceAffinity] | None = None
    ) -> Callable[[Callable[..., object]], ExportTargetDef]:
        return lambda function: ExportTargetDef(function, arg_device=arg_device)

    @staticmethod
    def get_class_info(cls: type[CompiledModule]) -> _ClassInfo:
        return cls.__class_info

    @staticmethod
    def get_info(inst: CompiledModule) -> _Info:
        if not isinstance(inst, CompiledModule):
            raise OptionError(
                f"{inst!r} is no instance of a CompiledModule", "call the class first"
            )
        return inst.__info

    @staticmethod
    def get_module_builder(inst: CompiledModule) -> ModuleBuilder:
        return CompiledModule.get_info(inst).module_builder

    @staticmethod
    def get_mlir_module(inst: CompiledModule) -> ir.Operation:
        return CompiledModule.get_module_builder(inst).module_op

    @staticmethod
    def run_import(inst: CompiledModule, import_to: ImportPhase | str | None = "import") -> None:
        """It never goes back. At `FULL`, kernels are those for the default CPU."""
        CompiledModule.get_info(inst).export.import_to(ImportPhase.parse(import_to))

    @staticmethod
    def expand_custom_ops(inst: CompiledModule) -> None:
        CompiledModule.run_import(inst, ImportPhase.CUSTOM_OP_EXPANSION)

    @staticmethod
    def run_pass_pipeline(
        inst: CompiledModule, pipeline: str, enable_ir_printing: bool = False
    ) -> None:
        CompiledModule.get_info(inst).export.module.run_passes(pipeline, enable_ir_printing)

    @staticmethod
    def save_mlir(inst: CompiledModule, path: str | os.PathLike[str]) -> None:
        from wave_lang._export import pipeline

        pipeline.save_mlir(CompiledModule.get_info(inst).export.module, path)


def _trace(info: _ClassInfo, context: ir.Context | None, module_op: ir.Operation | None) -> _Info:
    from wave_lang._export.mlir.module import Module
    from wave_lang._export.pipeline import EntryPoint, Export
    from wave_lang._turbine.procedure import Procedures

    module = Module.new(info.ir_module_name, context) if module_op is None else Module(module_op)
    members = info.all_exports
    targets = {
        k: ExportTargetDef.of(x)
        for k, x in members.items()
        if not isinstance(x, GlobalsDef | _jittable)
    }
    procedures = Procedures(Export(module, info.options), list(targets))
    for name, member in members.items():
        if isinstance(member, GlobalsDef):
            procedures.add_globals(name, member)
        elif isinstance(member, _jittable):
            procedures.callables[name] = member
    programs = {
        name: EntryPoint(x.target, x.arg_device, is_public=not name.startswith("_"))
        for name, x in targets.items()
        if isinstance(x.target, ExportedProgram)
    }
    procedures.add_programs(programs)
    for name, member in targets.items():
        if name not in programs:
            procedures.add_function(name, member.target, member.arg_device)
    procedures.export.attach_references()
    return _Info(info, procedures.export)
