"""`export`, and what it returns."""

from __future__ import annotations

import os
import tempfile
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from wave_lang._files import replacing
from wave_lang.aot._signature import ATTRIBUTE, Signature
from wave_lang.errors import ExportError, OptionError
from wave_lang.launch import host

if TYPE_CHECKING:
    from wave_lang.aot._mlir import Module

# The compiler is imported inside the functions, so that a server that only loads can do without.

_SCRATCH_BYTES = 128 << 10  # the least that IREE's runtime gives a worker
_FLAGS = ["--iree-input-type=torch", "--iree-input-demote-f64-to-f32=false"]

FilePath = str | os.PathLike[str]


def export(
    mdl: torch.nn.Module | torch.export.ExportedProgram,
    /,
    *example_args: Any,
    args: Sequence[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
    module_name: str | None = None,
    function_name: str | None = None,
    strict_export: bool = False,
) -> ExportOutput:
    """Capture a model with `torch.export`, and import it with its weights as they are now."""
    from wave_lang.aot import _interface, _kernels, _mlir
    from wave_lang.rewrites.model import rewrite_model

    if example_args:
        if args is not None:
            raise OptionError("export got examples both by position and in args=", "use args=")
        warnings.warn("pass the examples as args=(...)", DeprecationWarning, stacklevel=2)
        args = example_args
    if not isinstance(args, tuple | list | None):
        raise OptionError(f"args is of type {type(args).__name__}", "pass a tuple: args=(x,)")
    if isinstance(mdl, torch.nn.Module):
        with torch.no_grad():
            mdl = torch.export.export(
                mdl, tuple(args or ()), kwargs, dynamic_shapes=dynamic_shapes, strict=strict_export
            )
    elif not isinstance(mdl, torch.export.ExportedProgram):
        raise ExportError(
            f"export cannot take a {type(mdl).__name__}", "pass an nn.Module or an ExportedProgram"
        )
    elif args or kwargs or dynamic_shapes:
        raise OptionError(
            "an ExportedProgram has its examples and shapes already",
            "give args, kwargs and dynamic_shapes to torch.export.export",
        )

    program = rewrite_model(mdl)
    signature = _interface.take_signature(program)
    _kernels.bound_sizes(program)
    bodies = _kernels.trace_plain_bodies(program)
    function = function_name or "main"
    try:
        module = _mlir.Module.from_program(program, module_name or "module", function)
    except (NotImplementedError, TypeError, AssertionError) as error:
        raise ExportError(
            f"IREE cannot import the model: {error}", "rewrite that part with other operators"
        ) from error
    _kernels.attach_plain_bodies(module, bodies)
    return ExportOutput(module, function, signature)


def _chosen_target(target: str | None, backends: Any, target_cpu: str | None) -> str:
    """A backend of IREE's stands for its first target."""
    from wave_lang.targets.gpu.hardware import GPUS

    names = {"amd": "rocm", "nvidia": "cuda", "vulkan": "vulkan-spirv"}
    known = {"cpu": "llvm-cpu"} | {name: names[gpu.vendor] for name, gpu in GPUS.items()}
    if not isinstance(target, str | None) or target not in (None, *known):
        raise OptionError(f"target is {target!r}", f"choose one of {', '.join(known)}")
    backend = backends[0] if isinstance(backends, list | tuple) and len(backends) == 1 else backends
    fitting = [
        name for name, own in known.items() if backend in (own, None) and target in (name, None)
    ]
    if not fitting and not (target and backend == "llvm-cpu"):
        raise OptionError(
            f"target_backends is {backends!r}" + (f", but target is {target!r}" if target else ""),
            f"leave it out, and choose a target among {', '.join(known)}",
        )
    target = target or fitting[0]
    if target_cpu and target != "cpu":
        raise OptionError(f"target_cpu is set, but the target is {target}", "leave target_cpu out")
    return target


class ExportOutput:
    """An imported model, ready to compile. Only `export` makes one."""

    def __init__(self, module: Module, function: str, signature: Signature) -> None:
        self._module, self._function, self._signature = module, function, signature

    @property
    def mlir_module(self) -> Any:
        """The module's MLIR operation. Changes to it are compiled."""
        return self._module.operation

    def verify(self) -> None:
        self.mlir_module.verify()

    def print_readable(self, large_elements_limit: int = 50) -> None:
        print(self._module.text(large_elements_limit))

    def _expanded(
        self, target: str, target_cpu: str | None, library_too: bool
    ) -> tuple[Module, list[str]]:
        """A copy with the kernels compiled in, and the flags for their target."""
        from wave_lang.aot._kernels import expand_kernels
        from wave_lang.aot._lowering import lower_operations
        from wave_lang.compiler.options import cpu_name
        from wave_lang.targets.cpu.machine import machine_for
        from wave_lang.targets.gpu.hardware import gpu_named

        module = self._module.clone()
        if target == "cpu":
            machine = machine_for(cpu_name(target_cpu), _SCRATCH_BYTES)
            scratch, flags = expand_kernels(module, machine, library_too), machine.iree_flags
            features = sorted(host.FEATURES[machine.cpu])
            facts: dict[str, Any] = {
                "cpu": machine.cpu,
                "features": features,
                "scratch_bytes": scratch,
            }
        else:
            gpu = gpu_named(target)
            expand_kernels(module, gpu, library_too)
            facts, flags = {"gpu": gpu.name, "driver": gpu.driver}, gpu.iree_flags
            if gpu.device_targets:
                module.set_attribute("hal.device.targets", gpu.device_targets)
        lower_operations(module)
        module.reflect(self._function, ATTRIBUTE, replace(self._signature, **facts).dumps())
        return module, flags

    def save_mlir(self, file_path: FilePath) -> None:
        """Write MLIR that `iree-compile` accepts: bytecode for `.mlirbc`, else text."""
        module, _ = self._expanded("cpu", None, library_too=False)
        is_bytecode = Path(file_path).suffix == ".mlirbc"
        with replacing(file_path) as draft:
            draft.write_bytes(module.bytecode() if is_bytecode else module.text().encode())

    def compile(
        self,
        save_to: FilePath | None,
        *,
        target_backends: str | Sequence[str] | None = ("llvm-cpu",),
        target_cpu: str | None = None,
        target: str | None = None,
    ) -> Any:
        """Write a VMFB for this CPU, for `target_cpu`, or for the GPU that `target` names.

        With `save_to=None`, return an object whose `map_memory()` is the VMFB.
        """
        from wave_lang.aot._mlir import memory_output
        from wave_lang.compiler.iree_compile import compile_to

        target = _chosen_target(target, target_backends, target_cpu)
        if not isinstance(save_to, str | os.PathLike | None):
            raise OptionError(
                f"save_to is of type {type(save_to).__name__}", "give a path, or None"
            )
        if save_to is None:
            with tempfile.TemporaryDirectory() as folder:
                path = Path(folder, "model.vmfb")
                self.compile(path, target_cpu=target_cpu, target=target)
                return memory_output(path.read_bytes())
        with replacing(save_to) as draft:
            module, flags = self._expanded(target, target_cpu, library_too=True)
            compile_to(draft, module.bytecode(), [*flags, *_FLAGS], "the model")
        return None
