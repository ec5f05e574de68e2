"""Writes operations on whole tensors. The syntax of `linalg` and `tensor` is here."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import replace

from wave_lang._codegen.mlir.code import Value, listed
from wave_lang._codegen.mlir.host import HostCode, TensorValue
from wave_lang._export.types import Shape

Body = Callable[..., Value]
Axes = Sequence[int | None]
"""For each axis of a tensor, the loop that runs along it, or None to stay at 0."""


def _operands(tensors: Sequence[TensorValue]) -> str:
    return f"{', '.join(x.name for x in tensors)} : {', '.join(x.type for x in tensors)}"


class TensorCode(HostCode):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = name
        """The function's, which no other has."""
        self.members: list[str] = []
        """What it needs beside it in the module."""

    def cast(self, x: TensorValue, shape: Shape) -> TensorValue:
        if x.shape == shape:
            return x
        like = replace(x, shape=shape)
        return self.tensor(f"tensor.cast {x.name} : {x.type} to {like.type}", shape, x.element)

    def empty(self, shape: Shape, element: str, size: Callable[[int], Value]) -> TensorValue:
        sizes = [size(axis) for axis, known in enumerate(shape) if known is None]
        kind = TensorValue("", shape, element).type
        return self.tensor(f"tensor.empty({listed(sizes)}) : {kind}", shape, element)

    def fill(self, x: TensorValue, value: Value) -> TensorValue:
        text = f"linalg.fill ins({value} : {value.type}) outs({_operands([x])}) -> {x.type}"
        return self.tensor(text, x.shape, x.element)

    def inside(self, x: Value) -> Value:
        """The same value, but what is computed from it stays in the current region."""
        return replace(x, depth=self.depth)

    def settled(self, x: TensorValue) -> TensorValue:
        """The same tensor, but nothing is fused across it. IREE drops the copy later."""
        text = f"flow.tensor.clone {x.name} : {x.type}{self._sizes(x)}"
        return self.tensor(text, x.shape, x.element)

    def opaque_copy(self, x: TensorValue, is_true: Value) -> TensorValue:
        """A copy that is made for certain, if IREE cannot tell that the flag is true.

        What stands in for an element depends on the flag too, since the tensor may be any constant.
        """

        def stand_in(kind: str) -> Value:
            if kind.startswith("complex"):
                part = stand_in(kind[8:-1])
                return self.fixed(f"complex.create {part}, {part} : {kind}", kind)
            bits = "i" + re.findall(r"\d+", kind)[0]
            one = self.convert("extui", is_true, bits)
            return one if kind == bits else self.convert("bitcast", one, kind)

        def body(element: Value) -> Value:
            if (kind := element.element) == "i1":
                return self.compare("eq", element, is_true)
            return self.fixed(f"arith.select {is_true}, {element}, {stand_in(kind)} : {kind}", kind)

        return self.map([x], x.shape, x.element, body)

    def position(self, loop: int) -> Value:
        return self.fixed(f"linalg.index {loop} : index", "index")

    def element(self, x: TensorValue, at: Sequence[Value]) -> Value:
        return self.fixed(f"tensor.extract {x.name}[{listed(at)}] : {x.type}", x.element)

    def generic(
        self,
        inputs: Sequence[tuple[TensorValue, Axes]],
        output: tuple[TensorValue, Axes],
        loops: int,
        body: Body,
    ) -> TensorValue:
        """`body` gets an element of each input and of the output. Its other loops reduce."""
        dims = ", ".join(f"d{loop}" for loop in range(loops))
        maps = ", ".join(
            f"affine_map<({dims}) -> ({', '.join('0' if n is None else f'd{n}' for n in axes)})>"
            for _, axes in (*inputs, output)
        )
        kinds = ", ".join('"parallel"' if n in output[1] else '"reduction"' for n in range(loops))
        ins = f"ins({_operands([x for x, _ in inputs])}) " if inputs else ""
        given = [Value(self._fresh(), x.element, 0, self.depth + 1) for x, _ in (*inputs, output)]
        result = replace(output[0], name=self._fresh())
        lines, _ = self._region(
            lambda: self.statement(f"linalg.yield {body(*given)} : {result.element}")
        )
        head = (
            f"{result.name} = linalg.generic {{indexing_maps = [{maps}], "
            f"iterator_types = [{kinds}]}} {ins}outs({_operands(output[:1])}) {{"
        )
        block = f"^bb0({', '.join(f'{x}: {x.type}' for x in given)}):"
        self.statement("\n".join([head, block, *lines, f"}} -> {result.type}"]))
        return result

    def map(
        self, inputs: Sequence[TensorValue], shape: Shape, element: str, body: Body
    ) -> TensorValue:
        """Inputs are broadcast along their static sizes of 1. A dynamic size never is."""
        placed = []
        for x in inputs:
            loops = range(len(shape) - len(x.shape), len(shape))
            sizes = zip(loops, x.shape, strict=True)
            placed.append((x, [None if n == 1 != shape[loop] else loop for loop, n in sizes]))

        def size(loop: int) -> Value:
            sources = (self.tensor_size(x, axes.index(loop)) for x, axes in placed if loop in axes)
            return next(sources)

        output = self.empty(shape, element, size), range(len(shape))
        return self.generic(placed, output, len(shape), lambda *found: body(*found[:-1]))

    def insert(
        self, x: TensorValue, values: TensorValue, axis: int, start: Value, step: Value
    ) -> TensorValue:
        x, values = self.settled(x), self.settled(values)
        axes = list(enumerate(values.shape))
        sizes = [self.tensor_size(values, i) if n is None else n for i, n in axes]
        starts = [start if i == axis else 0 for i, _ in axes]
        steps = [step if i == axis else 1 for i, _ in axes]
        where = " ".join(f"[{', '.join(map(str, part))}]" for part in (starts, sizes, steps))
        types = f"{values.type} into {x.type}"
        text = f"tensor.insert_slice {values.name} into {x.name}{where} : {types}"
        return self.settled(self.tensor(text, x.shape, x.element))

    def leading(self, x: TensorValue, count: Value) -> TensorValue:
        """The first elements of a vector."""
        like = replace(x, shape=(None,))
        text = f"tensor.extract_slice {x.name}[0] [{count}] [1] : {x.type} to {like.type}"
        return self.tensor(text, like.shape, x.element)
