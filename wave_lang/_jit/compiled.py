"""`wave_compile`, and the kernel that it returns."""

from __future__ import annotations

import copy
import functools
from collections.abc import Mapping
from dataclasses import replace

from wave_lang._codegen.gpu.hardware import GPUS
from wave_lang._codegen.limits import check_parameters
from wave_lang._codegen.mlir.dispatch import with_host_function
from wave_lang._codegen.mlir.executable import without_host
from wave_lang._codegen.passes.bounds import check_bounds
from wave_lang._codegen.passes.checks import lower_checks
from wave_lang._codegen.pipeline import run_passes
from wave_lang._ir.kernel import Kernel
from wave_lang._ir.printer import print_kernel
from wave_lang._jit import gpu_binary, iree_compile, reports, saved
from wave_lang._jit.binary import Binary, lower
from wave_lang._jit.calls import KernelCallable, with_declared_sizes
from wave_lang._jit.files import write_gpu_files, write_requested_files
from wave_lang._jit.gpu_calls import GpuCalls, Place
from wave_lang._jit.kernel import WaveKernel, definition_of
from wave_lang._jit.options import (
    DefaultTarget,
    FilePath,
    WaveCompileOptions,
    check_options,
    location_level,
    named_subs,
    subs_for,
    symbol_name,
    target_of,
)
from wave_lang._language.definition import Definition
from wave_lang._location import LEVEL
from wave_lang._runtime import host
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
        super().__init__(kernel.name, options, GpuCalls(kernel.name, options, schedule=schedule))
        self._definition, self._subs = definition, named_subs(options.subs)
        self._kernel, self._place = kernel, self._gpu_calls.place_for(kernel, None)
        likely = with_declared_sizes(kernel, lambda buffer, axis: True)
        self._likely = lower_checks(likely)
        binaries: list[Binary] = []
        if options.create_vmfb_file:
            self._require_own_code("create_vmfb_file")
        if self._place.target in GPUS:
            try:
                self._first = self._gpu_calls.compile_likely(self._place, self._likely)
            except KernelError:
                if not isinstance(options.target, DefaultTarget) or kernel.names_threads:
                    raise
                self._place = Place("cpu")  # a call with a GPU's tensors will raise it again
        if self._place.target in GPUS:
            self._result = self._first.mlir
        elif self._place.target == "interpreter":
            run_passes(kernel, [], options.print_ir_before, options.print_ir_after)
            self._result = print_kernel(kernel)
        elif options.compile_to_mlir:
            self._result = with_host_function(
                lower(likely, self._machine, options), options.func_name
            )
        else:
            binaries = self._compile(likely, {}, counted=True)
            self._result = binaries[-1].mlir
        self._start(kernel)
        if self._place.target in GPUS:
            self._gpu_calls.adopt(self._place, self._first)
            settings = self._gpu_calls.settings(self._place)
            write_gpu_files(lower_checks(kernel), self._first, settings)
            return
        for binary in binaries:
            if host.missing_features(self._machine.cpu):
                self._binaries.append(binary)
            else:
                self._load(binary)
        write_requested_files(kernel, self._result, lambda: self._machine, options)

    @property
    def asm(self) -> str:
        """The MLIR text or, for the interpreter, the tile graph."""
        assert self._result is not None
        return self._result

    def _require_code(self, what: str) -> None:
        if self._place.target == "interpreter":
            raise OptionError(f"an interpreted kernel has no {what}", 'use target="cpu"')

    def _require_own_code(self, what: str) -> None:
        if self._options.target == "cpu" and self._place.is_simulated:
            raise OptionError(
                f"{self._name} names threads, so {what} has no code for the CPU",
                "choose a GPU target",
            )

    @functools.cached_property
    def isa(self) -> str:
        """The machine's assembly: PTX for NVIDIA, and MLIR's form of SPIR-V for Vulkan."""
        self._require_code("assembly")
        if self._place.target in GPUS:
            return self._first.isa or gpu_binary.assembled(self._first).isa
        return iree_compile.assembly_of(
            without_host(self.asm), self._machine.iree_flags, self._name
        )

    def report(self) -> reports.Report:
        """What the code uses of the machine. Print it for a picture of its schedule and memory."""
        self._require_code("report")
        if self._place.target in GPUS:
            return reports.of_gpu(self._name, self._first, self.isa)
        quiet = replace(self._options, print_ir_before=(), print_ir_after=())
        return reports.of_cpu(lower(self._likely, self._machine, quiet), self._machine, self.isa)

    def save(self, path: FilePath) -> None:
        """Write a file for `load_kernel`, which needs neither the source nor IREE's compiler."""
        self._require_code("code to save")
        self._require_own_code("save")
        kernel, place = self._signature(), self._place
        if place.target in GPUS:
            variants = self._gpu_calls.variants_to_save(place, self._likely)
            saved.save(path, kernel, place.target, variants, self._likely.assertions)
        else:
            saved.save(path, kernel, self._machine.cpu, self._binaries)

    def _signature(self) -> Kernel:
        if self._options.compile_to_mlir:
            raise OptionError(
                f"{self._name} was compiled only as far as MLIR", "leave compile_to_mlir out"
            )
        return self._kernel

    def _graph(self, sizes: Mapping[str, int], target: str = "cpu") -> Kernel:
        return self._kernel


def wave_compile(
    options: WaveCompileOptions, kernel: WaveKernel, schedule: object = None
) -> CompiledKernel:
    """Compile for the sizes in `options.subs`; `options.dynamic_symbols` come from each call.

    A manual `schedule` orders the work on a GPU. The other targets do not run it.
    """
    target = target_of(options)
    options = copy.copy(options)
    options.target = target
    check_options(options)
    dynamic = {symbol_name(s, "dynamic_symbols") for s in options.dynamic_symbols or ()}
    subs = named_subs(options.subs) | subs_for(target)
    token = LEVEL.set(location_level(options))
    try:
        graph = definition_of(kernel, "wave_compile").build(subs, dynamic)
    finally:
        LEVEL.reset(token)
    if options.use_bound_check:
        graph = check_bounds(graph)
        check_parameters(graph.name, graph.parameters, graph.location)
    return CompiledKernel(graph, options, schedule, kernel._definition)
