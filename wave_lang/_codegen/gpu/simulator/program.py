"""A kernel's MLIR as plain Python objects. The simulator's contact with IREE's bindings is here."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wave_lang._location import Location
from wave_lang.errors import CompileError


@dataclass(frozen=True)
class Type:
    element: str
    shape: tuple[int, ...] = ()
    is_shared: bool = False


@dataclass(frozen=True, eq=False)
class Operation:
    """Values are numbers."""

    name: str
    operands: tuple[int, ...]
    results: tuple[int, ...]
    operand_types: tuple[Type, ...]
    types: tuple[Type, ...]
    attributes: dict[str, Any]
    regions: tuple[Block, ...]
    location: Location | None


@dataclass(frozen=True)
class Block:
    arguments: tuple[int, ...]
    operations: tuple[Operation, ...]

    def walk(self) -> Iterator[Operation]:
        for op in self.operations:
            yield op
            for region in op.regions:
                yield from region.walk()


@dataclass(frozen=True)
class Program:
    body: Block
    threads: int
    lanes: int

    @functools.cached_property
    def has_fences(self) -> bool:
        """Fences surround each volatile access."""
        return any(op.name == "llvm.fence" for op in self.body.walk())


@functools.cache
def _type(text: str) -> Type:
    if found := re.match(r"(?:vector|memref)<((?:[\d?]+x)*)(\w+)", text):
        shape = tuple(int(size) for size in found[1].split("x") if size.isdigit())
        return Type(found[2], shape, "workgroup" in text)
    return Type(text)


@functools.cache
def _location(text: str) -> Location | None:
    found = re.search(r'"((?:[^"\\]|\\.)+)":(\d+)', text)
    if found is None or found[1] == "-":
        return None
    name = re.sub(rb"\\([0-9A-F]{2})", lambda x: bytes.fromhex(x[1].decode()), found[1].encode())
    return Location(os.fsdecode(name), int(found[2]))


def parse(text: str) -> Program:
    from iree.compiler import ir

    numbers: dict[ir.Value, int] = {}

    def number(value: ir.Value) -> int:
        return numbers.setdefault(value, len(numbers))

    def attribute(x: ir.Attribute) -> object:
        if isinstance(x, ir.BoolAttr | ir.IntegerAttr | ir.FloatAttr | ir.StringAttr):
            return x.value
        if isinstance(x, ir.DenseElementsAttr) and x.is_splat:
            return attribute(x.get_splat_value())
        if isinstance(x, ir.DenseI64ArrayAttr | ir.DenseI32ArrayAttr | ir.DenseElementsAttr):
            return list(x)
        return str(x)

    def block(region: ir.Region) -> Block:
        if not len(region.blocks):
            return Block((), ())
        first = region.blocks[0]
        return Block(tuple(map(number, first.arguments)), tuple(map(operation, first.operations)))

    def operation(view: ir.OpView) -> Operation:
        op = view.operation
        return Operation(
            op.name,
            tuple(map(number, op.operands)),
            tuple(map(number, op.results)),
            tuple(_type(str(x.type)) for x in op.operands),
            tuple(_type(str(x.type)) for x in op.results),
            {name: attribute(op.attributes[name]) for name in op.attributes if name != "layout"},
            tuple(map(block, op.regions)),
            _location(str(op.location)),
        )

    def function_in(parent: Operation) -> Operation | None:
        inner = (function_in(op) for region in parent.regions for op in region.operations)
        return parent if parent.name == "func.func" else next(filter(None, inner), None)

    with ir.Context() as context:
        context.enable_multithreading(False)
        try:
            module = ir.Module.parse(text)
        except ir.MLIRError as error:
            raise CompileError(f"the simulator cannot read the MLIR: {str(error)[:600]}") from None
        function = function_in(operation(module))
        numbers.clear()
    stated = function.attributes.get("translation_info", "") if function else ""
    shape = re.search(r"workgroup_size = \[(\d+), 1, 1\] subgroup_size = (\d+)", stated)
    if function is None or shape is None:
        raise CompileError("the MLIR has no GPU function", "begin from the kernel's own .asm")
    return Program(function.regions[0], int(shape[1]), int(shape[2]))


@functools.cache
def fragment(
    intrinsic: str, operand: int, lanes: int
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """The row and the column in each register of each lane, of A[m, k], B[k, n] or C[m, n]."""
    from iree.compiler import ir
    from iree.compiler.dialects import iree_gpu

    with ir.Context():
        kind = iree_gpu.MMAIntrinsicAttr.get(iree_gpu.MMAIntrinsic[intrinsic])
        found = iree_gpu.get_single_subgroup_layout(kind, operand)
        outer, threads, strides, inner = (
            list(map(int, sizes))
            for sizes in (found.outer, found.thread, found.tstrides, found.element)
        )
    blocks = list(np.ndindex(*outer))
    lane = np.arange(lanes)[:, None]
    rows, columns = (
        np.concatenate(
            [
                (block[axis] * threads[axis] + lane // (strides[axis] or 1) % threads[axis])
                * inner[axis]
                + np.array([place[axis] for place in np.ndindex(*inner)])
                for block in blocks
            ],
            axis=1,
        )
        for axis in (0, 1)
    )
    return rows, columns
