"""Where an element of a view lies in the tensor behind it."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch.fx import Node

from wave_lang._export.graph.editing import RESHAPES, arguments, aten, tensor_of, value
from wave_lang._ir import index
from wave_lang._ir.index import ONE, ZERO, Expr

Position = tuple[Expr, ...]
_SPLITS = (aten.split_with_sizes.default, aten.split.Tensor, aten.unbind.int)
_VIEWS = (*RESHAPES, aten.permute.default, aten.expand.default, aten.slice.Tensor, aten.select.int)


def size_of(size: Any) -> Expr:
    """The variables of dynamic sizes begin with `$`."""
    expr = size if isinstance(size, int | sympy.Expr) else size.node.expr
    if isinstance(expr, int | sympy.Integer):
        return index.wrap(int(expr))
    if expr.is_Add:
        return sum(map(size_of, expr.args), ZERO)
    if expr.is_Mul and expr.as_coeff_Mul()[0].is_Integer:
        return index.product(map(size_of, expr.args))
    if expr.is_Pow and expr.exp.is_Integer and expr.exp > 0:
        return index.product([size_of(expr.base)] * int(expr.exp))
    return index.var(f"$({expr})")


def sizes_in(sizes: Iterable[object]) -> dict[str, sympy.Expr]:
    """What each variable that `size_of` may give for them stands for."""
    exprs = (size.node.expr for size in sizes if isinstance(size, torch.SymInt))
    return {f"$({x})": x for expr in exprs for x in sympy.preorder_traversal(expr)}


def shape_of(node: Node) -> Position:
    return tuple(map(size_of, tensor_of(node).shape))


def address(at: Sequence[Expr], shape: Sequence[Expr]) -> Expr:
    total = ZERO
    for position, size in zip(at, shape, strict=True):
        total = total * size + position
    return index.without_remainders(total)


def broadcast(at: Position, shape: Position) -> Position:
    """In an operand of this shape."""
    own = at[len(at) - len(shape) :]
    return tuple(ZERO if size == ONE else x for x, size in zip(own, shape, strict=True))


def _divided(flat: Expr, size: Expr, extents: Mapping[str, Expr]) -> tuple[Expr, Expr]:
    if len(size.terms) + bool(size.offset) == 1:
        atoms, by = size.terms[0] if size.terms else ((), size.offset)
        whole = ZERO
        for monomial, factor in flat.terms:
            left = list(monomial)
            if factor % by == 0 and all(x in left and not left.remove(x) for x in atoms):  # type: ignore[func-returns-value]
                whole += Expr([(tuple(left), factor // by)]) if left else factor // by
        rest = flat - whole * size
        only_grows = "(" not in rest.text.replace("$(", "") and all(x > 0 for _, x in rest.terms)
        most = rest.substitute({name: extent - 1 for name, extent in extents.items()})
        if only_grows and rest.offset >= 0 and (size - 1 - most).interval()[0] >= 0:
            return whole, rest
    quotient = flat // size
    return quotient, flat % size if size.value else flat - quotient * size


def reshaped(at: Position, have: Position, want: Position, extents: Mapping[str, Expr]) -> Position:
    """The same element's position in another shape. `extents` bound the coordinates."""
    old = [(x, size) for x, size in zip(at, have, strict=True) if size != ONE]
    new = [axis for axis, size in enumerate(want) if size != ONE]
    found = [ZERO] * len(want)
    while new:
        counts = itertools.product(range(1, len(old) + 1), range(1, len(new) + 1))
        matches = (
            (i, j)
            for i, j in counts
            if index.product(x[1] for x in old[:i]) == index.product(want[x] for x in new[:j])
        )
        i, j = next(matches, (len(old), len(new)))
        flat = address([x[0] for x in old[:i]], [x[1] for x in old[:i]])
        for axis in reversed(new[1:j]):
            flat, found[axis] = _divided(flat, want[axis], extents)
        found[new[0]], old, new = flat, old[i:], new[j:]
    return tuple(found)


def is_view(node: Node) -> bool:
    is_piece = node.target is operator.getitem and node.all_input_nodes[0].target in _SPLITS
    return is_piece or node.target in (*_VIEWS, *_SPLITS)


def base_of(node: Node) -> Node:
    """The node whose memory it may share. That is past any clone, as a rewrite may drop one."""
    while is_view(node) or getattr(node.target, "is_view", False):
        node = node.all_input_nodes[0]
    return node


def behind(node: Node, at: Position, extents: Mapping[str, Expr]) -> tuple[Node, Position] | None:
    """The operand of a view, and the position in it. None if that depends on a dynamic size."""
    view = node.all_input_nodes[0] if node.target is operator.getitem else node
    given = arguments(view)
    base, found = given["self"], list(at)
    shape = shape_of(base)
    if node.target in RESHAPES:
        return base, reshaped(at, shape_of(node), shape, extents)
    if node.target == aten.expand.default:
        return base, broadcast(at, shape)
    if node.target == aten.permute.default:
        order = [axis % len(at) for axis in given["dims"]]
        return base, tuple(at[order.index(axis)] for axis in range(len(at)))
    axis = given["dim"] % len(shape)
    start, step = given.get("start") or given.get("index") or 0, given.get("step", 1)
    if view is not node:
        earlier = value(view)[: node.args[1]]
        start = sum(x.shape[axis] if len(at) == len(shape) else 1 for x in earlier)
    if not isinstance(start, int) or not isinstance(step, int):
        return None
    if start < 0:
        if (size := shape[axis].value) is None:
            return None
        start = max(start + size, 0)
    if len(at) < len(shape):
        found.insert(axis, ZERO)
    found[axis] = found[axis] * step + start
    return base, tuple(found)
