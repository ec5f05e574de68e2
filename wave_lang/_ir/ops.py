"""The operations of the tile graph: attributes, type rule and effects, one definition each.

An operation is the `target` of an fx node whose `args` are its operands. Operands broadcast by
name, so one may lack any dimension of the operation. Index expressions in attributes speak of
sizes, workgroup and wave ids, `step_number(axis)`, `coordinate(dim)`, integer operands as
`operand(i)`, and the variables of earlier `Let`s. An extent that is computed at run time is
therefore just a variable in a bound.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, Self, TypeVar

from torch import fx

from wave_lang._ir import dtypes, index
from wave_lang._ir.dtypes import DataType, Number
from wave_lang._ir.functions import SUM, Function, Reduction
from wave_lang._ir.index import ONE, Expr
from wave_lang._ir.types import CHECKS, Dims, TileType, show
from wave_lang.errors import DTypeError, ShapeError

T = TypeVar("T")
Bounds = tuple[tuple[str, Expr], ...]
"""Pairs of a dimension and a limit. Coordinates at or past the limit take no part."""
Places = tuple[tuple[str, Expr], ...]
"""Pairs of a dimension and a coordinate along it."""


def coordinate(dim: str) -> Expr:
    return index.var(f"@{dim}")


def coordinates_in(expr: Expr) -> Dims:
    return tuple(sorted(name[1:] for name in expr.variables if name.startswith("@")))


def operand(position: int) -> Expr:
    return index.var(f"#{position}", signed=True)


def step_number(axis: str) -> Expr:
    """The step of the open loop over `axis`: from 0 or, in a reverse loop, down to it."""
    return index.var(f"$step.{axis}")


def union(*groups: Dims) -> Dims:
    """Every dimension once, in the order of the longest group."""
    return tuple(dict.fromkeys(d for dims in sorted(groups, key=len, reverse=True) for d in dims))


def _same_dtype(what: str, types: Sequence[TileType]) -> DataType:
    if len({t.dtype for t in types}) > 1:
        raise DTypeError(
            f"{what} needs operands of one dtype, but got "
            + " and ".join(str(t.dtype) for t in types),
            f"convert one of them, as in tkw.cast(x, tkl.{types[0].dtype})",
        )
    return types[0].dtype


def _require_within(what: str, tile: TileType, dims: Dims, cure: str) -> None:
    if extra := [dim for dim in tile.dims if dim not in dims]:
        raise ShapeError(
            f"{what} has dimensions {show(tile.dims)}, but {extra[0]} is not among {show(dims)}",
            cure,
        )


def require_integers(what: str, types: Sequence[TileType]) -> None:
    for tile in types:
        if dtypes.is_float(tile.dtype):
            raise DTypeError(
                f"{what} must be an integer tile, but is {tile}",
                "convert it with tkw.cast(x, tkl.i32)",
            )


@dataclass(frozen=True, eq=False, repr=False)
class Op:
    """Also serves as the defaults: no result, no effects, no regions, no index expressions."""

    @property
    def name(self) -> str:
        return type(self).__name__.lower()

    def __call__(self, *operands: object) -> None:
        raise TypeError("a tile graph is run by a target, not by fx")

    def result(self, operands: Sequence[TileType]) -> TileType | None:
        """The result's type. Raises a `KernelError` if the operands do not fit."""
        return None

    def expressions(self) -> Iterator[Expr]:
        return iter(())

    def substitute(self, values: Mapping[str, Expr | int]) -> Self:
        """The operation with these values in its own index expressions."""

        def changed(x: object) -> object:
            if isinstance(x, tuple):
                return tuple(map(changed, x))
            return x.substitute(values) if isinstance(x, Expr) else x

        return replace(self, **{f.name: changed(getattr(self, f.name)) for f in fields(self)})

    @property
    def variables(self) -> frozenset[str]:
        return index.variables_in(self.expressions())

    @property
    def reads(self) -> frozenset[str]:
        return frozenset()

    @property
    def writes(self) -> frozenset[str]:
        return frozenset()

    @property
    def is_volatile(self) -> bool:
        """Whether it is, or holds, a volatile access."""
        inner = (node.target for region in self.regions for node in region.nodes)
        return getattr(self, "volatile", False) or any(op.is_volatile for op in inner)

    @property
    def regions(self) -> tuple[fx.Graph, ...]:
        return ()

    @property
    def reduced_dims(self) -> Dims:
        """The dimensions that this reduces, drops or picks from, so that their tiles matter."""
        return ()

    @property
    def is_structural(self) -> bool:
        """Whether this is part of a region's structure, and so stays where it is."""
        return bool(self.regions)


