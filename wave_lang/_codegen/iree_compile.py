"""Runs IREE's compiler, as a process of its own so that a crash there is an error here."""

from __future__ import annotations

import functools
import importlib.util
import os
import signal
import subprocess
from collections.abc import Sequence
from pathlib import Path

from wave_lang._codegen import iree_text
from wave_lang._files import scratch_folder
from wave_lang._location import users_line
from wave_lang.errors import CompileError

KEEP_F64 = "--iree-input-demote-f64-to-f32=false"
COMMON_FLAGS = [
    # A command buffer that IREE keeps for reuse can hold the offsets of an earlier use.
    "--iree-hal-memoization=false",
    KEEP_F64,
    "--iree-opt-const-eval=false",
    "--iree-opt-const-expr-hoisting=false",
    "--iree-opt-strip-assertions=false",
]


class Interrupted(CompileError):
    """The compiler was stopped by something other than its input."""


class TimepointError(CompileError):
    """Its analysis of what must wait for what has given up, as on a dozen loops in a row."""


@functools.cache
def _package() -> Path:
    """Found without importing it, which would load all of LLVM."""
    spec = importlib.util.find_spec("iree.compiler") if importlib.util.find_spec("iree") else None
    if spec is None or spec.origin is None:
        raise CompileError("IREE's compiler is not installed", "pip install iree-base-compiler")
    return Path(spec.origin).parent


@functools.cache
def version() -> str:
    return (_package() / "version.py").read_text()


def compile_to(output: Path, source: bytes, flags: Sequence[str], what: str) -> None:
    with scratch_folder() as folder:
        (file := folder / "source.mlir").write_bytes(source)
        compile_file(output, file, flags, what)


def compile_file(output: Path, source: Path, flags: Sequence[str], what: str) -> None:
    # Its linker's files go where an interrupted compile does not leave them.
    with scratch_folder() as folder:
        _run(folder, [source, *flags, "-o", output], what)


def _run(temporary: Path, arguments: Sequence[object], what: str) -> None:
    command = [_package() / "_mlir_libs" / "iree-compile", *arguments]
    environment = {**os.environ, "TMPDIR": str(temporary)}
    done = subprocess.run(list(map(str, command)), capture_output=True, env=environment)
    if done.returncode:
        raise _failure(done.returncode, done.stderr.decode(errors="replace"), what)


def _failure(status: int, said: str, what: str) -> CompileError:
    if -status in (signal.SIGKILL, signal.SIGTERM):
        return Interrupted(
            f"IREE's compiler was killed by {signal.Signals(-status).name} "
            f"while it compiled {what}",
            "try again; if the system did it, there was too little memory",
        )
    if iree_text.ran_out_of_memory(said):
        return Interrupted(
            f"IREE's compiler ran out of memory while it compiled {what}",
            "free some, or keep large weights out with aot.externalize_module_parameters(model)",
        )
    lines = [x for x in said.splitlines() if not x.startswith(("NOTE: ", "WARNING: "))]
    report = "".join(f"\n  | {line[:400]}" for line in lines[:12])
    problem = f"IREE's compiler {'crashed on' if status < 0 else 'could not compile'} {what}"
    if at := users_line(iree_text.places_in(said), or_any=False):
        problem = f"{at}: {problem}\n    {at.source}"
    kind = TimepointError if iree_text.lost_timepoints(said) else CompileError
    return kind(
        f"{problem}\n  It said:{report}" if report else problem,
        "check any MLIR or flags that you gave it. Otherwise the fault is ours: report it, and "
        f"write {'that line' if at else 'what the message names'} another way",
    )


def vmfb_of(text: str, flags: Sequence[str], what: str) -> bytes:
    with scratch_folder() as folder:
        compile_to(output := folder / "output", text.encode(), flags, what)
        return output.read_bytes()


def compile_executable(text: str, flags: Sequence[str], what: str) -> bytes:
    """The shared object of one `hal.executable.source`."""
    return vmfb_of(text, [*flags, "--compile-mode=hal-executable"], what)


def object_of(configured: str, flags: Sequence[str], what: str) -> bytes:
    """The relocatable object of one `hal.executable` that is ready to be translated."""
    phases = "--compile-from=executable-configurations", "--compile-to=hal"
    keep = "--iree-llvmcpu-keep-linker-artifacts"
    with scratch_folder() as folder:
        (source := folder / "source.mlir").write_text(configured, "utf-8")
        _run(folder, [source, *flags, *phases, keep, "-o", folder / "output"], what)
        (found,) = folder.glob("*.o")
        return found.read_bytes()


def _dumps(text: str, flags: Sequence[str], what: str, *more: str) -> dict[str, bytes]:
    with scratch_folder() as folder:
        dump = [f"--iree-hal-dump-executable-{x}-to={folder}" for x in ("intermediates", *more)]
        vmfb_of(text, [*flags, *dump], what)
        return {path.name: path.read_bytes() for path in folder.iterdir()}


def intermediates_of(text: str, flags: Sequence[str], what: str, *more: str) -> dict[str, bytes]:
    """LLVM's IR, the assembly and the object, by file name, and `more` of IREE's dumps."""
    return _dumps(text, [*flags, "--compile-mode=hal-executable"], what, *more)


def unaligned_intermediates_of(text: str, flags: Sequence[str], what: str) -> dict[str, bytes]:
    """IREE tells LLVM that every pointer is aligned, and LLVM then joins accesses into wide ones.

    So that claim is taken out midway. What is true of a tensor is still said at each access.
    """
    phase, flags = "executable-targets", [*flags, KEEP_F64]
    translated = vmfb_of(text, [*flags, f"--compile-to={phase}"], what).decode()
    rest = [*flags, f"--compile-from={phase}", "--compile-to=hal"]
    return _dumps(iree_text.without_alignment(translated), rest, what, "binaries")


@functools.cache
def devices_meant_by(*flags: str) -> iree_text.Devices:
    module = vmfb_of("module {}", [*flags, "--compile-to=preprocessing"], "with these flags")
    return iree_text.devices_in(module.decode())
