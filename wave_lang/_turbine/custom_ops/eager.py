"""Compiles and runs one selection of a `CustomOp`."""

from __future__ import annotations

import os

import torch

from wave_lang._codegen import iree_compile
from wave_lang._codegen.targets import target_for_device
from wave_lang._export.compile import deployment
from wave_lang._export.mlir.building import ir
from wave_lang._export.mlir.module import Module
from wave_lang._jit import cache
from wave_lang._runtime import vm
from wave_lang._turbine.custom_ops.builders import FreeFuncKernelBuilder
from wave_lang._turbine.custom_ops.selection import IntArg, KernelSelection
from wave_lang.errors import CompileError

COMPILED: dict[tuple[object, ...], vm.Context] = {}


def _compile(selection: KernelSelection, device: torch.device) -> vm.Context:
    builder = FreeFuncKernelBuilder.create_module(selection, func_name="main")
    what = selection.op.name
    builder._generate()
    module, target = Module(builder.module_body.owner), target_for_device(device)
    try:
        module.operation.verify()
    except ir.MLIRError as error:
        raise CompileError(f"the MLIR of {what} is not valid: {error}") from None
    if target.device_targets:
        module.set_attribute("hal.device.targets", target.device_targets)
    flags, text = [*target.iree_flags, *iree_compile.COMMON_FLAGS], module.text()
    if selection.op.single_dispatch:
        flags.append(
            "--iree-preprocessing-pass-pipeline=builtin.module(util.func(iree-preprocessing-make-single-dispatch))"
        )
    key, manager = cache.key_of(text, *flags), cache.get_cache_manager()
    if (entry := manager.load(key, counted=False)) is None:
        entry = None, iree_compile.vmfb_of(text, flags, what)
        manager.store(key, *entry, counted=False)
    place = vm.device_for(target.driver, deployment.scratch_bytes(module), device.index or 0)
    return vm.Context(vm.open_module(entry[1]), place)


def run(selection: KernelSelection, device: torch.device) -> object:
    key = selection.op, selection.spec_key, device, os.getpid()
    with cache.Compiling.lock:
        if key not in COMPILED:
            COMPILED[key] = _compile(selection, device)
    inputs: list[torch.Tensor | int] = []
    for x in (x for x in selection.arg_descs if x and x.ir_arity):
        inputs += x.ts if x.is_list else [x.v if isinstance(x, IntArg) else x.t]
    declared = selection._yielded()
    try:
        found = COMPILED[key].call("main", inputs, [x.t.dtype for x in declared])
    except vm.FAILURES as error:
        raise vm.call_error(error, selection.op.name) from None
    for x, y in zip(declared, found, strict=True):
        if x.t.shape != y.shape:
            raise CompileError(
                f"{selection.op.name} gives the shape {tuple(y.shape)}",
                f"make generate agree with select, which says {tuple(x.t.shape)}",
            )
    values = iter(found)
    results = [next(values).to(device) if x.ir_arity else None for x in selection.result_descs]
    for x, y in zip(selection.inplace_tied_arg_descs, values, strict=True):
        x.t.detach().copy_(y)
    return results[0] if len(results) == 1 else tuple(results) or None
