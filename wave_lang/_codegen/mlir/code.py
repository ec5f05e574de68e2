"""Writes MLIR functions as text. The syntax of `arith`, `scf`, `memref` and `vector` is here.

A pure operation is written once, in the outermost scope that has its operands. Scalars become
vectors by themselves where the two meet.
"""

from __future__ import annotations

import itertools
import math
import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import reduce

from wave_lang._codegen.mlir.requirements import ALIGNMENT, Requirements
from wave_lang._ir import index
from wave_lang._ir.index import Atom, Expr, Var
from wave_lang._location import Location


@dataclass(frozen=True)
class Value:
    name: str
    element: str
    lanes: int = 0
    """0 for a scalar."""
    depth: int = 0
    """The scope that defines it."""

    @property
    def type(self) -> str:
        return vector_type(self.element, self.lanes)

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True)
class MemRef:
    name: str
    element: str
    type: str


Operand = Value | int | float
Body = Callable[[Expr, Sequence[Value]], Sequence[Value] | None]


def vector_type(element: str, lanes: int) -> str:
    return f"vector<{lanes}x{element}>" if lanes else element


def _literal(number: float, element: str) -> str:
    if element == "i1":
        return "true" if number else "false"
    if "f" not in element:
        return str(int(number))
    if math.isfinite(number):
        return f"{number:.17e}"
    return "0x" + struct.pack({"f16": ">e", "f32": ">f", "f64": ">d"}[element], number).hex()


def string_literal(text: str) -> str:
    escaped = (
        chr(byte) if 32 <= byte < 127 and byte not in b'"\\' else f"\\{byte:02X}"
        for byte in text.encode(errors="backslashreplace")
    )
    return f'"{"".join(escaped)}"'


def _location_text(stack: Sequence[Location]) -> str:
    """The innermost frame is first."""
    frames = [f"{string_literal(frame.file)}:{frame.line}:{frame.column}" for frame in stack]
    return reduce(lambda outer, inner: f"callsite({inner} at {outer})", reversed(frames))


def listed(values: Sequence[Value]) -> str:
    return ", ".join(value.name for value in values)


def _types(values: Sequence[Value]) -> str:
    return ", ".join(value.type for value in values)


@dataclass
class _Scope:
    lines: list[str] = field(default_factory=list)
    known: dict[str, Value] = field(default_factory=dict)


