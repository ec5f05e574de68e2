"""From a GPU binary's MLIR to its machine code, and what that code uses of the GPU."""

from __future__ import annotations

import importlib.util
import re
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

from wave_lang._codegen import iree_compile
from wave_lang._codegen.gpu.hardware import GPUS, gpu_named
from wave_lang._codegen.gpu.hopper import completed
from wave_lang._codegen.gpu.launch import GpuBinary
from wave_lang._codegen.mlir.executable import without_host
from wave_lang._codegen.report import Report
from wave_lang._files import scratch_folder
from wave_lang._ir import index
from wave_lang.errors import CompileError


def _is_aligned(binary: GpuBinary) -> bool:
    """Whether it takes only tensors that begin on a multiple of 16 bytes."""
    known = index.variables_in(list(map(index.from_data, binary.zeros)))
    return sum(name.endswith(".address") for name in known) == len(binary.tensors)


def intermediates_of(binary: GpuBinary) -> dict[str, bytes]:
    gpu = gpu_named(binary.target)
    text = gpu.in_module(without_host(binary.mlir))
    if gpu.vendor == "vulkan" or _is_aligned(binary):
        files = iree_compile.intermediates_of(text, gpu.iree_flags, binary.symbol, "binaries")
    else:
        files = iree_compile.unaligned_intermediates_of(text, gpu.iree_flags, binary.symbol)
    for name in (name for name in files if binary.maps and name.endswith(".ptx")):
        files[name] = completed(files[name].decode(), len(binary.maps)).encode()
    return files


def assembled(binary: GpuBinary) -> GpuBinary:
    gpu = gpu_named(binary.target)
    if gpu.vendor != "vulkan":
        files = {Path(name).suffix: data for name, data in intermediates_of(binary).items()}
        isa, image = (
            files[x] for x in ((".rocmasm", ".hsaco") if gpu.vendor == "amd" else (".ptx",) * 2)
        )
        return replace(binary, isa=isa.decode(), image=image)
    with scratch_folder() as folder:
        flags = [*gpu.iree_flags, f"--iree-hal-dump-executable-intermediates-to={folder}"]
        output, text = Path(folder, "kernel.vmfb"), gpu.in_module(_with_launcher(binary))
        iree_compile.compile_to(output, text.encode(), flags, binary.symbol)
        spirv = next(Path(folder).glob("*.mlir")).read_text()
        return replace(binary, isa=spirv, image=output.read_bytes())


def _with_launcher(binary: GpuBinary) -> str:
    """`launch` takes the number of workgroups, the constants, and each tensor's bytes."""
    numbers = [f"%c{i}" for i in range(2 * len(binary.words))]
    tensors = [f"%t{i}" for i in range(len(binary.tensors))]
    written = [name for name, is_written in zip(tensors, binary.tensors, strict=True) if is_written]
    kind, symbol = "tensor<?xi8>", binary.symbol
    declared = ["%count: i32", *(f"{x}: i32" for x in numbers), *(f"{x}: {kind}" for x in tensors)]
    types = ", ".join(["i32"] * len(numbers) + [f"{kind}{{{x}.size}}" for x in tensors])
    results, kinds = ", ".join(f"{x}.new" for x in written), ", ".join([kind] * len(written))
    return "\n".join(
        [
            without_host(binary.mlir).replace("source public", "source private", 1),
            f"func.func @launch({', '.join(declared)}) -> ({kinds}) {{",
            "%zero = arith.constant 0 : index",
            "%workgroups = arith.index_cast %count : i32 to index",
            *(f"{x}.size = tensor.dim {x}, %zero : {kind}" for x in tensors),
            f"{results} = flow.dispatch @{symbol}::@{symbol}[%workgroups]"
            f"({', '.join(numbers + tensors)}) : ({types})"
            f" -> ({', '.join(f'{x}{{{x}.size}}' for x in written)})",
            f"return {results} : {kinds}",
            "}",
        ]
    )


def _number(pattern: str, text: str) -> int:
    found = re.search(pattern, text)
    return int(found[1]) if found else 0


def _ptxas() -> str | None:
    """On the path, or from NVIDIA's `nvidia-cuda-nvcc` wheels."""
    spec = importlib.util.find_spec("nvidia")
    folders = (spec.submodule_search_locations if spec else None) or ()
    packaged = (str(path) for folder in folders for path in Path(folder).glob("*/bin/ptxas"))
    return shutil.which("ptxas") or next(packaged, None)


def by_ptxas(ptx: str, target: str) -> tuple[int | None, int | None]:
    if (tool := _ptxas()) is None:
        return None, None
    with scratch_folder() as folder:
        Path(folder, "kernel.ptx").write_text(ptx)
        command = [tool, "--verbose", f"--gpu-name={target}", "kernel.ptx"]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    if done.returncode:
        raise CompileError(f"ptxas refuses the kernel:\n{done.stderr[:1000]}")
    spilled = _number(r"(\d+) bytes spill stores", done.stderr)
    return _number(r"Used (\d+) registers", done.stderr), spilled // 4


def report(name: str, binary: GpuBinary, isa: str) -> Report:
    vendor, shared = GPUS[binary.target].vendor, binary.shared_bytes
    registers = spills = None
    if vendor == "amd":
        registers, spills, shared = (
            _number(rf"\.{key}:\s+(\d+)", isa)
            for key in ("vgpr_count", "vgpr_spill_count", "group_segment_fixed_size")
        )
    elif vendor == "nvidia":
        registers, spills = by_ptxas(isa, binary.target)
    counts = binary.threads, registers, spills, shared
    return Report(name, binary.target, *counts, binary.conflicts, binary.pictures)
