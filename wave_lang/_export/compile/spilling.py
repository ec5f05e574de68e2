"""Passes a dispatch's arguments through one more buffer, where a launch cannot take them all.

The spill buffer begins with the 32-bit words that exceed the constants. Bindings that do not fit
are copied in after those, and back if they are written. Their offsets are among the words. This
works on translated executables, so it serves our kernels and IREE's own alike.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from wave_lang._export.mlir.building import body_of, create, index, inside, ir, nested, segments
from wave_lang.errors import CompileError

MOST_BINDINGS, MOST_CONSTANTS = 16, 64
_UNIT = 256  # an offset counts these bytes, so each binding is aligned as an allocation is
_READ, _WRITE = 1, 2


@dataclass(frozen=True)
class _Binding:
    resource: ir.Value
    size: ir.Value
    offset: ir.Value
    length: ir.Value

    @property
    def place(self) -> list[ir.Value]:
        return [self.resource, self.size, self.offset]


class _Dispatch:
    """A `stream.cmd.dispatch`."""

    def __init__(self, op: ir.Operation) -> None:
        operands = iter(op.operands)
        groups = ([next(operands) for _ in range(n)] for n in op.attributes["operandSegmentSizes"])
        self.op, (self.workload, self.constants, *ranges) = op, groups
        self.bindings = [_Binding(*parts) for parts in zip(*ranges, strict=True)]
        self.accesses: list[int] = [x.value for x in op.attributes["resource_accesses"]]


@dataclass(frozen=True)
class _Plan:
    """By the bindings' old positions."""

    firsts: list[int]
    """For each, the first one that is the same range of memory at every dispatch."""
    accesses: dict[int, int]
    kept: list[int]
    spilled: list[int]
    words: int

    @property
    def has_buffer(self) -> bool:
        return bool(self.spilled) or self.words > MOST_CONSTANTS


def spill_arguments(module: ir.Operation) -> None:
    """In a module at IREE's phase `executable-targets`."""
    uses: dict[tuple[ir.Attribute, ...], list[_Dispatch]] = {}
    for op in nested(module):
        if op.name == "stream.cmd.dispatch":
            dispatch = _Dispatch(op)
            if len(dispatch.bindings) > MOST_BINDINGS or len(dispatch.constants) > MOST_CONSTANTS:
                uses.setdefault(tuple(op.attributes["entry_points"]), []).append(dispatch)
    for entry_points, dispatches in uses.items():
        plan = _plan(dispatches)
        for entry_point in entry_points:
            _change_export(module, entry_point.value, plan)
        for dispatch in dispatches:
            _change_dispatch(dispatch, plan)


def _plan(dispatches: Sequence[_Dispatch]) -> _Plan:
    ranges = list(zip(*(x.bindings for x in dispatches), strict=True))
    firsts, accesses = [ranges.index(own) for own in ranges], dict[int, int]()
    for position, first in enumerate(firsts):
        for dispatch in dispatches:
            accesses[first] = accesses.get(first, 0) | dispatch.accesses[position]

    def cost(position: int) -> tuple[bool, bool]:
        """IREE's own dispatches bind the whole of a pool of constants or of temporaries."""
        is_pool = ranges[position][0].resource.type != ir.Type.parse("!stream.resource<external>")
        return bool(accesses[position] & _WRITE), is_pool

    with dispatches[0].op.context:
        order = sorted(accesses, key=cost, reverse=True)
    constants = len(dispatches[0].constants)
    room = MOST_BINDINGS - (len(order) > MOST_BINDINGS or constants > MOST_CONSTANTS)
    kept, spilled = sorted(order[:room]), sorted(order[room:])
    return _Plan(firsts, accesses, kept, spilled, len(spilled) + constants)


def _member(op: ir.Operation, name: str) -> ir.Operation:
    return ir.SymbolTable(op.operation)[name].operation


