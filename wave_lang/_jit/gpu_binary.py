"""From a tile graph to GPU code and the recipe for launching it, by way of the cache."""

from __future__ import annotations

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from wave_lang._codegen.gpu import diagrams
from wave_lang._codegen.gpu.allocation import Crowded
from wave_lang._codegen.gpu.banks import conflicts
from wave_lang._codegen.gpu.emit import emit
from wave_lang._codegen.gpu.fit import for_gpu
from wave_lang._codegen.gpu.hardware import Gpu, byte_size, gpu_named
from wave_lang._codegen.gpu.hopper import with_map_parameters
from wave_lang._codegen.gpu.kernel import GpuKernel
from wave_lang._codegen.gpu.manual import check_tags, schedule_file
from wave_lang._codegen.gpu.pipeline import gpu_passes
from wave_lang._codegen.gpu.schedule import Scheduling
from wave_lang._codegen.gpu.tma import BoxMap, maps_of
from wave_lang._codegen.mlir.dispatch import with_host_function
from wave_lang._codegen.mlir.executable import Executable, without_host
from wave_lang._codegen.pipeline import run_passes
from wave_lang._files import scratch_folder
from wave_lang._ir import index
from wave_lang._ir.graph import location_of, walk
from wave_lang._ir.kernel import Kernel
from wave_lang._ir.printer import print_kernel
from wave_lang._ir.types import Dense
from wave_lang._jit import cache, iree_compile
from wave_lang._jit.binary import mismatches
from wave_lang._jit.options import WaveCompileOptions, describe, location_level
from wave_lang._location import LocationCaptureLevel
from wave_lang.errors import ConstraintError

VECTOR_BYTES = 16
_MOST_HALVINGS = 3


@dataclass(frozen=True)
class Settings:
    gpu: Gpu
    options: WaveCompileOptions = field(repr=False)
    scheduling: Scheduling | None = None
    """None leaves it to the compiler."""
    is_simulated: bool = False

    def without_maps(self) -> Settings:
        return replace(self, gpu=replace(self.gpu, copies_boxes=False))


@dataclass(frozen=True)
class GpuBinary:
    """Expressions are in the form of `index.to_data`."""

    target: str
    symbol: str
    threads: int
    shared_bytes: int
    words: list[str]
    workgroups: Any
    zeros: list[Any]
    """It fits the arguments for which all of these are 0."""
    tensors: list[bool]
    """Whether each is written."""
    waits: bool
    maps: list[dict[str, Any]] = field(default_factory=list)
    """The fields of each `drivers.TensorMap` that a launch passes."""
    mlir: str = field(default="", repr=False)
    schedule: str = field(default="", repr=False)
    pictures: str = field(default="", repr=False)
    conflicts: dict[str, float] = field(default_factory=dict)
    isa: str = field(default="", repr=False)
    image: bytes = field(default=b"", repr=False)
    """PTX, an AMD code object, or for Vulkan a VMFB. Empty, if only the MLIR was needed."""


