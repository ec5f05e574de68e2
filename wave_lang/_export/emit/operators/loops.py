"""Scatters and scans as executables of plain loops, since IREE's own fail on some dynamic sizes."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from wave_lang._codegen.mlir import executable
from wave_lang._codegen.mlir.code import Code, MemRef, Value
from wave_lang._codegen.mlir.host import TensorValue
from wave_lang._export.emit.operators.tensors import TensorCode
from wave_lang._ir import index
from wave_lang._ir.index import Expr

Combine = Callable[[Code, Value, Value], Value]
_ROWS_AT_ONCE = 256
_SHARE = 32  # of a scatter, for each workgroup


def _run(
    host: TensorCode,
    tensors: Sequence[tuple[TensorValue, str]],
    sizes: Sequence[Value],
    workgroups: Value,
    body: Callable[..., None],
) -> TensorValue:
    """The first tensor is changed. `body` gets the code, each tensor's memory, and the sizes."""
    bindings = ", ".join(
        f"#hal.pipeline.binding<storage_buffer{', ReadOnly' if position else ''}>"
        for position in range(len(tensors))
    )
    layout = f"layout(#hal.pipeline.layout<constants = {2 * len(sizes)}, bindings = [{bindings}]>)"
    code = Code()
    memories = [executable.binding(code, layout, i, kind) for i, (_, kind) in enumerate(tensors)]
    words = (executable.load_word(code, layout, position) for position in range(len(sizes)))
    body(code, *memories, *(code.variable(code.to_index(word)) for word in words))
    symbol = f"wave_{host.name}"
    text = executable.source(
        symbol, layout, code.lines, executable.translation(" workgroup_size = [1, 1, 1]")
    )
    host.members.append(text.replace("source public", "source private", 1))
    constants = [half for size in sizes for half in host.halves(size)]
    operands = [x for x, _ in tensors]
    return host.dispatch(symbol, workgroups, constants, operands, operands[:1])[0]


def _workgroup(code: Code) -> Expr:
    return code.variable(code.pure("hal.interface.workgroup.id[0] : index", "index", 0))


def scatter(
    host: TensorCode,
    target: TensorValue,
    indices: TensorValue,
    values: TensorValue,
    element: str,
    combine: Combine | None,
    is_shared: bool,
) -> TensorValue:
    """Of vectors, in order unless it `is_shared`. `element` is how their memory is read."""

    def body(code: Code, output: MemRef, offsets: MemRef, updates: MemRef, count: Expr) -> None:
        first = _workgroup(code) * _SHARE

        def step(i: Expr, _: Sequence[Value]) -> None:
            at = code.to_index(code.load(offsets, code.index(first + i), 0))
            x = code.load(updates, code.index(first + i), 0)
            code.store(output, at, combine(code, code.load(output, at, 0), x) if combine else x)

        code.loop(index.minimum(count - first, _SHARE) if is_shared else count, step)

    tensors = (target, element), (indices, "i64"), (values, element)
    size = host.tensor_size(indices, 0)
    workgroups = (host.variable(size) + _SHARE - 1) // _SHARE if is_shared else 1
    return _run(host, tensors, [size], host.index(workgroups), body)


def scan(host: TensorCode, x: TensorValue, combine: Combine) -> TensorValue:
    """Along the rows of a matrix."""

    def body(code: Code, memory: MemRef, rows: Expr, length: Expr) -> None:
        first = _workgroup(code)

        def row(n: Expr, _: Sequence[Value]) -> None:
            start = (first + n * _ROWS_AT_ONCE) * length

            def step(i: Expr, total: Sequence[Value]) -> list[Value]:
                at = code.index(start + i + 1)
                code.store(memory, at, y := combine(code, total[0], code.load(memory, at, 0)))
                return [y]

            code.loop(length - 1, step, [code.load(memory, code.index(start), 0)])

        code.loop((rows - first + _ROWS_AT_ONCE - 1) // _ROWS_AT_ONCE, row)

    sizes = [host.tensor_size(x, axis) for axis in range(2)]
    rows, length = map(host.variable, sizes)
    workgroups = host.index(index.minimum(rows * index.minimum(length, 1), _ROWS_AT_ONCE))
    return _run(host, [(x, x.element)], sizes, workgroups, body)
