"""What makes a kernel valid. It runs after every pass, so passes need not check their input."""

from __future__ import annotations

from collections.abc import Iterator

from torch import fx

from wave_lang._ir import index, ops
from wave_lang._ir.graph import (
    axes_of,
    carried_of,
    domain_of,
    infer,
    location_of,
    op_of,
    operands_of,
    type_of,
    yielded_of,
)
from wave_lang._ir.index import Expr
from wave_lang._ir.kernel import THREADS, Kernel, wave_id, workgroup_id
from wave_lang.errors import CompileError, KernelError


def verify(kernel: Kernel, after: str) -> None:
    for problem in _violations(kernel):
        raise CompileError(
            f"kernel {kernel.name} is invalid after {after}: {problem}",
            "this is a bug in wave_lang; please report it with the kernel",
        )


def _violations(kernel: Kernel) -> Iterator[str]:
    sizes = {*kernel.dynamic, *THREADS.variables}
    ids = {str(workgroup_id(axis)) for axis in range(len(kernel.grid))}
    for name, expr in kernel.derived.items():
        yield from _unknown(expr, sizes, name)
        sizes.add(name)
    for count in kernel.grid:
        yield from _unknown(count, sizes, "the grid")
    for dim in kernel.dimensions.values():
        if dim.tile < 1 or dim.waves < 1:
            yield f"dimension {dim.name} has an empty tile"
        for expr in (dim.extent, dim.span, dim.start):
            yield from _unknown(expr, sizes | ids, f"dimension {dim.name}")
    ids |= {str(wave_id(dim.name)) for dim in kernel.dimensions.values() if dim.waves > 1}
    yield from _region(kernel, kernel.body, set(), sizes | ids | kernel.actual_sizes.keys())


def _unknown(expr: Expr, known: set[str], where: str) -> Iterator[str]:
    for name in sorted(expr.variables - known):
        yield f"{where} uses {name}, which has no value there"


def _region(kernel: Kernel, graph: fx.Graph, outer: set[fx.Node], known: set[str]) -> Iterator[str]:
    visible, known = set(outer), set(known)
    for node in graph.nodes:
        for problem in _node(kernel, node, visible, known):
            yield f"{op_of(node).name} at {location_of(node)}: {problem}"
        for region in op_of(node).regions:
            counters = {str(ops.step_number(axis)) for axis in axes_of([node])}
            yield from _region(kernel, region, visible, known | counters)
        visible.add(node)
        if isinstance(op := op_of(node), ops.Let):
            known.add(op.variable)


def _node(kernel: Kernel, node: fx.Node, visible: set[fx.Node], known: set[str]) -> Iterator[str]:
    op, operands = op_of(node), operands_of(node)
    if not visible.issuperset(operands):
        yield "an operand is not defined before it"
    try:
        if infer(op, operands) != node.meta["type"]:
            yield f"its type should be {infer(op, operands)}, not {node.meta['type']}"
    except KernelError as error:
        yield error.problem
    domain = domain_of(node)
    if len(set(domain)) != len(domain) or not kernel.dimensions.keys() >= set(domain):
        yield f"its dimensions {domain} repeat or have no tiling"
    local = [*map(ops.coordinate, domain), *map(ops.operand, range(len(operands)))]
    for expr in op.expressions():
        yield from _unknown(expr, known.union(map(str, local)), "it")
    if isinstance(op, ops.Access) and not isinstance(op, ops.Check):
        buffer = kernel.memories.get(op.memory)
        if buffer is None or (buffer.dtype, len(buffer.dims)) != (op.dtype, len(op.index)):
            yield f"it does not fit parameter {op.memory}"
    if isinstance(op, ops.Squeeze) and kernel.dimensions[op.dim].span != index.ONE:
        yield f"the tile of {op.dim} has more than one element"
    if isinstance(op, ops.Loop):
        yield from _loop(node)


def _loop(loop: fx.Node) -> Iterator[str]:
    carried = carried_of(loop)
    for values in (operands_of(loop), yielded_of(loop)):
        if len(values) != len(carried):
            yield f"it carries {len(carried)} values but is given {len(values)}"
        for slot, value in zip(map(type_of, carried), map(type_of, values), strict=False):
            if slot.dtype != value.dtype or not set(value.dims) <= set(slot.dims):
                yield f"it carries {slot} but is given {value}"