def aligned(kernel: Kernel) -> dict[str, int]:
    """The multiples of tensors that begin where an allocation does."""
    buffers = kernel.buffers.values()
    return {f"{b.name}.address": VECTOR_BYTES // byte_size(b.dtype) for b in buffers}


def _through_passes(kernel: GpuKernel, settings: Settings) -> GpuKernel:
    """While shared memory is short, it gives up what the author did not ask for."""
    options, errors = settings.options, []
    asynchronous = kernel.gpu.vendor == "nvidia" or options.use_global_to_shared
    choices = (
        [settings.scheduling] if settings.scheduling else [Scheduling("PREFETCH"), Scheduling()]
    )
    check_tags(kernel, choices[0].manual)

    def attempt(gpu: Gpu, scheduling: Scheduling, halvings: int) -> GpuKernel:
        passes = gpu_passes(gpu, scheduling, asynchronous, options.minimize_shared_allocs, halvings)
        printed = options.print_ir_before, options.print_ir_after
        return run_passes(replace(kernel, gpu=gpu), passes, *printed)

    plain = replace(kernel.gpu, group_instructions=(), copies_boxes=False)
    for scheduling in choices if kernel.gpu != plain else ():
        with suppress(Crowded, ConstraintError):
            return attempt(kernel.gpu, scheduling, 0)
    for halvings in range(_MOST_HALVINGS + 1):
        for scheduling in choices:
            try:
                return attempt(plain, scheduling, halvings)
            except Crowded as crowded:
                errors.append(crowded.error)
            except ConstraintError as error:
                if scheduling is choices[-1]:
                    raise
                errors.append(error)
    raise errors[len(choices) - 1]


def lower(kernel: Kernel, settings: Settings, multiples: Mapping[str, int]) -> Executable:
    """For IREE's runtime, which cannot pass tensor maps."""
    return _lower(kernel, settings.without_maps(), multiples)


def _lower(kernel: Kernel, settings: Settings, multiples: Mapping[str, int]) -> Executable:
    options, gpu = settings.options, settings.gpu
    lowered = _through_passes(for_gpu(kernel, gpu=gpu, multiples=multiples), settings)
    wishes = {
        "amdgpu-waves-per-eu": options.waves_per_eu,
        "denormal-fp-math-f32": options.denorm_fp_math_f32,
    }
    attributes = {name: str(x) for name, x in wishes.items() if x and gpu.vendor == "amd"}
    executable = emit(
        lowered, options.func_name or kernel.name, _has_locations(settings), attributes
    )
    return replace(executable, text=without_host(options.override_mlir or executable.text))


def _has_locations(settings: Settings) -> bool:
    return settings.is_simulated or location_level(settings.options) != LocationCaptureLevel.NONE


def _map_recipe(kernel: GpuKernel, own: BoxMap) -> dict[str, Any]:
    return {
        "tensor": list(kernel.buffers).index(own.memory),
        "element_bytes": byte_size(kernel.buffers[own.memory].dtype),
        "sizes": list(map(index.to_data, own.sizes)),
        "strides": list(map(index.to_data, own.strides)),
        "box": list(own.box),
    }


def compile_binary(
    kernel: Kernel, settings: Settings, multiples: Mapping[str, int], counted: bool = False
) -> GpuBinary:
    options = settings.options
    parts = [print_kernel(kernel), describe(options), repr(settings), repr(multiples)]
    if _has_locations(settings):
        parts += (repr(location_of(node)) for node in walk(kernel.body))
    key, manager = cache.key_of(*parts), cache.get_cache_manager()
    is_fresh = options.print_ir_before or options.print_ir_after or options.compile_to_mlir
    if not is_fresh and (entry := manager.load(key, counted)):
        return GpuBinary(**entry[0], image=entry[1])
    executable = _lower(kernel, settings, multiples)
    lowered = executable.kernel
    assert isinstance(lowered, GpuKernel)
    zeros = [expr for p in kernel.parameters for expr in mismatches(p) if expr.terms]
    zeros += (index.var(name) % factor for name, factor in multiples.items())
    zeros += (
        index.var(f"{b.name}.dense") - 1 for b in kernel.buffers.values() if b.layout == Dense()
    )
    maps = maps_of(lowered).values()
    zeros += dict.fromkeys(expr for own in maps for expr in own.faults() if expr.terms)
    binary = GpuBinary(
        target=settings.gpu.name,
        symbol=executable.symbol,
        threads=lowered.threads,
        shared_bytes=sum(lowered.blocks.values()),
        words=list(executable.words),
        workgroups=index.to_data(executable.workgroups),
        zeros=list(map(index.to_data, zeros)),
        tensors=[name in kernel.written for name in kernel.buffers],
        waits=kernel.waits,
        maps=[_map_recipe(lowered, own) for own in maps],
        mlir=executable.text,
        schedule=schedule_file(lowered),
        pictures=diagrams.draw(lowered),
        conflicts=conflicts(lowered),
    )
    if options.compile_to_mlir:
        text = executable.text if maps else with_host_function(executable, options.func_name)
        return replace(binary, mlir=text)
    binary = binary if settings.is_simulated else assembled(binary)
    recipe = asdict(binary)
    manager.store(key, recipe, recipe.pop("image"), counted)
    return binary


def _is_aligned(binary: GpuBinary) -> bool:
    """Whether it takes only tensors that begin on a multiple of `VECTOR_BYTES`."""
    known = index.variables_in(list(map(index.from_data, binary.zeros)))
    return sum(name.endswith(".address") for name in known) == len(binary.tensors)


def _unaligned_intermediates(text: str, flags: list[str], what: str) -> dict[str, bytes]:
    """IREE tells LLVM that every pointer is aligned, and LLVM then joins accesses into wide ones.

    So that claim is taken out midway. What is true of a tensor is still said at each access.
    """
    phase, flags = "executable-targets", [*flags, "--iree-input-demote-f64-to-f32=false"]
    translated = iree_compile.vmfb_of(text, [*flags, f"--compile-to={phase}"], what).decode()
    with scratch_folder() as folder:
        dump = [
            f"--iree-hal-dump-executable-{x}-to={folder}" for x in ("intermediates", "binaries")
        ]
        rest = [*flags, *dump, f"--compile-from={phase}", "--compile-to=hal"]
        iree_compile.vmfb_of(re.sub(r"llvm\.align = 16 : i32(, )?", "", translated), rest, what)
        return {path.name: path.read_bytes() for path in folder.iterdir()}


def intermediates_of(binary: GpuBinary) -> dict[str, bytes]:
    gpu = gpu_named(binary.target)
    text = gpu.in_module(without_host(binary.mlir))
    if gpu.vendor == "vulkan" or _is_aligned(binary):
        files = iree_compile.intermediates_of(text, gpu.iree_flags, binary.symbol, "binaries")
    else:
        files = _unaligned_intermediates(text, gpu.iree_flags, binary.symbol)
    for name in (name for name in files if binary.maps and name.endswith(".ptx")):
        files[name] = with_map_parameters(files[name].decode(), len(binary.maps)).encode()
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
