"""Between the torch dialect's types and values, and the builtin ones."""

from __future__ import annotations

import re

from wave_lang._export.mlir.building import cast, create, ir
from wave_lang.errors import ArgumentError

_SCALARS = {"!torch.int": "si64", "!torch.float": "f64", "!torch.bool": "i1"}


def _native(text: str, signless: bool) -> str:
    element = _SCALARS.get(text, text)
    if match := re.fullmatch(r"!torch\.v?tensor<\[(.*)\],(.*)>", text):
        sizes = "".join(f"{size}x" for size in match[1].split(",") if size)
        return f"tensor<{sizes}{_native(match[2], signless)}>"
    if element.startswith("!"):
        raise ArgumentError(f"{text} has no builtin type", "give a ranked tensor or a number")
    return re.sub(r"^[su]i", "i", element) if signless else element


def to_native(value: ir.Value) -> ir.Value:
    kind = _native(str(value.type), signless=True)
    name = "builtin_tensor" if kind.startswith("tensor") else kind
    return create(f"torch_c.to_{name}", [value], [kind]).result


def to_torch(value: ir.Value, kind: ir.Type | str) -> ir.Value:
    native = _native(str(kind), signless=True)
    if native.startswith("tensor"):
        return create("torch_c.from_builtin_tensor", [cast(value, native)], [kind]).result
    return create(f"torch_c.from_{native}", [value], [kind]).result


class NativeTypeConverter:
    """The `materialize` methods write at the current insertion point."""

    def __init__(self, context: ir.Context) -> None:
        self._context = context

    def torch_type_to_native(self, torch_type: ir.Type, signless: bool = True) -> ir.Type:
        return ir.Type.parse(_native(str(torch_type), signless), self._context)

    def convert_torch_element_type_to_native(
        self, torch_type: ir.Type, signless: bool = True
    ) -> ir.Type:
        return self.torch_type_to_native(torch_type, signless)

    def materialize_native_to_torch(
        self, native_value: ir.Value, torch_type: ir.Type, *, static_info_cast: bool = False
    ) -> ir.Value:
        """A shape is cast whenever it differs, so `static_info_cast` changes nothing."""
        return to_torch(native_value, torch_type)

    def materialize_torch_to_native(
        self, torch_value: ir.Value, *, static_info_cast_to: ir.Type | None = None
    ) -> ir.Value:
        native = to_native(torch_value)
        return native if static_info_cast_to is None else cast(native, static_info_cast_to)
