"""A model's MLIR module: finds the uses of operators, and puts functions in their place."""

from __future__ import annotations

import hashlib
import io
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from wave_lang._export.mlir.building import (
    attribute,
    body_of,
    call,
    create,
    defining_op,
    inside,
    ir,
    nested,
    symbol_names,
)
from wave_lang._export.mlir.weights import Weights
from wave_lang._export.types import TorchType
from wave_lang._location import Location, users_line
from wave_lang.errors import CompileError

if TYPE_CHECKING:
    from iree.compiler.api import Output, Session

MARK = "wave_lang.kernel"
"""On a function, the library operator whose work it does."""
LAYER = "wave_lang.layer"
"""On an operation, the path of the model's module that it comes from."""
OVERWRITES = "wave_lang.overwrites"
"""On an operation that is one dispatch, the positions of the operands whose memory it changes."""
REDUCTION = "wave_lang.reduction"
"""On the call that a reduction was lowered to, its axes and perhaps its combiner, as JSON."""
# Within one block, IREE can move the store of a global past a call that loads it.
_AFTER_A_BRANCH = """util.initializer {
  %true = arith.constant true
  %unknown = util.optimization_barrier %true : i1
  cf.cond_br %unknown, ^detour, ^calls
^detour:
  %kept = util.optimization_barrier %unknown : i1
  cf.br ^calls
^calls:
  util.return
}"""


@dataclass(frozen=True)
class Operand:
    """An argument that is known only at run time, by its place among a use's operands."""

    position: int


@dataclass
class Use:
    """A use of an operator. Its operands are its tensors and numbers, with lists spread out."""

    operator: str
    arguments: tuple[Any, ...]
    """Each is an `Operand`, a Python constant, or a tuple of those."""
    operand_types: tuple[TorchType, ...]
    result_types: tuple[TorchType, ...]
    op: ir.Operation

    @property
    def operands(self) -> list[ir.Value]:
        return _read(self.op)[1]

    @property
    def location(self) -> Location | None:
        return users_line(list(_frames(self.op.location)))


def _frames(location: ir.Location) -> Iterator[Location]:
    """The innermost first."""
    if isinstance(location, ir.FileLineColLoc):
        yield Location(location.filename, location.start_line)
    elif isinstance(location, ir.CallSiteLoc):
        yield from (*_frames(location.callee), *_frames(location.caller))
    elif isinstance(location, ir.NameLoc):
        yield from _frames(location.child_loc)
    elif isinstance(location, ir.FusedLoc):
        yield from (frame for part in location.locations for frame in _frames(part))


def _argument(value: ir.Value, operands: list[ir.Value]) -> object:
    owner = defining_op(value)
    name = owner.name if owner else ""
    if owner and name == "torch.prim.ListConstruct":
        return tuple(_argument(item, operands) for item in owner.operands)
    if name == "torch.constant.none":
        return None
    is_constant = name.startswith("torch.constant.")
    constant = owner.attributes["value"].value if owner and is_constant else None
    if not isinstance(constant, str):
        operands.append(value)
    return Operand(len(operands) - 1) if constant is None else constant


def _read(op: ir.Operation) -> tuple[tuple[object, ...], list[ir.Value]]:
    """The arguments and the operands. The latter dangle once their producers are replaced."""
    operands: list[ir.Value] = []
    return tuple(_argument(value, operands) for value in op.operands), operands


def _types(values: Sequence[ir.Value]) -> tuple[TorchType, ...]:
    return tuple(map(TorchType.of, values))