@dataclass(frozen=True)
class Constant(Op):
    text: str
    """The value's `repr`, so that 0.0 and -0.0 differ and NaN equals itself."""
    dtype: DataType

    @property
    def value(self) -> Number:
        return float(self.text) if dtypes.is_float(self.dtype) else int(self.text)

    def result(self, operands: Sequence[TileType]) -> TileType:
        return TileType((), self.dtype)


@dataclass(frozen=True)
class Argument(Op):
    """The value of a scalar parameter."""

    parameter: str
    dtype: DataType

    def result(self, operands: Sequence[TileType]) -> TileType:
        return TileType((), self.dtype)


@dataclass(frozen=True)
class Index(Op):
    """An index expression, evaluated in 64 bits for each element and then cast."""

    expr: Expr
    dtype: DataType

    def result(self, operands: Sequence[TileType]) -> TileType:
        require_integers("an operand of apply_expr", operands)
        return TileType(union(*(t.dims for t in operands), coordinates_in(self.expr)), self.dtype)

    def expressions(self) -> Iterator[Expr]:
        yield self.expr


@dataclass(frozen=True)
class Elementwise(Op):
    function: Function

    @property
    def name(self) -> str:
        return self.function.name

    def result(self, operands: Sequence[TileType]) -> TileType:
        dtype = _same_dtype(self.name, operands)
        if dtypes.kind(dtype) not in self.function.kinds:
            wanted = "f32" if "float" in self.function.kinds else "i32"
            raise DTypeError(
                f"{self.name} is not defined for {dtype}",
                f"convert the operand with tkw.cast(x, tkl.{wanted})",
            )
        dims = union(*(t.dims for t in operands))
        return TileType(dims, dtypes.i1 if self.function.is_predicate else dtype)


@dataclass(frozen=True)
class Select(Op):
    def result(self, operands: Sequence[TileType]) -> TileType:
        condition, *choices = operands
        if condition.dtype != dtypes.i1:
            raise DTypeError(
                f"the condition of select must be i1, but is {condition.dtype}",
                "use a comparison, or tkw.cast(condition, tkw.i1)",
            )
        dims = union(*(t.dims for t in (*choices, condition)))
        return TileType(dims, _same_dtype("select", choices))


@dataclass(frozen=True)
class Cast(Op):
    dtype: DataType

    def result(self, operands: Sequence[TileType]) -> TileType:
        return TileType(operands[0].dims, self.dtype)


@dataclass(frozen=True)
class Bitcast(Op):
    """The same bits, as a type of the same width."""

    dtype: DataType

    def result(self, operands: Sequence[TileType]) -> TileType:
        return TileType(operands[0].dims, self.dtype)


