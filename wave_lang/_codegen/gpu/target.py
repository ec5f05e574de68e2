"""A GPU as a target.

A variant knows whether each tensor begins, and each of its rows does, on a multiple of 16 bytes.
That is what lets it use wide loads. No other size tells variants apart, except that one with tensor
maps takes only the tensors that a map can describe.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from wave_lang._codegen.gpu import assembly, diagrams
from wave_lang._codegen.gpu.banks import conflicts
from wave_lang._codegen.gpu.emit import emit
from wave_lang._codegen.gpu.fit import for_gpu
from wave_lang._codegen.gpu.hardware import IS_EXACT, Gpu, byte_size
from wave_lang._codegen.gpu.kernel import GpuKernel
from wave_lang._codegen.gpu.launch import GpuBinary, GpuRunner, MapRecipe, staged, variables_of
from wave_lang._codegen.gpu.manual import check_tags, schedule_file
from wave_lang._codegen.gpu.search import search
from wave_lang._codegen.gpu.tma import TmaMap, maps_of
from wave_lang._codegen.launch import Binary, Call, Runner, Signature, Simulation, mismatches
from wave_lang._codegen.mlir.dispatch import module_text, with_host_function
from wave_lang._codegen.mlir.executable import Executable
from wave_lang._codegen.pipeline import Misfit
from wave_lang._codegen.report import Report
from wave_lang._codegen.target import CompiledTarget, Settings, Specialisation
from wave_lang._ir import dtypes, index, ops
from wave_lang._ir.graph import op_of, operands_of, type_of, walk
from wave_lang._ir.kernel import Kernel
from wave_lang._ir.types import Dense, Layout, Strided
from wave_lang._runtime import drivers

_VECTOR_BYTES = 16


def _aligned(kernel: Kernel) -> dict[str, int]:
    """The multiples of tensors that begin where an allocation does."""
    buffers = kernel.buffers.values()
    return {f"{b.name}.address": _VECTOR_BYTES // byte_size(b.dtype) for b in buffers}


def _tf32(kernel: Kernel, gpu: Gpu) -> dict[str, int]:
    """The multiple that lets the kernel use it, if it has a use for it."""
    matmuls = (x for x in walk(kernel.body) if isinstance(op_of(x), ops.Mma))
    has_f32 = any(type_of(operands_of(x)[0]).dtype == dtypes.f32 for x in matmuls)
    return {IS_EXACT: 2} if has_f32 and any(x.is_tf32 for x in gpu.instructions) else {}


def _wanted_multiples(kernel: Kernel, gpu: Gpu) -> dict[str, int]:
    wanted = _aligned(kernel) | _tf32(kernel, gpu)
    for buffer in kernel.buffers.values():
        exprs = list(buffer.shape[-1:])
        if isinstance(buffer.layout, Strided):
            unit = buffer.layout.unit_axis
            exprs = [] if unit is None else [buffer.shape[unit], *buffer.strides]
        for name in (str(expr) for expr in exprs if expr.variables == {str(expr)}):
            wanted[name] = max(wanted.get(name, 1), _VECTOR_BYTES // byte_size(buffer.dtype))
    return wanted


def _map_recipe(kernel: GpuKernel, own: TmaMap) -> MapRecipe:
    return {
        "tensor": list(kernel.buffers).index(own.memory),
        "element_bytes": byte_size(kernel.buffers[own.memory].dtype),
        "sizes": list(map(index.to_data, own.sizes)),
        "strides": list(map(index.to_data, own.strides)),
        "box": list(own.box),
    }


def _own(binary: Binary) -> GpuBinary:
    assert isinstance(binary, GpuBinary)
    return binary


@dataclass(frozen=True)
class GpuTarget(CompiledTarget):
    gpu: Gpu
    is_simulated: Simulation = False
    allows_tf32: bool = False
    """In a module. A kernel's own calls have a variant for each of PyTorch's settings."""

    binary_type = GpuBinary
    pipelines_loops = True

    @property
    def name(self) -> str:
        return self.gpu.name

    @property
    def driver(self) -> str:
        return {"amd": "hip", "nvidia": "cuda", "vulkan": "vulkan"}[self.gpu.vendor]

    @property
    def iree_flags(self) -> list[str]:
        # IREE fails on a dispatch that holds a constant and takes a slice of it.
        return [*self.gpu.iree_flags, "--iree-flow-inline-constants-max-byte-length=0"]

    @property
    def device_targets(self) -> str | None:
        return self.gpu.device_targets

    def tuned(self, blocks: Mapping[str, int], lane: str | None) -> GpuTarget:
        return replace(self, gpu=replace(self.gpu, tiles=tuple(sorted(blocks.items()))))

    def machine_name(self) -> str | None:
        card = drivers.card_for(self.name)
        return card and f"{card}, {self.name}"

    def runner(self, signature: Signature, launcher: object) -> Runner:
        return GpuRunner(signature, self.gpu, self.is_simulated)

    def misplaced(self, tensor: Tensor) -> tuple[str, str] | None:
        if self.is_simulated or self.gpu.copies_arguments:
            refusal = "the kernel takes CPU tensors", "move it with .cpu()"
            return None if tensor.is_cpu else refusal
        if tensor.is_cuda and self.name in drivers.targets_for(tensor.device.index):
            return None
        cure = "move it to such a GPU, or pass simulate=True to run on CPU tensors"
        return f"the kernel is compiled for {self.name}", cure

    def layout_of(self, tensor: Tensor) -> Layout:
        return Dense() if self.gpu.copies_arguments else super().layout_of(tensor)

    def specialisations(
        self, kernel: Kernel, settings: Settings, call: Call | None
    ) -> list[Specialisation]:
        """The likeliest has whole tensors, with rows of round sizes unless only MLIR is made."""
        multiples = _wanted_multiples(kernel, self.gpu)
        if settings.compile_to_mlir:
            multiples = _aligned(kernel) | _tf32(kernel, self.gpu)
        if not drivers.allows_tf32():
            multiples.pop(IS_EXACT, None)
        if call:
            # The flags of the checks, which are no argument yet, are aligned.
            values = variables_of(call.sizes, staged(call.arguments, self.gpu))
            multiples = {x: n for x, n in multiples.items() if values.get(x, 0) % n == 0}
        without_maps = [Specialisation(multiples, with_tensor_maps=False)] * self.gpu.has_tma
        return [Specialisation(multiples), *without_maps]

    def variants_to_save(
        self, kernel: Kernel, known: Sequence[Binary], compile: Callable[[Specialisation], Binary]
    ) -> list[Binary]:
        """The most specialised come first, and last one that takes any dense tensors."""
        general = compile(Specialisation(_aligned(kernel) if self.gpu.copies_arguments else {}))
        others = sorted((_own(x) for x in known if x != general), key=lambda x: -len(x.zeros))
        return [x if x.image else assembly.assembled(x) for x in (*others, _own(general))]

    def lower(self, kernel: Kernel, settings: Settings) -> Executable:
        multiples = _aligned(kernel) | (_tf32(kernel, self.gpu) if self.allows_tf32 else {})
        return self._lower(kernel, settings, multiples, with_tensor_maps=False)

    def _lower(
        self,
        kernel: Kernel,
        settings: Settings,
        multiples: Mapping[str, int],
        with_tensor_maps: bool,
    ) -> Executable:
        gpu = self.gpu if with_tensor_maps else replace(self.gpu, has_tma=False)
        start = for_gpu(kernel, gpu=gpu, multiples=multiples)
        check_tags(start, settings.scheduling.manual if settings.scheduling else ())
        if isinstance(lowered := search(start, settings), Misfit):
            raise lowered.error
        hints = {
            "amdgpu-waves-per-eu": settings.waves_per_eu,
            "denormal-fp-math-f32": settings.denorm_fp_math_f32,
        }
        attributes = {name: str(x) for name, x in hints.items() if x and gpu.vendor == "amd"}
        name = settings.func_name or kernel.name
        executable = emit(lowered, name, settings.with_locations, attributes)
        return executable.overridden(settings.override_mlir)

    def standalone_module(self, kernel: Kernel, settings: Settings) -> str:
        name = settings.func_name or kernel.name
        return self.gpu.in_module(module_text(self.lower(kernel, settings), name))

    def compile(self, kernel: Kernel, settings: Settings, assumed: Specialisation) -> Binary:
        multiples = assumed.multiples
        executable = self._lower(kernel, settings, multiples, assumed.with_tensor_maps)
        lowered = executable.kernel
        assert isinstance(lowered, GpuKernel)
        maps = maps_of(lowered).values()
        dense = (b.name for b in kernel.buffers.values() if b.layout == Dense())
        zeros = [
            *mismatches(kernel),
            *assumed.conditions,
            *(index.var(name) % factor for name, factor in multiples.items()),
            *(index.var(f"{name}.dense") - 1 for name in dense),
            *dict.fromkeys(expr for own in maps for expr in own.faults() if expr.terms),
        ]
        binary = GpuBinary(
            target=self.name,
            symbol=executable.symbol,
            threads=lowered.launched_threads,
            is_persistent=lowered.is_persistent,
            shared_bytes=sum(lowered.blocks.values()),
            words=list(executable.words),
            workgroups=index.to_data(executable.workgroups),
            zeros=list(map(index.to_data, zeros)),
            tensors=[name in kernel.written for name in kernel.buffers],
            waits=kernel.waits,
            maps=[_map_recipe(lowered, own) for own in maps],
            lacked={
                x: n for x, n in _wanted_multiples(kernel, self.gpu).items() if x not in multiples
            },
            mlir=executable.text,
            schedule=schedule_file(lowered),
            pictures=diagrams.draw(lowered),
            conflicts=conflicts(lowered),
        )
        if settings.compile_to_mlir and not maps:
            return replace(binary, mlir=with_host_function(executable, settings.func_name))
        is_text_enough = settings.compile_to_mlir or self.is_simulated not in (False, "ptx")
        return binary if is_text_enough else assembly.assembled(binary)

    def intermediates(self, binary: Binary, what: str) -> dict[str, bytes]:
        return assembly.intermediates_of(_own(binary))

    def assembly(self, binary: Binary, what: str) -> str:
        return _own(binary).isa or assembly.assembled(_own(binary)).isa

    def machine_code(self, binary: Binary, what: str) -> tuple[str, bytes]:
        suffix = {"amd": "hsaco", "nvidia": "ptx", "vulkan": "vmfb"}[self.gpu.vendor]
        return suffix, binary.image or assembly.assembled(_own(binary)).image

    def report(self, kernel: Kernel, settings: Settings, binary: Binary, isa: str) -> Report:
        return assembly.report(kernel.name, _own(binary), isa)
