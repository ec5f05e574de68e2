"""Recovers from Python's bytecode the expressions by which a function reaches its data.

Only names, attributes, items and calls are followed. Any other instruction uses all that is on the
stack in some unknown way, and leaves unknown values.
"""

from __future__ import annotations

import dis
import functools
import os
import site
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum
from types import CodeType
from typing import Any


@dataclass(frozen=True, eq=False)
class Constant:
    value: object


@dataclass(frozen=True)
class Name:
    name: str
    is_global: bool = False


@dataclass(frozen=True)
class Import:
    module: str
    """With a leading dot for each level, if it is relative."""


@dataclass(frozen=True)
class Attribute:
    base: Term
    name: str


@dataclass(frozen=True)
class Item:
    base: Term
    key: Term


@dataclass(frozen=True)
class Call:
    function: Term
    arguments: tuple[Term, ...]
    keywords: tuple[str, ...]
    """The names of the last arguments."""


@dataclass(frozen=True)
class Keys:
    """A set or a dict that is written out."""

    keys: tuple[Term, ...]


Term = Constant | Name | Import | Attribute | Item | Call | Keys | None
"""None is an unknown value."""


@dataclass
class Uses:
    used: list[Term] = field(default_factory=list)
    """What is used in an unknown way."""
    stored: list[tuple[str, Term]] = field(default_factory=list)
    """What is assigned to a variable. The name is empty for what is evaluated but not read."""
    lookups: dict[int, Term] = field(default_factory=dict)
    """By an instruction's offset, the collection in which it looks for a key."""


_NO_EFFECT = {"NOP", "RESUME", "EXTENDED_ARG", "PUSH_NULL", "PRECALL", "NOT_TAKEN"}


@functools.lru_cache(maxsize=1024)
def uses_of(code: CodeType) -> Uses:
    return _Reader(code).read()


class _Reader:
    def __init__(self, code: CodeType) -> None:
        self.code, self.uses = code, Uses()
        self.stack: list[Term] = []
        self.keywords: tuple[str, ...] = ()
        self.offsets: list[int] = []
        """Of this instruction, and of the PRECALL before it, which may do its work."""

    def read(self) -> Uses:
        for instruction in dis.get_instructions(self.code):
            if instruction.is_jump_target:
                self._use_all()
            self.offsets.append(instruction.offset)
            if instruction.opname not in _NO_EFFECT:
                self._step(instruction)
            if instruction.opname != "PRECALL":
                self.offsets.clear()
        return self.uses

    def _pop(self, count: int) -> list[Term]:
        return [self.stack.pop() if self.stack else None for _ in range(count)][::-1]

    def _use_all(self) -> None:
        self.uses.used += self._pop(len(self.stack))

    def _looks_in(self, collection: Term) -> None:
        self.uses.lookups.update(dict.fromkeys(self.offsets, collection))

    def _step(self, instruction: dis.Instruction) -> None:
        name, value, count = instruction.opname, instruction.argval, instruction.arg or 0
        push, used = self.stack.append, self.uses.used
        if "_FAST" in name or name in ("LOAD_DEREF", "STORE_DEREF"):
            self._variables(name, value if isinstance(value, tuple) else (value,))
        elif name in ("LOAD_GLOBAL", "LOAD_NAME"):
            push(Name(value, is_global=True))
        elif name in ("LOAD_CONST", "LOAD_SMALL_INT"):
            push(Constant(value))
        elif name in ("LOAD_ATTR", "LOAD_METHOD"):
            push(Attribute(self._pop(1)[0], value))
        elif name == "LOAD_SUPER_ATTR":
            push(Attribute(self._pop(3)[-1], value))
        elif name == "IMPORT_NAME":
            level, names = (getattr(x, "value", None) for x in self._pop(2))
            push(Import("." * (level or 0) + (value if names else value.partition(".")[0])))
        elif name == "IMPORT_FROM":
            push(Attribute(self.stack[-1] if self.stack else None, value))
        elif name == "BINARY_SUBSCR" or (name == "BINARY_OP" and instruction.argrepr == "[]"):
            base, key = self._pop(2)
            self._looks_in(base)
            push(Item(base, key))
        elif name in ("STORE_ATTR", "STORE_SUBSCR"):
            stored, base, *keys = self._pop(2 + (name == "STORE_SUBSCR"))
            self.uses.stored.append(("", base))
            used += (stored, *keys)
        elif name == "KW_NAMES":
            self.keywords = self.code.co_consts[count]
        elif name in ("CALL", "CALL_KW"):
            self._call(count, has_names=name == "CALL_KW")
        elif name in ("BUILD_SET", "BUILD_MAP", "BUILD_CONST_KEY_MAP"):
            push(self._display(name, count))
        elif name in ("BINARY_OP", "COMPARE_OP", "CONTAINS_OP"):
            used += (operands := self._pop(2))
            if name == "CONTAINS_OP":
                self._looks_in(operands[1])
            elif name == "COMPARE_OP":
                used += (Attribute(x, "__eq__") for x in operands)
            push(None)
        elif name in ("BUILD_LIST", "BUILD_TUPLE", "UNARY_NEGATIVE"):
            used += self._pop(1 if instruction.arg is None else count)
            push(None)
        elif name == "IS_OP" or name.endswith("_NONE"):
            self.uses.stored += (("", x) for x in self._pop(1 + (name == "IS_OP")))
            self._use_all()
        else:
            self._use_all()

    def _variables(self, instruction: str, names: tuple[str, ...]) -> None:
        """One instruction may load or store two."""
        verbs = [word for word in instruction.split("_") if word in ("LOAD", "STORE")]
        for verb, name in zip(verbs, names, strict=False):
            if verb == "LOAD":
                self.stack.append(Name(name))
            else:
                self.uses.stored.append((name, self._pop(1)[0]))

    def _call(self, count: int, has_names: bool) -> None:
        keywords = getattr(self._pop(1)[0], "value", ()) if has_names else self.keywords
        function, *arguments = self._pop(1 + count)
        if isinstance(function, Attribute) and function.name == "get":
            self._looks_in(function.base)
        self.stack.append(Call(function, tuple(arguments), keywords))
        self.keywords = ()

    def _display(self, instruction: str, count: int) -> Keys:
        if instruction == "BUILD_CONST_KEY_MAP":
            *parts, names = self._pop(count + 1)
            keys: list[Term] = list(map(Constant, getattr(names, "value", ())))
        else:
            width = 1 + (instruction == "BUILD_MAP")
            keys = (parts := self._pop(count * width))[::width]
        self.uses.used += parts
        return Keys(tuple(keys))


class Owner(Enum):
    COMPILER = "this package, or sympy"
    LIBRARY = "Python's own modules, PyTorch or NumPy"
    USER = "any other code"


def owner_of(scope: Mapping[str, Any]) -> Owner:
    """Whose code has these globals."""
    return _owner(scope.get("__name__") or "", scope.get("__file__") or "")


@functools.cache
def _owner(module: str, file: str) -> Owner:
    package = module.partition(".")[0]
    ours = os.path.dirname(os.path.dirname(__file__)) + os.sep
    if file.startswith(ours) or package in ("sympy", "mpmath"):
        return Owner.COMPILER
    is_standard = file.startswith(os.path.dirname(os.__file__) + os.sep) and not is_installed(file)
    is_built_in = not file and package in sys.stdlib_module_names
    is_library = is_standard or is_built_in or package in ("torch", "numpy")
    return Owner.LIBRARY if is_library else Owner.USER


def is_installed(file: str) -> bool:
    return file.startswith(tuple(site.getsitepackages()))
