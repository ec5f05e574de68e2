"""Weight prepacking: weights in the form that kernels want, made once.

Needs a module whose prepacks are calls of marked functions. Gives literals in their place or, for
external weights, globals that are set at load.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass

import torch
from torch import Tensor

from wave_lang._codegen import iree_text
from wave_lang._codegen.mlir.host import TensorValue
from wave_lang._export.emit.implementations import implementation_in_mlir, uses_of
from wave_lang._export.emit.operators.bridge import bridged_function
from wave_lang._export.emit.operators.tensors import TensorCode
from wave_lang._export.mlir import conversion, weights
from wave_lang._export.mlir.building import (
    attribute,
    barrier,
    body_of,
    call,
    create,
    defined_by,
    finish,
    inside,
    ir,
    new_function,
)
from wave_lang._export.mlir.module import MARK, Module, replace
from wave_lang._export.types import TorchType, builtin_tensor
from wave_lang._ir.types import Panels
from wave_lang._torch.prepacking import Prepack

_SMALL_SHARE = 4  # elements of its source for each byte of a result that is kept for other uses


def parameter_key(module: Module, value: ir.Attribute) -> list[str] | None:
    """The scope and the name, if the attribute stands for an external weight."""
    is_data = value in module.weights.data or isinstance(
        value, ir.DenseElementsAttr | ir.DenseResourceElementsAttr
    )
    quoted = None if is_data else iree_text.named_parameter(str(value))
    return [ir.Attribute.parse(x, value.context).value for x in quoted] if quoted else None


@dataclass(frozen=True)
class Constant:
    key: Hashable
    type: TorchType
    compute: Callable[[], Tensor] | None
    """None if it needs an external weight."""
    build: Callable[[], ir.Value]
    """Writes the operations that make it."""


def _in_panels(tensor: Tensor, layout: Panels) -> Tensor:
    tensor = tensor.movedim(layout.axis, -1)
    if extra := -tensor.shape[-1] % layout.width:
        tensor = torch.nn.functional.pad(tensor, (0, extra))
    return torch.unflatten(tensor, -1, (-1, layout.width)).movedim(-2, 0).contiguous()


def packed_type(kind: TorchType, layout: Panels) -> TorchType:
    meta = torch.empty(kind.shape or (), dtype=kind.dtype, device="meta")  # type: ignore[arg-type]
    return TorchType.tensor(_in_panels(meta, layout).shape, kind.dtype)


def _pack(code: TensorCode, x: TensorValue, layout: Panels, kind: TorchType) -> TensorValue:
    assert kind.shape is not None
    order = [layout.axis, *(axis for axis in range(len(x.shape)) if axis != layout.axis)]
    empty = code.empty(kind.shape, x.element, code.index)
    text = (
        f"linalg.pack {x.name} padding_value({code.constant(0, x.element)} : {x.element}) "
        f"outer_dims_perm = {order} inner_dims_pos = [{layout.axis}] "
        f"inner_tiles = [{layout.width}] into {empty.name} : {x.type} -> {empty.type}"
    )
    return code.tensor(text, kind.shape, x.element)


class Constants:
    def __init__(self, module: Module) -> None:
        self._module = module
        self._symbols = module.symbols("util.global", "func.func")
        self._globals: dict[Hashable, weights.Global] = {}
        self._packers: dict[Hashable, str] = {}
        self._makers: list[ir.Operation] = []
        self.layouts: dict[Hashable, Panels] = {}
        """By a constant's key, how it is stored already."""

    def of(self, value: ir.Value) -> Constant | None:
        """None for a value that can change."""
        kind = TorchType.of(value)
        if literal := defined_by(value, "torch.vtensor.literal"):
            return self._stored(literal.attributes["value"], kind)
        if (bridge := defined_by(value, "torch_c.from_builtin_tensor")) and (
            load := defined_by(bridge.operands[0], "util.global.load")
        ):
            own = self._symbols.get(load.attributes["global"].value)
            is_fixed = own is not None and "is_mutable" not in own.attributes
            return self._stored(attribute(own, "initial_value"), kind) if is_fixed else None
        if use := defined_by(value, "func.call") or defined_by(value, "torch.operator"):
            return self._prepacked(use, kind)
        return None

    def _stored(self, initial: ir.Attribute | None, kind: TorchType) -> Constant | None:
        if kind.shape is None or initial is None:
            return None
        if (data := self._module.weights.data.get(initial)) is not None:
            return Constant(initial, kind, lambda: data, lambda: self._module.weights.literal(data))
        if parameter_key(self._module, initial) is None:
            return None

        def build() -> ir.Value:
            native = builtin_tensor(kind.shape or (), kind.dtype, False)
            found = create("flow.tensor.constant", [], [native], value=initial)
            return conversion.to_torch(found.result, kind.text)

        return Constant(initial, kind, None, build)

    def _prepacked(self, use: ir.Operation, kind: TorchType) -> Constant | None:
        """Without its reference implementation, it can be computed only now."""
        callee = attribute(use, "callee")
        function = callee and self._symbols.get(callee.value)
        mark = attribute(function, MARK) if function else attribute(use, "name")
        if not mark or (prepack := implementation_in_mlir(mark.value, Prepack)) is None:
            return None
        parts = [part for x in use.operands if (part := self.of(x))]
        if len(parts) < len(use.operands):
            return None
        computes = [x.compute for x in parts if x.compute]
        if not function and len(computes) < len(parts):
            return None

        def compute() -> Tensor:
            if key not in (derived := self._module.weights.derived):
                found = prepack.reference(*(weight() for weight in computes))
                if found.nbytes * _SMALL_SHARE > max(
                    (math.prod(n or 0 for n in x.type.shape or ()) for x in parts), default=0
                ):
                    return found
                derived[key] = found
            return derived[key]

        key = (prepack, *(x.key for x in parts))
        return Constant(
            key,
            kind,
            compute if len(computes) == len(parts) else None,
            lambda: call(function, [x.build() for x in parts])[0],
        )

    def packed(self, plain: Constant, layout: Panels) -> Constant:
        kind, compute = packed_type(plain.type, layout), plain.compute
        self.layouts.setdefault(plain.key, layout)
        self._module.weights.packed[plain.key, layout] = [x or 0 for x in plain.type.shape or ()]

        def build() -> ir.Value:
            if (key := (plain.type, layout)) not in self._packers:
                name = self._packers[key] = next(self._module.unused_names("pack"))
                self._module.merge(
                    bridged_function(
                        name,
                        [plain.type],
                        [kind],
                        lambda code, x: [_pack(code, x[0], layout, kind)],
                    )
                )
            function = self._module.symbols("func.func")[self._packers[key]]
            return call(function, [plain.build()])[0]

        return Constant(
            (plain.key, layout), kind, compute and (lambda: _in_panels(compute(), layout)), build
        )

    def value(self, constant: Constant) -> ir.Value:
        """At the current insertion point."""
        key, store = constant.key, self._module.weights
        if constant.compute:
            if key not in store.derived:
                store.derived[key] = constant.compute()
            return store.literal(store.derived[key], Tensor.contiguous)
        if key not in self._globals:
            self._globals[key] = self._at_load(constant)
        return conversion.to_torch(self._globals[key].load(), constant.type.text)

    def _at_load(self, constant: Constant) -> weights.Global:
        module, kind = self._module, constant.type
        name = next(module.unused_names("prepare"))
        native = builtin_tensor(kind.shape or (), kind.dtype, False)
        with inside(body_of(module.operation)):
            target = weights.add_global(module.operation, f"{name}.result", native, None, False)
            function, block = new_function(name, [], is_public=False)
            with inside(block):
                made = conversion.to_native(constant.build())
                # The load then waits for it, so that the source is free afterwards.
                target.store(barrier(made))
                finish(function, [])
        self._makers.append(function)
        return target

    def fold_prepacks(self) -> None:
        """Those that are still used as they are."""
        self._module.remove_unused()
        for use, _ in uses_of(self._module, Prepack):
            if found := self.of(use.op.result):
                with inside(use.op):
                    replace(use.op, [self.value(found)])

    def finish(self) -> None:
        if self._makers:
            self._module.call_at_load(self._makers)
