"""Lowers the torch operations that IREE lacks, or gets wrong."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from wave_lang.aot._bridge import bridged_function
from wave_lang.aot._mlir import Module, Use
from wave_lang.ir import index
from wave_lang.targets.mlir_host import HostCode, TensorValue

_ASSERTION = "torch.wave_lang.require"


def lower_operations(module: Module) -> None:
    functions: dict[tuple[object, ...], str] = {}
    for use in module.uses(_RULES.__contains__):
        shapes = [kind.shape for kind in (*use.operand_types[:1], *use.result_types)]
        if use.operator != _ASSERTION and not any(shape and None in shape for shape in shapes):
            continue
        key = (use.operator, use.operand_types, use.result_types, use.strings)
        if key not in functions:
            functions[key] = module.unused_name("lowered")

            def body(code: HostCode, operands: list[Any], use: Use = use) -> Sequence[TensorValue]:
                return _RULES[use.operator](code, use, *operands)

            module.merge(
                bridged_function(functions[key], use.operand_types, use.result_types, body)
            )
        module.redirect(use, functions[key])


def _reshape(code: HostCode, use: Use, x: TensorValue, *given: Any) -> Sequence[TensorValue]:
    """IREE's own lowering guesses which dynamic sizes pair up, and can silently take one for 1."""
    old = [code.variable(code.tensor_size(x, axis)) for axis in range(len(x.shape))]
    new = [code.variable(code.to_index(size), signed=True) for size in given]
    inferred = index.product(old) // index.product(index.maximum(size, 1) for size in new)
    sizes = [code.index(index.select(index.less(size, 0), inferred, size)) for size in new]
    return [code.reshape(x, use.result_types[0].shape or (), sizes)]


def _assertion(code: HostCode, use: Use, condition: TensorValue) -> Sequence[TensorValue]:
    truth = code.to_index(code.only_element(condition))
    code.require(code.variable(truth), use.strings[0])
    return []


_RULES: dict[str, Callable[..., Sequence[TensorValue]]] = {
    "torch.aten.reshape": _reshape,
    "torch.aten.view": _reshape,
    "torch.aten._unsafe_view": _reshape,
    _ASSERTION: _assertion,
}
