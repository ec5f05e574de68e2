"""Reads an entry from the text of a module."""

from __future__ import annotations

import math
import re
from collections import ChainMap
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

from wave_lang._codegen.gpu.simulator.program import Operation
from wave_lang.errors import CompileError

_TYPE = re.compile(r"pred|[busf](8|16|32|64)(x2)?|bf16(x2)?|tf32|e[45]m[23](x2)?")
_SPACES = ("param", "shared", "local", "global", "const")
_HOPPER = re.compile(r"wgmma\.|mbarrier\.|cp\.async\.bulk|fence\.proxy|setmaxnreg")
_NAME = re.compile(r"(?<![\w.])[%$A-Za-z_][\w$]*")
_OPERAND = re.compile(r"\{[^}]*\}|\[[^\]]*\]|[^,\s][^,]*")
_DECLARATION = re.compile(
    r"(?P<words>(?:\.\w+(?:\s+\d+)?\s*)+)(?P<names>[^=]+)(?:=\s*(?P<values>.*))?", re.DOTALL
)


def unknown(what: str) -> CompileError:
    return CompileError(f"the simulator has no rule for {what[:100]}")


def bytes_of(kind: str) -> int:
    if kind.startswith(("e4", "e5")):
        return 1 + kind.endswith("x2")
    found = re.search(r"\d+", kind)
    return int(found[0]) // 8 * (1 + kind.endswith("x2")) if found else 1


@dataclass(frozen=True, eq=False)
class Instruction:
    text: str
    guard: str
    """A predicate, perhaps after a `!`, or nothing."""
    words: tuple[str, ...]
    """The opcode and its modifiers."""
    operands: tuple[str, ...]

    @cached_property
    def types(self) -> list[str]:
        return list(filter(_TYPE.fullmatch, self.words))

    @cached_property
    def space(self) -> str | None:
        return next((x for word in self.words if (x := word.split("::")[0]) in _SPACES), None)

    @cached_property
    def op(self) -> Operation:
        """As the memory model names it."""
        name = f"{'an atomic ' * (self.words[0] in ('atom', 'red'))}`{self.text[:80]}`"
        return Operation(name, (), (), (), (), {}, (), None)


@dataclass(frozen=True)
class Variable:
    space: str
    kind: str
    count: int | None
    """None for shared memory whose size the launch gives."""
    alignment: int
    values: tuple[str, ...] = ()


@dataclass
class Entry:
    instructions: list[Instruction] = field(default_factory=list)
    labels: dict[str, int] = field(default_factory=dict)
    registers: dict[str, str] = field(default_factory=dict)
    """Their types. A numbered family is under its stem and `<>`."""
    variables: dict[str, Variable] = field(default_factory=dict)
    most_threads: int = 1024

    def type_of(self, register: str) -> str | None:
        return self.registers.get(register) or self.registers.get(
            f"{register.rstrip('0123456789')}<>"
        )

    def declare(self, text: str) -> None:
        if (found := _DECLARATION.fullmatch(text.strip())) is None:
            raise unknown(text)
        words = re.findall(r"\.(\w+)", found["words"])
        if (kind := next(filter(_TYPE.fullmatch, words), None)) is None or {"v2", "v4"} & {*words}:
            raise unknown(text)
        for name in re.sub(r"\s", "", found["names"]).split(","):
            if "reg" in words:
                self.registers[re.sub(r"<\d+>", "<>", name)] = kind
                continue
            name, *sizes = re.split(r"\[|\]", name)
            values = tuple(re.findall(r"[^\s,{}]+", found["values"] or ""))
            count = (int(sizes[0]) if sizes[0] else len(values) or None) if sizes else 1
            aligned = None if "ptr" in words else re.search(r"\.align\s+(\d+)", found["words"])
            alignment = int(aligned[1]) if aligned else bytes_of(kind)
            space = next(x for x in words if x in _SPACES)
            self.variables[name] = Variable(space, kind, count, alignment, values)


def parse(text: str, symbol: str = "") -> Entry:
    """The entry of that name, or the first."""
    text = re.sub(r"//.*|/\*(?! %)(?s:.*?)\*/", "", text)  # a wait's names its registers
    text = re.sub(r"(?m)^\s*\.(version|target|address_size|loc|file)\b.*", "", text)
    heads = list(re.finditer(r"(?s)(?:\.visible\s+)?\.entry\s+([\w$]+)\s*\((.*?)\)(.*?)\{", text))
    found = next((x for x in heads if symbol in ("", x[1])), None)
    if found is None or re.search(r"\.func\b", text):
        raise unknown(f"a module without the entry {symbol}, or with functions")
    entry = Entry()
    for declaration in (*text[: heads[0].start()].split(";"), *found[2].split(",")):
        if declaration.strip():
            entry.declare(declaration)
    if most := re.search(r"\.(?:max|req)ntid\s+([\d, ]+)", found[3]):
        entry.most_threads = math.prod(map(int, most[1].split(",")))
    end = next((x.start() for x in heads if x.start() > found.start()), len(text))
    _Body(entry).read(_scope(iter(_statements(text[found.end() : end]))), ChainMap())
    return entry


def _statements(text: str) -> list[str]:
    """Braces that open or close a scope, labels with their colons, and the rest without `;`."""
    return re.findall(r"[{}]|[\w$]+:(?!:)|[^\s;][^;]*", text)


Scope = list["str | Scope"]


def _scope(statements: Iterator[str]) -> Scope:
    found: Scope = []
    while (statement := next(statements, "}")) != "}":
        found.append(_scope(statements) if statement == "{" else statement)
    return found


class _Body:
    """The registers and labels of an inner scope get names of their own."""

    def __init__(self, entry: Entry) -> None:
        self.entry, self.scopes = entry, 0

    def read(self, scope: Scope, outer: ChainMap[str, str]) -> None:
        own = [x for x in scope if isinstance(x, str)]
        suffix, names = f"${self.scopes}_", outer.new_child()
        for line in own if self.scopes else ():
            if line.endswith(":") or line.startswith(".reg"):
                names |= {name: name + suffix for name in _NAME.findall(line)}
        self.scopes += 1
        for statement in scope:
            if not isinstance(statement, str):
                self._inner(statement, names)
            elif names:
                self._add(_NAME.sub(lambda x: names.get(x[0], x[0]), statement))
            else:
                self._add(statement)

    def _inner(self, scope: Scope, names: ChainMap[str, str]) -> None:
        """A block of Hopper's instructions stays whole."""
        text = "".join(f"{x} " if str(x).endswith(":") else f"{x};" for x in scope)
        if _HOPPER.search(text):
            self.entry.instructions.append(Instruction(text, "", ("hopper",), ()))
        else:
            self.read(scope, names)

    def _add(self, statement: str) -> None:
        if statement.endswith(":"):
            self.entry.labels[statement[:-1]] = len(self.entry.instructions)
        elif statement.startswith(".") and not statement.startswith(".pragma"):
            self.entry.declare(statement)
        elif not statement.startswith("."):
            parts = statement.split()
            guard = parts.pop(0)[1:] if parts[0].startswith("@") else ""
            operands = tuple(x.replace(" ", "") for x in _OPERAND.findall(" ".join(parts[1:])))
            words = tuple(parts[0].split("."))
            self.entry.instructions.append(Instruction(" ".join(parts), guard, words, operands))
