"""`CustomOp`: an operator whose author writes its MLIR."""

from __future__ import annotations

import functools
import itertools
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from wave_lang import _pytorch
from wave_lang._export.emit.implementations import Expansion, implementation_in_mlir
from wave_lang._pytorch import pytree
from wave_lang._torch.implementations import attach
from wave_lang._turbine.custom_ops.builders import KernelBuilder
from wave_lang._turbine.custom_ops.expansion import expand
from wave_lang._turbine.custom_ops.selection import KernelSelection
from wave_lang.errors import ArgumentError, WaveError

_LIBRARIES: list[torch.library.Library] = []
"""A library's operators go when it does."""
_numbers = itertools.count()


class _Duplicate(WaveError, RuntimeError):
    pass


def def_library(ns: str) -> torch.library.Library:
    _LIBRARIES.append(torch.library.Library(ns, "FRAGMENT"))
    return _LIBRARIES[-1]


@functools.cache
def _default_libraries() -> list[torch.library.Library]:
    """iree-turbine's namespace, and Wave's."""
    return [def_library("turbine"), def_library("wave_lang")]


class CustomOp(ABC):
    """A subclass gives `signature`, a schema of `torch.library`, and `select` and `generate`."""

    name: str
    signature: str
    single_dispatch = False

    @staticmethod
    def register(
        op_class: type[CustomOp] | None = None,
        *,
        library: torch.library.Library | None = None,
        dispatch_key: str | Sequence[str] | None = None,
        register_meta: bool = True,
        register_impl: bool = True,
    ) -> Any:
        """A class decorator, which evaluates to the operator."""
        if op_class is None:
            return functools.partial(
                CustomOp.register,
                library=library,
                dispatch_key=dispatch_key,
                register_meta=register_meta,
                register_impl=register_impl,
            )
        op = op_class()
        if not isinstance(getattr(op, "signature", None), str):
            raise ArgumentError(
                f"{op_class.__name__} has no signature", 'give one, like "f(Tensor x) -> Tensor"'
            )
        text = op.signature.replace("@UNIQUE@", str(next(_numbers)))
        op.name, op._schema_text = text.partition("(")[0].strip(), text
        libraries = [library] if library else _default_libraries()
        if any(implementation_in_mlir(f"torch.{own.ns}.{op.name}", Expansion) for own in libraries):
            raise _Duplicate(
                f"the operator {libraries[0].ns}::{op.name} exists already",
                "rename it, or put @UNIQUE@ in its name",
            )
        keys = [dispatch_key] if isinstance(dispatch_key, str) else dispatch_key or ["CPU", "CUDA"]
        expansion = Expansion(functools.partial(expand, op._selection))
        for own in libraries:
            own.define(text)
            overload = attach(own.ns, op.name, expansion)
            if register_meta:
                own.impl(op.name, op._shapes, "Meta")
            for key in keys if register_impl else ():
                own.impl(op.name, op._call, key)
            if "".join(text.split()).endswith("->()"):
                torch.fx.node.has_side_effect(overload)
        return getattr(getattr(torch.ops, libraries[0].ns), op.name.partition(".")[0])

    @abstractmethod
    def select(self, sel: KernelSelection, /) -> None:
        """Describe the arguments and the results. This is also the shape function."""

    @abstractmethod
    def generate(self, ksel: KernelSelection, kb: KernelBuilder, /) -> None:
        """Write the MLIR for one selection, and end with `kb.yield_results`."""

    def eager_execute(self, *args: Any) -> Any:
        """For eager calls. NotImplemented has them compiled."""
        return NotImplemented

    _schema_text: str

    @functools.cached_property
    def _parsed_schema(self) -> torch.FunctionSchema:
        """Not at registration, which happens at import and must need no private name."""
        schema: torch.FunctionSchema = _pytorch.parse_schema(self._schema_text)
        return schema

    def _in_order(self, args: Sequence[object], kwargs: dict[str, object]) -> list[object]:
        rest = self._parsed_schema.arguments[len(args) :]
        return [*args, *(kwargs.get(x.name, x.default_value) for x in rest)]

    def _selection(self, args: Sequence[object]) -> KernelSelection:
        selection = KernelSelection(self, args)
        self.select(selection)
        return selection

    def _shapes(self, *args: object, **kwargs: object) -> object:
        return self._selection(self._in_order(args, kwargs)).generate_meta_returns()

    def _call(self, *args: object, **kwargs: object) -> object:
        from wave_lang._turbine.custom_ops import eager

        ordered = self._in_order(args, kwargs)
        if (found := self.eager_execute(*ordered)) is not NotImplemented:
            return found
        devices = (x.device for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, Tensor))
        return eager.run(self._selection(ordered), next(devices, torch.device("cpu")))
