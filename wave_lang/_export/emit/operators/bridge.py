"""Functions that have the torch dialect's types outside, and builtin ones inside."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from wave_lang._codegen.mlir.code import Value
from wave_lang._codegen.mlir.host import TensorValue
from wave_lang._export.emit.operators.tensors import TensorCode
from wave_lang._export.types import TorchType


def bridged_function(
    name: str,
    operand_types: Sequence[TorchType],
    result_types: Sequence[TorchType],
    body: Callable[[TensorCode, list[Any]], Sequence[TensorValue | Value]],
) -> str:
    """`body` gets a `TensorValue` for each tensor, and an i64 or f64 `Value` for each scalar."""
    code = TensorCode(name)
    operands = [_from_torch(code, f"%arg{i}", kind) for i, kind in enumerate(operand_types)]
    found = zip(body(code, operands), result_types, strict=True)
    results = [_to_torch(code, x, kind) for x, kind in found]
    declared = ", ".join(f"%arg{i}: {kind.text}" for i, kind in enumerate(operand_types))
    returned = ", ".join(kind.text for kind in result_types)
    ending = f"return {', '.join(results)} : {returned}" if results else "return"
    head = f"func.func private @{name}({declared}) -> ({returned}) {{"
    return "\n".join([*code.members, head, *code.lines, ending, "}"])


def _from_torch(code: TensorCode, name: str, kind: TorchType) -> TensorValue | Value:
    if kind.shape is None:
        x = code.pure(f"torch_c.to_{kind.element} {name}", kind.element, 0)
        return code.convert("extui", x, "i64") if kind.element == "i1" else x
    builtin = TensorValue(name, kind.shape, kind.element).type
    text = f"torch_c.to_builtin_tensor {name} : {kind.text} -> {builtin}"
    return code.tensor(text, kind.shape, kind.element)


def _to_torch(code: TensorCode, x: TensorValue | Value, kind: TorchType) -> str:
    if isinstance(x, Value):
        return code.fixed(f"torch_c.from_{x.element} {x}", x.element).name
    x = code.cast(x, kind.shape or ())
    return code.fixed(f"torch_c.from_builtin_tensor {x.name} : {x.type} -> {kind.text}", "").name
