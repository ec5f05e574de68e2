"""Turns the nodes around a heavy operation into terms, looking through views."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.fx import Node

from wave_lang._export.fuse import elementwise, regions, statistics, weights
from wave_lang._export.graph.editing import (
    RESHAPES,
    Editor,
    arguments,
    aten,
    dtype_of,
    tensor_of,
    value,
)
from wave_lang._export.graph.positions import (
    Position,
    address,
    behind,
    broadcast,
    is_view,
    reshaped,
    shape_of,
    size_of,
)
from wave_lang._export.group.elements import Elements
from wave_lang._ir import index
from wave_lang._ir.dtypes import f32, i1
from wave_lang._ir.index import ONE, ZERO, Expr
from wave_lang._library.formula import Input, Inputs
from wave_lang._library.terms import (
    Below,
    Operand,
    Product,
    Statistic,
    Term,
    parts_of,
    rebuilt,
    select,
)

_MOST_INPUTS = 24
_MOST_DIVISIONS = 3  # in a position, past which a copy is cheaper than a gather
Axes = tuple[str | Expr, ...]


class Unfit(Exception):
    """The kernel cannot compute this, so a smaller region is tried."""


class Walker:
    """`dims` has, for each of the kernel's dimensions, the sizes of the axes that it joins.

    If there is a `fold`, the kernel can take statistics along that dimension, of the rows `M`.
    In a position, `$K` is the extent of `K`.
    """

    def __init__(self, dims: Mapping[str, Sequence[Any]], fold: str = "") -> None:
        self.dims, self.fold = dims, fold
        self.inside: Collection[Node] = ()
        """The nodes that may be computed. Any other is read, or looked through if it is a view."""
        self.products: dict[Node, tuple[Position, Term]] = {}
        self.pieces: dict[Node, Node] = {}
        """For some concatenations, the piece that is read, at the same position."""
        self._is_dense = False
        self._axes = {letter: tuple(map(size_of, sizes)) for letter, sizes in dims.items()}
        self._coordinates: dict[str, Position] = {}
        self._digits: dict[str, Expr] = {}
        """The coordinates of joined axes, in terms of their dimension's, where that is static."""
        self.extents: dict[str, Expr] = {}
        for letter, sizes in self._axes.items():
            wide = [axis for axis, size in enumerate(sizes) if size != ONE]
            names = {axis: f"{letter}{axis}" if wide[1:] else letter for axis in wide}
            self.extents |= {name: sizes[axis] for axis, name in names.items()}
            if all(sizes[axis].value for axis in wide[1:]):
                own = reshaped((index.var(letter),), (index.product(sizes),), sizes, {})
                self._digits |= {name: own[axis] for axis, name in names.items()}
            self._coordinates[letter] = tuple(
                index.var(names[axis]) if axis in names else ZERO for axis in range(len(sizes))
            )
        self._read: dict[tuple[Node, Axes], int] = {}
        self._known: dict[tuple[Node, Position], Term | None] = {}

    def restart(self, inside: Collection[Node], is_dense: bool = False) -> None:
        """With `is_dense`, each input must be a whole tensor of some of the dimensions."""
        behind_pieces = regions.needed_only_by([], False, self.pieces) if inside else ()
        self.inside, self._is_dense, self._known = {*inside, *behind_pieces}, is_dense, {}

    def at(self, letters: str) -> Position:
        return tuple(x for letter in letters for x in self._coordinates[letter])

    def extent(self, letter: str) -> Expr:
        return index.product(self._axes[letter])

    def carried(self, at: Position, first: Node, path: Sequence[Node]) -> Position:
        """Where an element of `first` has got to at the end of the path."""
        shape = shape_of(first)
        for node in path:
            if node.target == aten.permute.default:
                at = tuple(at[axis] for axis in arguments(node)["dims"])
            elif node.target in RESHAPES:
                at = reshaped(at, shape, shape_of(node), self.extents)
            elif shape_of(node) != shape:
                raise Unfit
            shape = shape_of(node)
        return at

    def operand(self, node: Node, at: Position) -> Term:
        """The f32 term of a tensor that is broadcast to the position."""
        return self._broadcast(node, at).to(f32)

    def _broadcast(self, node: Node, at: Position) -> Term:
        return self.visit(node, broadcast(at, shape_of(node)))

    def visit(self, node: Node, at: Position) -> Term:
        key = node, at
        if key not in self._known:
            self._known[key] = None
            self._known[key] = self._deepest(node, at)
        if (found := self._known[key]) is None:
            raise Unfit
        return found

    def _deepest(self, node: Node, at: Position) -> Term:
        if node in self.pieces:
            return self.visit(self.pieces[node], at)
        if node in self.products:
            own, found = self.products[node]
            if address(at, shape_of(node)) != address(own, shape_of(node)):
                raise Unfit
            return found.to(dtype_of(node))
        try:
            if is_view(node) and (base := behind(node, at, self.extents)):
                return self.visit(*base)
            if node in self.inside and not is_view(node):
                return self.computed(node, at)
        except Unfit:
            if self._needs_product(node) or self._shows_piece(node):
                raise
        if self._needs_product(node) or self._shows_piece(node):
            raise Unfit
        return self.read(node, at)

    def _shows_piece(self, node: Node) -> bool:
        while is_view(node):
            node = node.all_input_nodes[0]
        return node in self.pieces

    def _needs_product(self, node: Node) -> bool:
        pending, seen = [node], set()
        while pending and self.products:
            if (x := pending.pop()) in self.products:
                return True
            if x not in seen and x > min(self.products) and isinstance(tensor_of(x), Tensor):
                seen.add(x)
                pending += x.all_input_nodes
        return False

    def computed(self, node: Node, at: Position) -> Term:
        if node.target is operator.getitem:
            return self.computed(node.all_input_nodes[0], at)
        given = arguments(node)
        if node.target in regions.FILLS:
            filler = Elements().number(given[regions.FILLS[node.target]], value(node).dtype)
            return Elements().as_term(filler, value(node).dtype)
        if count := regions.folded_axes(node):
            return self._folded(node, at, count).to(dtype_of(node))
        if node.target == aten.cat.default:
            return self._joined(given["tensors"], given["dim"] % len(at), at)
        rule, (first, *others) = elementwise.rule_of(node), node.all_input_nodes
        assert rule is not None
        later = at[1:2] if node.target == elementwise.BATCH_NORM else at
        operands = [self._broadcast(first, at), *(self._broadcast(x, later) for x in others)]
        return elementwise.applied(rule, operands)

    def _joined(self, pieces: Sequence[Node], axis: int, at: Position) -> Term:
        first, *rest = pieces
        size = value(first).shape[axis]
        is_later = (at[axis].value or 0) >= size
        if not rest or (at[axis].value is not None and not is_later):
            return self._broadcast(first, at)
        others = self._joined(rest, axis, (*at[:axis], at[axis] - size, *at[axis + 1 :]))
        if is_later:
            return others
        if not at[axis].variables.issubset(self.dims) or "(" in at[axis].text:
            raise Unfit
        return select(Term.of(Below(at[axis], size), (), i1), self._broadcast(first, at), others)

    def _folded(self, node: Node, at: Position, count: int) -> Term:
        given, x = arguments(node), node.all_input_nodes[0]
        shape = shape_of(x)
        outer, length = at[: len(shape) - count], index.product(shape[-count:])
        if not self.fold or length != self.extent(self.fold):
            raise Unfit
        # A kernel has one statistic for each of its rows, however well other sizes agree.
        if not index.variables_in(outer) <= index.variables_in(self.at("M")):
            raise Unfit
        along = reshaped(self.at(self.fold), self._axes[self.fold], shape[-count:], self.extents)
        row = self.operand(x, (*outer, *along))

        def fold(name: str, of: Term) -> Term:
            return Term.of(Statistic(name, self.fold), [of], f32)

        if node.target == aten.var.correction:
            correction = given["correction"]
            return statistics.variance(
                fold, length.offset, row, 1 if correction is None else correction
            )
        if node.target == aten.mean.dim:
            return statistics.mean(fold, length.offset, row)
        if node.target in regions.STATISTICS:
            return fold("max" if node.target == aten.amax.default else "sum", row)
        own = self.operand(x, at)
        if node.target != aten.layer_norm.default:
            is_plain = node.target == aten._softmax.default
            return (statistics.softmax if is_plain else statistics.log_softmax)(fold, own, row)
        weight, bias = (given[k] and self.operand(given[k], at) for k in ("weight", "bias"))
        return statistics.layer_norm(fold, own, row, weight, bias, given["eps"])

    def _dense_orders(self, flat: Expr, total: Expr) -> Iterator[tuple[str, ...]]:
        used = [x for x in self.dims if flat.variables & index.variables_in(self.at(x))]
        for order in itertools.permutations(used):
            sizes = [size for letter in order for size in self._axes[letter]]
            if address(self.at("".join(order)), sizes) == flat and index.product(sizes) == total:
                yield order

    def read(self, node: Node, at: Position) -> Term:
        """The node becomes an input of the kernel."""
        if getattr(value(node), "dtype", None) not in elementwise.DTYPES:
            raise Unfit
        shape = shape_of(node)
        order = next(self._dense_orders(address(at, shape), index.product(shape)), None)
        if order is not None:
            new = [x for x in order if self.extent(x).value is None and self.extent(x) not in shape]
            if len(new) <= 1:
                return self.input(node, order)
        at = tuple(x.substitute(self._digits) for x in at)
        known = {*self.dims, *(f"${x}" for x in self.dims)}
        if self._is_dense or not index.variables_in(at) <= known or ZERO in shape:
            raise Unfit
        if any(x.text.count("(") > _MOST_DIVISIONS for x in at):
            raise Unfit
        axes: list[str | Expr] = []
        for x, size in zip(at, shape, strict=True):
            others = index.variables_in(y for y in at if y is not x)
            is_whole = x.text in self.dims and self.extent(x.text) == size and x.text not in others
            axes.append(x.text if is_whole and x.text not in axes else x)
        return self.input(node, tuple(axes))

    def input(self, node: Node, axes: Axes) -> Term:
        number = self._read.setdefault((node, axes), len(self._read))
        return Term.of(Operand(number), (), dtype_of(node))

    def source_of(self, read: Term) -> tuple[Node, Axes]:
        assert isinstance(read.op, Operand)
        return list(self._read)[read.op.number]

    def dims_of(self, read: Term) -> set[str]:
        axes = self.source_of(read)[1]
        return {x for axis in axes for x in ([axis] if isinstance(axis, str) else axis.variables)}

    def matrix(self, read: Term, letters: str) -> Term:
        """The same input, with those of the dimensions that it lacks as they are of size 1."""
        node, axes = self.source_of(read)
        lacking = [x for x in letters if x not in axes]
        if any(self.extent(x) != ONE for x in lacking):
            raise Unfit
        return self.input(node, tuple(letters) if lacking else axes)

    def finish(
        self, editor: Editor, roots: Sequence[Term], sized: str = "", measured: str = ""
    ) -> tuple[Inputs, list[Node], list[Term]]:
        """The inputs that the roots need, their nodes, and the roots with the new numbers.

        Other parameters give the sizes of the `sized` dimensions. If no input has one that is to
        be `measured`, a vector of that length is added.
        """
        reads = [x for x in parts_of(*roots) if isinstance(x.op, Operand)]
        sources = list(map(self.source_of, reads))
        static = {x: n for x in self.dims if (n := self.extent(x).value) is not None}
        given = {axis for _, axes in sources for axis in axes}
        for dim in (x for x in measured if x in self.dims and x not in {*given, *static}):
            if (size := editor.size(math.prod(self.dims[dim]))) is not None:
                sources.append((editor.call(aten.full.default, [size], 0.0), (dim,)))
                given.add(dim)
        if len(reads) > _MOST_INPUTS or not given.union(static, sized).issuperset(self.dims):
            raise Unfit
        tensors, nodes = [], []
        for node, axes in sources:
            node = weights.prepared(editor, node)
            if all(isinstance(axis, str) for axis in axes):
                node = editor.reshape(node, [math.prod(self.dims[str(x)]) for x in axes] or [1])
            tensors.append(Input(dtype_of(node), axes or (ZERO,)))
            nodes.append(node)
        numbers = {x: Term.of(Operand(number), (), x.dtype) for number, x in enumerate(reads)}
        sizes = tuple((x, size) for x, size in static.items() if x not in given and x not in sized)
        return (
            Inputs(tuple(tensors), sizes),
            nodes,
            [rebuilt(x, lambda y: numbers.get(y, y)) for x in roots],
        )


def has_product(root: Term, count: int = 1) -> bool:
    return sum(isinstance(x.op, Product) for x in parts_of(root)) == count
