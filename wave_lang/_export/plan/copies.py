"""Copy insertion: a tensor is copied before it is overwritten, unless no reader is left.

Needs `OVERWRITES` on every dispatch that changes an operand. Gives a module in which no write in
place, to a tensor, a global or an argument, can be seen through another value.

IREE's own copy on write is not relied on. It takes a reshape for a copy and then drops both, lets
a write race with an earlier read, renames a global that is only ever assigned another, and does
not know that a changed argument shares memory with its old value.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from wave_lang._codegen.mlir.code import Value
from wave_lang._codegen.mlir.host import TensorValue
from wave_lang._export.emit.operators.tensors import TensorCode
from wave_lang._export.mlir import conversion
from wave_lang._export.mlir.building import (
    attribute,
    barrier,
    body_of,
    call,
    create,
    defining_op,
    dynamic_sizes,
    inside,
    ir,
    nested,
    segments,
)
from wave_lang._export.mlir.module import MARK, OVERWRITES, Module
from wave_lang._export.plan.inlining import (
    LOAD,
    STORE,
    forward_state,
    global_of,
    inline_calls,
    operations,
)
from wave_lang._export.types import TorchType

_INSERTIONS = ("torch.aten.slice_scatter", "flow.tensor.update")
_RESHAPES = (
    "flow.tensor.reshape",
    "tensor.cast",
    "torch.aten.reshape",
    "torch.aten.squeeze.dim",
    "torch.aten.unsqueeze",
    "torch.tensor_static_info_cast",
    "torch_c.from_builtin_tensor",
    "torch_c.to_builtin_tensor",
)
_SIZES = ("tensor.dim", "torch.aten.size.int", "torch.bind_symbolic_shape")
_OVERWRITE_ARGUMENT = "torch.overwrite.tensor.contents"


def insert_copies(module: Module) -> None:
    variables = module.symbols("util.global").items()
    state = {name for name, x in variables if "is_mutable" in x.attributes}
    copier = _Copier(module)
    for function in module.members("func.func"):
        if MARK in function.attributes or not len(function.regions[0].blocks):
            continue
        local: set[str] = set()
        if "sym_visibility" not in function.attributes:
            inline_calls(module, function, lambda op: bool(_targets(op)) or global_of(op) in state)
            local = forward_state(module, function, state) if state else local
        plan = _Plan(function, copier, local)
        work = nested(function)
        for op in work:
            for position in _targets(op):
                plan.protect_target(op, position)
        for op in work:
            if op.name == STORE:
                plan.protect_store(op)
        plan.protect_arguments()


def _targets(op: ir.Operation) -> list[int]:
    """The positions of the operands that it overwrites."""
    return [0] if op.name in _INSERTIONS else list(attribute(op, OVERWRITES) or ())


def _is_tensor(value: ir.Value) -> bool:
    return isinstance(value.type, ir.RankedTensorType) or TorchType.of(value).is_tensor


def _reads(value: ir.Value) -> list[tuple[ir.Operation, int]]:
    """The operations that need its elements, each with the operand's position."""
    uses = ((use.owner.operation, use.operand_number) for use in value.uses)
    return [(op, position) for op, position in uses if op.name not in _SIZES]


def _alias_chain(value: ir.Value) -> list[ir.Value]:
    """The value, and what it is a reshape of, back to the one that is none."""
    chain = [value]
    while (op := defining_op(chain[-1])) is not None and op.name in _RESHAPES and not _targets(op):
        chain.append(op.operands[0])
    return chain


def _ancestors(last: ir.Operation) -> set[ir.Operation]:
    """The operations whose results it waits for, with all that is nested in them."""
    found: set[ir.Operation] = set()
    pending = list(last.operands)
    while pending:
        op = defining_op(pending.pop())
        if op is not None and op not in found and op.name not in _SIZES:
            for part in (op, *nested(op)):
                found.add(part)
                pending += part.operands
    return found


class _Copier:
    """Makes copies that IREE cannot drop, merge or put off, though it may fuse their producers."""

    def __init__(self, module: Module) -> None:
        self._module = module
        self._functions: dict[ir.Type, ir.Operation] = {}
        self.made: set[ir.Operation] = set()

    def _function(self, kind: ir.Type) -> ir.Operation:
        if kind not in self._functions:
            name = next(self._module.unused_names("copy"))
            shape = tuple(None if kind.is_dynamic_dim(i) else n for i, n in enumerate(kind.shape))
            code, x = TensorCode(name), TensorValue("%x", shape, str(kind.element_type))
            y = code.settled(code.opaque_copy(x, Value("%is_true", "i1")))
            head = f"util.func private @{name}(%x: {kind}, %is_true: i1) -> {kind} {{"
            lines = [head, *code.lines, f"util.return {y.name} : {kind}", "}"]
            self._module.merge("\n".join(lines))
            self._functions[kind] = self._module.members("util.func")[-1]
        return self._functions[kind]

    def copy(self, function: ir.Operation, value: ir.Value, before: ir.Operation) -> ir.Value:
        # A barrier ends a batch of dispatches, so it comes before all of them.
        with inside(body_of(function).operations[0]):
            is_true = barrier(create("arith.constant", [], ["i1"], value="true").result)
        with inside(before):
            native = _native(value)
            found = call(self._function(native.type), [native, is_true])[0]
            self.made.add(defining_op(found))
            return _typed_like(found, value)


def _native(value: ir.Value) -> ir.Value:
    return conversion.to_native(value) if TorchType.of(value).is_torch else value


