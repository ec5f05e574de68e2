"""The reading of a kernel's signature: what each parameter takes, and when it is known."""

from __future__ import annotations

import inspect
import numbers
import types
import typing
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypeVar

import numpy as np
import torch

from wave_lang._codegen.limits import PARAMETERS
from wave_lang._ir import dtypes
from wave_lang._ir.dtypes import DataType
from wave_lang._language.annotations import (
    Annotation,
    Index,
    Memory,
    MemoryType,
    SymbolBind,
    check_storable,
)
from wave_lang._location import Location
from wave_lang.errors import ArgumentError, KernelError, SignatureError

NO_DEFAULT = inspect.Parameter.empty
_NO_CONSTANTS = (torch.Tensor, Memory, SymbolBind)
_FLOATS = (float, np.floating)
_PLAIN: dict[type, type] = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}


class constexpr:
    """Annotates a parameter that takes any hashable value, and compiles once for each."""


def key_of(value: object) -> object:
    """Tells apart values that are equal but trace differently, as 1 and True, or 0.0 and -0.0."""
    kind = type(value)
    if kind is float and value and value == value:
        return kind, value  # the usual float, which is neither a zero nor NaN, is spared the rest
    if isinstance(value, _FLOATS):
        return kind, float(value).hex()
    if isinstance(value, tuple):
        return kind, *map(key_of, value)
    return kind, value


def concrete(value: Any) -> object:
    """In place of a symbolic number. The graph being captured then holds for this value only."""
    if type(value) in (tuple, torch.Size):
        return type(value)(map(concrete, value))
    return _PLAIN[type(value)](value) if type(value) in _PLAIN else value


@dataclass(frozen=True)
class Constant:
    """A parameter whose value is a Python object that the trace sees."""

    kinds: tuple[type, ...] = (object,)
    literals: tuple[object, ...] = ()
    """The values that it takes besides those of `kinds`."""

    def __str__(self) -> str:
        names = ("None" if kind is types.NoneType else kind.__name__ for kind in self.kinds)
        return " or ".join([*map(repr, self.literals), *names])

    def checked(self, what: str, value: object) -> object:
        """The value as the kernel's function gets it."""
        if isinstance(value, torch.Tensor):
            raise ArgumentError(
                f"{what} is a tensor, but is declared as a constant",
                "pass a Python value, or annotate the parameter with tkl.Memory[...]",
            )
        value = concrete(value)
        try:
            hash(value)
        except TypeError:
            raise ArgumentError(
                f"{what} is a constant, and its value of type {type(value).__name__} has no hash",
                "pass a tuple in place of a list, and a frozen dataclass in place of a dict",
            ) from None
        if key_of(value) in map(key_of, self.literals):
            return value
        for kind in sorted(self.kinds, key=lambda kind: kind is float):
            converted = _converted(value, kind)
            if isinstance(converted, kind) and (kind, type(converted)) != (int, bool):
                return converted
        raise ArgumentError(f"{what} is {value!r}", f"pass {self}, as it is declared")


def _converted(value: Any, kind: type) -> object:
    if isinstance(value, bool | np.bool_):
        return bool(value)
    if kind is int and isinstance(value, numbers.Integral):
        return int(value)
    if kind is float and isinstance(value, numbers.Real):
        return float(value)
    return dtypes.FROM_TORCH.get(value, value) if kind is DataType else value


@dataclass(frozen=True)
class Declaration:
    """A `TypeVar` as the annotation is a number of that dtype."""

    name: str
    annotation: Annotation | Constant | TypeVar
    is_optional: bool = False
    """Whether None leaves this tensor or number out."""
    default: object = NO_DEFAULT
    is_keyword_only: bool = False

    @property
    def is_constant(self) -> bool:
        return isinstance(self.annotation, Constant)

    @property
    def is_memory(self) -> bool:
        return isinstance(self.annotation, MemoryType)

    @property
    def dtype(self) -> object:
        return getattr(self.annotation, "dtype", self.annotation)

    @property
    def variable(self) -> str | None:
        """The name of its dtype variable. A memory that states no dtype has one of its own."""
        if isinstance(self.dtype, TypeVar):
            return self.dtype.__name__
        return self.name if self.dtype is None else None

    @property
    def allowed_dtypes(self) -> tuple[DataType, ...]:
        """Empty if its variable may be any."""
        return self.dtype.__constraints__ if isinstance(self.dtype, TypeVar) else ()

    @property
    def is_plain(self) -> bool:
        """Whether the native launcher can take it as it is."""
        is_generic = self.is_constant or self.is_optional or self.variable is not None
        return not is_generic and self.default is NO_DEFAULT and not self.is_keyword_only

    def with_dtype(self, dtype: DataType) -> Declaration:
        if isinstance(self.annotation, MemoryType):
            return replace(self, annotation=replace(self.annotation, dtype=dtype))
        return replace(self, annotation=dtype)


