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
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import torch
from torch.export import ExportedProgram

from wave_lang import _progress, _pytorch
from wave_lang._codegen.mlir.executable import Executable
from wave_lang._export.capture.stored_guards import stored_guards
from wave_lang._export.capture.trace import capture
from wave_lang._export.compile import deployment, vmfb
from wave_lang._export.compile.deployment import Executables
from wave_lang._export.compile.lifting import lift_weights
from wave_lang._export.compile.objects import Objects, compiling_objects
from wave_lang._export.compile.plans import adding_plans
from wave_lang._export.compile.target import ModuleTarget, choose
from wave_lang._export.decompose import guards, interface
from wave_lang._export.decompose.legalise import legalise
from wave_lang._export.decompose.table import for_kernels, table_and_kept
from wave_lang._export.emit.builder import ModuleBuilder
from wave_lang._export.emit.implementations import expand_custom_ops
from wave_lang._export.emit.lowering import lower_operations, refusal
from wave_lang._export.failures import explained
from wave_lang._export.functional.program import decomposed
from wave_lang._export.fuse.model import rewrite_model
from wave_lang._export.group.rewrite import fuse_groups
from wave_lang._export.mlir.building import ir
from wave_lang._export.mlir.module import Module
from wave_lang._export.options import ImportPhase, ModuleBuilderOptions
from wave_lang._export.plan import kernels
from wave_lang._export.plan.copies import insert_copies
from wave_lang._export.plan.products import use_product_kernels
from wave_lang._export.plan.reductions import use_reduction_kernels
from wave_lang._export.program import (
    Program,
    add_result_shapes,
    dynamic_sizes,
    warn_of_fixed,
    weights_and_updates,
)
from wave_lang._export.report import EDITED, work_in
from wave_lang._export.verify.bisect import first_difference
from wave_lang._export.verify.check import (
    Disagreement,
    Evidence,
    Unverifiable,
    find_disagreement,
    has_data,
    weights_of,
)
from wave_lang._files import scratch_folder
from wave_lang._runtime import host
from wave_lang._runtime.bytecode.translate import Untranslatable
from wave_lang._runtime.parameters.traits import DeviceAffinity, ExternalTensorTrait
from wave_lang._runtime.report import Report
from wave_lang._runtime.signature import ATTRIBUTE
from wave_lang.errors import CompileError
from wave_lang.support.logging import aot_logger


@dataclass(frozen=True)
class EntryPoint:
    captured: ExportedProgram
    arg_device: Mapping[int, DeviceAffinity] | None = None
    is_public: bool = True


def export_programs(
    name: str,
    entries: Mapping[str, EntryPoint],
    options: ModuleBuilderOptions,
    borrows_weights: bool = False,
) -> Export:
    """If it `borrows_weights`, they are not copied, and must not change before `compile`."""
    with explained("the model cannot be exported"), _progress.step("Exporting"):
        (module := Module.new(name)).weights.are_borrowed = borrows_weights
        export = Export(module, options)
        export.add_programs(entries)
        export.import_to(ImportPhase.IMPORT, is_for_user=False)
    return export


