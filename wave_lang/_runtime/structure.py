"""The nesting of a model's arguments and results, read from PyTorch's JSON without PyTorch."""

from __future__ import annotations

import collections
import functools
import json
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from wave_lang._runtime.arrays import imported_torch

NAMED_TUPLE = "wave_lang.named_tuple"
"""A kind of node. Its context is its class's module and name, or blanks, and then its fields."""
_SEQUENCES = {"builtins.tuple": tuple, "builtins.list": list}
_MAPPINGS = {"builtins.dict": dict, "collections.OrderedDict": collections.OrderedDict}
_LEAF: dict[str, object] = {"type": None, "context": None, "children_spec": []}


class UnknownType(LookupError):
    """Of a node that cannot be rebuilt without its class."""


class Fields(dict[str, Any]):
    """Stands for a result's class that this process lacks. A field is an item and an attribute."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"the result has no field '{name}', only {', '.join(self)}")
        return self[name]

    def __missing__(self, key: object) -> Any:
        if not isinstance(key, int):
            raise KeyError(key)
        return [x for x in self.values() if x is not None][key]


@functools.cache
def _class_like(name: str, *fields: str) -> type:
    return collections.namedtuple(name or "Arguments", fields, rename=True)


def fields_of(kind: type) -> list[str]:
    return list(getattr(kind, "_fields", None) or getattr(kind, "__match_args__", ()))


def named_tuple(values: Iterable[object], context: Sequence[str]) -> object:
    """Of the original class if this process has it. Nothing is imported."""
    module, name, *fields = context
    kind: Any = getattr(sys.modules.get(module), name, None)
    if not (isinstance(kind, type) and issubclass(kind, tuple) and fields_of(kind) == fields):
        kind = _class_like(name, *fields)
    return kind(list(values)) if kind.__module__ == "torch.return_types" else kind._make(values)


def _are_names(context: object, count: int | None = None) -> bool:
    is_list = isinstance(context, list) and all(isinstance(x, str | int) for x in context)
    return is_list and count in (None, len(context))  # type: ignore[arg-type]


class Structure:
    """A leaf, if it has no `kind`. `keys` has a name or a position for each child."""

    _join: Callable[[list[Any]], object]
    _split: Callable[[Any], Iterable[object]]

    def __init__(self, node: Mapping[str, Any]) -> None:
        self.kind: str | None = node["type"]
        self.children = [Structure(x) for x in node["children_spec"]]
        self.keys: list[str | int] = list(range(len(self.children)))
        if self.kind is None:
            return
        try:
            context = json.loads(node["context"])
        except (TypeError, ValueError):
            context = node["context"]
        if self.kind in _SEQUENCES:
            self._join, self._split = _SEQUENCES[self.kind], self._items_of_sequence
        elif self.kind == NAMED_TUPLE:
            self.keys = context[2:]
            self._join = functools.partial(named_tuple, context=context)
            self._split = self._items_of_named_tuple
        elif self.kind in _MAPPINGS and _are_names(context):
            self._become_mapping(_MAPPINGS[self.kind], context)
        else:
            has_stand_in = self._stand_in(context)
            if not self._use_registered_class(node) and not has_stand_in:
                raise UnknownType(self.kind)

    @staticmethod
    def parse(text: str) -> Structure:
        return Structure(json.loads(text)[1])

    def _become_mapping(
        self, kind: type, keys: list[str | int], absent: Sequence[str] = ()
    ) -> None:
        self.keys, self._split, nothing = keys, self._items_by_name, dict.fromkeys(absent)
        self._join = lambda values: kind(zip(keys, values, strict=True), **nothing)

    def _stand_in(self, context: Any) -> bool:
        """For a class that has named fields, as PyTorch's and transformers' contexts list them."""
        count = len(self.children)
        if isinstance(context, dict):
            context = context.get("dict_context")
        if _are_names(context, count):
            self._become_mapping(Fields, context)
        elif isinstance(context, list) and len(context) == 2 and _are_names(context[0], count):
            self._become_mapping(Fields, *context)
        elif context is None:
            self._join, self._split = tuple, self._items_of_sequence
        else:
            return False
        return True

    def _use_registered_class(self, node: Mapping[str, Any]) -> bool:
        if not imported_torch():
            return False
        from wave_lang._pytorch import pytree

        shallow = {**node, "children_spec": [_LEAF] * len(self.children)}
        try:
            known = pytree.treespec_loads(json.dumps([1, shallow]))
        except (NotImplementedError, KeyError, ImportError):
            return False
        self._join, self._split = known.unflatten, known.flatten_up_to
        return True

    def _items_of_sequence(self, value: object) -> Iterable[object]:
        kind = _SEQUENCES.get(str(self.kind), Sequence)
        if not isinstance(value, kind) or len(value) != len(self.children):
            count = f" of {len(value)}" if isinstance(value, tuple | list) else ""
            raise ValueError(
                f"it has a {type(value).__name__}{count} for a {kind.__name__} "
                f"of {len(self.children)}"
            )
        return value

    def _items_of_named_tuple(self, value: object) -> Iterable[object]:
        if not isinstance(value, tuple) or fields_of(type(value)) != self.keys:
            raise ValueError(f"it has a {type(value).__name__} for a named tuple of {self.keys}")
        return value

    def _items_by_name(self, value: object) -> Iterable[object]:
        is_object = self.kind not in _MAPPINGS and not isinstance(value, Mapping)
        if is_object and all(hasattr(value, str(key)) for key in self.keys):
            return [getattr(value, str(key)) for key in self.keys]
        if not isinstance(value, Mapping) or value.keys() != set(self.keys):
            has = f"the keys {list(value)}" if isinstance(value, Mapping) else type(value).__name__
            raise ValueError(f"it has {has} for a mapping of {self.keys}")
        return [value[key] for key in self.keys]

    def leaves(self, value: object) -> list[object]:
        """Raises `ValueError` unless the value is nested like this."""
        if self.kind is None:
            return [value]
        pairs = zip(self.children, self._split(value), strict=True)
        return [leaf for child, item in pairs for leaf in child.leaves(item)]

    def build(self, leaves: Iterator[object]) -> Any:
        if self.kind is None:
            return next(leaves)
        return self._join([child.build(leaves) for child in self.children])

    def paths(self) -> list[tuple[str | int, ...]]:
        """The keys that lead to each leaf."""
        if self.kind is None:
            return [()]
        pairs = zip(self.keys, self.children, strict=True)
        return [(key, *rest) for key, child in pairs for rest in child.paths()]