Declarations = Mapping[str, Declaration]


@dataclass(frozen=True)
class Binding:
    """A signature, with the values that it is specialised to."""

    declared: Declarations
    """As written."""
    parameters: Declarations
    """Those that a call still gives."""
    constants: Mapping[str, object] = field(default_factory=dict)
    """The values of the others. A tensor that is left out is None."""
    dtypes: Mapping[str, DataType] = field(default_factory=dict)
    """By variable."""


def definition_site(function: Callable[..., object]) -> Location:
    return Location(function.__code__.co_filename, function.__code__.co_firstlineno)


def read_signature(function: Callable[..., object], scope: Mapping[str, object]) -> Binding:
    """Annotations that are given as text are evaluated with `scope` in view."""
    if not inspect.isfunction(function):
        raise SignatureError(
            f"@wave cannot make a kernel of {function!r}", "apply it to a plain function"
        )
    at = definition_site(function)
    scope = {**scope, **{x.__name__: x for x in getattr(function, "__type_params__", ())}}
    declared = {}
    for name, parameter in inspect.signature(function).parameters.items():
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            raise SignatureError(
                f"parameter {name} takes any number of arguments", "name each parameter", at
            )
        if isinstance(parameter.annotation, str):
            parameter = parameter.replace(annotation=_evaluated(parameter, function, scope))
        declared[name] = _declaration(parameter, at)
    if (count := sum(not x.is_constant for x in declared.values())) > PARAMETERS:
        raise SignatureError(
            f"the kernel has {count} parameters, and the limit is {PARAMETERS}",
            "stack some of the tensors, or split the kernel",
            at,
        )
    return Binding(declared, declared)


def _evaluated(
    parameter: inspect.Parameter, function: Callable[..., object], scope: Mapping[str, object]
) -> object:
    at = definition_site(function)
    code = compile("\n" * (at.line - 1) + parameter.annotation, at.file, "eval")
    try:
        return eval(code, function.__globals__, scope)
    except KernelError:
        raise
    except Exception as error:
        raise SignatureError(
            f"the annotation of {parameter.name} cannot be evaluated: {error}",
            "define its names before the kernel",
            at,
        ) from error


def _declaration(parameter: inspect.Parameter, at: Location) -> Declaration:
    name, written, default = parameter.name, parameter.annotation, parameter.default
    if written is parameter.empty and default is not NO_DEFAULT:
        written = constexpr
    is_union = typing.get_origin(written) in (typing.Union, types.UnionType)
    members = [
        dtypes.index if x is Index else x for x in (written.__args__ if is_union else [written])
    ]
    takes_none = default is None or any(x is types.NoneType for x in members)
    members = [x for x in members if x is not types.NoneType]
    is_keyword_only = parameter.kind is parameter.KEYWORD_ONLY
    if len(members) == 1 and isinstance(members[0], Annotation | TypeVar):
        found = Declaration(name, members[0], takes_none, default, is_keyword_only)
        _check_declaration(found, at)
        return found
    if constant := _constant(members, takes_none):
        return Declaration(name, constant, False, default, is_keyword_only)
    raise SignatureError(
        f"parameter {name} is not annotated as a tensor, a scalar or a constant",
        f"write {name}: tkl.Memory[M, N, tkl.f32], or {name}: tkl.f32; for a constant, "
        "bool, int, float, str or tkl.constexpr",
        at,
    )


def _check_declaration(declared: Declaration, at: Location) -> None:
    name, allowed = declared.name, declared.allowed_dtypes
    has_bound = getattr(declared.dtype, "__bound__", None) is not None
    if has_bound or not all(isinstance(x, DataType) for x in allowed):
        raise SignatureError(
            f"the dtype variable of {name} is limited to something other than dtypes",
            'list those that it may be, as in TypeVar("T", tkl.f16, tkl.f32), or list none',
            at,
        )
    for dtype in (declared.dtype, *allowed):
        check_storable(dtype, f"parameter {name}", at)
    if declared.is_memory and not (declared.default is None or declared.default is NO_DEFAULT):
        raise SignatureError(
            f"the tensor {name} has a default other than None", "pass it in each call", at
        )


def _constant(members: list[Any], takes_none: bool) -> Constant | None:
    """None, unless each member of the union is a type of hashable values."""
    kinds: list[type] = [types.NoneType] * takes_none
    literals: list[object] = []
    for member in members:
        kind = object if member is constexpr else typing.get_origin(member) or member
        if kind is Literal:
            literals += typing.get_args(member)
            continue
        is_type = isinstance(kind, type) and kind not in (Any, NO_DEFAULT, typing.Annotated)
        if not is_type or issubclass(kind, _NO_CONSTANTS) or vars(kind).get("__hash__", 1) is None:
            return None
        kinds.insert(len(kinds) - takes_none, kind)
    return Constant(tuple(kinds), tuple(literals))
