"""A group's loop nest as a Wave kernel."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Sequence

import sympy

from wave_lang._export.group.nest import Nest
from wave_lang._export.types import identity_element
from wave_lang._ir import dtypes, functions, ops
from wave_lang._ir.index import ZERO, Expr
from wave_lang._language.annotations import Annotation, ExactLayout, Memory, SymbolBind
from wave_lang._language.constraints import TilingConstraint
from wave_lang._language.definition import Definition
from wave_lang._language.ops import scans, tiles
from wave_lang._language.ops.loops import iterate
from wave_lang._language.ops.memory import write
from wave_lang._language.symbols import IndexExpr, index_symbol
from wave_lang._language.tracer import Tile, current
from wave_lang._library import factory
from wave_lang._library.terms import Fold, Load, Matmul, Scan, Term, bound_by, parts_of

_WHOLE = 128  # elements of a fold's last dimensions, for which it needs no loop
_SCAN_STEP = 512
_REDUCTIONS = {functions.ADD: tiles.sum, functions.MAXIMUM: tiles.max, functions.MINIMUM: tiles.min}
_UNIT = "D"


def _symbolic(size: Expr) -> IndexExpr:
    return sympy.sympify(size.fold(lambda x: index_symbol(x.name), lambda *_: NotImplemented))


def dynamic_extents(nest: Nest) -> dict[str, Expr]:
    return {dim: extent for dim, extent in nest.extents if extent.value is None}


def definition_of(nest: Nest) -> tuple[Definition, dict[str, int]]:
    """With its `subs`. It takes the inputs, the sizes and the dynamic extents, and then `out`."""
    parameters: dict[str, Annotation] = {}
    subs = {dim: extent.offset for dim, extent in nest.extents if not extent.terms} | {_UNIT: 1}
    for number, x in enumerate(nest.inputs):
        if x.shape is None:
            parameters[f"x{number}"] = x.dtype
        else:
            dims = [index_symbol(f"X{number}_{axis}") for axis in range(len(x.shape))]
            layout = ExactLayout(list(map(_symbolic, x.shape)))
            parameters[f"x{number}"] = factory.any_length(dims, x.dtype, layout)
    for name in (*nest.sizes, *dynamic_extents(nest)):
        parameters[name] = SymbolBind.__class_getitem__(dtypes.i64)
    parameters["out"] = factory.plain(_symbols(nest.dims or [_UNIT]), nest.result.dtype)
    steps = [
        TilingConstraint(index_symbol(x.op.dim), _SCAN_STEP)
        for x in parts_of(nest.result)
        if isinstance(x.op, Scan)
    ]

    def body(out: Memory, **_: object) -> None:
        _Writer(nest).write(out)

    return factory.definition(_name_of(nest), body, parameters, steps), subs


def _name_of(nest: Nest) -> str:
    kinds = {type(x.op) for x in parts_of(nest.result)}
    names = {Matmul: "matmul", Scan: "scan", Fold: "reduction", ops.Elementwise: "elementwise"}
    return next((name for kind, name in names.items() if kind in kinds), "copy")


def _symbols(dims: Sequence[str]) -> list[IndexExpr]:
    return list(map(index_symbol, dims))


class _Writer:
    def __init__(self, nest: Nest) -> None:
        self.nest, self.trace, self.extents = nest, current(), dict(nest.extents)
        self.trace.dims(_symbols(list(self.extents)), "a group")
        self.known: dict[Term, Tile] = {}

    def write(self, out: Memory) -> None:
        """The dimensions that a reduction lacks are loops after it, and the others are the grid."""
        result, dims, parts = self.nest.result, self.nest.dims, parts_of(self.nest.result)

        def store(carried: Sequence[Tile]) -> Sequence[Tile]:
            write(tiles.broadcast(self.tile(result), _symbols(dims or [_UNIT])), out)
            return carried

        if scan := next((x for x in parts if isinstance(x.op, Scan)), None):
            return self._scan(scan, store)
        folds = [x for x in parts if isinstance(x.op, Fold)]
        inner = [dim for dim in dims if any(dim not in x.free for x in folds)]
        self._hoist(result, inner)
        self._loops(inner, [], store)

    def _loops(
        self,
        dims: Sequence[str],
        first: Sequence[Tile],
        body: Callable[[Sequence[Tile]], Sequence[Tile]],
    ) -> Sequence[Tile]:
        if not dims:
            return body(first)
        outside = dict(self.known)
        found = iterate(index_symbol(dims[0]), first)(lambda *x: self._loops(dims[1:], x, body))
        self.known = outside
        return [found] if len(first) == 1 else found

    def _hoist(self, root: Term, dims: Collection[str]) -> None:
        """Computes the parts that do not vary along the dimensions, or along a loop in between."""
        varying = {*dims, *(dim for x in parts_of(root) for dim in bound_by(x.op))}
        for x in parts_of(root) if dims else ():
            if bound_by(x.op) and x.free.isdisjoint(varying):
                self.tile(x)

    def tile(self, term: Term) -> Tile:
        if term not in self.known:
            if isinstance(term.op, Fold | Matmul):
                self.known[term] = self._fold(term, term.op)
            else:
                operands = [self.tile(x)._node for x in term.operands]
                self.known[term] = Tile(self.trace.add(self._operation(term), *operands))
        return self.known[term]

    def _in_order(self, dims: Collection[str]) -> tuple[str, ...]:
        return tuple(dim for dim in self.extents if dim in dims)

    def _operation(self, term: Term) -> ops.Op:
        """An address counts on from the last axis, through all of the tensor."""
        if isinstance(op := term.op, ops.Op):
            return op
        assert isinstance(op, Load)
        dims, rank = self._in_order(term.free), len(self.nest.inputs[op.input].shape or ())
        at, bounds = (*[ZERO] * (rank - 1), *op.at), tuple((x, self.trace.extent(x)) for x in dims)
        return ops.Read(f"x{op.input}", term.dtype, dims, at, bounds, when=op.when, in_range=True)

    def _identity(self, function: functions.Function, term: Term, dims: Collection[str]) -> Tile:
        number = identity_element(function.name, dtypes.to_torch(term.dtype))
        return tiles.register(_symbols(self._in_order(dims)), term.dtype, number)

    def _apply(self, function: functions.Function, a: Tile, b: Tile) -> Tile:
        return Tile(self.trace.add(ops.Elementwise(function), a._node, b._node))

    def _reduced(
        self, function: functions.Function, x: Tile, init: Tile, dims: Sequence[str]
    ) -> Tile:
        if reduction := _REDUCTIONS.get(function):
            return reduction(x, init, dim=_symbols(dims))
        return scans.reduce(functools.partial(self._apply, function), x, init, _symbols(dims))

    def _spread(self, term: Term, dims: Collection[str]) -> Tile:
        return tiles.broadcast(self.tile(term), _symbols(self._in_order({*term.free, *dims})))

    def _fold(self, term: Term, op: Fold | Matmul) -> Tile:
        function = op.function if isinstance(op, Fold) else functions.ADD
        looped, room = list(op.dims), _WHOLE if isinstance(op, Fold) else 0
        while looped and 0 < (extent := self.extents[looped[-1]].value or 0) <= room:
            room //= extent
            looped.pop()

        def step(carried: Sequence[Tile]) -> Sequence[Tile]:
            if isinstance(op, Matmul):
                left, right = map(self.tile, term.operands)
                return [tiles.mma(left, right, carried[0])]
            x = self._spread(term.operands[0], op.dims)
            return [self._reduced(function, x, carried[0], op.dims)]

        for x in term.operands:
            self._hoist(x, op.dims)
        return self._loops(looped, [self._identity(function, term, term.free)], step)[0]

    def _scan(self, term: Term, store: Callable[[Sequence[Tile]], Sequence[Tile]]) -> None:
        op, (operand,) = term.op, term.operands
        assert isinstance(op, Scan)
        combine, dim = functools.partial(self._apply, op.function), index_symbol(op.dim)

        def step(carried: Sequence[Tile]) -> Sequence[Tile]:
            x, (before,) = self._spread(operand, [op.dim]), carried
            is_sum = op.function == functions.ADD
            own = tiles.cumsum(x, dim=dim) if is_sum else scans.scan(combine, x, dim)
            self.known[term] = combine(before, own)
            return store([self._reduced(op.function, x, before, [op.dim])])

        self._loops([op.dim], [self._identity(op.function, term, term.free - {op.dim})], step)