def _typed_like(native: ir.Value, value: ir.Value) -> ir.Value:
    return native if native.type == value.type else conversion.to_torch(native, value.type)


class _Plan:
    """The copies of one function. `state` has the globals that it alone accesses, once each."""

    def __init__(self, function: ir.Operation, copier: _Copier, state: set[str]) -> None:
        self._function, self._copier, self._state = function, copier, state
        self._stored: set[ir.Value] = set()

    def _copy_operand(self, op: ir.Operation, position: int) -> None:
        op.operands[position] = self._copier.copy(self._function, op.operands[position], op)

    def _is_dispatch(self, op: ir.Operation) -> bool:
        """Whether its results have memory of their own, which is written when it runs."""
        return op in self._copier.made or OVERWRITES in op.attributes or op.name in _INSERTIONS

    def protect_target(self, writer: ir.Operation, position: int) -> None:
        chain = _alias_chain(writer.operands[position])
        if not self._owns(chain[-1], writer) or not self._finish_readers(chain, writer, position):
            self._copy_operand(writer, position)

    def _owns(self, value: ir.Value, writer: ir.Operation) -> bool:
        """Whether IREE has no other name for its memory. It may merge equal computations."""
        op = defining_op(value)
        if op is None or op.block != writer.block:
            return False
        if op.name == LOAD:
            return global_of(op) in self._state and global_of(op) in _stores_after(writer)
        return bool(_targets(op))

    def _finish_readers(
        self, chain: Sequence[ir.Value], writer: ir.Operation, position: int
    ) -> bool:
        """Has the writer wait for every other read of the memory, or says that it cannot."""
        own = {(defining_op(x), 0) for x in chain[:-1]} | {(writer, position)}
        readers = [use[0] for x in chain for use in _reads(x) if use not in own]
        earlier = _ancestors(writer) if readers else set()
        if not earlier.issuperset(readers):
            return False
        # What is computed from the memory may still be a view of it, or be fused into a later use.
        for value in self._lazy_results(readers, earlier, writer.block):
            uses = _reads(value)
            if _is_tensor(value) and not earlier.issuperset(op for op, _ in uses):
                settled = self._copier.copy(self._function, value, _next(defining_op(value)))
                for op, number in uses:
                    op.operands[number] = settled
        return True

    def _lazy_results(
        self, readers: Iterable[ir.Operation], earlier: set[ir.Operation], block: ir.Block
    ) -> Iterator[ir.Value]:
        """What the readers give, and so on through `earlier`, up to the dispatches."""
        pending, seen = list(readers), set()
        while pending:
            op = pending.pop()
            while op.block != block:
                op = op.parent.operation
            if op in seen or op not in earlier or self._is_dispatch(op):
                continue
            seen.add(op)
            for value in op.results:
                yield value
                pending += (user for user, _ in _reads(value))

    def protect_store(self, store: ir.Operation) -> None:
        """A global gets memory that no other value has."""
        value = store.operands[0]
        if not _is_tensor(value):
            with inside(store):
                store.operands[0] = barrier(value)
            return
        source = _alias_chain(value)[-1]
        op = defining_op(source)
        is_own = op is not None and _targets(op) and global_of(store) in self._state
        if not is_own or source in self._stored:
            self._copy_operand(store, 0)
        self._stored.add(source)

    def protect_arguments(self) -> None:
        """An argument is overwritten last, once all else is computed and shares nothing with it."""
        *work, ending = operations(self._function)
        overwrites = [op for op in work if op.name == _OVERWRITE_ARGUMENT]
        if not overwrites:
            return
        for op in overwrites:
            op.move_before(ending)
        escaping = [(op, 0) for op in overwrites]
        escaping += [(ending, i) for i, x in enumerate(ending.operands) if _is_tensor(x)]
        copies = [
            self._copier.copy(self._function, op.operands[i], overwrites[0]) for op, i in escaping
        ]
        with inside(overwrites[0]):
            for op in work:
                if op.name == STORE:
                    barrier(op.operands[0])
            for (op, position), value in zip(escaping, copies, strict=True):
                op.operands[position] = _typed_like(barrier(_native(value)), value)
        for op in work:
            if op.name == "torch.copy.to_vtensor":
                _drop_sign(op)


def _next(op: ir.Operation) -> ir.Operation:
    block = [x.operation for x in op.block.operations]
    return block[block.index(op) + 1]


def _stores_after(writer: ir.Operation) -> set[str | None]:
    """The globals that its results are stored to, after any reshapes and further writes."""
    found, pending = set(), list(writer.results)
    while pending:
        for op, position in _reads(pending.pop()):
            if op.name == STORE:
                found.add(global_of(op))
            elif op.name in _RESHAPES or position in _targets(op):
                pending += op.results
    return found


def _drop_sign(read: ir.Operation) -> None:
    """IREE imports a changed argument of integers with their sign, which nothing else takes."""
    uses = [(use.owner.operation, use.operand_number) for use in read.result.uses]
    converter = conversion.NativeTypeConverter(read.context)
    signed, signless = (converter.torch_type_to_native(read.result.type, x) for x in (False, True))
    if signed == signless:
        return
    with inside(_next(read)):
        imported = create("torch_c.to_builtin_tensor", [read.result], [signed]).result
        sizes = dynamic_sizes(imported)
        groups = segments([imported], sizes, sizes)
        plain = create("flow.tensor.bitcast", [imported, *sizes, *sizes], [signless], **groups)
        value = conversion.to_torch(plain.result, read.result.type)
    for op, position in uses:
        op.operands[position] = value
