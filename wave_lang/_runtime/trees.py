"""The structures of a model's arguments and results, between PyTorch's and a VMFB's."""

from __future__ import annotations

import collections
import functools
import threading
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch

from wave_lang import _pytorch
from wave_lang._pytorch import pytree
from wave_lang._runtime.structure import NAMED_TUPLE, fields_of, named_tuple
from wave_lang.errors import ExportError

_REGISTERING = threading.Lock()


@dataclass
class _Named:
    context: list[str]
    values: list[object]


@functools.cache
def _register_named() -> None:
    _pytorch.private_register_pytree_node(
        _Named, lambda x: (x.values, x.context), named_tuple, serialized_type_name=NAMED_TUPLE
    )


def _storable(tree: _pytorch.TreeSpec, keeps_class: bool) -> _pytorch.TreeSpec:
    if tree.is_leaf():
        return tree
    kind, context = tree.type, tree.context
    if kind is collections.namedtuple or kind.__module__ == torch.return_types.__name__:
        own = context if kind is collections.namedtuple else kind
        origin = [own.__module__, own.__name__] if keeps_class else ["", ""]
        kind, context = _Named, [*origin, *fields_of(own)]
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
        return isinstance(x, tuple) and bool(fields_of(type(x)))

    def named(x: Iterable[object]) -> object:
        return _Named(["", "", *fields_of(type(x))], list(map(by_fields, x))) if is_named(x) else x

    return pytree.tree_map(named, value, is_leaf=is_named)
