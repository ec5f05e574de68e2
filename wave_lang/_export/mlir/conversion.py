"""Between the torch dialect's types and values, and the builtin ones."""

from __future__ import annotations

from wave_lang._export.mlir.building import cast, create, ir
from wave_lang._export.types import TorchType


def to_native(value: ir.Value) -> ir.Value:
    kind = TorchType.of(value).as_builtin()
    name = "builtin_tensor" if kind.startswith("tensor") else kind
    return create(f"torch_c.to_{name}", [value], [kind]).result


def to_torch(value: ir.Value, kind: ir.Type | str) -> ir.Value:
    native = TorchType(str(kind)).as_builtin()
    if native.startswith("tensor"):
        return create("torch_c.from_builtin_tensor", [cast(value, native)], [kind]).result
    return create(f"torch_c.from_{native}", [value], [kind]).result


class NativeTypeConverter:
    """The `materialize` methods write at the current insertion point."""

    def __init__(self, context: ir.Context) -> None:
        self._context = context

    def torch_type_to_native(self, torch_type: ir.Type, signless: bool = True) -> ir.Type:
        return ir.Type.parse(TorchType(str(torch_type)).as_builtin(signless), self._context)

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