@dataclass(frozen=True)
class Take(Op):
    """For each element, the operand's at the coordinates `at`, or 0 if that is not in its tile."""

    at: Places
    must_hit: bool = field(default=False, repr=False)
    """The author wants real elements, so a tiling that leaves one outside the tile is refused."""
    distance: int = field(default=0, repr=False)
    """If not 0, it is a `butterfly`."""

    @staticmethod
    def along(dim: str, at: Expr) -> Take:
        return Take(((dim, at),))

    @staticmethod
    def butterfly(dim: str, distance: int) -> Take:
        """Swaps the coordinates that differ in one bit. The tile must hold the whole dimension."""
        own = coordinate(dim)
        at = own + distance - 2 * distance * (own // distance % 2)
        return Take(((dim, at),), distance=distance)

    def result(self, operands: Sequence[TileType]) -> TileType:
        kept = (d for d in operands[0].dims if d not in self.reduced_dims)
        named = (d for expr in self.expressions() for d in coordinates_in(expr))
        return TileType(tuple(dict.fromkeys([*kept, *named])), operands[0].dtype)

    def expressions(self) -> Iterator[Expr]:
        return (expr for _, expr in self.at)

    @property
    def reduced_dims(self) -> Dims:
        return tuple(dim for dim, _ in self.at)


@dataclass(frozen=True)
class Broadcast(Op):
    """Adds and reorders dimensions. No data moves."""

    dims: Dims

    def result(self, operands: Sequence[TileType]) -> TileType:
        _require_within("the tile", operands[0], self.dims, "list every one of its dimensions")
        return TileType(self.dims, operands[0].dtype)


@dataclass(frozen=True)
class Squeeze(Op):
    """Drops a dimension whose tile has one element."""

    dim: str

    def result(self, operands: Sequence[TileType]) -> TileType:
        return TileType(tuple(d for d in operands[0].dims if d != self.dim), operands[0].dtype)

    @property
    def reduced_dims(self) -> Dims:
        return (self.dim,)


@dataclass(frozen=True)
class Pack(Op):
    """The same tile, laid out anew so that `lane` is innermost."""

    lane: str | None
    panels: bool = False

    def result(self, operands: Sequence[TileType]) -> TileType:
        return operands[0]


@dataclass(frozen=True, kw_only=True)
class PackWords(Pack):
    """Also joins neighbours along `dim` into 32-bit words, with zeros from `limit` on."""

    dim: str
    limit: Expr
    dtype: DataType

    @property
    def group(self) -> int:
        return 32 // self.dtype.bitwidth()

    def expressions(self) -> Iterator[Expr]:
        yield self.limit


@dataclass(frozen=True)
class Access(Op):
    """Touches `memory[index]` for each element of a tile that is within `bounds`.

    An element out of bounds, or whose address is outside the tensor, reads 0 and writes nothing.
    So does one for which `when`, a predicate, is 0.
    """

    memory: str
    dtype: DataType
    dims: Dims
    index: tuple[Expr, ...]
    bounds: Bounds
    when: Expr = field(default=ONE, kw_only=True)
    volatile: bool = field(default=False, kw_only=True)
    """Other workgroups may be at the same memory, so no access moves past this one."""
    may_stray: bool = field(default=False, kw_only=True)
    """The author counts on what happens outside the tensor, so that is no mistake to report."""
    in_range: bool = field(default=False, kw_only=True)
    """A pass has made sure of every address within `bounds`, so none is checked."""

    def expressions(self) -> Iterator[Expr]:
        yield from self.index
        yield self.when
        yield from (limit for _, limit in self.bounds)

    @property
    def is_permutation(self) -> bool:
        own = {coordinate(dim) for dim in self.dims}
        return len(self.index) == len(own) and set(self.index) == own

    def as_read(self) -> Read:
        return Read(**self._addressing())

    def as_write(self) -> Write:
        return Write(**self._addressing())

    def as_atomic(self, function: Function) -> Atomic:
        return Atomic(**self._addressing(), function=function)

    def _addressing(self) -> dict[str, Any]:
        return {f.name: getattr(self, f.name) for f in fields(Access)}

    def _check_dynamic_values(self, values: Sequence[TileType]) -> None:
        require_integers("a dynamic value", values)
        for tile in values:
            _require_within("a dynamic value", tile, self.dims, "index it like the tile")


@dataclass(frozen=True)
class Read(Access):
    def result(self, operands: Sequence[TileType]) -> TileType:
        self._check_dynamic_values(operands)
        return TileType(self.dims, self.dtype)

    @property
    def reads(self) -> frozenset[str]:
        return frozenset([self.memory])


@dataclass(frozen=True)
class Store(Access):
    """An access that changes memory. The value is the last operand."""

    def result(self, operands: Sequence[TileType]) -> TileType | None:
        *dynamic, value = operands
        self._check_dynamic_values(dynamic)
        _require_within(
            f"the value written to {self.memory}",
            value,
            self.dims,
            "reduce that dimension first, or add it to the Memory annotation",
        )
        if value.dtype != self.dtype:
            raise DTypeError(
                f"cannot write {value.dtype} to {self.memory}, which holds {self.dtype}",
                f"convert the value with tkw.cast(x, tkl.{self.dtype})",
            )
        return None

    @property
    def writes(self) -> frozenset[str]:
        return frozenset([self.memory])


@dataclass(frozen=True)
class Write(Store):
    pass


@dataclass(frozen=True)
class Atomic(Store):
    """Combines each element with memory, in any order. The result is what was there before."""

    function: Function
    expected: Expr | None = field(default=None, kw_only=True)
    """For a compare-and-swap: memory changes only where its bits, as a signed number, are these."""

    @property
    def name(self) -> str:
        return "atomic_cas" if self.expected else f"atomic_{self.function.name}"

    def expressions(self) -> Iterator[Expr]:
        yield from super().expressions()
        yield from filter(None, [self.expected])

    def result(self, operands: Sequence[TileType]) -> TileType:
        super().result(operands)
        return TileType(self.dims, Elementwise(self.function).result(operands[-1:]).dtype)

    @property
    def reads(self) -> frozenset[str]:
        return self.writes


@dataclass(frozen=True)
class Check(Access):
    """Makes the call fail if it touches any element. `lower_checks` turns it into a `Write`."""

    problem: str
    cure: str = ""

    @staticmethod
    def of(dims: Dims, bounds: Bounds, fails: Expr, problem: str, cure: str = "") -> Check:
        return Check(CHECKS, dtypes.i32, dims, (), bounds, problem, cure, when=fails)

    def result(self, operands: Sequence[TileType]) -> None:
        self._check_dynamic_values(operands)

    @property
    def writes(self) -> frozenset[str]:
        return frozenset([self.memory])


@dataclass(frozen=True)
class ReductionLike(Op):
    """A reduction, scan, sort or matmul, of the tile's coordinates along `dim` below `limit`."""

    dim: str
    limit: Expr
    block: bool = field(default=False, kw_only=True)
    """Whether it runs on through the tiles of all the workgroup's waves."""

    def expressions(self) -> Iterator[Expr]:
        yield self.limit

    @property
    def reduced_dims(self) -> Dims:
        return (self.dim,)


@dataclass(frozen=True)
class Reduce(ReductionLike):
    reduction: Reduction

    @property
    def name(self) -> str:
        return self.reduction.name

    def result(self, operands: Sequence[TileType]) -> TileType:
        tile = operands[0]
        if tile.dtype == dtypes.i1:
            raise DTypeError(
                f"{self.name} is not defined for i1", "count with tkw.select(condition, 1, 0)"
            )
        return TileType(tuple(d for d in tile.dims if d != self.dim), tile.dtype)


@dataclass(frozen=True)
class Scan(ReductionLike):
    """Inclusive prefix sums. The result has `dim` last."""

    def result(self, operands: Sequence[TileType]) -> TileType:
        total = Reduce(self.dim, self.limit, SUM).result(operands)
        return TileType((*total.dims, self.dim), total.dtype)


@dataclass(frozen=True)
class Combiner:
    """An associative function of two tuples, as a list of elementwise operations.

    Its values are numbered: the earlier tuple, the later, those that it captures, and each step's.
    """

    steps: tuple[tuple[Op, tuple[int, ...]], ...]
    results: tuple[int, ...]

    @property
    def width(self) -> int:
        return len(self.results)

    def run(self, arguments: Sequence[T], apply: Callable[[Op, list[T]], T]) -> list[T]:
        """Every value, by number."""
        values = list(arguments)
        for op, operands in self.steps:
            values.append(apply(op, [values[number] for number in operands]))
        return values

    def combine(self, arguments: Sequence[T], apply: Callable[[Op, list[T]], T]) -> list[T]:
        values = self.run(arguments, apply)
        return [values[number] for number in self.results]


@dataclass(frozen=True)
class Combining(ReductionLike):
    """Combines tuples in order. The operands are a tuple, and then what the combiner captures.

    There is one such node for each `position` of the resulting tuple.
    """

    combiner: Combiner
    position: int

    def _others(self, operands: Sequence[TileType]) -> Dims:
        return tuple(d for d in union(*(x.dims for x in operands)) if d != self.dim)


@dataclass(frozen=True)
class AssociativeScan(Combining):
    """Inclusive. The result has `dim` last. With `reverse`, higher coordinates are earlier."""

    reverse: bool = False
    name = "associative_scan"

    def result(self, operands: Sequence[TileType]) -> TileType:
        return TileType((*self._others(operands), self.dim), operands[self.position].dtype)


@dataclass(frozen=True)
class AssociativeReduce(Combining):
    """Where no coordinate is below the limit, the result may be anything."""

    name = "associative_reduce"

    def result(self, operands: Sequence[TileType]) -> TileType:
        return TileType(self._others(operands), operands[self.position].dtype)


@dataclass(frozen=True)
class Sort(ReductionLike):
    """The second operand, in the stable ascending order of the first, which is `i32` or `i64`.

    Past the elements that take part, the result is 0.
    """

    @property
    def ranked(self) -> str:
        """The result's dimension that runs over the ranks."""
        return self.dim

    def result(self, operands: Sequence[TileType]) -> TileType:
        others = (d for d in union(*(x.dims for x in operands)) if d != self.dim)
        return TileType((*others, self.ranked), operands[1].dtype)


@dataclass(frozen=True)
class PartialSort(Sort):
    """The element at a coordinate of `into` has that rank plus `first`. Only `count` matter."""

    into: str
    count: Expr
    first: Expr = index.ZERO
    name = "partial_sort"

    @property
    def ranked(self) -> str:
        return self.into

    def expressions(self) -> Iterator[Expr]:
        yield from (self.limit, self.count, self.first)

    @property
    def reduced_dims(self) -> Dims:
        return self.dim, self.into


@dataclass(frozen=True)
class Mma(ReductionLike):
    """`acc + sum(lhs * rhs)` along `dim`, in the precision of `acc` or better."""

    dims: Dims
    instruction: str | None = None
    """A hint: the matrix instruction that the author named."""
    precision: DataType | None = None
    """A narrower float, to which a target may round both factors."""

    def result(self, operands: Sequence[TileType]) -> TileType:
        lhs, rhs, acc = operands
        dtype = _same_dtype("mma", [lhs, rhs])
        narrower = acc.dtype != dtype and acc.dtype.bitwidth() <= dtype.bitwidth()
        if dtype == dtypes.i1 or dtypes.kind(dtype) != dtypes.kind(acc.dtype) or narrower:
            wide = dtypes.widened(dtype) if dtypes.is_float(dtype) else dtypes.i64
            raise DTypeError(
                f"mma cannot accumulate {dtype} products in {acc.dtype}",
                f"use number operands and an accumulator at least as wide, such as {wide}",
            )
        cure = "add that dimension to the accumulator"
        _require_within("the left operand of mma", lhs, (*self.dims, self.dim), cure)
        _require_within("the right operand of mma", rhs, (*self.dims, self.dim), cure)
        _require_within("the accumulator of mma", acc, self.dims, cure)
        return TileType(self.dims, acc.dtype)


@dataclass(frozen=True)
class Let(Op):
    """Names its rank-0 operand, for the index expressions in the rest of the region."""

    variable: str

    def result(self, operands: Sequence[TileType]) -> None:
        require_integers("the value of a symbol or a condition", operands)
        _require_within("the value", operands[0], (), "reduce it to one element")

    @property
    def is_structural(self) -> bool:
        return True


@dataclass(frozen=True)
class Nested(Op):
    """Has a `body` that ends with `Yield`, and that may use any value defined before it."""

    body: fx.Graph = field(repr=False)

    @property
    def reads(self) -> frozenset[str]:
        return frozenset().union(*(node.target.reads for node in self.body.nodes))

    @property
    def writes(self) -> frozenset[str]:
        return frozenset().union(*(node.target.writes for node in self.body.nodes))

    @property
    def regions(self) -> tuple[fx.Graph, ...]:
        return (self.body,)


@dataclass(frozen=True)
class Conditional(Nested):
    condition: Expr

    def expressions(self) -> Iterator[Expr]:
        yield self.condition


@dataclass(frozen=True)
class Loop(Nested):
    """The operands are the first carried values, and `body` begins with a `Carried` for each."""


@dataclass(frozen=True)
class While(Loop):
    """Runs for as long as its first carried value, an `i1` without dimensions, is true."""


@dataclass(frozen=True)
class Iterate(Loop):
    """A counted loop. In step `i`, the tile of `axis` is moved by `start + i * step * span`.

    Where a carried value has that axis, its elements at or past `limit` keep their old values.
    """

    axis: str
    limit: Expr
    step: int = 1
    start: Expr = index.ZERO
    count: Expr = index.ZERO
    reverse: bool = False
    """The last step comes first."""

    @property
    def counter(self) -> str:
        return str(step_number(self.axis))

    def expressions(self) -> Iterator[Expr]:
        yield self.start
        yield self.count
        yield self.limit


@dataclass(frozen=True)
class _Slot(Op):
    position: int
    type: TileType = field(repr=False)

    def result(self, operands: Sequence[TileType]) -> TileType:
        return self.type

    @property
    def is_structural(self) -> bool:
        return True


@dataclass(frozen=True)
class Carried(_Slot):
    """A carried value at the start of a step."""


@dataclass(frozen=True)
class Result(_Slot):
    """A carried value after the loop that is the operand."""


@dataclass(frozen=True)
class Yield(Op):
    """Ends a body. A loop's has the next carried values."""

    @property
    def is_structural(self) -> bool:
        return True
