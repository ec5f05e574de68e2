"""Keeps the code of our kernels out of IREE's sight until it is time to translate it.

IREE's many passes over a module would each walk all of it, which takes most of a compile.
"""

from __future__ import annotations

from pathlib import Path

from wave_lang._codegen.iree_text import ExecutableTarget
from wave_lang._export.compile.deployment import Executables
from wave_lang._export.mlir.building import body_of, nested
from wave_lang._export.mlir.module import Module


def set_kernels_aside(
    module: Module, target: ExecutableTarget, folder: Path, executables: Executables
) -> list[str]:
    """Empties their functions, and gives the flags that put them back."""
    flags: list[str] = []
    for name, source in module.symbols("hal.executable.source").items():
        if name not in executables:
            continue
        path = folder / f"{len(flags)}.mlir"
        path.write_text(executables[name].configured(target.variant, target.attribute))
        (function,) = (op for op in nested(source) if op.name == "func.func")
        for op in reversed(list(body_of(function).operations)[:-1]):
            op.erase()
        # Or IREE would take the empty functions for copies of one another.
        function.attributes["wave_lang.stands_for"] = source.attributes["sym_name"]
        flags.append(f"--iree-hal-substitute-executable-configuration={name}={path}")
    return flags
