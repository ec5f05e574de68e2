"""A model's MLIR module. All contact with IREE's compiler bindings is here."""

from __future__ import annotations

import io
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from iree.compiler import ir
from iree.compiler.extras.fx_importer import FxImporter, FxImporterHooks
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import Graph

from wave_lang.ir import dtypes

_MARK = "wave_lang.kernel"


@dataclass(frozen=True)
class TorchType:
    """A type of the torch dialect. A scalar has no shape."""

    text: str

    @property
    def shape(self) -> tuple[int | None, ...] | None:
        match = re.match(r"!torch\.vtensor<\[(.*)\]", self.text)
        if match is None:
            return None
        return tuple(
            None if size == "?" else int(size) for size in filter(None, match[1].split(","))
        )

    @property
    def element(self) -> str:
        """The builtin type of a tensor's elements."""
        return self.text.rpartition(",")[2].removesuffix(">").lstrip("su")


@dataclass
class Use:
    """A use of an operator. Lists among its operands are spread out, and strings set apart."""

    operator: str
    operand_types: tuple[TorchType, ...]
    result_types: tuple[TorchType, ...]
    constants: dict[int, Tensor]
    """The data of the operands that are weights."""
    strings: tuple[str, ...]
    _op: Any


class _Weights(FxImporterHooks):  # type: ignore[misc]
    """Imports float matrices itself, to keep hold of their data for packing."""

    def __init__(self) -> None:
        self.data: dict[Any, Tensor] = {}
        self._seen: dict[tuple[object, ...], tuple[Tensor, Any]] = {}

    def resolve_literal(self, importer: Any, literal: Any, info: Any = None) -> Any:
        is_matrix = isinstance(literal, Tensor) and literal.ndim > 1 and literal.numel() > 1
        if not is_matrix or not literal.is_floating_point() or literal.itemsize < 2:
            return None
        return self.literal(literal, lambda x: x.clone(memory_format=torch.contiguous_format))

    def literal(
        self, tensor: Tensor, prepare: Callable[[Tensor], Tensor], form: object = None
    ) -> Any:
        """A constant that holds `prepare(tensor)`. Its data is shared by all of the same `form`."""
        key = (tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype, form)
        element = dtypes.FROM_TORCH[tensor.dtype].name
        if key not in self._seen:
            data = prepare(tensor.detach())
            kind = ir.RankedTensorType.get(list(data.shape), ir.Type.parse(element))
            buffer = data.reshape(-1).view(torch.uint8).numpy()
            attribute = ir.DenseResourceElementsAttr.get_from_buffer(
                buffer, "weight", kind, alignment=data.itemsize
            )
            # The tensor is held so that its address stays its own.
            self._seen[key] = tensor, attribute
            self.data[attribute] = data
        attribute = self._seen[key][1]
        kind = ir.Type.parse(f"!torch.vtensor<{list(self.data[attribute].shape)},{element}>")
        return ir.Operation.create(
            "torch.vtensor.literal", [kind], attributes={"value": attribute}
        ).result


def _nested(op: Any) -> Iterator[Any]:
    for region in op.regions:
        for block in region.blocks:
            for inner in list(block.operations):
                yield inner.operation
                yield from _nested(inner)


def _defined_by(value: Any, name: str) -> bool:
    return isinstance(value, ir.OpResult) and value.owner.name == name


def _operands(op: Any) -> list[Any]:
    operands: list[Any] = []
    for value in op.operands:
        if _defined_by(value, "torch.prim.ListConstruct"):
            operands += value.owner.operands
        elif not _defined_by(value, "torch.constant.str"):
            operands.append(value)
    return operands


def _types(values: Any) -> tuple[TorchType, ...]:
    return tuple(TorchType(str(value.type)) for value in values)


