"""Functions that have the torch dialect's types outside, and builtin ones inside."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from wave_lang.aot._mlir import TorchType
from wave_lang.targets.mlir import Value
from wave_lang.targets.mlir_host import HostCode, TensorValue

_SCALARS = {"!torch.int": "i64", "!torch.float": "f64", "!torch.bool": "i1"}


def bridged_function(
    name: str,
    operand_types: Sequence[TorchType],
    result_types: Sequence[TorchType],
    body: Callable[[HostCode, list[Any]], Sequence[TensorValue]],
) -> str:
    """`body` gets a `TensorValue` for each tensor, and an i64 or f64 `Value` for each scalar."""
    code = HostCode()
    operands = [_from_torch(code, f"%arg{i}", kind) for i, kind in enumerate(operand_types)]
    results = [
        code.tensor(
            f"torch_c.from_builtin_tensor {x.name} : {x.type} -> {kind.text}", x.shape, x.element
        ).name
        for x, kind in zip(body(code, operands), result_types, strict=True)
    ]
    declared = ", ".join(f"%arg{i}: {kind.text}" for i, kind in enumerate(operand_types))
    returned = ", ".join(kind.text for kind in result_types)
    ending = f"return {', '.join(results)} : {returned}" if results else "return"
    return "\n".join(
        [f"func.func private @{name}({declared}) -> ({returned}) {{", *code.lines, ending, "}"]
    )


def _from_torch(code: HostCode, name: str, kind: TorchType) -> TensorValue | Value:
    if kind.shape is None:
        element = _SCALARS[kind.text]
        x = code.pure(f"torch_c.to_{element} {name}", element, 0)
        return code.convert("extui", x, "i64") if element == "i1" else x
    builtin = TensorValue(name, kind.shape, kind.element).type
    text = f"torch_c.to_builtin_tensor {name} : {kind.text} -> {builtin}"
    return code.tensor(text, kind.shape, kind.element)
