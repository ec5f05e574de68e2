"""Keeps the code of our kernels out of IREE's sight until it is time to translate it.

IREE's many passes over a module would each walk all of it, which takes most of a compile.
"""

from __future__ import annotations

import re
from pathlib import Path

from wave_lang._codegen.mlir.executable import symbol_for
from wave_lang._export.mlir.building import body_of, nested
from wave_lang._export.mlir.module import Module

_SOURCE = re.compile(
    r"[^\n]*\n(?P<members>[^\n]* count\((?P<arguments>.*?)\) -> [^{]*"
    r"\{(?P<count>[^}]*)\}.*)\}\s*\}",
    re.DOTALL,
)


def set_kernels_aside(module: Module, target: str, folder: Path) -> list[str]:
    """Empties their functions, and gives the flags that put them back.

    `target` is the text of the one `#hal.executable.target`.
    """
    variant = re.findall(r'"([\w-]+)"', target)[1].replace("-", "_")
    flags: list[str] = []
    for source in module.members("hal.executable.source"):
        name = source.attributes["sym_name"].value
        functions = [op for op in nested(source) if op.name == "func.func"]
        text = source.get_asm(use_local_scope=True, assume_verified=True)
        parts = _SOURCE.fullmatch(text.strip())
        if not name.startswith(symbol_for("")) or len(functions) != 1 or not parts:
            continue
        # This is all that IREE's configuration would add.
        count = parts["count"].replace("hal.return", "iree_codegen.yield")
        path = folder / f"{len(flags)}.mlir"
        path.write_text(
            f"hal.executable private @{name} {{\n"
            f"hal.executable.variant public @{variant} target({target}) {{\n{parts['members']}\n"
            f"iree_codegen.dispatch_config @{name} {{\n^bb0({parts['arguments']}):{count}}}\n"
            "}\n}\n}"
        )
        for op in reversed(list(body_of(functions[0]).operations)[:-1]):
            op.erase()
        # Or IREE would take the empty functions for copies of one another.
        functions[0].attributes["wave_lang.stands_for"] = source.attributes["sym_name"]
        flags.append(f"--iree-hal-substitute-executable-configuration={name}={path}")
    return flags
