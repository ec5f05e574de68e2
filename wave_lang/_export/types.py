"""PyTorch's dtypes and shapes, and MLIR's types for them, as text."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import sympy
import torch

from wave_lang import _pytorch
from wave_lang._runtime.element_types import BY_MLIR_TYPE, ELEMENT_TYPES
from wave_lang.errors import ArgumentError, ExportError

if TYPE_CHECKING:
    from iree.compiler import ir

Shape = tuple[int | None, ...]

SIGNED = {getattr(torch, name): x.mlir for name, x in ELEMENT_TYPES.items()}
"""The torch dialect's element types. The builtin ones are the same without a sign."""
DTYPES: dict[str, torch.dtype] = {text: getattr(torch, name) for text, name in BY_MLIR_TYPE.items()}
SCALARS = {"!torch.int": torch.int64, "!torch.float": torch.float64, "!torch.bool": torch.bool}


def _signed(dtype: torch.dtype) -> str:
    if dtype not in SIGNED:
        raise ExportError(f"IREE has no type for {dtype}", "convert the tensor to another dtype")
    return SIGNED[dtype]


def element_of(dtype: torch.dtype) -> str:
    return _signed(dtype).lstrip("su")


def compute_dtype(dtype: torch.dtype) -> torch.dtype:
    """Narrow floats are computed in f32, and bools and narrow integers in i32."""
    if dtype.is_floating_point:
        return torch.float64 if dtype == torch.float64 else torch.float32
    if dtype == torch.uint64:  # which no signed type holds
        raise ExportError(
            "only a kernel can compute with torch.uint64",
            "do that work in a Wave kernel, or on tensor.view(torch.int64)",
        )
    return torch.int64 if dtype in (torch.int64, torch.uint32) else torch.int32


def limits(dtype: torch.dtype) -> tuple[float, float]:
    if dtype == torch.bool:
        return False, True
    if dtype.is_floating_point:
        return -math.inf, math.inf
    return torch.iinfo(dtype).min, torch.iinfo(dtype).max


def identity_element(combiner: str, dtype: torch.dtype) -> float:
    low, high = limits(dtype)
    return {"add": 0, "mul": 1, "maximum": low, "minimum": high}[combiner]


def _static(size: int | torch.SymInt | None) -> int | None:
    """Some operators take a size that the guards fix, such as `n // 2`, as static, so all must."""
    if not isinstance(size, torch.SymInt):
        return None if size is None else int(size)
    expr, hint = size.node.expr, size.node.hint
    if isinstance(expr, sympy.Integer):
        return int(expr)
    is_fixed = not (hint is None or expr.is_Symbol) and _pytorch.statically_known_true(size == hint)
    return int(hint) if is_fixed else None


def shape_of(sizes: Sequence[int | torch.SymInt | None]) -> Shape:
    """None for each size that is not known until run time."""
    return tuple(map(_static, sizes))


def builtin_tensor(shape: Shape, dtype: torch.dtype, is_signed: bool = False) -> str:
    sizes = "".join("?x" if n is None else f"{n}x" for n in shape)
    return f"tensor<{sizes}{_signed(dtype) if is_signed else element_of(dtype)}>"


@dataclass(frozen=True)
class TorchType:
    """A type of the torch dialect. A scalar has no shape."""

    text: str

    @staticmethod
    def of(value: ir.Value) -> TorchType:
        """IREE's bindings have no classes for this dialect's types, so they are read from text."""
        return TorchType(str(value.type))

    @staticmethod
    def tensor(shape: Sequence[int | None], dtype: torch.dtype) -> TorchType:
        sizes = ",".join("?" if size is None else str(size) for size in shape)
        return TorchType(f"!torch.vtensor<[{sizes}],{_signed(dtype)}>")

    @property
    def _parts(self) -> re.Match[str] | None:
        return re.fullmatch(r"!torch\.vtensor<\[(.*)\],\s*(.*)>", self.text)

    @property
    def is_torch(self) -> bool:
        """False for the builtin type of a value that has been converted."""
        return self.text.startswith("!torch")

    @property
    def is_tensor(self) -> bool:
        """Of any rank, even an unknown one."""
        return self.text.startswith("!torch.vtensor")

    @property
    def shape(self) -> Shape | None:
        if self._parts is None:
            return None
        sizes = filter(None, self._parts[1].split(","))
        return tuple(None if size == "?" else int(size) for size in sizes)

    @property
    def is_plain(self) -> bool:
        """Whether it has a builtin counterpart."""
        return self._parts[2] in DTYPES if self._parts else self.text in SCALARS

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self._parts[2]] if self._parts else SCALARS[self.text]

    @property
    def element(self) -> str:
        return element_of(self.dtype)

    def as_builtin(self, signless: bool = True) -> str:
        if match := re.fullmatch(r"!torch\.v?tensor<\[(.*)\],(.*)>", self.text):
            sizes = "".join(f"{size}x" for size in match[1].split(",") if size)
            return f"tensor<{sizes}{TorchType(match[2]).as_builtin(signless)}>"
        element = SIGNED[SCALARS[self.text]] if self.text in SCALARS else self.text
        if element.startswith("!"):
            raise ArgumentError(
                f"{element} has no builtin type", "give a ranked tensor or a number"
            )
        return re.sub(r"^[su]i", "i", element) if signless else element
