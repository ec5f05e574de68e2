"""What the options of a compilation ask to have printed or saved."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

from wave_lang._codegen import iree_compile
from wave_lang._codegen.launch import Binary
from wave_lang._codegen.passes.checks import lower_checks
from wave_lang._codegen.target import CompiledTarget, Settings
from wave_lang._files import replacing
from wave_lang._ir.kernel import Kernel
from wave_lang._jit.cache import is_set
from wave_lang._jit.options import FilePath, WaveCompileOptions


def print_mlir(text: str, options: WaveCompileOptions) -> None:
    if options.print_mlir or is_set("WAVE_DUMP_MLIR", False):
        print(text)
    if options.print_mlir_file:
        _save(options.print_mlir_file, text.encode())


def write_requested_files(
    kernel: Kernel,
    binary: Binary,
    target: CompiledTarget,
    options: WaveCompileOptions,
    settings: Settings,
) -> None:
    if options.dump_schedule:
        _save(options.dump_schedule, binary.schedule.encode())
    if options.dump_intermediates:
        _save_all(options.dump_intermediates, target.intermediates(binary, kernel.name))
    if options.dump_binaries:
        suffix, image = target.machine_code(binary, kernel.name)
        _save_all(options.dump_binaries, {f"{kernel.name}.{suffix}": image})
    if options.create_vmfb_file:
        module = target.standalone_module(lower_checks(kernel), settings)
        flags = [*target.iree_flags, iree_compile.KEEP_F64]
        with replacing(options.create_vmfb_file) as draft:
            iree_compile.compile_to(draft, module.encode(), flags, kernel.name)


def _save(path: FilePath, data: bytes) -> None:
    with replacing(path) as draft:
        draft.write_bytes(data)


def _save_all(folder: FilePath, files: Mapping[str, bytes]) -> None:
    Path(folder).mkdir(parents=True, exist_ok=True)
    for name, data in files.items():
        _save(Path(folder, name), data)
