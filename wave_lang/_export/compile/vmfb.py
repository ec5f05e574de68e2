"""Needs a module that is planned for a target. Gives a file: a VMFB, or MLIR for IREE's tools."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from pathlib import Path

from wave_lang._codegen.iree_compile import Interrupted
from wave_lang._export.compile import deployment
from wave_lang._export.compile.deployment import Executables
from wave_lang._export.compile.invoke import run_iree
from wave_lang._export.compile.objects import Objects
from wave_lang._export.compile.target import ModuleTarget
from wave_lang._export.emit.lowering import refusal
from wave_lang._export.mlir.building import ir
from wave_lang._export.mlir.module import Module, reflect
from wave_lang._export.plan.kernels import layers_of
from wave_lang._files import replacing
from wave_lang._runtime.report import Work
from wave_lang._runtime.signature import ATTRIBUTE, LAYERS, Signature
from wave_lang._runtime.vmfb import IS_RANDOM
from wave_lang.errors import CompileError

_CONTROL_FLOW = ("torch.prim.Loop", "torch.prim.If", "scf.while")


def _add_static_sizes(signature: Signature, function: ir.Operation) -> None:
    """To the results that have no shape yet, as those of a `CompiledModule`'s function."""
    returned = (leaf for leaf in signature.outputs if "value" not in leaf)
    for leaf, kind in zip(
        returned, function.attributes["function_type"].value.results, strict=False
    ):
        if isinstance(kind, ir.RankedTensorType):
            sizes = enumerate(kind.shape)
            leaf.setdefault("shape", [None if kind.is_dynamic_dim(i) else n for i, n in sizes])


def _as_planned(work: Work, reasons: Mapping[str, str]) -> Work:
    return work._replace(reason=work.reason or reasons.get(work.operator, ""))


def _describe(module: Module, target: ModuleTarget, executables: Executables) -> None:
    fields = {
        **target.signature_fields,
        "scratch_bytes": deployment.scratch_bytes(module, executables),
        "weights": deployment.external_parameters(module),
        "has_state": deployment.has_state(module),
    }
    for function, text in module.reflections(ATTRIBUTE):
        signature = Signature(**json.loads(text) | fields)
        _add_static_sizes(signature, function)
        signature.report = [_as_planned(Work(*x), module.without_kernel) for x in signature.report]
        reflect(function, ATTRIBUTE, signature.dumps())
        if deployment.is_random(module, function):
            reflect(function, IS_RANDOM, "1")
        if layers := layers_of(module, function):
            reflect(function, LAYERS, json.dumps(layers))


def write_mlir(
    module: Module, target: ModuleTarget, executables: Executables, path: str | os.PathLike[str]
) -> None:
    _describe(module, target, executables)
    with replacing(path) as draft, draft.open("wb") as file:
        module.write(file, as_bytecode=Path(path).suffix == ".mlirbc")


def write_vmfb(
    module: Module, target: ModuleTarget, executables: Executables, objects: Objects, output: Path
) -> None:
    target = target.with_features(deployment.dot_features(module, executables))
    _describe(module, target, executables)
    deployment.bind_to_target(module, target)
    is_torch = bool(module.members("func.func")) and not any(
        "iree.abi.stub" in function.attributes for function in module.members("util.func")
    )
    flags = [*target.flags, *["--iree-input-type=torch"] * is_torch]
    # IREE's analysis of structured loops over tensors can crash it.
    passes = ["util.func(convert-scf-to-cf)"] * bool(module.uses(_CONTROL_FLOW.__contains__))
    try:
        run_iree(module, target, flags, passes, output, executables, objects)
    except Interrupted:
        raise
    except CompileError as error:
        raise refusal(module, is_certain=False) or error from None
