"""From a tile graph to one variant's code and the recipe for launching it, by way of the cache."""

from __future__ import annotations

from dataclasses import asdict, replace

from wave_lang._codegen.launch import Binary
from wave_lang._codegen.passes.checks import lower_checks
from wave_lang._codegen.target import CompiledTarget, Settings, Specialisation
from wave_lang._ir.graph import location_of, walk
from wave_lang._ir.kernel import Kernel
from wave_lang._ir.printer import print_kernel
from wave_lang._jit import cache
from wave_lang._jit.options import WaveCompileOptions, describe


def compile_binary(
    kernel: Kernel,
    target: CompiledTarget,
    options: WaveCompileOptions,
    settings: Settings,
    assumed: Specialisation,
    counted: bool = False,
) -> Binary:
    kernel = lower_checks(kernel)
    if settings.compile_to_mlir:
        return target.compile(kernel, settings, assumed)
    parts = [print_kernel(kernel), describe(options), *map(repr, (target, settings, assumed))]
    if settings.with_locations:
        parts += (repr(location_of(node)) for node in walk(kernel.body))
    key, manager = cache.key_of(*parts), cache.get_cache_manager()
    wants_passes = settings.print_ir_before or settings.print_ir_after
    if not wants_passes and (entry := manager.load(key, counted)):
        return target.binary_type(**entry[0], image=entry[1], assertions=kernel.assertions)
    binary = target.compile(kernel, settings, assumed)
    recipe = asdict(binary)
    del recipe["assertions"]
    manager.store(key, recipe, recipe.pop("image"), counted)
    return replace(binary, assertions=kernel.assertions)
