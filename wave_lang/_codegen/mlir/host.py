"""Writes MLIR host code, which handles whole tensors and dispatches executables."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from wave_lang._codegen.mlir.code import Code, Value, listed, string_literal
from wave_lang._ir import index
from wave_lang._ir.index import Expr


@dataclass(frozen=True)
class TensorValue:
    name: str
    shape: tuple[int | None, ...]
    element: str

    @property
    def type(self) -> str:
        return (
            f"tensor<{''.join('?x' if n is None else f'{n}x' for n in self.shape)}{self.element}>"
        )


class HostCode(Code):
    def tensor(self, text: str, shape: tuple[int | None, ...], element: str) -> TensorValue:
        return TensorValue(self.fixed(text, element).name, shape, element)

    def tensor_size(self, x: TensorValue, axis: int) -> Value:
        return self.pure(f"tensor.dim {x.name}, {self.index(axis)} : {x.type}", "index", 0)

    def _sizes(self, x: TensorValue, sizes: Sequence[Value] = ()) -> str:
        axes = [axis for axis, size in enumerate(x.shape) if size is None]
        dynamic = [sizes[axis] if sizes else self.tensor_size(x, axis) for axis in axes]
        return f"{{{listed(dynamic)}}}" if dynamic else ""

    def new_tensor(
        self, shape: tuple[int | None, ...], element: str, sizes: Sequence[Value], zeroed: bool
    ) -> TensorValue:
        """Unlike two `flow.tensor.empty`, two allocations are never taken for one."""
        like = TensorValue("", shape, element)
        how = f"splat {self.constant(0, element)}" if zeroed else "alloca"
        return self.tensor(
            f"flow.tensor.{how} : {like.type}{self._sizes(like, sizes)}", shape, element
        )

    def own_copy(self, x: TensorValue) -> TensorValue:
        """IREE merges equal tensors, and gives a dispatch one buffer for all its uses of one.

        It would also drop a plain copy. So this has a row more, which `without_last_row` cuts off.
        """
        sizes = [self.tensor_size(x, axis) for axis in range(len(x.shape))]
        sizes[0] = self.op("arith.addi", sizes[0], self.index(1))
        room = self.new_tensor((None, *x.shape[1:]), x.element, sizes, zeroed=False)
        corner = listed([self.index(0)] * len(x.shape))
        types = f"{x.type}{self._sizes(x)} -> {room.name} as {room.type}{self._sizes(room, sizes)}"
        text = f"flow.tensor.update {x.name}, {room.name}[{corner}] : {types}"
        return self.tensor(text, room.shape, x.element)

    def without_last_row(self, x: TensorValue, like: TensorValue) -> TensorValue:
        sizes = [self.tensor_size(like, axis) for axis in range(len(like.shape))]
        corner = listed([self.index(0)] * len(sizes))
        types = f"{x.type}{self._sizes(x)} -> {like.type}{self._sizes(like)}"
        text = f"flow.tensor.slice {x.name}[{corner} for {listed(sizes)}] : {types}"
        return self.tensor(text, like.shape, x.element)

    def reshape(
        self, x: TensorValue, shape: tuple[int | None, ...], sizes: Sequence[Value]
    ) -> TensorValue:
        like = replace(x, shape=shape)
        types = f"{x.type}{self._sizes(x)} -> {like.type}{self._sizes(like, sizes)}"
        return self.tensor(f"flow.tensor.reshape {x.name} : {types}", shape, x.element)

    def only_element(self, x: TensorValue) -> Value:
        zeros = listed([self.index(0)] * len(x.shape))
        return self.fixed(f"tensor.extract {x.name}[{zeros}] : {x.type}", x.element)

    def element_at(self, x: TensorValue, position: int) -> Value:
        return self.fixed(f"tensor.extract {x.name}[{self.index(position)}] : {x.type}", x.element)

    def worker_count(self) -> Value:
        """The number of threads that share a dispatch, wherever the module is run."""
        device = self.fixed(f"hal.devices.get {self.index(0)} : !hal.device", "!hal.device")
        found, count = self._fresh(), Value(self._fresh(), "i64")
        self.statement(
            f"{found}, {count} = hal.device.query<{device} : !hal.device> "
            'key("hal.dispatch" :: "concurrency") : i1, i64 = 1 : i64'
        )
        return self.to_index(count)

    def halves(self, x: Value) -> list[Value]:
        """A word as the two constants of a dispatch."""
        wide = self.convert("bitcast" if x.element == "f64" else "index_cast", x, "i64")
        return [self.convert("trunci", y, "i32") for y in (wide, self.op("arith.shrui", wide, 32))]

    def dispatch(
        self,
        symbol: str,
        workgroups: Value,
        constants: Sequence[Value],
        operands: Sequence[TensorValue],
        written: Sequence[TensorValue],
    ) -> list[TensorValue]:
        """Runs an executable, and returns the new values of the operands that it writes."""
        names = ", ".join([x.name for x in constants] + [x.name for x in operands])
        types = [x.type for x in constants] + [x.type + self._sizes(x) for x in operands]
        tied = ", ".join(x.name + self._sizes(x) for x in written)
        results = [replace(x, name=self._fresh()) for x in written]
        self.statement(
            f"{', '.join(x.name for x in results)} = flow.dispatch @{symbol}::@{symbol}"
            f"[{workgroups}]({names}) : ({', '.join(types)}) -> ({tied})"
        )
        return results

    def require(self, condition: Expr, message: str) -> None:
        if condition != index.ONE:
            self.statement(f"cf.assert {self.holds(condition)}, {string_literal(message)}")
