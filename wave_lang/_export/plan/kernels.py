"""Puts kernels into a model's module: first as reference implementations, at last as executables.

Needs kernels' operators in a fused graph, and later in its MLIR. Gives dispatches in their place.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import sympy
import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node

from wave_lang import _progress, _pytorch
from wave_lang._codegen.mlir.code import Value
from wave_lang._codegen.mlir.dispatch import dispatch
from wave_lang._codegen.mlir.executable import Executable
from wave_lang._codegen.mlir.host import HostCode, TensorValue
from wave_lang._codegen.passes.coverage import writes_all_of
from wave_lang._codegen.target import CompiledTarget
from wave_lang._export.decompose.legalise import legalise
from wave_lang._export.emit.implementations import uses_of
from wave_lang._export.emit.operators.bridge import bridged_function
from wave_lang._export.graph.editing import arguments, value
from wave_lang._export.group.rewrite import GroupOperator
from wave_lang._export.mlir.building import attribute, inside, ir, nested
from wave_lang._export.mlir.module import LAYER, Module, Use, mark_overwrites
from wave_lang._export.plan.lowering import lowered
from wave_lang._export.plan.prepacking import Constants, packed_type
from wave_lang._export.program import Reference
from wave_lang._export.types import Shape, TorchType, shape_of
from wave_lang._ir import index
from wave_lang._ir.kernel import Kernel
from wave_lang._ir.types import Buffer, Panels, Parameter
from wave_lang._jit import tuning
from wave_lang._jit.arguments import read_sizes
from wave_lang._torch.derived import Derived
from wave_lang._torch.implementations import implementation_of
from wave_lang._torch.operator import KernelOperator
from wave_lang._torch.prepacking import Prepack
from wave_lang.errors import ConstraintError, OptionError, UnsupportedError
from wave_lang.support.logging import aot_logger

_DISPATCHES = "wave_lang.dispatches"
"""On a function, the symbol of the one kernel that it runs."""
_PACKABLE = torch.int8, torch.int32, torch.float16, torch.bfloat16, torch.float32, torch.float64


def _nodes(program: ExportedProgram) -> Iterator[Node]:
    return (node for module in program.graph_module.modules() for node in module.graph.nodes)


def gradient_decompositions(
    program: ExportedProgram,
) -> dict[_pytorch.OpOverload, Callable[..., object]]:
    """For each derived gradient, a function that calls its kernels one by one."""
    found = (implementation_of(node.target, Derived) for node in _nodes(program))
    return {derived.overload: derived.decomposed for derived in found if derived}


def bound_sizes(program: ExportedProgram) -> None:
    """Tell each kernel the largest value of any dynamic size that one of its tiles must hold."""
    for node in _nodes(program):
        if (operator := implementation_of(node.target, KernelOperator)) is None:
            continue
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
    definition, reference = operator.definition, operator.reference
    return KernelOperator(definition, operator.subs, dict(largest), reference, operator.updated)


def references_of(program: ExportedProgram) -> list[Reference]:
    found: dict[tuple[object, ...], Reference] = {}
    for node in _nodes(program):
        prepack = implementation_of(node.target, Prepack)
        operator = prepack or implementation_of(node.target, KernelOperator)
        if operator and operator.reference:
            inputs = [value(x) for x in node.args]
            key = (operator, *((shape_of(x.shape), x.dtype) for x in inputs))
            is_plain = isinstance(operator, KernelOperator) and not operator.is_for_cpus
            trace = functools.partial(_traced, operator.reference, inputs, is_plain)
            found.setdefault(key, Reference(operator.overload, trace))
    return list(found.values())


def _traced(reference: Callable[..., object], inputs: Sequence[Any], is_plain: bool) -> GraphModule:
    with inputs[0].fake_mode:
        fresh = [torch.empty(x.shape, dtype=x.dtype) for x in inputs]
    graph: GraphModule = _pytorch.make_fx(reference, tracing_mode="symbolic")(*fresh)
    graph.graph.eliminate_dead_code()
    for inner in graph.graph.nodes:
        inner.meta.pop("tensor_meta", None)
    if not is_plain or any(map(_is_beyond_iree, graph.graph.nodes)):
        legalise(graph)
    return graph


def _is_beyond_iree(node: Node) -> bool:
    if getattr(node.target, "namespace", "") == "wave_lang":
        return True
    if node.target == torch.ops.aten.constant_pad_nd.default:
        return min(arguments(node)["pad"], default=0) < 0
    return node.target == torch.ops.aten.convolution.default and value(node).ndim == 5


def _keeps_reference(
    operator: KernelOperator, target: CompiledTarget | None, library_too: bool
) -> bool:
    if operator.reference is None:
        return False
    return not library_too or target is None or (operator.is_for_cpus and not target.takes_groups)


def mark_kernels(module: Module, target: CompiledTarget | None, library_too: bool) -> None:
    """Says of each operator that will be a dispatch, or may write in place, what it overwrites."""
    for call, operator in uses_of(module, KernelOperator):
        if operator.updated or not _keeps_reference(operator, target, library_too):
            inputs = enumerate(operator.inputs)
            mark_overwrites(call.op, [i for i, p in inputs if p.name in operator.updated])


def expand_kernels(
    module: Module,
    target: CompiledTarget | None,
    library_too: bool,
    on_lowered: Callable[[Executable], None],
) -> dict[str, Executable]:
    """Compiles kernels into the module, and gives them by symbol. A reference may stay instead."""
    executables: dict[str, Executable] = {}
    expanded: dict[tuple[object, ...], tuple[str, Executable] | None] = {}
    constants = Constants(module)
    # A lookup comes last, so that it can read a table as a matmul has had it packed.
    uses = sorted(uses_of(module, KernelOperator), key=lambda use: use[1].takes_any_layout)
    for call, operator in _progress.counted("kernels", uses):
        if _keeps_reference(operator, target, library_too):
            but = ", but for products and long reductions" * isinstance(operator, GroupOperator)
            module.without_kernel[operator.name] = f"IREE generates its code for this target{but}"
            continue
        if target is None:
            raise OptionError(
                f"the kernel {operator.definition.name} cannot be compiled for these backends",
                "choose one with compile(..., target=...)",
            )
        operands = call.operands
        known = {i: x for i, x in enumerate(map(constants.of, operands)) if x and _can_pack(x.type)}
        stored = constants.layouts if operator.takes_any_layout else {}
        layouts = {i: stored.get(x.key) for i, x in known.items()}
        key = (operator, call.operand_types, *layouts.items())
        if key not in expanded:
            try:
                expanded[key] = _expand(module, call, layouts, operator, target)
            except (ConstraintError, UnsupportedError) as error:
                if operator.reference is None:
                    raise
                aot_logger.info("%s has no kernel: %s", operator.name, error.problem)
                module.without_kernel[operator.name], expanded[key] = error.problem, None
        if found := expanded[key]:
            if found[1].symbol not in executables:
                executables[found[1].symbol] = found[1]
                module.merge(found[1].text.replace("source public", "source private", 1))
                on_lowered(found[1])
            with inside(call.op):
                for position, layout in _packed_operands(operator, found[1]).items():
                    operands[position] = constants.value(constants.packed(known[position], layout))
            module.redirect(call, found[0], operands)
    if library_too:
        constants.fold_prepacks()
    constants.finish()
    module.remove_unused()
    return executables


def layers_of(module: Module, function: ir.Operation) -> dict[str, list[str]]:
    """By the symbol of each kernel that the function calls, the layer of each call."""
    found: dict[str, list[str]] = {}
    callees = module.symbols("func.func")
    for op in nested(function):
        if op.name == "func.call" and LAYER in op.attributes:
            callee = callees[op.attributes["callee"].value]
            if (symbol := attribute(callee, _DISPATCHES)) is not None:
                found.setdefault(symbol.value, []).append(op.attributes[LAYER].value)
    return found


def _can_pack(kind: TorchType) -> bool:
    sizes = [size or 0 for size in kind.shape or ()]
    return kind.dtype in _PACKABLE and len(sizes) > 1 and math.prod(sizes) > 1


def _packed_operands(operator: KernelOperator, executable: Executable) -> dict[int, Panels]:
    buffers = (executable.kernel.buffers.get(p.name) for p in operator.inputs)
    return {i: b.layout for i, b in enumerate(buffers) if b and isinstance(b.layout, Panels)}


def _specialised(
    kernel: Kernel, shapes: Mapping[str, Shape], constants: Mapping[str, Panels | None]
) -> Kernel:
    """With the operands' static sizes, and with the `constants` and their layouts marked."""

    def specialised(p: Parameter) -> Parameter:
        if not isinstance(p, Buffer) or p.name not in shapes:
            return p
        if p.own_size:
            pairs = itertools.zip_longest(p.physical, shapes[p.name])
            p = replace(p, physical=tuple(x or (index.wrap(n) if n else None) for x, n in pairs))
        is_constant = p.name in constants.keys() - kernel.written
        return replace(p, constant=True, layout=constants[p.name] or p.layout) if is_constant else p

    return replace(kernel, parameters=tuple(map(specialised, kernel.parameters)))