class Module:
    def __init__(self, operation: ir.Operation, weights: Weights | None = None) -> None:
        self.operation, self.weights = operation.operation, weights or Weights()
        self._numbers = itertools.count()
        self.without_kernel: dict[str, str] = {}
        """Once it is planned, why each library operator that has kept its reference has."""

    @staticmethod
    def new(name: str, context: ir.Context | None = None) -> Module:
        if context is None:
            context = ir.Context()
            # Its threads would come from a pool of the process, which a forked child lacks.
            context.enable_multithreading(False)
        operation = ir.Module.create(ir.Location.unknown(context)).operation
        operation.attributes["sym_name"] = ir.StringAttr.get(name, context)
        return Module(operation)

    def clone(self) -> Module:
        return Module(self.operation.clone(ip=False), self.weights)

    def members(self, *names: str) -> list[ir.Operation]:
        found = (op.operation for op in body_of(self.operation).operations)
        return [op for op in found if op.name in names]

    def symbols(self, *names: str) -> dict[str, ir.Operation]:
        return {op.attributes["sym_name"].value: op for op in self.members(*names)}

    def unused_names(self, stem: str) -> Iterator[str]:
        taken = symbol_names(self.operation)
        return (name for n in self._numbers if (name := f"{stem}_{n}") not in taken)

    def _marked(self) -> dict[str, str]:
        functions = self.symbols("func.func").items()
        return {name: x.attributes[MARK].value for name, x in functions if MARK in x.attributes}

    def uses(self, wanted: Callable[[str], object]) -> list[Use]:
        """The uses of the operators that are `wanted`, by name. A marked function's call is one."""
        marked = self._marked()
        found = []
        for op in nested(self.operation):
            name = op.name
            if name == "torch.operator":
                name = op.attributes["name"].value
            elif name == "func.call":
                name = marked.get(op.attributes["callee"].value, name)
            if wanted(name):
                arguments, operands = _read(op)
                found.append(Use(name, arguments, _types(operands), _types(op.results), op))
        return found

    def merge(self, text: str) -> None:
        """The text's symbols must be new."""
        parsed = ir.Module.parse(text, self.operation.context)
        for op in list(parsed.body.operations):
            body_of(self.operation).append(op)

    def redirect(self, use: Use, function: str, operands: Sequence[ir.Value] | None = None) -> None:
        """Call `function` instead."""
        with inside(use.op):
            types, callee = [x.type for x in use.op.results], ir.FlatSymbolRefAttr.get(function)
            new = create("func.call", operands or use.operands, types, callee=callee)
            for name in (LAYER, OVERWRITES, REDUCTION):
                if (kept := attribute(use.op, name)) is not None:
                    new.attributes[name] = kept
            replace(use.op, new.results)

    def call_at_load(self, functions: Sequence[ir.Operation]) -> None:
        """By way of a `util.func` each, since IREE leaves PyTorch's types in an initializer."""
        calls = []
        for function, name in zip(functions, self.unused_names("at_load"), strict=False):
            never = "attributes {inlining_policy = #util.inline.never}"
            self.merge(f"util.func private @{name}() {never} {{\nutil.return\n}}")
            with inside(body_of(self.members("util.func")[-1]).operations[0]):
                call(function, [])
            calls.append(ir.FlatSymbolRefAttr.get(name, self.operation.context))
        self.merge(_AFTER_A_BRANCH)
        *_, last = self.members("util.initializer")[-1].regions[0].blocks
        with inside(last.operations[0]):
            for callee in calls:
                create("util.call", [], [], callee=callee)

    def remove_unused(self) -> None:
        """Drops the constants and the reference implementations that nothing refers to any more."""
        pure = ("torch.vtensor.literal", "torch.constant.", "torch.prim.ListConstruct")
        marked, called = self._marked(), set()
        for op in reversed(nested(self.operation)):
            callee = op.attributes["callee"].value if op.name == "func.call" else None
            is_pure = op.name.startswith(pure) or callee in marked
            if is_pure and not any(list(x.uses) for x in op.results):
                op.erase()
            else:
                called.add(callee)
        for name, function in self.symbols("func.func").items():
            if name in marked and name not in called:
                function.erase()

    def reflections(self, key: str) -> list[tuple[ir.Operation, str]]:
        """Each function that has the reflection attribute, and its value."""
        functions = self.members("func.func", "util.func")
        found = ((x, attribute(x, "iree.reflection")) for x in functions)
        return [(x, own[key].value) for x, own in found if own is not None and key in own]

    def set_attribute(self, name: str, text: str) -> None:
        self.operation.attributes[name] = ir.Attribute.parse(text, self.operation.context)

    def run_passes(self, pipeline: str, prints: bool = False) -> None:
        from iree.compiler.passmanager import PassManager

        context = self.operation.context
        try:
            manager = PassManager.parse(pipeline, context)
            if prints:
                context.enable_multithreading(False)
                manager.enable_ir_printing()
            manager.run(self.operation)
        except (ir.MLIRError, ValueError) as error:
            raise CompileError(f"the passes {pipeline} failed: {str(error)[:2000]}") from None

    def text(self, large_elements_limit: int | None = None) -> str:
        limit = large_elements_limit
        return str(self.operation.get_asm(large_elements_limit=limit, large_resource_limit=limit))

    def digest(self) -> str:
        """Of all but the contents of its resources, which cannot be edited."""
        text = self.operation.get_asm(large_resource_limit=0, assume_verified=True)
        return hashlib.sha256(text.encode()).hexdigest()

    def write(self, file: io.BufferedIOBase, as_bytecode: bool = True) -> None:
        if as_bytecode:
            self.operation.write_bytecode(file)
        else:
            self.operation.print(file=file, binary=True)


def replace(op: ir.Operation, results: Sequence[ir.Value]) -> None:
    for old, new in zip(op.results, results, strict=True):
        old.replace_all_uses_with(new)
    op.erase()


def mark_overwrites(op: ir.Operation, positions: Sequence[int]) -> None:
    op.attributes[OVERWRITES] = ir.DenseI32ArrayAttr.get(list(positions), op.context)


def reflect(function: ir.Operation, key: str, text: str) -> None:
    own = function.attributes
    entries = {x.name: x.attr for x in own["iree.reflection"]} if "iree.reflection" in own else {}
    with function.context:
        own["iree.reflection"] = ir.DictAttr.get(entries | {key: ir.StringAttr.get(text)})


def new_session() -> Session:
    from iree.compiler.api import Session

    return Session()


def memory_output(data: bytes) -> Output:
    """IREE's `Output`, holding the data."""
    from iree.compiler.api import Output

    output = Output.open_membuffer()
    output.write(data)
    return output
