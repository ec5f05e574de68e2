"""`wave_compile`, and the kernel that it returns."""

from __future__ import annotations

import copy
import functools
from collections.abc import Mapping
from dataclasses import replace

from wave_lang._codegen.launch import Binary
from wave_lang._codegen.limits import check_parameters
from wave_lang._codegen.passes.bounds import check_bounds
from wave_lang._codegen.passes.checks import lower_checks
from wave_lang._codegen.pipeline import run_passes
from wave_lang._codegen.report import Report
from wave_lang._codegen.scheduling import Scheduling
from wave_lang._codegen.target import CompiledTarget, Settings
from wave_lang._ir.kernel import Kernel
from wave_lang._ir.printer import print_kernel
from wave_lang._jit import saved
from wave_lang._jit.binary import compile_binary
from wave_lang._jit.callable import KernelCallable, Place, with_declared_sizes
from wave_lang._jit.dispatch import splitter
from wave_lang._jit.files import print_mlir, write_requested_files
from wave_lang._jit.kernel import AnyKernel, generic_of, taken_logs
from wave_lang._jit.options import (
    DefaultTarget,
    FilePath,
    WaveCompileOptions,
    check_options,
    location_level,
    named_subs,
    scheduling_of,
    subs_for,
    symbol_name,
    target_of,
)
from wave_lang._language.definition import Definition
from wave_lang._language.generic import Generic
from wave_lang._location import LEVEL
from wave_lang.errors import KernelError, OptionError


class CompiledKernel(KernelCallable):
    """What `wave_compile` returns. A call writes the outputs and returns `asm`."""

    def __init__(
        self,
        kernel: Kernel,
        options: WaveCompileOptions,
        schedule: object = None,
        definition: Definition | None = None,
    ) -> None:
        super().__init__(kernel.name, options)
        self._definition, self._subs = definition, named_subs(options.subs)
        self._kernel, self._schedule = kernel, schedule
        self._place = self._place_for(kernel, None)
        likely = with_declared_sizes(kernel, lambda buffer, axis: True)
        self._likely = lower_checks(likely)
        if options.create_vmfb_file:
            self._require_own_code("create_vmfb_file")
        try:
            self._first = self._compile_likely(likely)
        except KernelError:
            is_a_guess = isinstance(options.target, DefaultTarget) and options.target != "cpu"
            if not is_a_guess or kernel.names_threads:
                raise
            self._place = Place("cpu")  # a call with that device's tensors will raise it again
            self._first = self._compile_likely(likely)
        self._result = self._first[-1].mlir
        self._start(kernel)
        print_mlir(self._result, options)
        if isinstance(target := self._target(self._place), CompiledTarget):
            if not options.compile_to_mlir and not target.missing_features():
                for binary in self._first:
                    self._runner(self._place).add(binary)
            write_requested_files(kernel, self._first[-1], target, options, self._quiet_settings)

    def _compile_likely(self, likely: Kernel) -> list[Binary]:
        """The variants that a call will probably need. The last is the one that `asm` shows."""
        target, settings = self._target(self._place), self._settings_for(self._place)
        if not isinstance(target, CompiledTarget):
            run_passes(self._kernel, [], settings.print_ir_before, settings.print_ir_after)
            return [Binary(mlir=print_kernel(self._kernel))]
        assumed = target.specialisations(self._likely, settings, None)[0]
        return self._compile(self._place, likely, {}, assumed, counted=True)

    @property
    def _quiet_settings(self) -> Settings:
        return replace(self._settings_for(self._place), print_ir_before=(), print_ir_after=())

    @property
    def asm(self) -> str:
        """The MLIR text or, for the interpreter, the tile graph."""
        return self._first[-1].mlir

    def _require_code(self, what: str) -> CompiledTarget:
        if not isinstance(target := self._target(self._place), CompiledTarget):
            raise OptionError(f"an interpreted kernel has no {what}", 'use target="cpu"')
        return target

    def _require_own_code(self, what: str) -> None:
        if self._options.target == "cpu" and self._place.is_simulated:
            raise OptionError(
                f"{self._name} names threads, so {what} has no code for the CPU",
                "choose a GPU target",
            )

    @functools.cached_property
    def isa(self) -> str:
        """The machine's assembly: PTX for NVIDIA, and MLIR's form of SPIR-V for Vulkan."""
        return self._require_code("assembly").assembly(self._first[-1], self._name)

    def report(self) -> Report:
        """What the code uses of the machine. Print it for a picture of its schedule and memory."""
        target = self._require_code("report")
        return target.report(self._likely, self._quiet_settings, self._first[-1], self.isa)

    def save(self, path: FilePath) -> None:
        """Write a file for `load_kernel`, which needs neither the source nor IREE's compiler."""
        target = self._require_code("code to save")
        self._require_own_code("save")
        self._signature()
        settings = self._settings_for(self._place)
        compile = functools.partial(compile_binary, self._likely, target, self._options, settings)
        known = self._runner(self._place).binaries or self._first
        variants = target.variants_to_save(self._likely, known, compile)
        saved.save(path, self._interface, target, variants)

    def _signature(self) -> Kernel:
        if self._options.compile_to_mlir:
            raise OptionError(
                f"{self._name} was compiled only as far as MLIR", "leave compile_to_mlir out"
            )
        return self._kernel

    def _graph(self, sizes: Mapping[str, int], target: str = "cpu") -> Kernel:
        return self._kernel

    def _scheduling(self) -> Scheduling:
        return scheduling_of(self._options, self._schedule)


class CompiledSpecialisation(CompiledKernel):
    """A compiled generic kernel. It takes the parameters that are left, with their defaults."""

    def __init__(
        self, kernel: Kernel, options: WaveCompileOptions, schedule: object, generic: Generic
    ) -> None:
        super().__init__(kernel, options, schedule, generic.definition())
        self._generic, self._split = generic, splitter(generic.parameters)

    def _call_slowly(self, /, *args: object, **kwargs: object) -> str | None:
        logs = taken_logs(self._generic, kwargs)
        if not kwargs and len(args) == len(self._generic.parameters):
            return super()._call_slowly(*args, **logs)
        try:
            values = self._split(*args, **kwargs)[1]
        except TypeError:
            values = None
        values = values or tuple(self._generic.bind(args, kwargs).values())
        result: str | None = self(*values, **logs)
        return result


def wave_compile(
    options: WaveCompileOptions, kernel: AnyKernel, schedule: object = None
) -> CompiledKernel:
    """Compile for the sizes in `options.subs`; `options.dynamic_symbols` come from each call.

    `subs` also gives a generic kernel's constants and dtypes, and says which of its optional
    parameters are there.

    A manual `schedule` orders the work on a GPU. The other targets do not run it.
    """
    target = target_of(options)
    options = copy.copy(options)
    options.target = target
    check_options(options)
    generic, options.subs = generic_of(kernel, options.subs, "wave_compile")
    generic = generic.with_defaults()
    definition = generic.definition()
    dynamic = {symbol_name(s, "dynamic_symbols") for s in options.dynamic_symbols or ()}
    subs = named_subs(options.subs) | subs_for(target)
    token = LEVEL.set(location_level(options))
    try:
        graph = definition.build(subs, dynamic)
    finally:
        LEVEL.reset(token)
    if options.use_bound_check:
        graph = check_bounds(graph)
        check_parameters(graph.name, graph.parameters, graph.location)
    if generic.is_plain and not definition.constants:
        return CompiledKernel(graph, options, schedule, definition)
    return CompiledSpecialisation(graph, options, schedule, generic)
