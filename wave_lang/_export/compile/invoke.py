"""Runs IREE's compiler on a model's module, in the way that its target needs."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path

from wave_lang._codegen.iree_compile import (
    Interrupted,
    TimepointError,
    compile_file,
    devices_meant_by,
)
from wave_lang._export.compile import deployment, launch_limits
from wave_lang._export.compile.objects import Objects
from wave_lang._export.compile.substitution import set_kernels_aside
from wave_lang._export.compile.target import ModuleTarget
from wave_lang._export.mlir.module import Module
from wave_lang._files import scratch_folder
from wave_lang.errors import CompileError

_PREPROCESS = "--iree-preprocessing-pass-pipeline"
_OWN_PASSES = re.compile(rf"-?{_PREPROCESS[1:]}=\s*(?:builtin\.module\((.*)\)|(.*))", re.DOTALL)


def run_iree(
    module: Module,
    target: ModuleTarget,
    flags: Sequence[str],
    passes: Sequence[str],
    output: Path,
    executables: deployment.Executables,
    objects: Objects,
) -> None:
    """It changes the module. The passes come first, and then any that the flags name."""
    is_limited = target.driver in launch_limits.DRIVERS
    run = launch_limits.compile_for_driver if is_limited else compile_file
    with scratch_folder() as folder:
        source = folder / "model.mlirbc"
        if target.cpu and len(meant := devices_meant_by(*target.flags).executable_targets) == 1:
            flags = [*flags, *set_kernels_aside(module, meant[0], folder, executables, objects)]

        theirs = [found[1] or found[2] for x in flags if (found := _OWN_PASSES.fullmatch(x))]
        flags = [x for x in flags if not _OWN_PASSES.fullmatch(x)]

        def after(*first: str) -> None:
            listed = ",".join([*first, *filter(None, theirs)])
            more = [f"{_PREPROCESS}=builtin.module({listed})"] if listed else []
            run(output, source, [*flags, *more], "the model")

        def attempt() -> None:
            """Locations would put the user's paths in the file, but an error needs them."""
            with source.open("wb") as file:
                module.write(file)
            try:
                after(*passes, "strip-debuginfo")
            except (Interrupted, TimepointError):
                raise
            except CompileError:
                after(*passes)
                raise

        try:
            attempt()
        except TimepointError:
            deployment.wait_around_loops(module)
            attempt()
