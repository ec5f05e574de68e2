"""The types of a traced function's arguments, and the declarations of globals."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import astuple, dataclass
from typing import Any

import torch
from torch import Tensor

from wave_lang._export.options import GlobalAttributes
from wave_lang._pytorch import pytree
from wave_lang.errors import ArgumentError


class AbstractTensor:
    """A size of None is dynamic."""

    def __init__(self, *size: int | None, dtype: torch.dtype = torch.float32) -> None:
        if not all(n is None or (isinstance(n, int) and n >= 0) for n in size):
            raise ArgumentError(
                f"AbstractTensor got the sizes {size}", "write AbstractTensor(None, 3)"
            )
        if not isinstance(dtype, torch.dtype):
            raise ArgumentError(f"AbstractTensor got the dtype {dtype!r}", "give a torch.dtype")
        self.size, self.dtype = size, dtype

    def __repr__(self) -> str:
        return f"AbstractTensor({', '.join([*map(str, self.size), f'dtype={self.dtype}'])})"


@dataclass(frozen=True, repr=False)
class AbstractScalar:
    label: str
    type: str
    dtype: torch.dtype

    def __repr__(self) -> str:
        return self.label


AbstractIndex = AbstractScalar("AbstractIndex", "index", torch.int64)
AbstractI32 = AbstractScalar("AbstractI32", "i32", torch.int32)
AbstractI64 = AbstractScalar("AbstractI64", "i64", torch.int64)
AbstractF32 = AbstractScalar("AbstractF32", "f32", torch.float32)
AbstractF64 = AbstractScalar("AbstractF64", "f64", torch.float64)
AbstractBool = AbstractScalar("AbstractBool", "i1", torch.bool)
SCALARS = {
    x.type: x
    for x in (AbstractIndex, AbstractI32, AbstractI64, AbstractF32, AbstractF64, AbstractBool)
}
Abstract = AbstractTensor | AbstractScalar


class GlobalsDef:
    """A tree of tensors and abstract values, each of which becomes a global."""

    _prefix = ""

    def __init__(
        self,
        tree: Any,
        *,
        mutable: bool | None = None,
        external: bool | None = None,
        external_scope: str | None = None,
        name_mapper: Callable[[str], str | None] | None = None,
        uninitialized: bool | None = None,
        attrs: GlobalAttributes | None = None,
    ) -> None:
        self._tree = tree
        self._attributes = attrs or GlobalAttributes(
            mutable, external, external_scope, name_mapper, uninitialized=uninitialized
        )
        abstractify(tree)

    def _leaves(self) -> Iterator[tuple[str, object]]:
        for path, leaf in pytree.tree_leaves_with_path(self._tree):
            steps = (astuple(step)[0] for step in path)  # type: ignore[call-overload]
            yield ".".join(map(str, steps)) or self._prefix or "global", leaf

    def __getitem__(self, key: object) -> Any:
        return self._tree[key]


class export_global_tree(GlobalsDef):
    """One global for each leaf, named by its path."""


class export_global(GlobalsDef):
    def __init__(self, value: Tensor | Abstract, *, name: str = "global", **options: Any) -> None:
        if not isinstance(value, Tensor | Abstract):
            raise ArgumentError(
                f"export_global got a {type(value).__name__}",
                "give a tensor or an abstract value, or use export_global_tree",
            )
        super().__init__(value, **options)
        self._prefix = name


def _module(nn_module: object) -> torch.nn.Module:
    if not isinstance(nn_module, torch.nn.Module):
        raise ArgumentError(
            f"the module is of type {type(nn_module).__name__}", "give an nn.Module"
        )
    return nn_module


class export_parameters(GlobalsDef):
    def __init__(self, nn_module: torch.nn.Module, **options: Any) -> None:
        super().__init__(dict(_module(nn_module).named_parameters()), **options)


class export_buffers(GlobalsDef):
    def __init__(self, nn_module: torch.nn.Module, **options: Any) -> None:
        super().__init__(dict(_module(nn_module).named_buffers()), **options)


def abstractify(tree: object) -> Any:
    """The same structure, with an abstract value for each tensor."""

    def abstract(leaf: object) -> object:
        if isinstance(leaf, GlobalsDef):
            return abstractify(leaf._tree)
        if isinstance(leaf, Tensor):
            return AbstractTensor(*leaf.shape, dtype=leaf.dtype)
        if not isinstance(leaf, Abstract):
            raise ArgumentError(
                f"a {type(leaf).__name__} has no abstract type",
                "give a tensor, an AbstractTensor, or a scalar type such as AbstractIndex",
            )
        return leaf

    return pytree.tree_map(abstract, tree)
