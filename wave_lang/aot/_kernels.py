"""Puts kernels into a model's module: first as plain bodies, and at last as executables."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node
from torch.fx.experimental.proxy_tensor import make_fx

from wave_lang.bindings.module import Module, Use
from wave_lang.compiler import gpu_binary
from wave_lang.compiler.options import WaveCompileOptions
from wave_lang.compiler.pipeline import cpu_passes, run_passes
from wave_lang.errors import OptionError
from wave_lang.ir.types import Buffer, Panels
from wave_lang.language.arguments import read_sizes
from wave_lang.lowering.emit.bridge import bridged_function
from wave_lang.lowering.types import TorchType, shape_of
from wave_lang.passes.coverage import writes_all_of
from wave_lang.rewrites.editing import value
from wave_lang.targets.cpu.emit import emit
from wave_lang.targets.cpu.machine import Machine
from wave_lang.targets.dispatch import dispatch
from wave_lang.targets.executable import Executable
from wave_lang.targets.gpu.hardware import Gpu
from wave_lang.targets.mlir_host import HostCode, TensorValue
from wave_lang.torch_ops.operator import KernelOperator, operator_named


def _kernel_nodes(program: ExportedProgram) -> Iterator[tuple[Node, KernelOperator]]:
    for module in program.graph_module.modules():
        for node in module.graph.nodes:
            if node.op == "call_function" and (operator := operator_named(str(node.target))):
                yield node, operator


def bound_sizes(program: ExportedProgram) -> None:
    """Tell each kernel the largest value of any dynamic size that one of its tiles must hold."""
    for node, operator in _kernel_nodes(program):
        pairs = zip(operator.inputs, map(value, node.args), strict=True)
        shapes = {p.name: x.shape for p, x in pairs if isinstance(p, Buffer)}
        largest = {}
        for symbol, (size, _) in read_sizes(operator.inputs, shapes).items():
            if symbol in operator.outline.untiled and isinstance(size, torch.SymInt):
                most = size.node.shape_env.bound_sympy(size.node.expr).upper
                if isinstance(most, sympy.Integer):
                    largest[symbol] = int(most)
        if largest:
            node.target = _bounded(operator, tuple(largest.items())).overload


@functools.cache
def _bounded(operator: KernelOperator, largest: tuple[tuple[str, int], ...]) -> KernelOperator:
    return KernelOperator(operator.definition, operator.subs, dict(largest), operator.reference)


def trace_plain_bodies(program: ExportedProgram) -> list[tuple[str, GraphModule]]:
    """What each library operator does, in PyTorch's operators, for each set of operand types."""
    bodies: dict[tuple[object, ...], tuple[str, GraphModule]] = {}
    for node, operator in _kernel_nodes(program):
        if operator.reference is None:
            continue
        inputs = [value(x) for x in node.args]
        key = (
            operator,
            *(shape_of(x.shape) for x in inputs),
        )
        if key not in bodies:
            with inputs[0].fake_mode:
                fresh = [torch.empty(x.shape, dtype=x.dtype) for x in inputs]
            graph = make_fx(operator.reference, tracing_mode="symbolic")(*fresh)
            graph.graph.eliminate_dead_code()
            for inner in graph.graph.nodes:
                inner.meta.pop("tensor_meta", None)
            bodies[key] = f"torch.{node.target}".removesuffix(".default"), graph
    return list(bodies.values())


def expand_kernels(module: Module, machine: Machine | Gpu | None, library_too: bool) -> None:
    """Compile kernels into the module. A library operator may keep its plain body."""
    expanded: dict[tuple[object, ...], tuple[str, Executable]] = {}
    for call in module.uses(operator_named):
        operator = operator_named(call.operator)
        assert operator is not None
        if operator.reference is not None and not (library_too and machine):
            continue
        if machine is None:
            raise OptionError(
                f"the kernel {operator.definition.name} cannot be compiled for these backends",
                "choose one with compile(..., target=...)",
            )
        constants = module.constants(call)
        key = (operator, call.operand_types, *constants)
        if key not in expanded:
            expanded[key] = _expand(module, call, constants, operator, machine)
        function, executable = expanded[key]
        packings = [
            (position, functools.partial(_pack, layout=layout), layout)
            for position, layout in _packed_operands(operator, executable).items()
        ]
        module.redirect(call, function, packings)
    module.remove_unused()


def _packed_operands(operator: KernelOperator, executable: Executable) -> dict[int, Panels]:
    buffers = (executable.kernel.buffers.get(p.name) for p in operator.inputs)
    return {i: b.layout for i, b in enumerate(buffers) if b and isinstance(b.layout, Panels)}


def _pack(tensor: Tensor, layout: Panels) -> Tensor:
    tensor = tensor.movedim(layout.axis, -1)
    padded = torch.nn.functional.pad(tensor, (0, -tensor.shape[-1] % layout.width))
    return torch.unflatten(padded, -1, (-1, layout.width)).movedim(-2, 0).contiguous()


def _expand(
    module: Module,
    call: Use,
    constants: dict[int, Tensor],
    operator: KernelOperator,
    machine: Machine | Gpu,
) -> tuple[str, Executable]:
    """Adds the executable, and a function with the operator's types that dispatches it."""
    types = dict(zip((p.name for p in operator.inputs), call.operand_types, strict=True))
    shapes: dict[str, Any] = {name: t.shape for name, t in types.items() if t.shape is not None}
    sizes = {symbol: size for symbol, (size, _) in read_sizes(operator.inputs, shapes).items()}
    kernel = operator.build(sizes, machine.name if isinstance(machine, Gpu) else "cpu")
    zeroed = {name for name in kernel.written if not writes_all_of(kernel, name)}
    constant = {operator.inputs[position].name for position in constants} - kernel.written
    parameters = tuple(
        replace(p, constant=True) if isinstance(p, Buffer) and p.name in constant else p
        for p in kernel.parameters
    )
    function = next(module.unused_names(f"call_{operator.name}"))
    name = function.removeprefix("call_")
    if isinstance(machine, Gpu):
        settings = gpu_binary.Settings(machine, WaveCompileOptions(func_name=name))
        executable = gpu_binary.lower(kernel, settings, gpu_binary.aligned(kernel))
    else:
        kernel = run_passes(replace(kernel, parameters=parameters), cpu_passes(machine))
        executable = emit(kernel, machine, name)

    for position, layout in _packed_operands(operator, executable).items():
        name = operator.inputs[position].name
        shape = list(_pack(constants[position].to("meta"), layout).shape)
        types[name] = TorchType.tensor(shape, types[name].dtype)
    wanted = {
        b.name: t.shape or () for b, t in zip(operator.results, call.result_types, strict=True)
    }

    def body(code: HostCode, operands: list[Any]) -> list[TensorValue]:
        inputs = dict(zip(types, operands, strict=True))
        return dispatch(code, executable, inputs, wanted, zeroed)

    module.merge(executable.text.replace("source public", "source private", 1))
    module.merge(bridged_function(function, list(types.values()), call.result_types, body))
    return function, executable
