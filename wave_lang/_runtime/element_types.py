"""The dtypes that a model's tensors can have, by the names that PyTorch and NumPy share."""

from __future__ import annotations

from typing import NamedTuple


class ElementType(NamedTuple):
    mlir: str
    """As the torch dialect has it. The builtin type is the same without a sign."""
    bits: int
    dlpack_code: int
    iree_kind: int

    @property
    def iree_code(self) -> int:
        return self.iree_kind << 24 | self.bits

    @property
    def is_float(self) -> bool:
        return self.mlir.startswith(("f", "bf"))


ELEMENT_TYPES = {
    "bool": ElementType("i1", 8, 6, 0x13),
    **{f"uint{bits}": ElementType(f"ui{bits}", bits, 1, 0x12) for bits in (8, 16, 32, 64)},
    **{f"int{bits}": ElementType(f"si{bits}", bits, 0, 0x11) for bits in (8, 16, 32, 64)},
    **{f"float{bits}": ElementType(f"f{bits}", bits, 2, 0x21) for bits in (16, 32, 64)},
    "bfloat16": ElementType("bf16", 16, 4, 0x22),
    "complex64": ElementType("complex<f32>", 64, 5, 0x23),
    "complex128": ElementType("complex<f64>", 128, 5, 0x23),
    "float8_e4m3fn": ElementType("f8E4M3FN", 8, 10, 0x25),
    "float8_e4m3fnuz": ElementType("f8E4M3FNUZ", 8, 11, 0x27),
    "float8_e5m2": ElementType("f8E5M2", 8, 12, 0x24),
    "float8_e5m2fnuz": ElementType("f8E5M2FNUZ", 8, 13, 0x26),
    "float8_e8m0fnu": ElementType("f8E8M0FNU", 8, 14, 0x28),
}
EITHER_SIGN = -1
"""For the launcher, in place of DLPack's code: integers with a sign or without."""
_SIGNED = {x.mlir: name for name, x in ELEMENT_TYPES.items()}
BY_MLIR_TYPE = {text.lstrip("s"): name for text, name in _SIGNED.items()} | _SIGNED
"""An integer without a sign counts as signed."""
BY_IREE_CODE = {x.iree_code: name for name, x in ELEMENT_TYPES.items()} | {
    0x10 << 24 | bits: f"int{bits}" for bits in (8, 16, 32, 64)
}


def name_of(dtype: object) -> str:
    """Of PyTorch's dtype or NumPy's, or of a name."""
    return str(dtype).removeprefix("torch.")