class Module:
    def __init__(self, operation: Any, weights: _Weights, importer: Any) -> None:
        self.operation, self._weights, self._importer = operation, weights, importer

    @staticmethod
    def from_program(program: ExportedProgram, name: str, function: str) -> Module:
        """Uses up the program's graph."""
        weights = _Weights()
        importer = FxImporter(hooks=weights)
        # Buffers that are not persistent are among the constants, where the importer does not look.
        importer.import_frozen_program(
            SimpleNamespace(
                graph=program.graph,
                graph_signature=program.graph_signature,
                state_dict={**program.constants, **program.state_dict},
                constants=program.constants,
            ),
            func_name=function,
        )
        operation = importer.module_op
        operation.attributes["sym_name"] = ir.StringAttr.get(name, operation.context)
        return Module(operation, weights, importer)

    def clone(self) -> Module:
        return Module(self.operation.clone(ip=False).operation, self._weights, self._importer)

    def _function(self, name: str) -> Any:
        return ir.SymbolTable(self.operation)[name]

    def unused_name(self, stem: str) -> str:
        table = ir.SymbolTable(self.operation)
        return next(name for n in itertools.count() if (name := f"{stem}_{n}") not in table)

    def uses(self, wanted: Callable[[str], Any]) -> list[Use]:
        """The uses of the operators that are `wanted`, by name. A marked function's call is one."""
        found = []
        for op in _nested(self.operation):
            name = op.name
            if name == "torch.operator":
                name = op.attributes["name"].value
            elif name == "func.call":
                marks = self._function(op.attributes["callee"].value).attributes
                name = marks[_MARK].value if _MARK in marks else name
            if not wanted(name):
                continue
            operands = _operands(op)
            texts = (value for value in op.operands if _defined_by(value, "torch.constant.str"))
            strings = [value.owner.attributes["value"].value for value in texts]
            constants = {i: x for i, v in enumerate(operands) if (x := self._data(v)) is not None}
            found.append(
                Use(name, _types(operands), _types(op.results), constants, tuple(strings), op)
            )
        return found

    def _data(self, value: Any) -> Tensor | None:
        if not _defined_by(value, "torch.vtensor.literal"):
            return None
        return self._weights.data.get(value.owner.attributes["value"])

    def add_plain_body(self, graph: Graph, operator: str) -> tuple[str, tuple[TorchType, ...]]:
        """A marked function that does the operator's work. Returns its name and operand types."""
        name = self.unused_name(operator.rpartition(".")[2])
        function = self._importer.import_stateless_graph(
            graph, func_name=name, func_visibility="private"
        )
        function.attributes[_MARK] = ir.StringAttr.get(operator, self.operation.context)
        return name, _types(function.arguments)

    def merge(self, text: str) -> None:
        parsed = ir.Module.parse(text, self.operation.context)
        for op in list(parsed.body.operations):
            self.operation.regions[0].blocks[0].append(op)

    def redirect(
        self, call: Use, function: str, packings: Sequence[tuple[int, Any, Any]] = ()
    ) -> None:
        """Call `function` instead. A packing is an operand's position, a function and a key."""
        op = call._op
        operands = _operands(op)
        with op.context, op.location, ir.InsertionPoint(op):
            for position, pack, form in packings:
                operands[position] = self._weights.literal(call.constants[position], pack, form)
            callee = {"callee": ir.FlatSymbolRefAttr.get(function)}
            new = ir.Operation.create("func.call", [r.type for r in op.results], operands, callee)
        for old, result in zip(op.results, new.results, strict=True):
            old.replace_all_uses_with(result)
        op.erase()

    def remove_unused(self) -> None:
        """Drops the weights and the plain bodies that nothing refers to any more."""
        everything = list(_nested(self.operation))
        called = {op.attributes["callee"].value for op in everything if op.name == "func.call"}
        for op in reversed(everything):
            is_unused_weight = op.name == "torch.vtensor.literal" and not list(op.result.uses)
            if is_unused_weight or (
                _MARK in op.attributes and op.attributes["sym_name"].value not in called
            ):
                op.erase()

    def reflect(self, function: str, key: str, text: str) -> None:
        with self.operation.context:
            attribute = ir.DictAttr.get({key: ir.StringAttr.get(text)})
            self._function(function).attributes["iree.reflection"] = attribute

    def set_attribute(self, name: str, text: str) -> None:
        with self.operation.context:
            self.operation.attributes[name] = ir.Attribute.parse(text)

    def text(self, large_elements_limit: int | None = None) -> str:
        limit = large_elements_limit
        return str(self.operation.get_asm(large_elements_limit=limit, large_resource_limit=limit))

    def bytecode(self) -> bytes:
        stream = io.BytesIO()
        self.operation.write_bytecode(stream)
        return stream.getvalue()


def memory_output(data: bytes) -> Any:
    """IREE's `Output`, holding the data."""
    from iree.compiler.api import Output

    output = Output.open_membuffer()
    output.write(data)
    return output
