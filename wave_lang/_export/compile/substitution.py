"""Keeps the code of our kernels out of IREE's sight until it is time to translate it.

IREE's many passes over a module would each walk all of it, which takes most of a compile.
"""

from __future__ import annotations

from functools import partial
from pathlib import Path

from wave_lang._codegen.iree_text import ExecutableTarget
from wave_lang._codegen.mlir.executable import configured
from wave_lang._export.compile.deployment import Executables
from wave_lang._export.compile.objects import Objects
from wave_lang._export.mlir.building import body_of, nested
from wave_lang._export.mlir.module import Module


def set_kernels_aside(
    module: Module,
    target: ExecutableTarget,
    folder: Path,
    executables: Executables,
    objects: Objects,
) -> list[str]:
    """Empties their functions, and gives the flags that put them back."""
    flags: list[str] = []
    stubs = objects.stubs(list(executables.values()), target)
    for name, source in module.symbols("hal.executable.source").items():
        if name not in executables:
            continue
        path = folder / f"{len(flags)}.mlir"
        whole = partial(configured, name, [executables[name]], target.variant, target.attribute)
        path.write_text(stubs.get(name) or whole().replace("public", "private", 1), "utf-8")
        (function,) = (op for op in nested(source) if op.name == "func.func")
        for op in reversed(list(body_of(function).operations)[:-1]):
            op.erase()
        # Or IREE would take the empty functions for copies of one another.
        function.attributes["wave_lang.stands_for"] = source.attributes["sym_name"]
        phase = "object" if name in stubs else "configuration"
        flags.append(f"--iree-hal-substitute-executable-{phase}={name}={path}")
    return flags
