"""IREE's bindings under one name, as the authors of custom operators import them."""

import importlib as _importlib
from typing import Any

from iree.compiler import ir as _ir
from iree.compiler.passmanager import PassManager

_DIALECTS = ("arith", "builtin", "flow", "func", "linalg", "tensor", "util")
IrType = _ir.Type
__all__ = ["IrType", "PassManager"]
__all__ += [name for name in dir(_ir) if name[0].isupper()] + [f"{name}_d" for name in _DIALECTS]


def __getattr__(name: str) -> Any:
    if name.endswith("_d") and name[:-2] in _DIALECTS:
        return _importlib.import_module(f"iree.compiler.dialects.{name[:-2]}")
    if name.startswith("_"):
        raise AttributeError(name)
    return getattr(_ir, name)
