"""Makes and walks operations. These need an active context, location and insertion point."""

from __future__ import annotations

import itertools
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from iree.compiler import ir

from wave_lang.errors import CompileError

__all__ = ["ir"]


def create(
    name: str,
    operands: Sequence[ir.Value] = (),
    results: Sequence[ir.Type | str] = (),
    /,
    **attributes: ir.Attribute | str,
) -> ir.Operation:
    """Types and attributes may be given as text."""
    types = [ir.Type.parse(x) if isinstance(x, str) else x for x in results]
    parsed = {k: ir.Attribute.parse(v) if isinstance(v, str) else v for k, v in attributes.items()}
    return ir.Operation.create(name, types, list(operands), parsed).operation


def quoted(text: str) -> str:
    return str(ir.StringAttr.get(text))


def segments(*groups: Sequence[ir.Value]) -> dict[str, ir.Attribute]:
    return {"operandSegmentSizes": ir.DenseI32ArrayAttr.get(list(map(len, groups)))}


def index(number: int) -> ir.Value:
    return create("arith.constant", [], ["index"], value=f"{number} : index").result


def size_of(tensor: ir.Value, axis: int) -> ir.Value:
    return create("tensor.dim", [tensor, index(axis)], ["index"]).result


def dynamic_sizes(tensor: ir.Value) -> list[ir.Value]:
    kind = tensor.type
    return [size_of(tensor, axis) for axis in range(kind.rank) if kind.is_dynamic_dim(axis)]


def cast(tensor: ir.Value, kind: ir.Type | str) -> ir.Value:
    kind = ir.Type.parse(kind) if isinstance(kind, str) else kind
    return tensor if tensor.type == kind else create("tensor.cast", [tensor], [kind]).result


def barrier(value: ir.Value) -> ir.Value:
    """IREE knows nothing of its result but the shape, and the host waits for its operand."""
    sizes = dynamic_sizes(value) if isinstance(value.type, ir.RankedTensorType) else []
    found = create("util.optimization_barrier", [value], [value.type]).result
    return create("flow.tensor.tie_shape", [found, *sizes], [value.type]).result if sizes else found


def trace_tensors(key: str, tensors: Sequence[ir.Value]) -> None:
    sizes = [size for tensor in tensors for size in dynamic_sizes(tensor)]
    create("flow.tensor.trace", [*tensors, *sizes], key=quoted(key), **segments(tensors, sizes))


def call(function: ir.Operation, operands: Sequence[ir.Value]) -> list[ir.Value]:
    """Of a `func.func` or a `util.func`."""
    function = function.operation
    name, kind = function.attributes["sym_name"].value, function.attributes["function_type"].value
    dialect, callee = function.name.partition(".")[0], ir.FlatSymbolRefAttr.get(name)
    return list(create(f"{dialect}.call", operands, kind.results, callee=callee).results)


def new_function(
    name: str, inputs: Sequence[ir.Type | str], is_public: bool
) -> tuple[ir.Operation, ir.Block]:
    """A function and its block, which `finish` gives results."""
    types = [ir.Type.parse(x) if isinstance(x, str) else x for x in inputs]
    attributes = {
        "sym_name": ir.StringAttr.get(name),
        "function_type": ir.TypeAttr.get(ir.FunctionType.get(types, [])),
    }
    if not is_public:
        attributes["sym_visibility"] = ir.StringAttr.get("private")
    function = ir.Operation.create("func.func", attributes=attributes, regions=1).operation
    return function, ir.Block.create_at_start(function.regions[0], types)


def finish(function: ir.Operation, results: Sequence[ir.Value]) -> None:
    block = function.regions[0].blocks[0]
    with ir.InsertionPoint(block):
        create("func.return", results)
    kind = ir.FunctionType.get([x.type for x in block.arguments], [x.type for x in results])
    function.attributes["function_type"] = ir.TypeAttr.get(kind)


def promise(device: object, queues: Sequence[object] | None = None) -> str:
    listed = f", [{', '.join(map(str, queues))}]" if queues else ""
    return f"#hal.device.promise<@{json.dumps(f'__device_{device}')}{listed}>"


@contextmanager
def inside(place: ir.Block | ir.Operation) -> Iterator[None]:
    """At the end of a block, or before an operation."""
    owner = place.owner if isinstance(place, ir.Block) else place
    with owner.context, owner.location, ir.InsertionPoint(place):
        yield


def attribute(op: ir.Operation, name: str) -> ir.Attribute | None:
    """None if it is absent."""
    return op.attributes[name] if name in op.attributes else None  # noqa: SIM401


def body_of(op: ir.Operation) -> ir.Block:
    return op.operation.regions[0].blocks[0]


def nested(op: ir.Operation) -> list[ir.Operation]:
    """Kernels are not entered."""
    found: list[ir.Operation] = []

    def visit(inner: ir.Operation) -> ir.WalkResult:
        found.append(inner)
        is_kernel = len(found) > 1 and inner.name.startswith("hal.executable")
        return ir.WalkResult.SKIP if is_kernel else ir.WalkResult.ADVANCE

    op.operation.walk(visit, ir.WalkOrder.PRE_ORDER)
    return found[1:]


def defining_op(value: ir.Value) -> ir.Operation | None:
    return value.owner.operation if isinstance(value, ir.OpResult) else None


def defined_by(value: ir.Value, name: str) -> ir.Operation | None:
    """The operation of that name whose result the value is."""
    op = defining_op(value)
    return op if op is not None and op.name == name else None


def symbol_names(module: ir.Operation) -> set[str]:
    named = (op.attributes for op in body_of(module).operations)
    return {x["sym_name"].value for x in named if "sym_name" in x}


def free_name(taken: set[str], stem: str) -> str:
    names = itertools.chain([stem], (f"{stem}${n}" for n in itertools.count(1)))
    return next(name for name in names if name not in taken)


def parse(text: str | bytes, context: ir.Context, what: str) -> ir.Operation:
    """A module. The error shows the text, as its author may never have seen it whole."""
    try:
        return ir.Module.parse(text, context).operation
    except ir.MLIRError as error:
        text = text if isinstance(text, str) else text.decode(errors="replace")
        lines = (f"{n:5}: {line[:200]}" for n, line in enumerate(text.splitlines()[:300], 1))
        raise CompileError("\n".join([f"{what} is not valid MLIR: {error}", *lines])) from None
