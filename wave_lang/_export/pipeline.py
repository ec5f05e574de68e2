"""The stages of an export, in order. Every way in calls these.

    capture     a model          -> an ExportedProgram    `capture.trace.capture`
    decompose   the program      -> functional operators  `Export.prepare`
    fuse        those operators  -> kernels, primitives   `Export.prepare`
    emit        that graph       -> MLIR for any target   `Export.add_programs`, `Export.import_to`

The rest run at each `compile`, on a copy of the module:

    plan        that MLIR        -> MLIR for one target   `plan`
    compile     that MLIR        -> a VMFB with plans     `compile_module`
    verify      the VMFB         -> nothing, or an error  `Export.compile`
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import torch
from torch.export import ExportedProgram

from wave_lang import _pytorch
from wave_lang._export.capture.stored_guards import stored_guards
from wave_lang._export.capture.trace import capture
from wave_lang._export.compile import deployment, vmfb
from wave_lang._export.compile.deployment import Executables
from wave_lang._export.compile.lifting import lift_weights
from wave_lang._export.compile.plans import adding_plans
from wave_lang._export.compile.target import ModuleTarget, choose
from wave_lang._export.decompose import guards, interface
from wave_lang._export.decompose.legalise import legalise
from wave_lang._export.decompose.table import table_and_kept
from wave_lang._export.emit.builder import ModuleBuilder
from wave_lang._export.emit.implementations import expand_custom_ops
from wave_lang._export.emit.lowering import lower_operations, refusal
from wave_lang._export.failures import explained
from wave_lang._export.fuse.model import decomposed, rewrite_model
from wave_lang._export.mlir.building import ir
from wave_lang._export.mlir.module import Module
from wave_lang._export.options import ImportPhase, ModuleBuilderOptions
from wave_lang._export.plan import kernels
from wave_lang._export.plan.copies import insert_copies
from wave_lang._export.program import (
    Program,
    add_result_shapes,
    dynamic_sizes,
    warn_of_fixed,
    weights_and_updates,
)
from wave_lang._export.verify.bisect import first_difference
from wave_lang._export.verify.check import (
    Disagreement,
    Evidence,
    Unverifiable,
    find_disagreement,
    weights_of,
)
from wave_lang._files import scratch_folder
from wave_lang._runtime import host
from wave_lang._runtime.bytecode.translate import Untranslatable
from wave_lang._runtime.parameters.traits import DeviceAffinity
from wave_lang._runtime.signature import ATTRIBUTE
from wave_lang.errors import CompileError
from wave_lang.support.logging import aot_logger


@dataclass(frozen=True)
class EntryPoint:
    captured: ExportedProgram
    arg_device: Mapping[int, DeviceAffinity] | None = None
    is_public: bool = True


def export_programs(
    name: str, entries: Mapping[str, EntryPoint], options: ModuleBuilderOptions
) -> Export:
    with explained("the model cannot be exported"):
        export = Export(Module.new(name), options)
        export.add_programs(entries)
        export.import_to(ImportPhase.IMPORT)
    return export


class Export:
    """A module, and what is needed to verify it once it is compiled."""

    def __init__(self, module: Module, options: ModuleBuilderOptions) -> None:
        self.module, self.options, self.phase = module, options, ImportPhase.TORCH_IR
        self.builder = ModuleBuilder(module, options)
        quantises = options.weight_dtype == torch.int8
        self.evidence = Evidence(quantises, externals=self.builder.externals)

    @explained("the model cannot be exported")
    def prepare(
        self,
        captured: ExportedProgram,
        table: Mapping[_pytorch.OpOverload, Callable[..., object]] | None = None,
    ) -> Program:
        """Decompose and fuse. The captured program is left as it was."""
        dynamic = dynamic_sizes(captured)
        assumed = guards.assumptions(captured.graph_module) or stored_guards(captured)
        decompositions, kept = table_and_kept(table)

        program = decomposed(captured, decompositions | kernels.gradient_decompositions(captured))
        rewrite_model(program, self.evidence.quantises)
        weights, names, updated = weights_and_updates(program)
        kernels.bound_sizes(program)
        references = kernels.trace_references(program)

        # What no kernel has taken is decomposed further, to primitives.
        guards.require_merged_to_be_equal(captured, program)
        legalise(program.graph_module, kept)
        warn_of_fixed(dynamic)
        signature = interface.take_signature(program, weights, updated)
        add_result_shapes(signature, program)
        guards.add_guards(program.graph_module, signature, weights, assumed)
        return Program(program, signature, weights, names, updated, references)

    def add_programs(
        self, entries: Mapping[str, EntryPoint]
    ) -> dict[str, tuple[Program, ir.Operation]]:
        """Emit a function for each. A weight that any of them changes is a global for all."""
        distinct = dict.fromkeys(entry.captured for entry in entries.values())
        prepared = {captured: self.prepare(captured) for captured in distinct}
        self.builder.declare_weights(prepared.values())
        added = {}
        for name, entry in entries.items():
            program = prepared[entry.captured]
            function = self.builder.add_program(program, name, entry.is_public, entry.arg_device)
            added[name] = program, function
            if entry.is_public:
                self.evidence.add(name, entry.captured)
        return added

    def import_to(self, phase: ImportPhase) -> None:
        """It never goes back. At `FULL`, kernels are those for the default CPU."""
        module, evidence = self.module, self.evidence
        is_unedited = not evidence.digest or evidence.digest == module.digest()
        if self.phase < ImportPhase.IMPORT <= phase:
            expand_custom_ops(module)
            lower_operations(module, only_ours=True)
        if self.phase < ImportPhase.FULL <= phase:
            plan(module, choose(), library_too=False)
            if error := refusal(module, is_certain=True):
                raise error
            module.run_passes("builtin.module(torch-to-iree)")
        if is_unedited:
            evidence.digest = module.digest()
        self.phase = max(self.phase, phase)

    def compile(self, target: ModuleTarget, path: Path, verify: bool) -> None:
        compile_module(self.module, target, path)
        if not verify:
            return
        try:
            found = self._disagreement(target, path)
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
        unchecked = (x.cpu for x in target.several if x.features - host.features())
        for gap in (
            *self.evidence.gaps,
            *(f"this CPU cannot run its code for {x}" for x in unchecked),
        ):
            aot_logger.warning("a part of the compiled model is not verified: %s", gap)

    def _disagreement(self, target: ModuleTarget, path: Path) -> Disagreement | None:
        if self.builder.has_uninitialized:
            self.evidence.obstacle = "it has a global that is uninitialized"
        return find_disagreement(self.evidence, self.module, target, path)

    def _first_difference(self, found: Disagreement, target: ModuleTarget) -> str:
        options = ModuleBuilderOptions(weight_dtype=self.options.weight_dtype)

        def differs(model: torch.nn.Module, args: tuple[object, ...], shapes: object) -> bool:
            captured = capture(model, args, None, shapes, strict=False)
            part = export_programs("module", {"main": EntryPoint(captured)}, options)
            with scratch_folder() as folder:
                compile_module(part.module, target, path := folder / "part.vmfb")
                return part._disagreement(target, path) is not None

        context = self.evidence.context.copy()
        return context.run(first_difference, found, weights_of(self.module), differs)


def plan(module: Module, target: ModuleTarget, library_too: bool) -> Executables:
    """In place, to what stock IREE compiles.

    Unless `library_too`, the library's operators keep their reference implementations.
    """
    expand_custom_ops(module)
    kernels.mark_kernels(module, library_too and target.kernels is not None)
    insert_copies(module)
    executables = kernels.expand_kernels(module, target.kernels, library_too)
    lower_operations(module)
    module.remove_unused()
    return executables


class _Planned(NamedTuple):
    module: Module
    target: ModuleTarget
    executables: Executables


def _planned(module: Module, target: ModuleTarget) -> _Planned:
    module = module.clone()
    executables = plan(module, target, library_too=True)
    if error := refusal(module, is_certain=True):
        raise error
    return _Planned(module, target, executables)


def _planned_with_extensions(module: Module, target: ModuleTarget) -> Iterator[_Planned]:
    """Once for each set of dot instructions that the model has a use for, and last without any."""
    seen = []
    for own in (*target.extensions(), target):
        planned = _planned(module, own)
        if (used := deployment.dot_features(planned.module, planned.executables)) not in seen:
            seen.append(used)
            yield planned
        if not used:
            return


@explained("the model cannot be compiled", CompileError)
def compile_module(module: Module, target: ModuleTarget, output: Path) -> None:
    """Of several CPUs, the first gives the VMFB its module and its weights."""
    each = [_planned_with_extensions(module, x) for x in target.several]
    *extended, first = each[0] if each else [_planned(module, target)]
    vmfb.write_vmfb(*first, output)
    if not (target.cpu and module.reflections(ATTRIBUTE)):
        return
    try:
        with adding_plans(output) as plans, scratch_folder() as folder:
            plans.add(None, first.executables, {})
            for other in chain(extended, *each[1:]):
                weights = lift_weights(other.module)
                vmfb.write_vmfb(*other, path := folder / "other.vmfb")
                plans.add(path, other.executables, weights)
    except Untranslatable as error:
        if target.several:
            raise CompileError(
                f"the model has {error}, which only IREE's runtime can run",
                "compile a file for each CPU",
            ) from None
        aot_logger.warning("the model has %s, so only IREE's own runtime can run it", error)


@explained("the model cannot be lowered", CompileError)
def save_mlir(module: Module, path: str | os.PathLike[str]) -> None:
    module, target = module.clone(), choose().portable()
    executables = plan(module, target, library_too=False)
    vmfb.write_mlir(module, target, executables, path)