def _change_export(module: ir.Operation, path: Sequence[str], plan: _Plan) -> None:
    variant = _member(_member(module, path[0]), path[1])
    (inner,) = (x for x in body_of(variant).operations if x.operation.name == "builtin.module")
    export, function = _member(variant, path[2]), _member(inner, path[2])
    if function.name != "llvm.func":
        raise CompileError(
            f"{path[2]} takes more than the {MOST_BINDINGS} tensors or {MOST_CONSTANTS} constants "
            "that IREE's driver for the GPU allows",
            "compile for that GPU alone",
        )
    kinds = [
        f"#hal.pipeline.binding<storage_buffer{'' if access & _WRITE else ', ReadOnly'}>"
        for access in [*(plan.accesses[i] for i in plan.kept), *[_WRITE] * plan.has_buffer]
    ]
    fields = f"constants = {min(plan.words, MOST_CONSTANTS)}, bindings = [{', '.join(kinds)}]"
    with inside(body_of(function).operations[0].operation):
        export.attributes["layout"] = ir.Attribute.parse(f"#hal.pipeline.layout<{fields}>")
        _change_function(function, plan)


def _change_function(function: ir.Operation, plan: _Plan) -> None:
    block, i32 = body_of(function), ir.IntegerType.get_signless(32)
    old, shared = list(block.arguments), ir.Type.parse("!llvm.ptr<1>")

    def argument(kind: ir.Type) -> ir.Value:
        return block.add_argument(kind, function.location)

    def address(base: ir.Value, steps: ir.Value, unit: str) -> ir.Value:
        indices = ir.DenseI32ArrayAttr.get([-(2**31)])  # which stands for an operand
        fields = {"rawConstantIndices": indices, "elem_type": unit}
        return create("llvm.getelementptr", [base, steps], [base.type], **fields).result

    pointers = {i: argument(old[i].type) for i in plan.kept}
    buffer = argument(shared) if plan.has_buffer else None
    words = [argument(i32) for _ in range(min(plan.words, MOST_CONSTANTS))]
    for position in range(plan.words - len(words)):
        steps = create("llvm.mlir.constant", [], [i32], value=f"{position} : i32").result
        words.append(create("llvm.load", [address(buffer, steps, "i32")], [i32]).result)
    for position, units in zip(plan.spilled, words, strict=False):
        pointers[position] = address(buffer, units, f"!llvm.array<{_UNIT} x i8>")
    values = [*(pointers[first] for first in plan.firsts), *words[len(plan.spilled) :]]
    for before, after in zip(old, values, strict=True):
        if after.type != before.type:
            after = create("llvm.addrspacecast", [after], [before.type]).result
        before.replace_all_uses_with(after)
    for _ in old:
        block.erase_argument(0)

    known = list(function.attributes["arg_attrs"])
    aligned = ir.Attribute.parse("{llvm.align = 16 : i32}")
    attributes = [known[i] if plan.firsts.count(i) == 1 else aligned for i in plan.kept]
    attributes += [aligned] * plan.has_buffer
    attributes += [ir.DictAttr.get({})] * (len(block.arguments) - len(attributes))
    kind = f"!llvm.func<void ({', '.join(str(x.type) for x in block.arguments)})>"
    function.attributes["function_type"] = ir.Attribute.parse(kind)
    function.attributes["arg_attrs"] = ir.ArrayAttr.get(attributes)


