"""Lifts a graph of primitives to the term of one element, by carrying its position backwards."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from wave_lang._export.decompose import primitives
from wave_lang._export.graph.editing import arguments, aten, value
from wave_lang._export.graph.positions import Position, behind, broadcast, shape_of
from wave_lang._export.group import fusible
from wave_lang._export.group.elements import Element, Elements
from wave_lang._export.types import compute_dtype
from wave_lang._ir import dtypes, index, ops
from wave_lang._ir import functions as f
from wave_lang._ir.index import ONE, ZERO, Expr
from wave_lang._library.terms import Fold, Load, Matmul, Scan, Term

_MOST_TERMS, _MOST_INPUTS, _DEEPEST = 500, 24, 60
_UNROLLED, _UNROLLED_WINDOW = 3, 16  # the terms of a fold, and of one over a gather
_MOST_COPIES = 27  # of a term, by all the unrolled folds around it
_ON_BITS = (f.AND, f.OR, f.XOR)
_ROUNDINGS = ("floor", "ceil", "trunc", "round")


class Lifter:
    """Inlines the nodes that it `may`, while there is room. Any other becomes an input."""

    def __init__(self, root: Node, may: Callable[[Node], bool]) -> None:
        self.root, self._may, self.elements = root, may, Elements()
        self.inputs: dict[Node, int] = {}
        """Tensors and scalars, each with its number."""
        self.visits: dict[Node, dict[tuple[Position, Expr], Element]] = defaultdict(dict)
        """For each inlined node, its element at each position and under each guard."""
        self._depth, self._copies = 0, 1
        self.at = tuple(self.elements.coordinate("D", size) for size in shape_of(root))
        self.result = self.elements.as_term(self.visit(root, self.at, ONE), value(root).dtype)

    def visit(self, node: Node, at: Position, guard: Expr) -> Element:
        """Where the guard is 0, the position may lie outside, and the element is of no interest."""
        if (at, guard) in self.visits.get(node, ()):
            return self.visits[node][at, guard]
        is_inlined = self._may(node) and self._has_room_for(node) and not _is_fixed_scan(node, at)
        if node is not self.root and not is_inlined:
            dtype = dtypes.FROM_TORCH[value(node).dtype]
            load = Load(self.inputs.setdefault(node, len(self.inputs)), at, guard)
            if guard == ZERO:
                return self.elements.number(0, value(node).dtype)
            return self.elements.term(load, (), dtype)
        self._depth += 1
        found = self.visits[node][at, guard] = self._computed(node, at, guard)
        self._depth -= 1
        return found

    def _has_room_for(self, node: Node) -> bool:
        is_full = len(self.elements.terms) > _MOST_TERMS or len(self.inputs) > _MOST_INPUTS
        is_free = node.target in (*fusible.VIEWS, *fusible.GENERATORS)
        return self._depth < _DEEPEST * (1 + is_free) and (is_free or not is_full)

    def _operand(self, x: Any, at: Position, guard: Expr, dtype: torch.dtype) -> Element:
        """A tensor that is broadcast to the position, a scalar or a number, in that dtype."""
        if not isinstance(x, Node):
            return self.elements.number(x, dtype)
        if isinstance(value(x), Tensor):
            found = self.visit(x, broadcast(at, shape_of(x)), guard)
            return self.elements.cast(found, value(x).dtype, dtype)
        kind = dtypes.FROM_TORCH[own := scalar_dtype(x)]
        argument = ops.Argument(f"x{self.inputs.setdefault(x, len(self.inputs))}", kind)
        return self.elements.cast(self.elements.term(argument, (), kind), own, dtype)

    def _computed(self, node: Node, at: Position, guard: Expr) -> Element:
        given, dtype, elements = arguments(node), value(node).dtype, self.elements
        operand = partial(self._operand, at=at, guard=guard)
        if node.target in fusible.VIEWS:
            base = behind(node, at, elements.extents)
            assert base is not None
            return self.visit(*base, guard)
        if node.target == primitives.iota:
            return at[0]
        if node.target == aten.full.default:
            return operand(given["fill_value"], dtype=dtype)
        if node.target == aten._to_copy.default:
            return operand(given["self"], dtype=dtype)
        if node.target == aten.where.self:
            a, b = (operand(given[name], dtype=dtype) for name in ("self", "other"))
            return elements.select(operand(given["condition"], dtype=torch.bool), a, b, dtype)
        if node.target == primitives.bitcast:
            own, kind = value(given["x"]).dtype, dtypes.FROM_TORCH[dtype]
            bits = elements.as_term(operand(given["x"], dtype=own), own)
            return elements.term(ops.Bitcast(kind), [bits], kind)
        rules: dict[object, Callable[[Node, Position, Expr], Element]] = {
            aten.cat.default: self._joined,
            aten.constant_pad_nd.default: self._padded,
            primitives.take: self._taken,
            primitives.scan: self._scanned,
            **dict.fromkeys(fusible.FOLDS, self._folded),
            **dict.fromkeys(fusible.MATMULS, self._multiplied),
        }
        return rules.get(node.target, self._elementwise)(node, at, guard)

    def _elementwise(self, node: Node, at: Position, guard: Expr) -> Element:
        name, elements, result = fusible.function_name(node), self.elements, value(node).dtype
        function = fusible.FUNCTIONS.get(name, f.FLOOR)
        given = [x for key, x in arguments(node).items() if key != "rounding_mode"]
        dtype = torch.result_type(*map(_stand_in, given)) if function.is_predicate else result
        wide = dtype if function in _ON_BITS else compute_dtype(dtype)

        def operand(x: Any) -> Element:
            # PyTorch does not round a number to a narrow float before arithmetic.
            is_exact = dtype.is_floating_point and function in (f.ADD, f.SUB, f.MUL, f.DIV)
            own = wide if is_exact and not isinstance(value(x), Tensor) else dtype
            return elements.cast(self._operand(x, at, guard, own), own, wide)

        x, *others = map(operand, given)
        if len(others) == 2:
            others = [others[0] if given[2] == 1 else elements.apply(f.MUL, wide, *others)]
        if not dtype.is_floating_point and function in (f.FLOOR_DIV, f.REM):
            top, by = elements.as_expression(x), fusible.number_in(given[1])
            assert isinstance(by, int)
            return elements.cast(top % by if function == f.REM else top // by, torch.int64, result)
        if name in _ROUNDINGS and not dtype.is_floating_point:
            found = x
        elif name == "trunc":
            is_negative = elements.apply(f.LT, wide, x, elements.number(0.0, wide))
            up, down = (elements.apply(rounding, wide, x) for rounding in (f.CEIL, f.FLOOR))
            found = elements.select(is_negative, up, down, wide)
        else:
            found = elements.apply(function, wide, x, *others)
        return found if function.is_predicate else elements.cast(found, wide, result)

    def _joined(self, node: Node, at: Position, guard: Expr) -> Element:
        pieces, axis = arguments(node)["tensors"], arguments(node)["dim"] % len(at)
        less, start, choices = self.elements.less, ZERO, []
        for number, piece in enumerate(pieces):
            own, size = at[axis] - start, shape_of(piece)[axis]
            is_before_end = less(own, size) if pieces[number + 1 :] else ONE
            is_inside = is_before_end * (less(-ONE, own) if number else ONE)
            moved = (*at[:axis], own, *at[axis + 1 :])
            choices.append((is_before_end, self.visit(piece, moved, guard * is_inside)))
            start += size
        _, found = choices.pop()
        for condition, x in reversed(choices):
            found = self.elements.select(condition, x, found, value(node).dtype)
        return found

    def _padded(self, node: Node, at: Position, guard: Expr) -> Element:
        (x, amounts, filler), elements = arguments(node).values(), self.elements
        moved, is_inside, dtype = list(at), ONE, value(node).dtype
        for axis, before, after in zip(itertools.count(-1, -1), amounts[::2], amounts[1::2]):
            moved[axis] -= before
            is_inside *= elements.less(-ONE, moved[axis]) if before else ONE
            is_inside *= elements.less(moved[axis], shape_of(x)[axis]) if after else ONE
        found = self.visit(x, tuple(moved), guard * is_inside)
        if isinstance(found, Term) and isinstance(found.op, Load) and repr(filler) in ("0", "0.0"):
            return found
        return elements.select(is_inside, found, elements.number(filler, dtype), dtype)

    def _taken(self, node: Node, at: Position, guard: Expr) -> Element:
        """Even 0, which a bad index has been made, lies outside a tensor that turns out empty."""
        x, indices = arguments(node).values()
        places = [self._operand(own, at, guard, torch.int64) for own in indices]
        for place, size in zip(places, shape_of(x), strict=True):
            guard *= index.less(0, size) if isinstance(place, Term) or not place.terms else ONE
        return self.visit(x, tuple(map(self.elements.as_expression, places)), guard)

    def _folded(self, node: Node, at: Position, guard: Expr) -> Element:
        given, elements, dtype = arguments(node), self.elements, value(node).dtype
        x, axes, wide = given["x"], given["dims"], compute_dtype(dtype)
        if node.target == primitives.sum_in_double and _is_only_narrowed(node):
            wide = compute_dtype(value(x).dtype)  # as a kernel adds up runs of those in f64
        function, sizes = fusible.FUNCTIONS[given.get("combiner", "add")], shape_of(x)

        def element(along: Sequence[Expr]) -> Element:
            own, others = iter(along), iter(at)
            position = tuple(next(own if axis in axes else others) for axis in range(len(sizes)))
            return self._operand(x, position, guard, wide)

        counts = [sizes[axis].value or _UNROLLED_WINDOW + 1 for axis in axes]
        count, around = math.prod(counts), self._copies
        if (
            count <= (_UNROLLED_WINDOW if _is_window(x) else _UNROLLED)
            and count * around <= _MOST_COPIES
        ):
            taps = itertools.product(*(map(index.wrap, range(count)) for count in counts))
            self._copies *= count
            found = reduce(partial(elements.apply, function, wide), map(element, taps))
            self._copies = around
        else:
            along = [elements.coordinate("R", sizes[axis]) for axis in axes]
            term = elements.as_term(element(along), wide)
            found = elements.term(Fold(function, _dims_of(along)), [term], term.dtype)
        return elements.cast(found, wide, dtype)

    def _multiplied(self, node: Node, at: Position, guard: Expr) -> Element:
        (a, b), elements, dtype = node.args, self.elements, value(node).dtype
        assert isinstance(a, Node)
        *batch, row, column = at
        depth, wide = elements.coordinate("R", shape_of(a)[-1]), compute_dtype(dtype)
        left = elements.as_term(self._operand(a, (*batch, row, depth), guard, wide), wide)
        right = elements.as_term(self._operand(b, (*batch, depth, column), guard, wide), wide)
        dims = _dims_of([depth])
        is_outer = left.free - right.free and right.free - left.free
        if dims and is_outer and dims[0] in left.free & right.free:
            found: Element = elements.term(Matmul(dims), [left, right], left.dtype)
        else:
            found = elements.as_term(elements.apply(f.MUL, wide, left, right), wide)
            found = elements.term(Fold(f.ADD, dims), [found], found.dtype) if dims else found
        return elements.cast(found, wide, dtype)

    def _scanned(self, node: Node, at: Position, guard: Expr) -> Element:
        """Only along an axis of the result. `partition.py` sees to it that this is one."""
        x, combiner = arguments(node).values()
        found = self.elements.as_term(self.visit(x, at, guard), value(node).dtype)
        if shape_of(node)[1] == ONE:
            return found
        op = Scan(fusible.FUNCTIONS[combiner], _dims_of(at[1:])[0])
        return self.elements.term(op, [found], found.dtype)


def scalar_dtype(node: Node) -> torch.dtype:
    return torch.float64 if isinstance(value(node), float | torch.SymFloat) else torch.int64


def _stand_in(x: Any) -> Any:
    """For PyTorch's promotion of dtypes."""
    if isinstance(value(x), Tensor):
        return torch.empty([1] * value(x).ndim, dtype=value(x).dtype)
    return (0.0 if scalar_dtype(x).is_floating_point else 0) if isinstance(x, Node) else x


def _dims_of(coordinates: Sequence[Expr]) -> tuple[str, ...]:
    return tuple(dim for x in coordinates for dim in ops.coordinates_in(x))


def _is_fixed_scan(node: Node, at: Position) -> bool:
    """Whether it is a scan, at a place that no loop's coordinate gives."""
    return node.target == primitives.scan and not _dims_of(at[1:]) and shape_of(node)[1] != ONE


def _is_only_narrowed(node: Node) -> bool:
    """Whether it is a sum in f64 that is at once rounded to less."""
    while node.target == primitives.sum_in_double or node.target in fusible.RESHAPES:
        if len(node.users) != 1:
            return False
        (node,) = node.users
    return (
        node.target == aten._to_copy.default
        and value(node.args[0]).itemsize == 8 > value(node).itemsize
    )


def _is_window(node: Node, depth: int = 3) -> bool:
    """Whether it is a gather, or nearly."""
    operands = node.all_input_nodes if depth and node.target not in fusible.FOLDS else ()
    return node.target == primitives.take or any(_is_window(x, depth - 1) for x in operands)
