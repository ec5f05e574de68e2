"""Finds the variables, attributes and items that a kernel's trace may read, so that a change shows.

The function's expressions are evaluated on the live objects without running any of their code. An
object whose path is lost, as when it is returned or iterated over, is *loose*: any value that is
not known may be that object. A loose collection is watched whole.
"""

from __future__ import annotations

import array
import builtins
import collections
import contextlib
import dataclasses
import functools
import gc
import importlib.util
import inspect
import itertools
import numbers
import operator
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from enum import Enum, IntEnum
from types import (
    BuiltinMethodType,
    CodeType,
    FunctionType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any

import numpy as np
import torch

from wave_lang import _pytorch
from wave_lang._ir.dtypes import DataType
from wave_lang._language import bytecode
from wave_lang._language.bytecode import Owner, Term, owner_of, uses_of
from wave_lang._runtime._native import holds, place


class Kind(IntEnum):
    """Of a place that the launcher can look at, as in `csrc/watch.h`."""

    ITEM = 0
    ATTRIBUTE = 1
    MEMBERS = 2
    BUFFER = 3
    TENSOR_LAYOUT = 4
    TENSOR_VALUES = 5


Watched = tuple[tuple[bytes, object, object, object], ...]
"""For each place: the launcher's notes, its holder, its key and what was there."""

NEVER_CURRENT: Watched = ((*place(Kind.ITEM, {}, "")[:3], ...),)
"""Sends every call of a kernel through Python."""

_ABSENT, _UNKNOWN = NotImplemented, object()
_COLLECTIONS = dict, list, tuple, set, frozenset, collections.deque
_ATOMS = numbers.Number, str, bytes, type(None), Enum, CodeType, DataType
_ONLY_WRITE = {"append", "appendleft", "extend", "insert", "add", "update", "clear"}
_LAYOUT = {"shape", "dtype", "ndim", "size", "dim", "numel", "stride", "device"}
_NEVER_IMPLICIT = {
    *("__init__", "__post_init__", "__new__", "__del__", "__setattr__", "__delattr__"),
    *("__repr__", "__eq__", "__hash__", "__getstate__", "__setstate__", "__reduce__"),
}
_BLIND = isinstance, issubclass, callable, id, print, type, super
_REFLECTIVE = vars, dataclasses.asdict, dataclasses.astuple
_MOST_COMPARED_BYTES = 1 << 14  # a larger tensor is watched by its version


def watch(
    function: Callable[..., object], constants: Mapping[str, object] = MappingProxyType({})
) -> Watched:
    """`constants` has the values of some of its parameters."""
    assert isinstance(function, FunctionType)
    return _Search(function, constants).run()


def has_changed(watched: Watched) -> bool:
    return not holds(watched)


def unchanged(watched: Watched) -> Watched:
    return tuple(x for x in watched if holds((x,)))


@dataclasses.dataclass(frozen=True, eq=False)
class _Method:
    """A function whose first parameter has been given."""

    function: FunctionType


class _Scope:
    """A function, together with those that are defined in it."""

    def __init__(self, function: FunctionType) -> None:
        self.function, self.codes = function, list(_nested(function.__code__))
        closure = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        self.cells = dict(closure)
        self.locals = {name for x in self.codes for name in (*x.co_varnames, *x.co_cellvars)}
        self.variables: dict[str, dict[int, object]] = collections.defaultdict(dict)


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _owner(kind: type) -> Owner:
    module = sys.modules.get(kind.__module__)
    return owner_of(vars(module)) if module else Owner.USER


def _is_a(x: object, kinds: type | tuple[type, ...]) -> bool:
    """Unlike `isinstance`, it runs none of the object's code."""
    return issubclass(type(x), kinds)


def _is_inert(x: object) -> bool:
    """Whether it holds nothing that a user changes."""
    is_ours = _owner(type(x)) is Owner.COMPILER and not dataclasses.is_dataclass(type(x))
    return x is _UNKNOWN or x is _ABSENT or _is_a(x, _ATOMS) or is_ours


def _in_class(kind: type, name: str) -> Any:
    return place(Kind.ITEM, kind, name)[-1]


def _instance_dict(x: object) -> dict[str, object] | None:
    with contextlib.suppress(AttributeError):
        own = object.__getattribute__(x, "__dict__")
        return own if isinstance(own, dict) else None
    return None


class _Search:
    def __init__(self, kernel: FunctionType, constants: Mapping[str, object]) -> None:
        self.package = str(kernel.__globals__.get("__name__")).partition(".")[0]
        self.places: dict[tuple[object, ...], tuple[bytes, object, object, object]] = {}
        self.scopes: dict[FunctionType, _Scope] = {}
        self.methods: dict[FunctionType, _Method] = {}
        self.loose: list[object] = []
        self.seen: dict[tuple[str, int], object] = {}
        self.bindings = 0
        if self._is_followed(kernel) and "__wrapped__" not in vars(kernel):
            # A trace gives it every argument, so its defaults need no watching.
            self.scopes[kernel] = _Scope(kernel)
        self._enter(kernel, named={name: [x] for name, x in constants.items()})

    def run(self) -> Watched:
        progress = None
        while progress != (progress := (len(self.scopes), len(self.loose), self.bindings)):
            for scope in list(self.scopes.values()):
                for uses in map(uses_of, scope.codes):
                    for name, term in uses.stored:
                        self._bind(scope, name, self._values(scope, term))
                    for term in uses.used:
                        self._use(self._values(scope, term))
        return tuple(self.places.values())

    def _watch(self, kind: Kind, holder: object, key: object = None) -> Any:
        if (where := (kind, id(holder), key)) not in self.places:
            self.places[where] = place(kind, holder, key)
        return self.places[where][-1]

    def _is_new(self, purpose: str, x: object) -> bool:
        is_new = (purpose, id(x)) not in self.seen
        self.seen[purpose, id(x)] = x
        return is_new

    # Functions

    def _is_followed(self, function: FunctionType) -> bool:
        """The user's are, and installed ones of the kernel's package or that import this one."""
        scope = function.__globals__
        if owner_of(scope) is not Owner.USER:
            return False
        if not bytecode.is_installed(scope.get("__file__") or ""):
            return True
        modules = (x.__name__ for x in scope.values() if type(x) is ModuleType)
        is_kernels = str(scope.get("__name__")).partition(".")[0] == self.package
        return is_kernels or any(name.partition(".")[0] == "wave_lang" for name in modules)

    def _enter(
        self,
        function: FunctionType,
        positional: Sequence[Sequence[object]] = (),
        named: Mapping[str, Sequence[object]] = MappingProxyType({}),
    ) -> bool:
        """Follows a call, if the function is one to follow."""
        code = function.__code__
        names = code.co_varnames[: code.co_argcount]
        if function not in self.scopes:
            if not self._is_followed(function):
                if wrapped := vars(function).get("__wrapped__"):
                    self._use([wrapped])
                return False
            scope = self.scopes[function] = _Scope(function)
            if function.__defaults__:
                defaults = self._watch(Kind.ATTRIBUTE, function, "__defaults__")
                for name, default in zip(reversed(names), reversed(defaults), strict=False):
                    self._bind(scope, name, [default])
            if function.__kwdefaults__:
                self._use([self._watch(Kind.ATTRIBUTE, function, "__kwdefaults__")])
        keywords = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        for name, values in (*zip(names, positional, strict=False), *named.items()):
            if name in keywords:
                self._bind(self.scopes[function], name, values)
            else:
                self._use(values)
        self._use(x for values in positional[len(names) :] for x in values)
        return True

    def _bind(self, scope: _Scope, name: str, values: Iterable[object]) -> None:
        for x in values if name else ():
            if not _is_inert(x) and id(x) not in scope.variables[name]:
                scope.variables[name][id(x)] = x
                self.bindings += 1

    def _method(self, function: object, receiver: object) -> list[object]:
        if isinstance(function, FunctionType) and self._enter(function, [[receiver]]):
            return [self.methods.setdefault(function, _Method(function))]
        if isinstance(function, FunctionType) and owner_of(function.__globals__) is Owner.USER:
            self._use_fields(receiver)
        if not isinstance(function, FunctionType) or "__wrapped__" in vars(function):
            self._use([function, receiver])
        else:
            self._use_members(receiver)
        return [_UNKNOWN]

    # Expressions

    def _values(self, scope: _Scope, term: Term) -> list[object]:
        """What the term may stand for."""
        match term:
            case bytecode.Constant(value):
                return [value]
            case bytecode.Name(name, True):
                return [self._global(scope.function, name)]
            case bytecode.Name(name):
                found = list(scope.variables[name].values())
                if name in scope.cells:
                    found.append(self._watch(Kind.ITEM, scope.cells[name], name))
                return found + [_UNKNOWN] * (name in scope.locals or name not in scope.cells)
            case bytecode.Import(module):
                package = scope.function.__globals__.get("__package__")
                with contextlib.suppress(ImportError):
                    module = importlib.util.resolve_name(module, package)
                return [self._watch(Kind.ITEM, sys.modules, module)]
            case bytecode.Attribute(base, name):
                return self._attributes(self._values(scope, base), name)
            case bytecode.Item(base, key):
                return self._items(self._values(scope, base), self._values(scope, key))
            case bytecode.Call():
                return self._call(scope, term)
        return [_UNKNOWN]

    def _global(self, function: FunctionType, name: str) -> object:
        found = function.__globals__.get(name, _ABSENT)
        if found is _ABSENT:
            return vars(builtins).get(name, _UNKNOWN)
        if type(found) is ModuleType and owner_of(vars(found)) is Owner.COMPILER:
            return found
        return self._watch(Kind.ITEM, function.__globals__, name)

    def _call(self, scope: _Scope, call: bytecode.Call) -> list[object]:
        arguments = [self._values(scope, x) for x in call.arguments]
        if isinstance(call.function, bytecode.Attribute) and call.function.name == "get":
            bases = self._values(scope, call.function.base)
            tables = [x for x in bases if type(x) is dict and arguments]
            results = self._items(tables, arguments[0]) if tables else []
            results += (x for default in arguments[1:] for x in default)
            functions = self._attributes([x for x in bases if type(x) is not dict], "get")
        else:
            results, functions = [], self._values(scope, call.function)
        for function in functions:
            results += self._result(scope, function, arguments, call.keywords)
        return results

    def _result(
        self, scope: _Scope, function: object, arguments: list[list[object]], names: Sequence[str]
    ) -> list[object]:
        first, given = arguments[0] if arguments else [], [x for xs in arguments for x in xs]
        if (function is getattr or function is hasattr) and len(arguments) > 1:
            default = [x for xs in arguments[2:] for x in xs]
            if all(isinstance(name, str) for name in arguments[1]):
                found = (self._attributes(first, str(name), True) for name in arguments[1])
                return [*(x for xs in found for x in xs), *default]
            function = vars
        if function is globals:
            return [scope.function.__globals__]
        if function is os.getenv:
            self._use([os.environ])
        if function is super:
            receiver = next(iter(scope.function.__code__.co_varnames), "")
            return [*scope.variables[receiver].values(), _UNKNOWN]
        if function is type:
            return [x if x is _UNKNOWN else type(x) for x in first]
        if any(function is x for x in _BLIND):
            return [_UNKNOWN]
        own = function.function if type(function) is _Method else function
        if type(own) is FunctionType:
            count = len(arguments) - len(names)
            positional = arguments[:count] if own is function else [[], *arguments[:count]]
            if self._enter(own, positional, dict(zip(names, arguments[count:], strict=True))):
                return [_UNKNOWN]
        self._use([function, *given])
        if any(function is x for x in _REFLECTIVE) and any(x is _UNKNOWN for x in given):
            given += self.loose
        if self._may_reflect(function):
            for x in given:
                self._use_fields(x)
        return [_UNKNOWN]

    def _may_reflect(self, function: object) -> bool:
        """Whether code that is not followed may read any attribute of its arguments."""
        if type(function) is FunctionType:
            return owner_of(function.__globals__) is not Owner.COMPILER
        return function is vars or type(function) is operator.attrgetter

    def _items(self, bases: Sequence[object], keys: Sequence[object]) -> list[object]:
        found: list[object] = []
        are_known = all(_is_inert(x) and x is not _UNKNOWN and type(x).__hash__ for x in keys)
        are_positions = all(type(key) is int for key in keys)
        for base in bases:
            if (are_known and type(base) is dict) or (are_positions and type(base) is list):
                found += (self._watch(Kind.ITEM, base, key) for key in keys)
            elif are_positions and type(base) is tuple:
                found += (base[i] for i in keys if type(i) is int and -len(base) <= i < len(base))
            else:
                self._use([base, *keys])
                found.append(_UNKNOWN)
        return found

    def _attributes(
        self, bases: Sequence[object], name: str, is_optional: bool = False
    ) -> list[object]:
        found = [x for base in bases for x in self._attribute(base, name, True)]
        if any(base is _UNKNOWN for base in bases):
            found += (x for base in [*self.loose] for x in self._attribute(base, name, is_optional))
        return found

    def _attribute(self, base: Any, name: str, may_appear: bool) -> list[object]:
        """With `may_appear`, its absence is watched too."""
        if _is_inert(base) or type(base) is _Method:
            return [_UNKNOWN]
        if _is_a(base, ModuleType):
            is_users = owner_of(own := vars(base)) is Owner.USER
            if is_users and (name in own or may_appear):
                return [self._watch(Kind.ITEM, own, name)]
            return [own.get(name, _UNKNOWN)]
        if _is_a(base, type):
            if _owner(base) is not Owner.USER or not (may_appear or hasattr(base, name)):
                return [_UNKNOWN]
            found = self._watch(Kind.ITEM, base, name)
            if isinstance(found, classmethod):
                return self._method(found.__func__, base)
            return [found.__func__ if isinstance(found, staticmethod) else found]
        if _is_a(base, (torch.Tensor, np.ndarray)):
            if name not in _LAYOUT:
                self._use([base])
            elif isinstance(base, torch.Tensor):
                self._watch(Kind.TENSOR_LAYOUT, base)
            else:
                self._watch(Kind.ATTRIBUTE, base, name)
            return [_UNKNOWN]
        return self._instance_attribute(base, name, may_appear)

    def _instance_attribute(self, base: object, name: str, may_appear: bool) -> list[object]:
        kind, own = type(base), _instance_dict(base)
        shared = _in_class(kind, name)
        is_computed = _in_class(type(shared), "__get__") is not _ABSENT
        is_own = own is not None and name in own and not inspect.isdatadescriptor(shared)
        if is_own or type(shared) is MemberDescriptorType or not (is_computed or shared is _ABSENT):
            if own is None or not isinstance(_in_class(kind, "__getattribute__"), FunctionType):
                return [self._watch(Kind.ATTRIBUTE, base, name)]
            return [self._watch(Kind.ITEM, own, name), self._watch(Kind.ITEM, kind, name)]
        if shared is _ABSENT:
            return self._missing_attribute(base, name, may_appear)
        if name == "__class__" or name == "__dict__":
            return [kind if name == "__class__" else own]
        if _owner(kind) is Owner.USER:
            self._watch(Kind.ITEM, kind, name)
            if own is not None and not inspect.isdatadescriptor(shared):
                self._watch(Kind.ITEM, own, name)
        if type(shared) is staticmethod:
            return [shared.__func__]
        if type(shared) is classmethod:
            return self._method(shared.__func__, kind)
        if isinstance(shared, property | functools.cached_property):
            self._method(shared.fget if isinstance(shared, property) else shared.func, base)
        elif isinstance(shared, FunctionType):
            # With `super()`, any of the classes' own may run.
            overridden = (vars(x)[name] for x in kind.__mro__ if name in vars(x))
            return [x for function in overridden for x in self._method(function, base)]
        elif _owner(type(shared)) is Owner.USER:
            self._use([shared, base])
            self._use_fields(base)
        elif hasattr(shared, "__wrapped__"):
            self._use([shared, base])
        elif name not in _ONLY_WRITE:
            self._use_members(base)
        return [_UNKNOWN]

    def _missing_attribute(self, base: object, name: str, may_appear: bool) -> list[object]:
        kind, own = type(base), _instance_dict(base)
        for table in _pytorch.module_tables() if _is_a(base, torch.nn.Module) and own else ():
            if name in vars(base)[table]:
                return [self._watch(Kind.ITEM, self._watch(Kind.ITEM, own, table), name)]
        fallback = _in_class(kind, "__getattr__")
        if fallback is not _ABSENT and fallback is not torch.nn.Module.__getattr__:
            if not (isinstance(fallback, FunctionType) and self._enter(fallback, [[base]])):
                self._use_fields(base)
            self._use_members(base)
        elif may_appear:
            return [self._watch(Kind.ATTRIBUTE, base, name)]
        return [_UNKNOWN]

    # Uses that are not followed

    def _use(self, values: Iterable[object]) -> None:
        for x in list(values):
            if not _is_inert(x) and self._is_new("use", x):
                self._loosen(x)

    def _loosen(self, x: Any) -> None:
        if _is_a(x, torch.Tensor):
            is_compared = x.is_cpu and x.numel() * x.element_size() <= _MOST_COMPARED_BYTES
            self._watch(Kind.TENSOR_VALUES if is_compared else Kind.TENSOR_LAYOUT, x)
            if not is_compared:
                self._watch(Kind.ATTRIBUTE, x, _pytorch.version_attribute())
        elif _is_a(x, (np.ndarray, bytearray, array.array)):
            self._watch(Kind.BUFFER, x)
        elif type(x) is MethodType:
            self._method(x.__func__, x.__self__)
        elif type(x) is functools.partial:
            self._use([x.func, x.args, x.keywords])
        elif type(x) is FunctionType:
            if self._enter(x) and vars(x):
                self.loose.append(x)
        elif type(x) is not _Method:
            self._use_members(x)
            self._follow_implicit_calls(x)
            if type(x) not in _COLLECTIONS:
                self.loose.append(x)

    def _follow_implicit_calls(self, x: Any) -> None:
        """Those of operators, and of a class that makes an object."""
        is_class = _is_a(x, type)
        for kind in (x if is_class else type(x)).__mro__:
            for name, function in list(vars(kind).items()) if _owner(kind) is Owner.USER else ():
                is_special = name.startswith("__") and (is_class or name not in _NEVER_IMPLICIT)
                if (is_special or name == "forward") and isinstance(function, FunctionType):
                    self._watch(Kind.ITEM, kind, name)
                    self._enter(function, [] if is_class else [[x]])
        self._use([(_instance_dict(x) or {}).get("__wrapped__")])
        if type(x) is BuiltinMethodType and not _is_a(x.__self__, ModuleType):
            self._use([x.__self__] * (x.__name__ not in _ONLY_WRITE))

    def _use_members(self, x: Any) -> None:
        """If it is a collection."""
        if not self._is_new("members", x):
            return
        getter = _in_class(type(x), "__getitem__")
        if _is_a(x, (tuple, frozenset)):
            self._use(x)
        elif _is_a(x, _COLLECTIONS):
            members = self._watch(Kind.MEMBERS, x)
            self._use(itertools.chain(*members) if _is_a(x, dict) else members)
        elif type(x) is MappingProxyType:
            self._use(gc.get_referents(x))
        elif _is_a(x, torch.nn.Module):
            self._use(
                vars(x).get(table) for table in _pytorch.module_tables() if getter is not _ABSENT
            )
        elif type(getter) is FunctionType and not self._is_followed(getter):
            self._use_fields(x)

    def _use_fields(self, x: Any) -> None:
        if _is_inert(x) or _is_a(x, torch.Tensor) or not self._is_new("fields", x):
            return
        if _is_a(x, ModuleType) and owner_of(vars(x)) is not Owner.USER:
            return
        if _is_a(x, ModuleType):
            self._watch(Kind.MEMBERS, vars(x))
            return
        kinds = (x if _is_a(x, type) else type(x)).__mro__
        names = [n for kind in kinds if _owner(kind) is Owner.USER for n in vars(kind)]
        found = [y for n in names if not n.startswith("__") for y in self._attribute(x, n, False)]
        if (own := _instance_dict(x)) is not None:
            found += self._watch(Kind.MEMBERS, own)[1]
        self._use(found)
        for field in filter(dataclasses.is_dataclass, found):
            self._use_fields(field)
