"""From a tile graph to a CPU binary and the recipe for launching it, by way of the cache."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import Any

from wave_lang._codegen.cpu.emit import emit
from wave_lang._codegen.cpu.machine import Machine
from wave_lang._codegen.cpu.pipeline import cpu_passes
from wave_lang._codegen.mlir.executable import Executable, without_host
from wave_lang._codegen.passes.checks import lower_checks, raise_first_failure
from wave_lang._codegen.pipeline import run_passes
from wave_lang._ir import index
from wave_lang._ir.graph import location_of, walk
from wave_lang._ir.index import Expr
from wave_lang._ir.kernel import THREADS, Kernel
from wave_lang._ir.printer import print_kernel
from wave_lang._ir.types import Assertion, Buffer, Dense, Parameter, Scalar, Strided, size_source
from wave_lang._jit import cache, iree_compile
from wave_lang._jit.options import WaveCompileOptions, describe, location_level
from wave_lang._jit.postfix import formula
from wave_lang._location import LocationCaptureLevel


@dataclass(frozen=True)
class Binary:
    mlir: str
    dense: int
    zeros: list[list[int]]
    derived: list[list[int]]
    words: list[int]
    workgroups: list[int]
    cycles: list[int]
    together: bool
    image: bytes = field(repr=False)
    assertions: tuple[Assertion, ...] = ()
    """They name source lines, which do not affect the code, so the cache does not keep them."""

    @property
    def for_launcher(self) -> tuple[Any, ...]:
        """The arguments of its `_add_variant`."""
        recipe = self.zeros, self.derived, self.words, self.workgroups, self.cycles, self.together
        report = partial(raise_first_failure, self.assertions)
        return self.image, self.dense, *recipe, len(self.assertions), report


def lower(kernel: Kernel, machine: Machine, options: WaveCompileOptions) -> Executable:
    passes = cpu_passes(machine)
    kernel = run_passes(
        lower_checks(kernel), passes, options.print_ir_before, options.print_ir_after
    )
    with_locations = location_level(options) != LocationCaptureLevel.NONE
    executable = emit(kernel, machine, options.func_name or kernel.name, with_locations)
    return replace(executable, text=without_host(options.override_mlir or executable.text))


def compile_binary(
    kernel: Kernel,
    machine: Machine,
    options: WaveCompileOptions,
    counted: bool = False,
    conditions: Sequence[Expr] = (),
) -> Binary:
    """The launcher takes the binary only for sizes at which the `conditions` are all 0."""
    kernel = lower_checks(kernel)
    parts = [print_kernel(kernel), describe(options), repr(machine), *map(repr, conditions)]
    if location_level(options) != LocationCaptureLevel.NONE:
        parts += (repr(location_of(node)) for node in walk(kernel.body))
    key, manager = cache.key_of(*parts), cache.get_cache_manager()
    wants_passes = options.print_ir_before or options.print_ir_after
    if not wants_passes and (entry := manager.load(key, counted)):
        return Binary(**entry[0], image=entry[1], assertions=kernel.assertions)
    executable = lower(kernel, machine, options)
    facts = _fact_positions(executable.kernel)
    buffers = kernel.buffers.values()
    binary = Binary(
        mlir=executable.text,
        dense=sum(1 << i for i, buffer in enumerate(buffers) if buffer.layout == Dense()),
        zeros=[
            formula(e, facts)
            for e in (*(e for p in kernel.parameters for e in mismatches(p)), *conditions)
            if e.terms
        ],
        derived=[formula(expr, facts) for expr in executable.kernel.derived.values()],
        words=[facts[word] for word in executable.words],
        workgroups=formula(executable.workgroups, facts),
        cycles=formula(executable.cycles, facts),
        together=kernel.waits,
        image=iree_compile.compile_executable(executable.text, machine.iree_flags, kernel.name),
    )
    recipe = asdict(binary)
    del recipe["assertions"]
    manager.store(key, recipe, recipe.pop("image"), counted)
    return replace(binary, assertions=kernel.assertions)


def _fact_positions(kernel: Kernel) -> dict[str, int]:
    names = [*_facts(kernel.parameters), *kernel.derived]
    positions = {name: position for position, name in enumerate(names)}
    for symbol in kernel.dynamic:
        if symbol not in positions and (source := size_source(kernel.parameters, symbol)):
            positions[symbol] = positions[str(source[0].actual_size(source[1]))]
    return positions


def _facts(parameters: Sequence[Parameter]) -> list[str]:
    names: list[str] = []
    for p in parameters:
        if isinstance(p, Buffer):
            axes = range(len(p.dims))
            names += map(str, (*map(p.actual_size, axes), *map(p.actual_stride, axes)))
        else:
            names.append(p.word)
    return [*names, str(THREADS)]


def mismatches(parameter: Parameter) -> list[Expr]:
    """Expressions that are all 0 if an argument has the shape and the layout compiled for."""
    if isinstance(parameter, Scalar):
        return (
            [index.less(index.var(parameter.word, signed=True), 0)] if parameter.is_symbol else []
        )
    found = [parameter.actual_size(axis) - size for axis, size in enumerate(parameter.shape)]
    if isinstance(parameter.layout, Strided):
        for axis in range(len(parameter.dims)):
            is_long = index.less(1, parameter.actual_size(axis))
            is_unit = index.equal(parameter.actual_stride(axis), 1) * is_long
            if parameter.layout.unit_axis is None:
                found.append(is_unit)
            elif parameter.layout.unit_axis == axis:
                found.append(is_unit - 1)
    return found
