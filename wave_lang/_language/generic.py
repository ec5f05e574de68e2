"""A kernel with constants, optional parameters or dtype variables, and its specialisations."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import sympy
import torch
from torch import Tensor

from wave_lang._ir import dtypes
from wave_lang._ir.dtypes import DataType
from wave_lang._language.constraints import Constraint
from wave_lang._language.definition import Definition
from wave_lang._language.signature import (
    NO_DEFAULT,
    Binding,
    Constant,
    Declaration,
    Declarations,
    key_of,
)
from wave_lang.errors import ArgumentError, OptionError


@dataclass(frozen=True, eq=False)
class Generic:
    """Each `with_` gives one that leaves less open. When nothing is, it has a `definition`."""

    function: Callable[..., object]
    constraints: Sequence[Constraint]
    binding: Binding
    hints: bool = True
    _definitions: weakref.WeakValueDictionary[object, Definition] = field(
        default_factory=weakref.WeakValueDictionary
    )
    """Shared by all that come from one kernel, so that equal values give the same object."""

    @staticmethod
    def of(plain: Definition) -> Generic:
        """One that has nothing to specialise, and whose `definition` is this."""
        generic = Generic(plain.function, plain.constraints, plain.binding, plain.hints)
        generic._definitions[generic._key] = plain
        return generic

    @property
    def _key(self) -> object:
        constants = frozenset((name, key_of(x)) for name, x in self.binding.constants.items())
        return constants, frozenset(self.binding.dtypes.items())

    @property
    def name(self) -> str:
        return self.function.__name__

    @property
    def parameters(self) -> Declarations:
        return self.binding.parameters

    @property
    def is_plain(self) -> bool:
        return all(p.is_plain for p in self.parameters.values())

    def _what(self, name: str) -> str:
        return f"argument '{name}' of {self.name}"

    def with_constants(self, values: Mapping[str, object]) -> Generic:
        """Fixes the constants among `values`, and which of the optional parameters are there."""
        parameters, constants = dict(self.parameters), {}
        for name, p in self.parameters.items():
            if name not in values:
                continue
            if isinstance(p.annotation, Constant):
                constants[name] = p.annotation.checked(self._what(name), values[name])
                del parameters[name]
            elif values[name] is None:
                constants[name] = None
                del parameters[name]
            else:
                parameters[name] = replace(p, is_optional=False)
        binding = replace(
            self.binding, parameters=parameters, constants={**self.binding.constants, **constants}
        )
        named = {name: dtype for name, x in constants.items() if (dtype := _as_dtype(x))}
        return replace(self, binding=binding).with_dtypes(named)

    def with_dtypes(self, values: Mapping[str, DataType]) -> Generic:
        """Gives values to dtype variables. One that has a value keeps it."""
        values = {**values, **self.binding.dtypes}
        parameters = dict(self.parameters)
        for name, p in self.parameters.items():
            if p.variable not in values:
                continue
            dtype = values[p.variable]
            allowed = p.allowed_dtypes or (*dtypes.FROM_TORCH.values(), dtypes.index)
            if dtype not in allowed:
                raise ArgumentError(
                    f"{self._what(name)} cannot be of {dtype}",
                    f"use one of {', '.join(map(str, allowed))}",
                )
            parameters[name] = p.with_dtype(dtype)
        return replace(self, binding=replace(self.binding, parameters=parameters, dtypes=values))

    def with_arguments(self, arguments: Mapping[str, object], promotes: bool = False) -> Generic:
        """For what `bind` gave. With `promotes`, floats that share a variable need not agree."""
        generic = self.with_constants(arguments)
        sharing: dict[str, dict[str, Tensor]] = {}
        for name, p in generic.parameters.items():
            if p.variable and isinstance(x := arguments.get(name), Tensor):
                sharing.setdefault(p.variable, {})[name] = x
        return generic.with_dtypes({v: self._shared(v, xs, promotes) for v, xs in sharing.items()})

    def _shared(self, variable: str, tensors: Mapping[str, Tensor], promotes: bool) -> DataType:
        for name, x in tensors.items():
            if x.dtype not in dtypes.FROM_TORCH:
                raise ArgumentError(
                    f"{self._what(name)} has dtype {x.dtype}, which no kernel takes",
                    f"convert it to one of {', '.join(map(str, dtypes.FROM_TORCH))}",
                )
        first, tensor = next(iter(tensors.items()))
        if promotes and all(x.is_floating_point() for x in tensors.values()):
            return _promoted(list(tensors.values()), self.parameters[first].allowed_dtypes)
        for name, x in tensors.items():
            if x.dtype != tensor.dtype:
                raise ArgumentError(
                    f"{self._what(name)} has dtype {x.dtype}, but shares {variable} with "
                    f"argument '{first}', which has {tensor.dtype}",
                    f"convert it with .to({tensor.dtype}), or give it a dtype variable of its own",
                )
        return dtypes.FROM_TORCH[tensor.dtype]

    def with_subs(self, subs: Mapping[Any, object]) -> tuple[Generic, dict[Any, object]]:
        """Fixes what `subs` says of parameters and dtype variables, and returns the rest of it."""
        variables = {p.variable for p in self.binding.declared.values()} - {None}
        given_dtypes: dict[str, DataType] = {}
        values, rest = {}, {}
        for key, value in subs.items():
            name, dtype = _name_of(key), _as_dtype(value)
            p = self.parameters.get(name)
            if p and p.is_constant:
                values[name] = value
            elif p and p.is_optional and (value is None or isinstance(value, bool)):
                values[name] = value or None
            elif dtype and (name in variables or isinstance(key, TypeVar)):
                given_dtypes |= {name: dtype} if name in variables else {}
                values |= {name: True} if p else {}
            elif isinstance(key, TypeVar):
                raise OptionError(
                    f"subs gives the dtype variable {name} the value {value!r}",
                    "give a dtype, such as tkl.f32",
                )
            else:
                rest[key] = value
        return self.with_dtypes(given_dtypes).with_constants(values), rest

    def with_defaults(self) -> Generic:
        """An optional parameter that has no default is there."""
        values = {}
        for name, p in self.parameters.items():
            if p.is_constant and p.default is NO_DEFAULT:
                raise OptionError(
                    f"the constant '{name}' of {self.name} has no value",
                    f'give it one, as in subs={{"{name}": ...}}',
                )
            if p.is_constant or p.is_optional:
                values[name] = p.default
        return self.with_constants(values)

    def definition(self) -> Definition:
        for name, p in self.parameters.items():
            if p.variable:
                raise OptionError(
                    f"nothing gives the dtype of '{name}' of {self.name}",
                    f'give it one, as in subs={{"{p.variable}": tkl.f32}}',
                )
        new = Definition(self.function, self.constraints, {}, self.hints, self.binding)
        return self._definitions.setdefault(self._key, new)

    def bind(
        self, args: Sequence[object], kwargs: Mapping[str, object], without: Collection[str] = ()
    ) -> dict[str, object]:
        """A call's arguments by name, in order and with defaults, but for those `without`."""
        own = {name: p for name, p in self.parameters.items() if name not in without}
        positional = [name for name, p in own.items() if not p.is_keyword_only]
        usage = f"call {self.name}({listed(own)})"
        if fixed := self.binding.constants:
            usage += f"; it is specialised to {', '.join(f'{k}={x!r}' for k, x in fixed.items())}"
        if len(args) > len(positional):
            raise ArgumentError(
                f"{self.name} takes at most {len(positional)} arguments by position, "
                f"but got {len(args)}",
                usage,
            )
        given = dict(zip(positional, args, strict=False))
        for name, value in kwargs.items():
            if name in fixed:
                self._require_as_fixed(name, value)
            elif name in given or name not in own:
                problem = "got two values for" if name in given else "has no parameter"
                raise ArgumentError(f"{self.name} {problem} '{name}'", usage)
        given.update(kwargs)
        arguments = {name: given.get(name, p.default) for name, p in own.items()}
        for name, value in arguments.items():
            if value is NO_DEFAULT:
                raise ArgumentError(f"{self._what(name)} is missing", usage)
            self._check_kind(own[name], value, usage)
        return arguments

    def _require_as_fixed(self, name: str, value: object) -> None:
        annotation, fixed = self.binding.declared[name].annotation, self.binding.constants[name]
        if isinstance(annotation, Constant):
            value = annotation.checked(self._what(name), value)
        if key_of(value) != key_of(fixed):
            wanted = repr(value) if isinstance(annotation, Constant) else value is not None
            raise ArgumentError(
                f"{self.name} is specialised to {name}={fixed!r}, and this call gives another",
                f'make another with subs={{"{name}": {wanted}}}',
            )

    def _check_kind(self, p: Declaration, value: object, usage: str) -> None:
        if p.is_constant or (value is None and p.is_optional):
            return
        if value is None or isinstance(value, Tensor) != p.is_memory:
            found = "None" if value is None else f"of type {type(value).__name__}"
            wanted = "a torch.Tensor" if p.is_memory else "a number"
            raise ArgumentError(f"{self._what(p.name)} is {found}", f"pass {wanted}: {usage}")


def listed(parameters: Declarations) -> str:
    """Their names, as between the parentheses of a `def`."""
    names = list(parameters)
    keywords = [name for name, p in parameters.items() if p.is_keyword_only]
    if keywords:
        names.insert(names.index(keywords[0]), "*")
    return ", ".join(names)


def _name_of(key: object) -> str:
    if isinstance(key, TypeVar):
        return key.__name__
    return str(key) if isinstance(key, str | sympy.Symbol) else ""


def _as_dtype(value: object) -> DataType | None:
    if isinstance(value, torch.dtype):
        return dtypes.FROM_TORCH.get(value)
    return value if isinstance(value, DataType) else None


def _promoted(tensors: Sequence[Tensor], allowed: Collection[DataType]) -> DataType:
    """Under autocast: the widest of the floats or, where that is not allowed, autocast's own."""
    widest = functools.reduce(torch.promote_types, {x.dtype for x in tensors})
    found = dtypes.FROM_TORCH[widest]
    if allowed and found not in allowed:
        return dtypes.FROM_TORCH[torch.get_autocast_dtype("cpu" if tensors[0].is_cpu else "cuda")]
    return found