class Export:
    """A module, and what is needed to verify it once it is compiled."""

    def __init__(self, module: Module, options: ModuleBuilderOptions) -> None:
        self._module, self.options, self.phase = module, options, ImportPhase.TORCH_IR
        self.builder = ModuleBuilder(module, options)
        self.evidence = Evidence(options.rounding, externals=self.builder.externals)

    @property
    def module(self) -> Module:
        """As users see it."""
        self.attach_references()
        return self._module

    @explained("the model cannot be exported")
    def attach_references(self) -> None:
        """They are traced only once they are needed."""
        pending, self.builder.pending = self.builder.pending, []
        self.builder.attach(pending)
        if pending and self.phase >= ImportPhase.IMPORT:
            lower_operations(self._module, only_ours=True)
            self.evidence.digest = self._module.digest()

    def report(self) -> Report:
        is_edited = self.evidence.digest and self.evidence.digest != self._module.digest()
        return Report([*self.builder.report, *[EDITED] * bool(is_edited)])

    @explained("the model cannot be exported")
    def prepare(
        self,
        captured: ExportedProgram,
        table: Mapping[_pytorch.OpOverload, Callable[..., object]] | None = None,
        trusts_integers: bool = False,
    ) -> Program:
        """Decompose and fuse. The captured program is left as it was.

        If it `trusts_integers`, no other program changes a weight of those.
        """

        def is_final(x: torch.Tensor) -> bool:
            is_own = not (ExternalTensorTrait.get(x) or self._module.weights.global_of(x))
            return trusts_integers and is_own and not x.is_floating_point() and has_data(x)

        dynamic = dynamic_sizes(captured)
        assumed = guards.assumptions(captured.graph_module) or stored_guards(captured)
        decompositions, kept = table_and_kept(table)

        ours = {op: x for op, x in for_kernels(captured).items() if op not in kept}
        decompositions = ours | decompositions
        with _progress.step("decomposing"):
            program = decomposed(
                captured, decompositions | kernels.gradient_decompositions(captured)
            )
        with _progress.step("fusing"):
            rewrite_model(program, self.options.rounding, is_final)
        weights, names, updated = weights_and_updates(program)
        kernels.bound_sizes(program)
        references = kernels.references_of(program)

        # What no kernel has taken is decomposed further, to primitives.
        guards.require_merged_to_be_equal(captured, program)
        with _progress.step("fusing"):
            legalise(program.graph_module, kept)
            references += fuse_groups(program.graph_module, kept)
        warn_of_fixed(dynamic)
        signature = interface.take_signature(program, weights, updated)
        add_result_shapes(signature, program)
        signature.report = report = list(work_in(program.graph_module, kept))
        guards.add_guards(program.graph_module, signature, weights, assumed)
        return Program(program, signature, weights, names, updated, references, report)

    def add_programs(
        self, entries: Mapping[str, EntryPoint]
    ) -> dict[str, tuple[Program, ir.Operation]]:
        """Emit a function for each. A weight that any of them changes is a global for all."""
        distinct = dict.fromkeys(entry.captured for entry in entries.values())
        prepared = {captured: self.prepare(captured, trusts_integers=True) for captured in distinct}
        changed = (x.weights[y] for x in prepared.values() for y in x.updated if y in x.weights)
        if len(distinct) > 1 and any(x.itemsize == 1 and x.dtype != torch.bool for x in changed):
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

    def import_to(self, phase: ImportPhase, is_for_user: bool = True) -> None:
        """It never goes back. At `FULL`, kernels are those for the default CPU."""
        module, evidence = self.module if is_for_user else self._module, self.evidence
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

    def write(self, target: ModuleTarget, path: Path) -> None:
        needs_none = target.kernels and target.kernels.takes_groups and not self.builder.externals
        if self.builder.pending and needs_none:
            with suppress(_ReferenceNeeded):
                return compile_module(self._module, target, path, has_references=False)
        compile_module(self.module, target, path)

    @_progress.step("Compiling")
    def compile(self, target: ModuleTarget, path: Path, verify: bool) -> None:
        self.write(target, path)
        if not verify:
            return
        try:
            with _progress.step("comparing with PyTorch"):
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
        return find_disagreement(self.evidence, self._module, target, path)

    def _first_difference(self, found: Disagreement, target: ModuleTarget) -> str:
        options = replace(self.options, import_symbolic_shape_expressions=False)

        def differs(model: torch.nn.Module, args: tuple[object, ...], shapes: object) -> bool:
            captured = capture(model, args, None, shapes, strict=False)
            part = export_programs("module", {"main": EntryPoint(captured)}, options)
            with scratch_folder() as folder:
                part.write(target, path := folder / "part.vmfb")
                return part._disagreement(target, path) is not None

        context = self.evidence.context.copy()
        return context.run(first_difference, found, weights_of(self._module), differs)


def plan(
    module: Module,
    target: ModuleTarget,
    library_too: bool,
    on_lowered: Callable[[Executable], None] = lambda _: None,
) -> Executables:
    """In place, to what stock IREE compiles.

    Unless `library_too`, the library's operators keep their reference implementations.
    """
    expand_custom_ops(module)
    kernels.mark_kernels(module, target.kernels, library_too)
    insert_copies(module)
    expand = partial(kernels.expand_kernels, module, target.kernels, library_too, on_lowered)
    executables = expand()
    is_for_gpu = library_too and target.kernels and not target.kernels.takes_groups
    if is_for_gpu and use_product_kernels(module) | use_reduction_kernels(module):
        executables |= expand()
    lower_operations(module)
    module.remove_unused()
    return executables


class _Planned(NamedTuple):
    module: Module
    target: ModuleTarget
    executables: Executables
    objects: Objects


class _ReferenceNeeded(CompileError):
    """A library operator has no kernel after all, or a prepack has to run at load."""


def _planned(
    module: Module, has_references: bool, stack: ExitStack, target: ModuleTarget
) -> _Planned:
    module, objects = module.clone(), stack.enter_context(compiling_objects(target))
    executables = plan(module, target, True, objects.add)
    if error := refusal(module, is_certain=True):
        raise error if has_references else _ReferenceNeeded(error.problem)
    return _Planned(module, target, executables, objects)


def _planned_with_extensions(
    planned_for: Callable[[ModuleTarget], _Planned], target: ModuleTarget
) -> Iterator[_Planned]:
    """Once for each set of dot instructions that the model has a use for, and last without any."""
    seen = []
    for own in (*target.extensions(), target):
        planned = planned_for(own)
        if (used := deployment.dot_features(planned.module, planned.executables)) not in seen:
            seen.append(used)
            yield planned
        if not used:
            return


@explained("the model cannot be compiled", CompileError)
def compile_module(
    module: Module, target: ModuleTarget, output: Path, has_references: bool = True
) -> None:
    with ExitStack() as stack:
        _write(partial(_planned, module, has_references, stack), target, output)


def _write(
    planned_for: Callable[[ModuleTarget], _Planned], target: ModuleTarget, output: Path
) -> None:
    """Of several CPUs, the first gives the VMFB its module and its weights."""
    each = [_planned_with_extensions(planned_for, x) for x in target.several]
    *extended, first = each[0] if each else [planned_for(target)]
    vmfb.write_vmfb(*first, output)
    if not (target.cpu and first.module.reflections(ATTRIBUTE)):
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
