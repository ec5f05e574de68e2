"""The tracer, and the values that a kernel's Python code handles."""

from __future__ import annotations

import inspect
import math
import numbers
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import reduce, wraps
from typing import Any, NoReturn, ParamSpec, TypeAlias, TypeVar

import sympy
from torch.fx import Graph, Node

from wave_lang._codegen import limits
from wave_lang._codegen.passes.placement import base, shifted
from wave_lang._ir import dtypes, encodings, functions, index, ops
from wave_lang._ir.dtypes import DataType
from wave_lang._ir.graph import op_of, operands_of, type_of
from wave_lang._ir.index import Expr
from wave_lang._ir.types import Buffer, Dims
from wave_lang._language.annotations import KernelBufferUsage, Memory
from wave_lang._language.recording import Recording
from wave_lang._language.symbols import LANE, IndexExpr, NotAnIndexError, Resolver, all_of
from wave_lang._language.threads import Threads
from wave_lang._language.tiling import Tiling
from wave_lang._location import Location, caller
from wave_lang.errors import DTypeError, KernelError, ShapeError, UnsupportedError

ACTIVE: ContextVar[Trace] = ContextVar("trace")
Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def current() -> Trace:
    trace = ACTIVE.get(None)
    if trace is None:
        raise KernelError(
            "a kernel operation was used outside a kernel",
            "move it into a function decorated with @tkw.wave()",
        )
    return trace


def check_call(
    name: str, function: Callable[..., object], args: Sequence[object], kwargs: Mapping[str, object]
) -> None:
    signature = inspect.signature(function)
    try:
        signature.bind(*args, **kwargs)
    except TypeError as error:
        names = ", ".join(x for x in signature.parameters if x != "tag")
        raise DTypeError(f"the call of {name} is wrong: {error}", f"call {name}({names})") from None


