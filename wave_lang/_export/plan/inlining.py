"""Inlining, and store-to-load forwarding of state.

Needs a public function, whose private callees may access globals. Gives it with those accesses in
its first block, and at most one load and one store of each global that nothing else touches.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator

from wave_lang._export.mlir.building import body_of, ir, nested
from wave_lang._export.mlir.module import MARK, Module, replace

LOAD, STORE = "util.global.load", "util.global.store"


def global_of(op: ir.Operation) -> str | None:
    return op.attributes["global"].value if op.name in (LOAD, STORE) else None


def operations(function: ir.Operation) -> list[ir.Operation]:
    """Those of its first block."""
    return [op.operation for op in body_of(function).operations]


def reachable(module: Module, function: ir.Operation) -> Iterator[ir.Operation]:
    """The operations of the function, and of all that it calls."""
    callees = module.symbols("func.func", "util.func")
    pending = [function]
    while pending:
        for op in nested(pending.pop()):
            yield op
            if op.name in ("func.call", "util.call") and op.attributes["callee"].value in callees:
                pending.append(callees.pop(op.attributes["callee"].value))


def inline_calls(
    module: Module, function: ir.Operation, matters: Callable[[ir.Operation], bool]
) -> None:
    """Inlines the private functions that have an operation that `matters`."""
    functions = module.symbols("func.func")
    wanted: dict[str, bool] = {}
    for op in operations(function):
        name = op.attributes["callee"].value if op.name == "func.call" else None
        if name not in functions:
            continue
        callee = functions[name]
        if name not in wanted:
            is_plain = len(callee.regions[0].blocks) == 1 and MARK not in callee.attributes
            wanted[name] = is_plain and any(map(matters, operations(callee)))
        if wanted[name]:
            _inline(op, callee)


def _inline(call: ir.Operation, callee: ir.Operation) -> None:
    values = dict(zip(body_of(callee).arguments, call.operands, strict=True))
    *work, ending = operations(callee)
    for op in work:
        new = op.clone(ip=ir.InsertionPoint(call)).operation
        for part in (new, *nested(new)):
            for position, operand in enumerate(list(part.operands)):
                part.operands[position] = values.get(operand, operand)
        values.update(zip(op.results, new.results, strict=True))
    replace(call, [values[x] for x in ending.operands])


def forward_state(module: Module, function: ir.Operation, state: Collection[str]) -> set[str]:
    """Gives the globals that now have at most a load and then a store, and no other access."""
    own = operations(function)
    first_block = set(own)
    local = set(state) - {global_of(x) for x in reachable(module, function) if x not in first_block}
    values: dict[str, ir.Value] = {}
    stores: dict[str, ir.Operation] = {}
    for op in own:
        if (name := global_of(op)) not in local or name is None:
            continue
        if op.name == STORE:
            if name in stores:
                stores[name].erase()
            values[name], stores[name] = op.operands[0], op
        elif name in values:
            replace(op, [values[name]])
        else:
            values[name] = op.result
    return local
