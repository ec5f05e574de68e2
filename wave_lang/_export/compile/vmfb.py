"""From a module to a VMFB."""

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
from wave_lang._export.emit.lowering import lower_operations, refusal
from wave_lang._export.failures import explained
from wave_lang._export.mlir.module import Module, reflect
from wave_lang._export.plan.copies import insert_copies
from wave_lang._export.plan.kernels import expand_kernels, layers_of, mark_kernels
from wave_lang._files import replacing, scratch_folder
from wave_lang._jit.iree_compile import Interrupted, compile_file
from wave_lang._runtime.signature import ATTRIBUTE, LAYERS, Signature
from wave_lang._runtime.vmfb import IS_RANDOM
from wave_lang._turbine.custom_ops.expansion import expand_custom_ops
from wave_lang.errors import CompileError

_CONTROL_FLOW = ("torch.prim.Loop", "torch.prim.If", "scf.while")
_PREPROCESS = "--iree-preprocessing-pass-pipeline"


def lower(module: Module, target: Target, library_too: bool) -> None:
    """In place, to what stock IREE compiles."""
    expand_custom_ops(module)
    mark_kernels(module, library_too and target.machine is not None)
    insert_copies(module)
    expand_kernels(module, target.machine, library_too)
    lower_operations(module)
    module.remove_unused()


def _describe(module: Module, target: Target) -> None:
    facts = {
        **target.facts,
        "scratch_bytes": deployment.scratch_bytes(module),
        "weights": deployment.external_parameters(module),
        "has_state": deployment.has_state(module),
    }
    functions = module.reflections(ATTRIBUTE)
    is_alone = (
        len({x.attributes["sym_name"].value.removesuffix("$async") for x, _ in functions}) == 1
    )
    for function, text in functions:
        reflect(function, ATTRIBUTE, Signature(**json.loads(text) | facts).dumps(is_alone))
        if deployment.is_random(module, function):
            reflect(function, IS_RANDOM, "1")
        if layers := layers_of(function):
            reflect(function, LAYERS, json.dumps(layers))


@explained("the model cannot be lowered", CompileError)
def save_mlir(module: Module, path: str | os.PathLike[str]) -> None:
    module, target = module.clone(), choose()
    if isinstance(target.machine, Machine):  # the text is for any CPU
        target = replace(target, machine=replace(target.machine, dots=()))
    lower(module, target, library_too=False)
    _describe(module, target)
    with replacing(path) as draft, draft.open("wb") as file:
        module.write(file, as_bytecode=Path(path).suffix == ".mlirbc")


@explained("the model cannot be compiled", CompileError)
def compile_module(module: Module, target: Target, output: Path) -> None:
    module = module.clone()
    lower(module, target, library_too=True)
    if error := refusal(module, is_certain=True):
        raise error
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
