"""A server may have only what loads and runs files: no PyTorch, no sympy and no compiler."""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Callable
from typing import NoReturn


def _is_installed(name: str) -> bool:
    try:
        return importlib.util.find_spec(name) is not None
    except ImportError:
        return False


_MISSING = [x for x in ("wave_lang._jit", "torch", "sympy") if not _is_installed(x)]
HAS_COMPILER = not _MISSING
"""Ours, that is. IREE's is looked for when something is compiled."""


class MissingCompiler(ImportError):
    pass


def require_compiler(what: str) -> None:
    if _MISSING:
        raise MissingCompiler(
            f"{what} needs the compiler, PyTorch and sympy, and {_MISSING[-1]} is not installed\n"
            "  Fix: install wave-lang-portable. Without it, there are aot.load and load_kernel"
        )


def refuser(module: str) -> Callable[[str], NoReturn]:
    """The `__getattr__` of a module whose names need the compiler."""

    def refuse(name: str) -> NoReturn:
        if not name.startswith("_") and name != "compile":
            require_compiler(f"{module}.{name}")
        raise AttributeError(f"module {module!r} has no attribute {name!r}")

    return refuse


def leave_out(package: str) -> None:
    """Its modules can then be imported, but its own `__init__` never runs."""
    spec = importlib.util.find_spec(package)
    assert spec is not None
    bare = sys.modules[package] = importlib.util.module_from_spec(spec)
    vars(bare)["__getattr__"] = refuser(package)
    parent, _, name = package.rpartition(".")
    setattr(sys.modules[parent], name, bare)
