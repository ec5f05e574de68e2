"""The structures of a model's arguments and results, as a VMFB stores them."""

from __future__ import annotations

import collections
import functools
import sys
import threading
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from wave_lang import _pytorch
from wave_lang._pytorch import pytree
from wave_lang.errors import ExportError

NAMED_TUPLE = "wave_lang.named_tuple"
"""A kind of node. Its context is its class's module and name, or blanks, and then its fields."""
_REGISTERING = threading.Lock()


@dataclass
class _Named:
    context: list[str]
    values: list[object]


@functools.cache
def _class_like(name: str, *fields: str) -> type:
    return collections.namedtuple(name or "Arguments", fields, rename=True)


def _fields(kind: type) -> list[str]:
    return list(getattr(kind, "_fields", None) or getattr(kind, "__match_args__", ()))


def _rebuilt(values: Iterable[object], context: Sequence[str]) -> object:
    """Of the original class if this process has it. Nothing is imported."""
    module, name, *fields = context
    kind: Any = getattr(sys.modules.get(module), name, None)
    if not (isinstance(kind, type) and issubclass(kind, tuple) and _fields(kind) == fields):
        kind = _class_like(name, *fields)
    return (
        kind(list(values)) if kind.__module__ == torch.return_types.__name__ else kind._make(values)
    )


@functools.cache
def _register_named() -> None:
    _pytorch.private_register_pytree_node(
        _Named, lambda x: (x.values, x.context), _rebuilt, serialized_type_name=NAMED_TUPLE
    )


def _storable(tree: _pytorch.TreeSpec, keeps_class: bool) -> _pytorch.TreeSpec:
    if tree.is_leaf():
        return tree
    kind, context = tree.type, tree.context
    if kind is collections.namedtuple or kind.__module__ == torch.return_types.__name__:
        own = context if kind is collections.namedtuple else kind
        origin = [own.__module__, own.__name__] if keeps_class else ["", ""]
        kind, context = _Named, [*origin, *_fields(own)]
    return pytree.TreeSpec(kind, context, [_storable(x, keeps_class) for x in tree.children()])


def stored_trees(inputs: _pytorch.TreeSpec, outputs: _pytorch.TreeSpec) -> tuple[str, str]:
    with _REGISTERING:
        _register_named()
    try:
        return (
            pytree.treespec_dumps(_storable(inputs, keeps_class=False)),
            pytree.treespec_dumps(_storable(outputs, keeps_class=True)),
        )
    except (NotImplementedError, TypeError) as error:
        raise ExportError(
            f"the structure of the model's arguments or results cannot be stored: {error}",
            "use tuples, lists and dicts, or register the type with a serialized_type_name",
        ) from None


def loaded_tree(text: str) -> _pytorch.TreeSpec:
    with _REGISTERING:
        _register_named()
    return pytree.treespec_loads(text)


def by_fields(value: object) -> Any:
    """For `flatten_up_to` of a stored tree, which takes any named tuple with the same fields."""

    def is_named(x: object) -> bool:
        return isinstance(x, tuple) and bool(_fields(type(x)))

    def named(x: Iterable[object]) -> object:
        return _Named(["", "", *_fields(type(x))], list(map(by_fields, x))) if is_named(x) else x

    return pytree.tree_map(named, value, is_leaf=is_named)