def _change_dispatch(dispatch: _Dispatch, plan: _Plan) -> None:
    op, bindings = dispatch.op, [dispatch.bindings[i] for i in plan.kept]
    spilled = [(dispatch.bindings[i], plan.accesses[i]) for i in plan.spilled]
    distinct = [dispatch.bindings[i].place for i in plan.accesses]
    if any(access & _WRITE and distinct.count(x.place) > 1 for x, access in spilled):
        raise CompileError(
            f"one step of the model writes more than the {MOST_BINDINGS} tensors that IREE's "
            "driver for the GPU allows",
            "stack its results into fewer tensors",
        )
    execute = op.parent
    while execute.name != "stream.cmd.execute":
        execute = _in_order(execute).parent
    with inside(execute):
        in_buffer = max(plan.words - MOST_CONSTANTS, 0)
        ends, words = [_rounded(index(4 * in_buffer + 1))], []
        for binding, _ in spilled:
            units = _arith("divui", ends[-1], index(_UNIT))
            words.append(create("arith.index_castui", [units], ["i32"]).result)
            ends.append(_arith("addi", ends[-1], _rounded(binding.length)))
        words += dispatch.constants
        size, numbers = ends[-1], [index(4 * i) for i in range(in_buffer + 2)]
        buffer = _capture_new_buffer(execute, size) if plan.has_buffer else None
    with inside(op):
        for offset, word in zip(numbers, words[MOST_CONSTANTS:], strict=False):
            create("stream.cmd.fill", [buffer, size, offset, numbers[1], word])
        # What is written may be written only in part.
        for (binding, _), offset in zip(spilled, ends, strict=False):
            create("stream.cmd.copy", [*binding.place, buffer, size, offset, binding.length])
        bindings += [_Binding(buffer, size, numbers[0], size)] * plan.has_buffer
        accesses = [plan.accesses[i] for i in plan.kept] + [_READ | _WRITE] * plan.has_buffer
        _dispatch_like(dispatch, words[:MOST_CONSTANTS], bindings, accesses)
        for (binding, access), offset in zip(spilled, ends, strict=False):
            if access & _WRITE:
                create("stream.cmd.copy", [buffer, size, offset, *binding.place, binding.length])
    op.erase()


def _arith(name: str, a: ir.Value, b: ir.Value) -> ir.Value:
    return create(f"arith.{name}", [a, b], ["index"]).result


def _rounded(size: ir.Value) -> ir.Value:
    return create("util.align", [size, index(_UNIT)], ["index"]).result


def _in_order(group: ir.Operation) -> ir.Operation:
    """A `stream.cmd.serial` in place of a group of commands, which may have run all at once."""
    with inside(group):
        serial = ir.Operation.create("stream.cmd.serial", regions=1).operation
    body_of(group).append_to(serial.regions[0])
    group.erase()
    return serial


def _capture_new_buffer(execute: ir.Operation, size: ir.Value) -> ir.Value:
    """The argument for it in a `stream.cmd.execute`, which takes the place of this one."""
    attributes = {name: execute.attributes[name] for name in execute.attributes}
    placed = {"affinity": attributes["affinity"]} if "affinity" in attributes else {}
    kind = "!stream.resource<transient>"
    buffer = create("stream.resource.alloc", [size], [kind], uninitialized="unit", **placed).result
    operands, count = list(execute.operands), attributes["operandSegmentSizes"][0]
    groups = (
        [*operands[:count], buffer],
        [*operands[count : 2 * count], size],
        operands[2 * count :],
    )
    wider = ir.Operation.create(
        execute.name,
        [execute.result.type],
        [x for group in groups for x in group],
        attributes | segments(*groups),
        regions=1,
    )
    body_of(execute).append_to(wider.regions[0])
    execute.result.replace_all_uses_with(wider.result)
    execute.erase()
    return body_of(wider).add_argument(buffer.type, wider.location)


def _dispatch_like(
    dispatch: _Dispatch, constants: list[ir.Value], bindings: list[_Binding], accesses: list[int]
) -> None:
    ranges = zip(*([*x.place, x.length] for x in bindings), strict=True)
    groups = dispatch.workload, constants, *ranges
    create(
        dispatch.op.name,
        [x for group in groups for x in group],
        entry_points=dispatch.op.attributes["entry_points"],
        resource_accesses=f"[{', '.join(f'{x} : i32' for x in accesses)}]",
        **segments(*groups),
    )
