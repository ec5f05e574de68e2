"""What the options of a compilation ask to have printed or saved."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

from wave_lang._codegen.cpu.features import feature_guard
from wave_lang._codegen.cpu.machine import Machine
from wave_lang._codegen.mlir.dispatch import module_text
from wave_lang._codegen.mlir.executable import without_host
from wave_lang._files import replacing
from wave_lang._ir.kernel import Kernel
from wave_lang._jit import gpu_binary, iree_compile
from wave_lang._jit.binary import lower
from wave_lang._jit.cache import is_set
from wave_lang._jit.gpu_binary import GpuBinary, Settings
from wave_lang._jit.options import FilePath, WaveCompileOptions
from wave_lang._runtime import host


def write_requested_files(
    kernel: Kernel, text: str, machine: Callable[[], Machine], options: WaveCompileOptions
) -> None:
    _print_mlir(text, options)
    if options.dump_schedule:
        _save(options.dump_schedule, stages_in(text).encode())
    if options.dump_intermediates:
        files = iree_compile.intermediates_of(without_host(text), machine().iree_flags, kernel.name)
        _save_all(options.dump_intermediates, files)
    if options.dump_binaries:
        image = iree_compile.compile_executable(
            without_host(text), machine().iree_flags, kernel.name
        )
        _save_all(options.dump_binaries, {f"{kernel.name}.so": image})
    if options.create_vmfb_file:
        quiet = replace(options, print_ir_before=(), print_ir_after=())
        plain = replace(machine(), dots=())  # the file is for any CPU of its kind
        module = module_text(lower(kernel, plain, quiet), options.func_name or kernel.name)
        module = f"{feature_guard(plain.cpu, host.FEATURES[plain.cpu])}\n{module}"
        _save_vmfb(options.create_vmfb_file, module, machine().iree_flags, kernel.name)


def write_gpu_files(kernel: Kernel, binary: GpuBinary, settings: Settings) -> None:
    options, gpu = settings.options, settings.gpu
    _print_mlir(binary.mlir, options)
    if options.dump_schedule:
        _save(options.dump_schedule, binary.schedule.encode())
    if options.dump_intermediates:
        _save_all(options.dump_intermediates, gpu_binary.intermediates_of(binary))
    if options.dump_binaries:
        suffix = {"amd": "hsaco", "nvidia": "ptx", "vulkan": "vmfb"}[gpu.vendor]
        image = binary.image or gpu_binary.assembled(binary).image
        _save_all(options.dump_binaries, {f"{kernel.name}.{suffix}": image})
    if options.create_vmfb_file:
        quiet = replace(settings, options=replace(options, print_ir_before=(), print_ir_after=()))
        executable = gpu_binary.lower(kernel, quiet, gpu_binary.aligned(kernel))
        module = gpu.in_module(module_text(executable, options.func_name or kernel.name))
        _save_vmfb(options.create_vmfb_file, module, gpu.iree_flags, kernel.name)


def stages_in(text: str) -> str:
    """Of a CPU kernel's MLIR, a line for each."""
    return "".join(f"{x.split('// ')[1]}\n" for x in text.splitlines() if "// stage" in x)


def _print_mlir(text: str, options: WaveCompileOptions) -> None:
    if options.print_mlir or is_set("WAVE_DUMP_MLIR", False):
        print(text)
    if options.print_mlir_file:
        _save(options.print_mlir_file, text.encode())


def _save_vmfb(path: FilePath, module: str, flags: list[str], what: str) -> None:
    with replacing(path) as draft:
        flags = [*flags, "--iree-input-demote-f64-to-f32=false"]
        iree_compile.compile_to(draft, module.encode(), flags, what)


def _save(path: FilePath, data: bytes) -> None:
    with replacing(path) as draft:
        draft.write_bytes(data)


def _save_all(folder: FilePath, files: Mapping[str, bytes]) -> None:
    Path(folder).mkdir(parents=True, exist_ok=True)
    for name, data in files.items():
        _save(Path(folder, name), data)
