"""The code of reads, writes and atomics, on tensors and on the kernel's own allocations."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from torch.fx import Node

from wave_lang._codegen.gpu import guards, pointwise
from wave_lang._codegen.gpu.addressing import Run, address_of, contiguous_dim, run_of
from wave_lang._codegen.gpu.layout import Point, group, layout_of, weights
from wave_lang._codegen.gpu.thread import Registers, Thread
from wave_lang._codegen.mlir import atomics
from wave_lang._codegen.mlir.code import Value
from wave_lang._ir import functions, ops
from wave_lang._ir.graph import location_of, op_of, operands_of, type_of
from wave_lang._ir.index import Expr
from wave_lang.errors import UnsupportedError


@dataclass(frozen=True)
class Piece:
    """What one instruction moves."""

    points: Sequence[Point]
    address: Value
    mask: Value | None
    variables: Mapping[str, Expr]


def dynamic_values(node: Node) -> Sequence[Node]:
    return operands_of(node)[: -1 if isinstance(op_of(node), ops.Store) else None]


def _run(thread: Thread, node: Node, op: ops.Access) -> Run:
    dim = contiguous_dim(thread.kernel, op)
    if dim is None or op.volatile or isinstance(op, ops.Atomic):
        return Run(None)
    most = layout_of(node).run(dim, thread.kernel.dimensions[dim].tile)
    dynamic = [type_of(x).dims for x in dynamic_values(node)]
    return run_of(thread.kernel, op, most, dynamic, exact=bool(op.writes))


def _pieces(thread: Thread, node: Node, op: ops.Access, run: Run) -> Iterator[Piece]:
    """Of the threads with copies of an element, only one writes it or reads it as volatile."""
    layout, conditions = layout_of(node), guards.split(op.when)
    if op.writes or op.volatile:
        conditions += (thread.part(layout, None) - 1,)
    address = address_of(thread.kernel, op) + thread.memories[op.memory][1]
    bits = [(run.dim, weight) for weight in weights(1, len(run.picks)) if run.dim]
    for point in layout.points(thread.kernel.sizes(op.dims), bits):
        values = thread.variables(layout, point, dynamic_values(node))
        at = thread.code.index(address.substitute(values))
        yield Piece(group(point, bits), at, thread.mask(conditions, values), values)


def masked(thread: Thread, mask: Value | None, like: Value, action: Callable[[], Value]) -> Value:
    """`like` where the mask does not hold."""
    return thread.code.branch(mask, lambda: [action()], lambda: [like])[0] if mask else action()


def when(thread: Thread, mask: Value | None, action: Callable[[], None]) -> None:
    if mask:
        thread.code.branch(mask, action)
    else:
        action()


def emit_access(thread: Thread, node: Node, op: ops.Access) -> Registers:
    code, memory = thread.code, thread.memories[op.memory][0]
    if op.volatile and thread.gpu.vendor == "vulkan":
        raise UnsupportedError(
            "the vulkan target has no volatile accesses",
            "pass data between workgroups by atomics, or in a second kernel",
            location_of(node),
        )
    run, found = _run(thread, node, op), Registers(op.dims)
    zero = code.constant(0, memory.element, run.width * (run.width > 1))
    loaded: dict[tuple[Value, Value | None], Value] = {}

    def emit(piece: Piece) -> None:
        at, mask = piece.address, piece.mask
        if isinstance(op, ops.Read):
            if (at, mask) not in loaded:
                load = masked(thread, mask, zero, lambda: code.load_vector(memory, at, run.width))
                loaded[at, mask] = load
            elements = code.unpack(loaded[at, mask])
            found.fill(piece.points, (thread.from_memory(elements[i], op.dtype) for i in run.picks))
            return
        stored = thread.registers[operands_of(node)[-1]]
        value = code.pack([thread.to_memory(stored[point]) for point in piece.points])
        if isinstance(op, ops.Atomic):
            old = masked(thread, mask, zero, lambda: _combine(thread, node, op, piece, value))
            found[piece.points[0]] = old
        else:
            when(thread, mask, lambda: code.store_vector(memory, at, value))

    if op.volatile:
        code.fence()
    for piece in _pieces(thread, node, op, run):
        emit(piece)
    if op.volatile:
        code.fence()
    return found


def _combine(thread: Thread, node: Node, op: ops.Atomic, piece: Piece, x: Value) -> Value:
    code, memory, at = thread.code, thread.memories[op.memory][0], piece.address
    instruction = atomics.instruction_for(op)
    if thread.gpu.vendor == "vulkan" and (memory.element != "i32" or not instruction):
        raise UnsupportedError(
            f"the vulkan target has no {op.name} on {op.dtype}",
            "it has atomic_add, atomic_min and atomic_max, on tkl.i32 and tkl.u32; "
            "or write the parts and combine them in a second kernel",
            location_of(node),
        )
    if instruction:
        return code.atomic(instruction, memory, at, x)
    if op.function == functions.ADD and memory.element.startswith("f"):
        return code.atomic("addf", memory, at, x)
    expected = code.index(op.expected.substitute(piece.variables)) if op.expected else None

    def change(old: Value) -> Value:
        if expected:
            return atomics.swapped(code, old, x, expected)
        operands = [thread.wide(value, op.dtype) for value in (old, x)]
        return thread.narrow(pointwise.apply(code, op.function, op.dtype, operands), op.dtype)

    return code.atomic_update(memory, at, change)