class Code:
    def __init__(self, with_locations: bool = False) -> None:
        self._scopes = [_Scope()]
        self._with_locations, self._location = with_locations, ""
        self._numbers = itertools.count()
        self.variables: dict[str, Value] = {}
        """The values of the variables in index expressions."""
        self.requirements = Requirements()

    @property
    def depth(self) -> int:
        return len(self._scopes) - 1

    @property
    def lines(self) -> list[str]:
        return self._scopes[0].lines

    def statement(self, text: str) -> None:
        self._scopes[-1].lines.append(text + self._location)

    @contextmanager
    def at(self, location: Location | None) -> Iterator[None]:
        """Marks the operations that are written meanwhile."""
        before = self._location
        if self._with_locations and location:
            self._location = f" loc({_location_text(location.stack or (location,))})"
        yield
        self._location = before

    def pure(self, text: str, element: str, lanes: int, *operands: Value, floor: int = 0) -> Value:
        """An operation that can move outwards, though not past the scope `floor`."""
        depth = max([floor, *(operand.depth for operand in operands)])
        scope = self._scopes[depth]
        if text not in scope.known:
            scope.known[text] = Value(self._fresh(), element, lanes, depth)
            scope.lines.append(f"{scope.known[text]} = {text}{self._location}")
        return scope.known[text]

    def _fresh(self) -> str:
        return f"%v{next(self._numbers)}"

    # Arithmetic

    def constant(self, number: float, element: str, lanes: int = 0) -> Value:
        text = _literal(number, element)
        if lanes or element != "i1":
            text = f"{f'dense<{text}>' if lanes else text} : {vector_type(element, lanes)}"
        return self.pure(f"arith.constant {text}", element, lanes)

    def lane_numbers(self, element: str, lanes: int) -> Value:
        text = f"arith.constant dense<{list(range(lanes))}> : {vector_type(element, lanes)}"
        return self.pure(text, element, lanes)

    def splat(self, x: Value, lanes: int) -> Value:
        if x.lanes == lanes:
            return x
        text = f"vector.broadcast {x} : {x.type} to {vector_type(x.element, lanes)}"
        return self.pure(text, x.element, lanes, x)

    def _alike(self, operands: Sequence[Operand], lanes: int = 0) -> list[Value]:
        values = [x for x in operands if isinstance(x, Value)]
        element, lanes = values[0].element, max(lanes, *(x.lanes for x in values))
        return [
            self.splat(x, lanes) if isinstance(x, Value) else self.constant(x, element, lanes)
            for x in operands
        ]

    def op(self, name: str, *operands: Operand) -> Value:
        """An operation whose operands and result all have one type."""
        values = self._alike(operands)
        first = values[0]
        text = f"{name} {listed(values)} : {first.type}"
        return self.pure(text, first.element, first.lanes, *values)

    def intrinsic(self, name: str, *operands: Value) -> Value:
        values = self._alike(operands)
        first = values[0]
        text = f"llvm.intr.{name}({listed(values)}) : ({_types(values)}) -> {first.type}"
        return self.pure(text, first.element, first.lanes, *values)

    def compare(self, predicate: str, a: Operand, b: Operand) -> Value:
        x, y = self._alike([a, b])
        name = "arith.cmpf" if x.element.startswith("f") else "arith.cmpi"
        return self.pure(f"{name} {predicate}, {x}, {y} : {x.type}", "i1", x.lanes, x, y)

    def select(self, condition: Value, a: Operand, b: Operand) -> Value:
        x, y = self._alike([a, b], condition.lanes)
        text = f"arith.select {condition}, {x}, {y} : {condition.type}, {x.type}"
        return self.pure(text, x.element, x.lanes, condition, x, y)

    def convert(self, name: str, x: Value, element: str) -> Value:
        if x.element == element:
            return x
        text = f"arith.{name} {x} : {x.type} to {vector_type(element, x.lanes)}"
        return self.pure(text, element, x.lanes, x)

    def to_index(self, x: Value) -> Value:
        return self.convert("index_castui" if x.element == "i1" else "index_cast", x, "index")

    def shuffle(self, a: Value, b: Value, picks: Sequence[int]) -> Value:
        text = f"vector.shuffle {a}, {b} {list(picks)} : {a.type}, {b.type}"
        return self.pure(text, a.element, len(picks), a, b)

    def join(self, vectors: Sequence[Value]) -> Value:
        """One vector of them all. Their number is a power of two."""
        if len(vectors) == 1:
            return vectors[0]
        a, b = self.join(vectors[: len(vectors) // 2]), self.join(vectors[len(vectors) // 2 :])
        return self.shuffle(a, b, range(2 * a.lanes))

    def first_lane(self, x: Value) -> Value:
        return self.pure(f"vector.extract {x}[0] : {x.element} from {x.type}", x.element, 0, x)

    def lane(self, x: Value, position: Expr) -> Value:
        if not x.lanes:
            return x
        at = self.index(position)
        return self.pure(
            f"vector.extract {x}[{at}] : {x.element} from {x.type}", x.element, 0, x, at
        )

    def with_lane(self, x: Value, position: Expr, element: Value) -> Value:
        at = self.index(position)
        text = f"vector.insert {element}, {x}[{at}] : {x.element} into {x.type}"
        return self.pure(text, x.element, x.lanes, x, at, element)

    def all_lanes(self, mask: Value) -> Value:
        return self.pure(f"vector.reduction <and>, {mask} : {mask.type} into i1", "i1", 0, mask)

    def any_lane(self, mask: Value) -> Value:
        return self.pure(f"vector.reduction <or>, {mask} : {mask.type} into i1", "i1", 0, mask)

    # Index expressions

    def variable(self, value: Value, signed: bool = False) -> Expr:
        self.variables[value.name] = value
        return index.var(value.name, signed)

    def opaque(self, expr: Expr) -> Expr:
        """The same value, which LLVM cannot relate to any other."""
        x = self.convert("index_cast", self.index(expr), "i64")
        same = self.pure(f'llvm.inline_asm "", "=r,0" {x} : (i64) -> i64', "i64", 0, x)
        return self.variable(self.to_index(same), signed=True)

    def abbreviate(self, expr: Expr) -> Expr:
        """The same value as a multiple of one variable, to keep later expressions short."""
        if not expr.terms:
            return expr
        factor = expr.content
        return self.variable(self.index(expr // factor), expr.interval()[0] < 0) * factor

    def index(self, expr: Expr | int, local: Mapping[str, Value] | None = None) -> Value:
        """The expression's value. The `local` variables may be vectors."""
        expr = index.wrap(expr)
        terms = []
        for monomial, factor in expr.terms:
            factors = [self._atom(atom, local or {}) for atom in monomial]
            if factor != 1:
                factors.append(self.constant(factor, "index"))
            terms.append(self._chain("arith.muli", factors))
        if not terms:
            return self.constant(expr.offset, "index")
        total = self._chain("arith.addi", terms)
        return self.op("arith.addi", total, expr.offset) if expr.offset else total

    def _chain(self, name: str, values: list[Value]) -> Value:
        """Combines outer values first, so that the partial results leave the inner loops."""
        total, *rest = sorted(values, key=lambda value: (value.lanes, value.depth))
        for value in rest:
            total = self.op(name, total, value)
        return total

    def holds(self, condition: Expr, local: Mapping[str, Value] | None = None) -> Value:
        return self.compare("ne", self.index(condition, local), 0)

    def _atom(self, atom: Atom, local: Mapping[str, Value]) -> Value:
        if isinstance(atom, Var):
            return local.get(atom.name) or self.variables[atom.name]
        if atom.function == "select":
            a, b = (self.index(arg, local) for arg in atom.args[1:])
            return self.select(self.holds(atom.args[0], local), a, b)
        a, b = (self.index(arg, local) for arg in atom.args)
        if atom.function in ("min", "max"):
            return self.op(f"arith.{atom.function}si", a, b)
        if atom.function in ("lt", "eq"):
            truth = self.compare("slt" if atom.function == "lt" else "eq", a, b)
            return self.convert("index_castui", truth, "index")
        quotient = self._index_quotient(a, b, *atom.args)
        if atom.function == "floordiv":
            return quotient
        divisor = self.select(self.compare("eq", b, 0), 1, b)
        return self.op("arith.subi", a, self.op("arith.muli", quotient, divisor))

    def _index_quotient(self, a: Value, b: Value, top: Expr, bottom: Expr) -> Value:
        if bottom.value and bottom.value.bit_count() == 1:
            return self.op("arith.shrsi", a, bottom.value.bit_length() - 1)
        if top.interval()[0] >= 0 and bottom.interval()[0] >= 0:
            return self.op("arith.divui", a, self.op("arith.maxui", b, 1))
        return self.floor_quotient(a, b)

    def floor_quotient(self, a: Value, b: Value) -> Value:
        """IREE's SPIR-V for `arith.floordivsi` is wrong when the dividend is negative."""
        quotient = self.signed_quotient(a, b)
        rest = self.op("arith.subi", a, self.op("arith.muli", quotient, b))
        is_above = self.op(
            "arith.andi",
            self.op("arith.andi", self.compare("ne", rest, 0), self.compare("ne", b, 0)),
            self.op("arith.xori", self.compare("slt", a, 0), self.compare("slt", b, 0)),
        )
        return self.select(is_above, self.op("arith.subi", quotient, 1), quotient)

    def signed_quotient(self, a: Value, b: Value) -> Value:
        """A division that never traps: a divisor of 0 counts as 1, and -1 negates."""
        negates = self.compare("eq", b, -1)
        traps = self.op("arith.ori", negates, self.compare("eq", b, 0))
        quotient = self.op("arith.divsi", a, self.select(traps, 1, b))
        return self.select(negates, self.op("arith.subi", 0, a), quotient)

    # Memory

    def scratch(self, element: str, size: int) -> MemRef:
        kind = f"memref<{size}x{element}, #iree_codegen.workgroup_local>"
        self.requirements.allocate(size, int(element[1:]))
        memory = self.fixed(f"memref.alloc() alignment = {ALIGNMENT} : {kind}", element)
        return MemRef(memory.name, element, kind)

    def fixed(self, text: str, element: str, lanes: int = 0) -> Value:
        value = Value(self._fresh(), element, lanes, self.depth)
        self.statement(f"{value} = {text}")
        return value

    def load(self, memory: MemRef, at: Value, lanes: int, floor: int | None = None) -> Value:
        """With a `floor`, the load is safe anywhere inside that scope, and may move out to it."""
        text = f"memref.load {memory.name}[{at}] : {memory.type}"
        if lanes:
            kind = vector_type(memory.element, lanes)
            text = f"vector.load {memory.name}[{at}] : {memory.type}, {kind}"
        if floor is None:
            return self.fixed(text, memory.element, lanes)
        return self.pure(text, memory.element, lanes, at, floor=floor)

    def store(self, memory: MemRef, at: Value, x: Value) -> None:
        if x.lanes:
            self.statement(f"vector.store {x}, {memory.name}[{at}] : {memory.type}, {x.type}")
        else:
            self.statement(f"memref.store {x}, {memory.name}[{at}] : {memory.type}")

    def _masked(self, memory: MemRef, at: Value, mask: Value, x: Value) -> str:
        place, types = f"[{at}]", memory.type
        if at.lanes:
            place, types = f"[{self.index(0)}][{at}]", f"{memory.type}, {at.type}"
        return f"{memory.name}{place}, {mask}, {x} : {types}, {mask.type}, {x.type}"

    def masked_load(self, memory: MemRef, at: Value, mask: Value) -> Value:
        """From consecutive addresses or, if `at` is a vector, from each of its addresses."""
        zero = self.constant(0, memory.element, mask.lanes)
        name = "vector.gather" if at.lanes else "vector.maskedload"
        text = f"{name} {self._masked(memory, at, mask, zero)} into {zero.type}"
        return self.fixed(text, memory.element, mask.lanes)

    def masked_store(self, memory: MemRef, at: Value, mask: Value, x: Value) -> None:
        name = "vector.scatter" if at.lanes else "vector.maskedstore"
        self.statement(f"{name} {self._masked(memory, at, mask, x)}")

    def atomic(self, kind: str, memory: MemRef, at: Value, x: Value) -> Value:
        types = f"({x.type}, {memory.type}) -> {x.type}"
        return self.fixed(f"memref.atomic_rmw {kind} {x}, {memory.name}[{at}] : {types}", x.element)

    def atomic_update(self, memory: MemRef, at: Value, change: Callable[[Value], Value]) -> Value:
        """Replaces an element by a pure function of it, and returns the old one."""
        old = Value(self._fresh(), memory.element, 0, self.depth + 1)
        lines, _ = self._region(
            lambda: self.statement(f"memref.atomic_yield {change(old)} : {old.type}")
        )
        head = f"memref.generic_atomic_rmw {memory.name}[{at}] : {memory.type}"
        return self._compound(head, [f"^bb0({old}: {old.type}):", *lines], [old])[0]

    def fence(self) -> None:
        self.statement("llvm.fence seq_cst")

    def prefetch(self, memory: MemRef, at: Value, level: int) -> None:
        """Into the cache of that level."""
        hint = f"read, locality<{4 - level}>, data"
        self.statement(f"memref.prefetch {memory.name}[{at}], {hint} : {memory.type}")

    # Control flow

    @contextmanager
    def section(self, comment: str) -> Iterator[None]:
        """A scope that only bounds how far loads move."""
        self._scopes.append(_Scope())
        yield
        lines = self._scopes.pop().lines
        self._scopes[-1].lines += [f"// {comment}", *lines]

    def _region(self, body: Callable[[], Sequence[Value] | None]) -> tuple[list[str], list[Value]]:
        self._scopes.append(_Scope())
        results = list(body() or ())
        if results:
            self.statement(f"scf.yield {listed(results)} : {_types(results)}")
        return [f"  {line}" for line in self._scopes.pop().lines], results

    def _compound(self, head: str, lines: list[str], like: Sequence[Value]) -> list[Value]:
        results = [Value(self._fresh(), x.element, x.lanes, self.depth) for x in like]
        head = f"{listed(results)} = {head}" if results else head
        self._scopes[-1].lines += [head + " {", *lines, "}" + self._location]
        return results

    def loop(self, count: Expr, body: Body, init: Sequence[Value] = ()) -> Sequence[Value]:
        """`body(i, carried)` for each `i` below `count`; it returns the next carried values."""
        if count.interval()[1] <= 0:
            return init
        if count == index.ONE:
            return body(index.ZERO, init) or ()
        stop, depth = self.index(count), self.depth + 1
        counter = Value(self._fresh(), "index", 0, depth)
        carried = [Value(self._fresh(), x.element, x.lanes, depth) for x in init]
        head = f"scf.for {counter} = {self.index(0)} to {stop} step {self.index(1)}"
        if init:
            pairs = ", ".join(f"{a} = {b}" for a, b in zip(carried, init, strict=True))
            head += f" iter_args({pairs}) -> ({_types(init)})"
        lines, _ = self._region(lambda: body(self.variable(counter), carried))
        return self._compound(head, lines, init)

    def repeat_while(self, test: Callable[[], Value], body: Callable[[], None]) -> None:
        before, _ = self._region(lambda: self.statement(f"scf.condition({test()})"))
        lines, _ = self._region(body)
        self._compound("scf.while : () -> ()", [*before, "} do {", *lines, "  scf.yield"], [])

    def branch(
        self,
        condition: Value,
        then: Callable[[], Sequence[Value] | None],
        otherwise: Callable[[], Sequence[Value] | None] = lambda: None,
    ) -> list[Value]:
        lines, results = self._region(then)
        other_lines, _ = self._region(otherwise)
        if other_lines:
            lines += ["} else {", *other_lines]
        head = f"scf.if {condition}" + (f" -> ({_types(results)})" if results else "")
        return self._compound(head, lines, results)
