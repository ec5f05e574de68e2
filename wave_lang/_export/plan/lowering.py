"""Takes a model's kernel through its target's passes, by way of the kernel cache."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from wave_lang._codegen.mlir.executable import Executable
from wave_lang._codegen.mlir.requirements import Requirements
from wave_lang._codegen.target import CompiledTarget, Settings
from wave_lang._ir import index
from wave_lang._ir.kernel import Kernel
from wave_lang._ir.printer import print_kernel
from wave_lang._ir.types import Panels
from wave_lang._jit import cache


def lowered(kernel: Kernel, target: CompiledTarget) -> Executable:
    """Equal kernels get the same symbol. Of the result's `kernel`, only the interface counts."""
    parts = print_kernel(kernel), repr((kernel.largest, kernel.assertions)), repr(target)
    key, manager = cache.key_of("lowered", *parts), cache.get_cache_manager()
    if entry := manager.load(key, counted=False):
        return _restored(kernel, entry[0], entry[1].decode())
    number = int(cache.digest_of(*parts)[:12], 16)
    executable = target.lower(kernel, Settings(f"{kernel.name}_{number}"))
    recipe = _recipe(executable)
    if _restored(kernel, recipe, "").kernel.parameters == executable.kernel.parameters:
        manager.store(key, recipe, executable.text.encode(), counted=False)
    return executable


def _recipe(executable: Executable) -> dict[str, Any]:
    kernel, needs = executable.kernel, executable.requirements
    layouts = ((name, buffer.layout) for name, buffer in kernel.buffers.items())
    return {
        "symbol": executable.symbol,
        "words": executable.words,
        "workgroups": index.to_data(executable.workgroups),
        "spacing": executable.spacing,
        "features": sorted(needs.features),
        "local_memory_bytes": needs.local_memory_bytes,
        "derived": {name: index.to_data(x) for name, x in kernel.derived.items()},
        "panels": {name: (x.axis, x.width) for name, x in layouts if isinstance(x, Panels)},
    }


def _restored(kernel: Kernel, recipe: dict[str, Any], text: str) -> Executable:
    panels = recipe["panels"].items()
    packed = {name: replace(kernel.buffers[name], layout=Panels(*x)) for name, x in panels}
    kernel = replace(
        kernel,
        parameters=tuple(packed.get(p.name, p) for p in kernel.parameters),
        derived={name: index.from_data(x) for name, x in recipe["derived"].items()},
    )
    return Executable(
        recipe["symbol"],
        text,
        kernel,
        tuple(recipe["words"]),
        index.from_data(recipe["workgroups"]),
        requirements=Requirements(frozenset(recipe["features"]), recipe["local_memory_bytes"]),
        spacing=recipe["spacing"],
    )