def taggable(operation: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Gives the `tag=` of a call to the nodes that it adds, for manual schedules.

    It also explains a call that does not fit the signature, as Triton's `sum(x, axis=1)` does not.
    """

    @wraps(operation)
    def tagging(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        try:
            if kwargs.get("tag") is None:
                return operation(*args, **kwargs)
            with current().tagged(kwargs["tag"]):
                return operation(*args, **kwargs)
        except TypeError:
            check_call(operation.__name__, operation, args, kwargs)
            raise

    return tagging


@dataclass(frozen=True)
class MemoryArgument(Memory):
    """What a kernel's function receives for a `Memory` parameter."""

    _buffer: Buffer
    _usage: KernelBufferUsage

    def _needs_read(self, *_: object) -> NoReturn:
        name = self._buffer.name
        raise DTypeError(
            f"{name} is memory, not a tile", f"load it with tkw.read({name}); store with tkw.write"
        )

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = _needs_read
    __truediv__ = __rtruediv__ = __neg__ = __matmul__ = __lt__ = __gt__ = _needs_read
    __le__ = __ge__ = __getitem__ = __setitem__ = __pow__ = __rpow__ = __abs__ = _needs_read
    __floordiv__ = __mod__ = __lshift__ = __rshift__ = __invert__ = __float__ = _needs_read
    __and__ = __rand__ = __or__ = __ror__ = __xor__ = __rxor__ = _needs_read


def _operator(function: functions.Function, swap: bool = False) -> Callable[..., Tile]:
    def method(*operands: Operand) -> Tile:
        return current().apply(function, *(operands[::-1] if swap else operands))

    return method


def _refused(what: str, cure: str) -> Callable[..., NoReturn]:
    def method(*_: object, **__: object) -> NoReturn:
        raise UnsupportedError(f"a tile cannot be {what}", cure)

    return method


class Tile:
    """A value in a kernel. Operators work elementwise and broadcast by dimension name.

    Its subscripts, and its methods such as `exp` and `to`, come from `protocols.py`.
    """

    def __init__(self, node: Node) -> None:
        self._node = node

    def __repr__(self) -> str:
        return f"Tile({type_of(self._node)})"

    def _sympy_(self) -> NoReturn:
        """Makes a sympy expression on the left of an operator defer to us."""
        raise sympy.SympifyError(self)

    __hash__ = object.__hash__
    __add__, __radd__ = _operator(functions.ADD), _operator(functions.ADD, swap=True)
    __sub__, __rsub__ = _operator(functions.SUB), _operator(functions.SUB, swap=True)
    __mul__, __rmul__ = _operator(functions.MUL), _operator(functions.MUL, swap=True)
    __truediv__, __rtruediv__ = _operator(functions.DIV), _operator(functions.DIV, swap=True)
    __mod__, __rmod__ = _operator(functions.REM), _operator(functions.REM, swap=True)
    __and__ = __rand__ = _operator(functions.AND)
    __or__ = __ror__ = _operator(functions.OR)
    __xor__ = __rxor__ = _operator(functions.XOR)
    __rlshift__ = _operator(functions.SHIFT_LEFT, swap=True)
    __rrshift__ = _operator(functions.SHIFT_RIGHT, swap=True)
    __eq__ = _operator(functions.EQ)  # type: ignore[assignment]
    __ne__ = _operator(functions.NE)  # type: ignore[assignment]
    __lt__, __le__ = _operator(functions.LT), _operator(functions.LE)
    __gt__, __ge__ = _operator(functions.GT), _operator(functions.GE)
    __neg__, __invert__ = _operator(functions.NEG), _operator(functions.NOT)
    __abs__ = _operator(functions.ABS)

    __bool__ = _refused(
        "true or false while the kernel is traced",
        "use tkw.select for `if`, & and | for `and` and `or`, tkw.maximum for max",
    )
    __float__ = __int__ = _refused("a Python number", "use the tkw function, such as tkw.exp")
    __iter__ = _refused("unpacked", "pick its elements by subscripts, as in x[..., 0]")
    __matmul__ = __rmatmul__ = _refused("an operand of @", "use tkw.mma(a, b, acc)")
    __index__ = _refused("a Python index or count", "loop with tkw.iterate; gather with tkw.read")
    __len__ = _refused("measured with len", "x.shape has its dimensions")
    __setitem__ = _refused("changed", "make a new one, with tkw.select(where, value, x)")
    __array__ = _refused("an array while the kernel is traced", "see it with tkw.debug_log(x)")

    def __pos__(self) -> Tile:
        return self

    def __divmod__(self, other: Operand) -> tuple[Tile, Tile]:
        return self // other, self % other

    def __floordiv__(self, other: Operand) -> Tile:
        return current().floor_divide(self, other)

    def __rfloordiv__(self, other: Operand) -> Tile:
        return current().floor_divide(other, self)

    def __pow__(self, exponent: Operand) -> Tile:
        return current().power(self, exponent)

    def __rpow__(self, base: Operand) -> Tile:
        return current().power(base, self)

    def __lshift__(self, count: Operand) -> Tile:
        return current().shift(functions.SHIFT_LEFT, self, count)

    def __rshift__(self, count: Operand) -> Tile:
        return current().shift(functions.SHIFT_RIGHT, self, count)


Operand: TypeAlias = Tile | float | IndexExpr
"""A tile, or a number or an expression of symbols, which takes the dtype of the tiles beside it."""


class Trace(Recording):
    """Adds operations to the recording while a kernel's function runs."""

    def __init__(self, resolver: Resolver, tiling: Tiling) -> None:
        super().__init__(resolver, tiling.unit_dims())
        self.tiling = tiling
        self.unmasked_dims = tiling.following_dims()
        self.open_axes: dict[str, int] = {}
        """The axis of each open counted loop, and the depth of its body."""
        self.conditions: list[Expr] = []
        """The predicates of the open conditionals that differ from element to element."""
        self.predicates: set[Node] = set()
        """Truth values from `apply_expr`. They have its operand's dtype, yet also serve as i1."""
        self._tile_variables: dict[str, Node] = {}
        self._operations = 0
        self.threads = Threads(self, tiling, self.add, self.let)

    def add(self, op: ops.Op, *operands: Node) -> Node:
        self.builder.location = caller()
        self._operations += 1
        limits.check_trace(self._operations, len(self.builder.regions) - 1 + len(self.conditions))
        if self._tile_variables:
            op, operands = self._with_tile_variables(op, operands)
        elif self.threads.are_named:
            op, operands = self.threads.adapted(op, operands)
        if isinstance(op, ops.Access) and not op.is_permutation:
            self.mapped.add(op.memory)
        for axis, walk in self.walks.items():
            moved_base = {str(base(axis)): base(axis) + walk.offset}
            op = shifted(op, axis, walk.offset).substitute(moved_base)
        node = self.builder.add(op, *self._with_signed_indices(op, operands))
        is_logic = getattr(op, "function", None) in _LOGIC
        keeps_truth = is_logic or isinstance(op, ops.Broadcast | ops.Squeeze)
        if keeps_truth and self.predicates.issuperset(operands):
            self.predicates.add(node)
        return node

    def _with_signed_indices(self, op: ops.Op, operands: tuple[Node, ...]) -> list[Node]:
        """Index expressions take their operands as signed, so an unsigned one is widened."""
        takes_indices = isinstance(op, ops.Index | ops.Let | ops.Access)
        count = len(operands) - isinstance(op, ops.Store) if takes_indices else 0
        indices = (
            self.builder.add(ops.Cast(dtypes.i64), x) if dtypes.is_unsigned(type_of(x).dtype) else x
            for x in operands[:count]
        )
        return [*indices, *operands[count:]]

    def _with_tile_variables(
        self, op: ops.Op, operands: tuple[Node, ...]
    ) -> tuple[ops.Op, tuple[Node, ...]]:
        """Makes an operand of each variable that has a value for every element."""
        if isinstance(op, ops.Access):
            own = {*op.dims, *(LANE for x in operands if LANE in type_of(x).dims)}
            applying = (c for c in self.conditions if op.writes or self._dims_in(c) <= own)
            op = replace(op, when=all_of([op.when, *applying]))
        for name in sorted(op.variables & self._tile_variables.keys()):
            tile = self._tile_variables[name]
            if not isinstance(op, ops.Index):
                tile = self._within_dims_of(op, name, tile)
            position = len(operands) - isinstance(op, ops.Store)
            op = op.substitute({name: ops.operand(position)})
            operands = (*operands[:position], tile, *operands[position:])
        return self.threads.adapted(op, operands) if self.threads.are_named else (op, operands)

    def _within_dims_of(self, op: ops.Op, variable: str, tile: Node) -> Node:
        """A variable's tile, without the dimensions along which `op` needs one value."""
        allowed = (*op.dims, LANE) if isinstance(op, ops.Access) else ()
        for dim in _repeated_dims(tile):
            if dim not in allowed:
                tile = self.add(ops.Reduce(dim, self.extent(dim), functions.MAX), tile)
        extra = [dim for dim in type_of(tile).dims if dim not in allowed]
        symbol = variable.partition("'")[0].replace("$", "the ")
        if extra == [LANE]:
            raise ShapeError(
                f"{symbol} differs between threads, but this {op.name} needs one value",
                "compute it without THREAD_0, THREAD_1 and THREAD_2",
            )
        if extra:
            raise ShapeError(
                f"{symbol} differs along {extra[0]}, "
                f"but this {op.name} needs one value of it there",
                f"reduce it along {extra[0]}, or give {extra[0]} tiles of size 1",
            )
        return tile

    def _dims_in(self, expr: Expr) -> set[str]:
        tiles = (self._tile_variables[name] for name in expr.variables & {*self._tile_variables})
        return {dim for tile in tiles for dim in type_of(tile).dims}

    def conditioned_dims(self) -> Dims:
        """Those along which the open conditionals differ."""
        return tuple(sorted({dim for c in self.conditions for dim in self._dims_in(c)}))

    def varies(self, expr: Expr) -> bool:
        """Whether the expression has a value for every element of a tile."""
        return bool(self._dims_in(expr))

    def let(self, symbol: str, value: Node) -> Expr:
        """A new variable that has the value."""
        variable, value = f"{symbol}'{len(self.lets)}", self.squeezed(value, ())
        self.lets.append(symbol)
        if type_of(value).dims:
            ops.require_integers("the value of a symbol or a condition", [type_of(value)])
            self._tile_variables[variable] = value
        else:
            self.add(ops.Let(variable), value)
        return index.var(variable, signed=True)

    @contextmanager
    def region(self) -> Iterator[Graph]:
        """A body. Symbols that are set in it get their old values back at its end."""
        limits.check_trace(self._operations, len(self.builder.regions) + len(self.conditions))
        with self.builder.region() as body, self.resolver.as_if(self.resolver.set_symbols):
            yield body

    @contextmanager
    def tagged(self, tag: object) -> Iterator[None]:
        before = self.builder.notes
        self.builder.notes = before if tag is None else {"tag": str(tag)}
        yield
        self.builder.notes = before

    def as_condition(self, node: Node) -> Node:
        return self.add(ops.Cast(dtypes.i1), node) if node in self.predicates else node

    def _declare(self, name: str, dim: IndexExpr, at: Location | None) -> None:
        super()._declare(name, dim, at)
        if self.tiling.follows_with_one_element(dim):
            self.unit_dims |= {name}

    def dtype(self, dtype: object) -> DataType:
        if isinstance(dtype, TypeVar):
            dtype = self.dtype_variables.get(dtype.__name__, dtype)
        if not isinstance(dtype, DataType):
            meant = next((x for x in dtypes.FROM_TORCH.values() if x == dtype), dtypes.f32)
            raise DTypeError(
                f"{dtype!r} is not a dtype of the language", f"use one such as tkl.{meant}"
            )
        return dtype

    def node(self, value: object, what: str) -> Node:
        """The node of a value that has to be a tile."""
        if isinstance(value, MemoryArgument):
            value._needs_read()
        if not isinstance(value, Tile):
            raise DTypeError(
                f"{what} must be a tile, but is of type {type(value).__name__}",
                "pass tensors as Memory parameters and tkw.read them; "
                "make constants with tkl.Register[M, N, tkl.f32](0.0)",
            )
        if value._node.graph not in self.builder.regions:
            raise KernelError(
                f"{what} was computed in a body that has ended, or in another kernel",
                "carry it out of the loop through init_args",
            )
        return value._node

    def operands(self, values: Sequence[Operand], what: str) -> list[Node]:
        """Nodes for tiles and numbers. The numbers take the dtype of the first tile."""
        tile = next((value for value in values if not is_number(value)), None)
        if tile is not None:
            dtype = type_of(self.node(tile, what)).dtype
        elif all(isinstance(value, numbers.Integral) for value in values):
            dtype = dtypes.i32
        else:
            dtype = dtypes.f32
        return [self.number(v, dtype) if is_number(v) else self.node(v, what) for v in values]

    def apply(self, function: functions.Function, *values: Operand) -> Tile:
        operands = self.operands(values, f"an operand of {function}")
        if function in _LOGIC and any(type_of(x).dtype == dtypes.i1 for x in operands):
            operands = list(map(self.as_condition, operands))
        if function == functions.NOT and operands[0] in self.predicates:
            self.predicates.add(true := self.number(1, type_of(operands[0]).dtype))
            return Tile(self.add(ops.Elementwise(functions.XOR), *operands, true))
        return Tile(self.add(ops.Elementwise(function), *operands))

    def floor_divide(self, *values: Operand) -> Tile:
        operands = self.operands(values, "an operand of //")
        dtype = ops.Elementwise(functions.DIV).result(list(map(type_of, operands))).dtype
        if dtypes.is_float(dtype):
            return Tile(self.add(ops.Elementwise(functions.FLOOR_DIV), *operands))
        if dtype == dtypes.u64:  # which an index expression would take as signed
            return Tile(self.add(ops.Elementwise(functions.DIV), *operands))
        return Tile(self.add(ops.Index(ops.operand(0) // ops.operand(1), dtype), *operands))

    def shift(self, function: functions.Function, x: Tile, count: Operand) -> Tile:
        """Any count that is out of range acts like the width, which every dtype can hold."""
        width = type_of(self.node(x, f"an operand of {function}")).dtype.bitwidth()
        is_outside = isinstance(count, int) and not 0 <= count < width
        return self.apply(function, x, width if is_outside else count)

    def power(self, base: Operand, exponent: Operand) -> Tile:
        operands = self.operands([base, exponent], "an operand of **")
        tile = ops.Elementwise(functions.POW).result(list(map(type_of, operands)))
        op, is_float = op_of(operands[1]), dtypes.is_float(tile.dtype)
        n = op.value if isinstance(op, ops.Constant) else math.nan
        if not is_float and (n < 0 or isinstance(base, float)):
            what = f"to the power {n}" if n < 0 else f"as the exponent of {base}"
            raise DTypeError(
                f"a tile of {tile.dtype} {what} would give a float",
                "convert it first, with tkw.cast(x, tkl.f32)",
            )
        if n == 0:
            return Tile(self.add(ops.Broadcast(tile.dims), self.number(1, tile.dtype)))
        if n in _ROOTS:
            return Tile(self.add(ops.Elementwise(_ROOTS[n]), operands[0]))
        if n not in _MULTIPLIED and (is_float or math.isnan(n)):
            return Tile(self.add(ops.Elementwise(functions.POW), *operands))
        rounds_each = tile.dtype == dtypes.bf16 and n <= 3  # as PyTorch does
        wide = tile.dtype if rounds_each else dtypes.widened(tile.dtype)
        total = x = Tile(self.add(ops.Cast(wide), operands[0]))
        for bit in f"{abs(int(n)):b}"[1:]:
            total = total * total * x if bit == "1" else total * total
        return Tile(self.add(ops.Cast(tile.dtype), (1 / total if n < 0 else total)._node))

    def squeezed(self, node: Node, keep: Dims) -> Node:
        """The tile without the unit dimensions that are not in `keep`."""
        for dim in type_of(node).dims:
            if dim in self.unit_dims and dim not in keep:
                node = self.add(ops.Squeeze(dim), node)
        return node

    def number(self, value: Any, dtype: DataType) -> Node:
        """A rank-0 tile from a Python number or a sympy expression."""
        dtype = self.dtype(dtype)
        if not is_number(value):
            raise DTypeError(
                f"a value of type {type(value).__name__} cannot fill a tile",
                "give a number or an expression of symbols",
            )
        if isinstance(value, sympy.Basic):
            expanded = self.resolver.expand(value)
            if not expanded.is_number:
                return self._symbolic(expanded, dtype)
            value = int(expanded) if expanded.is_Integer else float(expanded)
        if dtypes.is_float(dtype):
            return self.add(ops.Constant(repr(encodings.rounded(float(value), dtype)), dtype))
        low, high = dtypes.limits(dtype)
        if not math.isfinite(value) or value != int(value) or not low <= int(value) <= high:
            raise DTypeError(
                f"{value} is not a value of {dtype}",
                "convert the tile to a type that holds it, with tkw.cast",
            )
        return self.add(ops.Constant(repr(int(value)), dtype))

    def _symbolic(self, value: sympy.Basic, dtype: DataType) -> Node:
        if not dtypes.is_float(dtype):
            return self.add(ops.Index(self.resolver.index(value), dtype))
        wide = dtypes.widened(dtype)
        try:
            top, bottom = self.resolver.fraction(value)
        except NotAnIndexError:
            if type(value) not in _REAL_FUNCTIONS:
                raise
            parts = [self.number(part, wide) for part in value.args]
            op = ops.Elementwise(_REAL_FUNCTIONS[type(value)])
            node = reduce(lambda a, b: self.add(op, a, b), parts)
        else:
            node = self.add(ops.Index(top, wide))
            if bottom != index.ONE:
                divisor = self.add(ops.Index(bottom, wide))
                node = self.add(ops.Elementwise(functions.DIV), node, divisor)
        return self.add(ops.Cast(dtype), node)


_LOGIC = (functions.AND, functions.OR, functions.XOR, functions.NOT)
_ROOTS = {0.5: functions.SQRT, -0.5: functions.RSQRT}
_MULTIPLIED = range(-2, 9)  # the exponents of floats for which that is accurate enough
_REAL_FUNCTIONS = {sympy.Add: functions.ADD, sympy.Mul: functions.MUL, sympy.Pow: functions.POW}


def _repeated_dims(node: Node) -> list[str]:
    """Those of a read along which every element comes from one place."""
    op = op_of(node)
    if not isinstance(op, ops.Read) or op.dtype == dtypes.i1:
        return []
    used = {dim for expr in (*op.index, op.when) for dim in ops.coordinates_in(expr)}
    used.update(dim for x in operands_of(node) for dim in type_of(x).dims)
    return [dim for dim in op.dims if dim not in used]


def is_number(value: object) -> bool:
    return isinstance(value, numbers.Real | sympy.Basic)