def _expand(
    module: Module,
    call: Use,
    constants: Mapping[int, Panels | None],
    operator: KernelOperator,
    target: CompiledTarget,
) -> tuple[str, Executable]:
    """Adds a function with the operator's types that dispatches the executable."""
    types = dict(zip((p.name for p in operator.inputs), call.operand_types, strict=True))
    shapes = {name: t.shape for name, t in types.items() if t.shape is not None}
    sizes = {symbol: size for symbol, (size, _) in read_sizes(operator.inputs, shapes).items()}
    static = {symbol: size for symbol, size in sizes.items() if size is not None}
    choice = tuning.choice_for(operator.definition, operator.subs, target, static)
    kernel = operator.build(sizes, target.name, choice.subs)
    zeroed = {x for x in kernel.written if not (operator.writes_all or writes_all_of(kernel, x))}
    layouts = {operator.inputs[position].name: x for position, x in constants.items()}
    kernel = _specialised(kernel, shapes, layouts)

    function = next(module.unused_names(f"call_{operator.name}"))
    executable = lowered(kernel, choice.applied_to(target))

    for position, layout in _packed_operands(operator, executable).items():
        name = operator.inputs[position].name
        types[name] = packed_type(types[name], layout)
    wanted = {
        b.name: t.shape or () for b, t in zip(operator.results, call.result_types, strict=True)
    }

    def body(code: HostCode, operands: list[TensorValue | Value]) -> list[TensorValue]:
        inputs = dict(zip(types, operands, strict=True))
        return dispatch(code, executable, inputs, wanted, zeroed)

    host = bridged_function(function, list(types.values()), call.result_types, body)
    module.merge(host)
    caller = module.members("func.func")[-1]
    caller.attributes[_DISPATCHES] = ir.StringAttr.get(executable.symbol, caller.context)
    return function, executable
