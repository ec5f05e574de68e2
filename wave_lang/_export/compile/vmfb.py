"""Needs a module that is planned for a target. Gives a file: a VMFB, or MLIR for IREE's tools."""

from __future__ import annotations

import json
import os
from dataclasses import replace
from pathlib import Path

from wave_lang._codegen.cpu.machine import Machine
from wave_lang._codegen.gpu.hardware import Gpu
from wave_lang._export.compile import deployment, launch_limits
from wave_lang._export.compile.substitution import set_kernels_aside
from wave_lang._export.compile.target import Target, choose, executable_target
from wave_lang._export.emit.lowering import refusal
from wave_lang._export.mlir.module import Module, reflect
from wave_lang._export.plan.kernels import layers_of
from wave_lang._files import replacing, scratch_folder
from wave_lang._jit.iree_compile import Interrupted, compile_file
from wave_lang._runtime.signature import ATTRIBUTE, LAYERS, Signature
from wave_lang._runtime.vmfb import IS_RANDOM
from wave_lang.errors import CompileError

_CONTROL_FLOW = ("torch.prim.Loop", "torch.prim.If", "scf.while")
_PREPROCESS = "--iree-preprocessing-pass-pipeline"


def any_cpu() -> Target:
    """The default one, without the dot-product instructions that only some of its kind have."""
    target = choose()
    assert isinstance(target.machine, Machine)
    return replace(target, machine=replace(target.machine, dots=()))


def _describe(module: Module, target: Target) -> None:
    facts = {
        **target.facts,
        "scratch_bytes": deployment.scratch_bytes(module),
        "weights": deployment.external_parameters(module),
        "has_state": deployment.has_state(module),
    }
    for function, text in module.reflections(ATTRIBUTE):
        reflect(function, ATTRIBUTE, Signature(**json.loads(text) | facts).dumps())
        if deployment.is_random(module, function):
            reflect(function, IS_RANDOM, "1")
        if layers := layers_of(function):
            reflect(function, LAYERS, json.dumps(layers))


def write_mlir(module: Module, target: Target, path: str | os.PathLike[str]) -> None:
    _describe(module, target)
    with replacing(path) as draft, draft.open("wb") as file:
        module.write(file, as_bytecode=Path(path).suffix == ".mlirbc")


def write_vmfb(module: Module, target: Target, output: Path) -> None:
    if more := deployment.dot_features(module):
        features = sorted(more.union(target.facts.get("features", ())))
        target = replace(target, facts=target.facts | {"features": features})
    _describe(module, target)
    deployment.drop_size_assumptions(module)
    if not target.has_own_devices:
        deployment.use_one_device(module)
    if "cpu" in target.facts:
        deployment.require_features(module, target.facts["cpu"], target.facts["features"])
    if isinstance(target.machine, Gpu) and not any("-hal-target-" in flag for flag in target.flags):
        module.set_attribute("hal.device.targets", target.machine.device_targets or "")
    is_torch = bool(module.members("func.func")) and not any(
        "iree.abi.stub" in function.attributes for function in module.members("util.func")
    )
    flags = [*target.flags, *["--iree-input-type=torch"] * is_torch]
    if module.uses(_CONTROL_FLOW.__contains__) and not any(_PREPROCESS in x for x in flags):
        # IREE's analysis of structured loops over tensors can crash it.
        flags.append(f"{_PREPROCESS}=builtin.module(util.func(convert-scf-to-cf))")
    with scratch_folder() as folder:
        if "cpu" in target.facts and (only := executable_target(target.flags)):
            flags += set_kernels_aside(module, only, folder)
        try:
            _run_iree(module, target, flags, Path(folder, "model.mlirbc"), output)
        except Interrupted:
            raise
        except CompileError as error:
            raise refusal(module, is_certain=False) or error from None


def _run_iree(module: Module, target: Target, flags: list[str], source: Path, output: Path) -> None:
    is_limited = target.facts.get("driver") in launch_limits.DRIVERS
    run = launch_limits.compile_for_driver if is_limited else compile_file

    def attempt() -> None:
        with source.open("wb") as file:
            module.write(file)
        run(output, source, flags, "the model")

    try:
        attempt()
    except CompileError as error:
        # Its analysis gives up on a dozen loops in a row.
        if "failed to solve for timepoint coverage" not in error.problem:
            raise
        deployment.wait_around_loops(module)
        attempt()
