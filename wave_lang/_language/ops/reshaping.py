"""Slices, `flatten`, `split` and the like, which give a tile's elements other coordinates.

Each is a `Take`. Where its operand is computed elementwise from reads, the reads move instead.
"""

import numbers
from collections.abc import Sequence
from typing import Any

import sympy
from torch.fx import Node

from wave_lang._ir import dtypes, index, ops
from wave_lang._ir.graph import type_of
from wave_lang._ir.index import Expr
from wave_lang._ir.types import Dims, show
from wave_lang._language.ops.control import require
from wave_lang._language.ops.tiles import operand_and_dim
from wave_lang._language.symbols import IndexExpr, IndexLike, literal_size
from wave_lang._language.tracer import Tile, Trace, current, taggable
from wave_lang.errors import ShapeError, UnsupportedError


def _taken(trace: Trace, node: Node, at: ops.Places, new: Dims) -> Node:
    """The `new` dimensions stand where the first of the old ones did."""
    dims, old = type_of(node).dims, [dim for dim, _ in at]
    for dim in (d for d in new if d in dims and d not in old):
        raise ShapeError(
            f"a tile with the dimensions {show(dims)} would get {dim} a second time",
            "name one of them by a symbol of its own, as tkw.narrow lets you",
        )
    first = min(map(dims.index, old))
    order = (*dims[:first], *new, *(dim for dim in dims[first:] if dim not in old))
    return trace.add(ops.Broadcast(order), trace.add(ops.Take(at, must_hit=True), node))


def _require_product(trace: Trace, what: str, whole: str, parts: Dims) -> None:
    product = index.product(map(trace.extent, parts))
    problem = f"{what} needs {whole} to be as long as {' times '.join(parts)}"
    require(trace, index.equal(trace.extent(whole), product), problem, "make those sizes agree")


@taggable
def unflatten(
    tile: Tile, dim: IndexExpr, sizes: Sequence[IndexLike], *, tag: str | None = None
) -> Tile:
    """Make several dimensions of one. The last varies fastest, and one of them may be -1."""
    trace = current()
    node, name = operand_and_dim("unflatten", tile, None, dim)
    if isinstance(sizes, Sequence) and list(sizes).count(-1) == 1:
        rest = trace.symbolic(name) / sympy.Mul(*(x for x in sizes if x != -1))
        sizes = [(int(rest) if rest.is_Integer else rest) if x == -1 else x for x in sizes]
    parts, at = trace.dims(sizes, "the sizes of unflatten"), index.ZERO
    _require_product(trace, "unflatten", name, parts)
    for part in parts:
        at = at * trace.extent(part) + ops.coordinate(part)
    return Tile(_taken(trace, node, ((name, at),), parts))


@taggable
def flatten(
    tile: Tile, dims: Sequence[IndexExpr], into: IndexLike, *, tag: str | None = None
) -> Tile:
    """Make one dimension of several, of which the last varies fastest."""
    trace = current()
    node, parts = (
        trace.node(tile, "the operand of flatten"),
        trace.dims(dims, "the dims of flatten"),
    )
    if not parts or not set(parts) <= set(type_of(node).dims):
        raise ShapeError(
            f"flatten is of {show(parts)}, but the tile has dimensions {show(type_of(node).dims)}",
            "list some of those, or broadcast the tile first",
        )
    (name,) = trace.dims([into], "the result of flatten")
    _require_product(trace, "flatten", name, parts)
    places, rest = [], ops.coordinate(name)
    for part in reversed(parts[1:]):
        places.append((part, rest % trace.extent(part)))
        rest //= trace.extent(part)
    return Tile(_taken(trace, node, ((parts[0], rest), *reversed(places)), (name,)))


@taggable
def narrow(
    tile: Tile,
    dim: IndexExpr,
    start: IndexLike,
    length: IndexLike,
    step: int = 1,
    *,
    tag: str | None = None,
) -> Tile:
    """Every `step`-th element along `dim` from `start` on. `length` is their new dimension."""
    trace = current()
    node, name = operand_and_dim("a slice", tile, None, dim)
    if not isinstance(step, int) or not step:
        raise ShapeError(f"the step of a slice is {step!r}", "give a whole number other than 0")
    (new,) = trace.dims([length], "the length of a slice")
    first, count = trace.resolver.index(start), trace.extent(new)
    ends = index.product(_is_inside(trace, x, name) for x in (first, first + (count - 1) * step))
    problem = f"a slice of {new} elements from {start} does not lie within {name}"
    require(trace, index.maximum(ends, index.less(count, 1)), problem, "make it shorter")
    return Tile(_taken(trace, node, ((name, first + ops.coordinate(new) * step),), (new,)))


def _is_inside(trace: Trace, at: Expr, dim: str) -> Expr:
    return index.less(-1, at) * index.less(at, trace.extent(dim))


def _last_unless(dim: IndexExpr | None, tile: Tile, what: str) -> IndexExpr | None:
    dims = type_of(current().node(tile, f"the operand of {what}")).dims
    return current().symbolic(dims[-1]) if dim is None and dims else dim


@taggable
def split(tile: Tile, dim: IndexExpr | None = None, *, tag: str | None = None) -> tuple[Tile, Tile]:
    """The elements at even and at odd coordinates of `dim`, or of the last. They have `dim / 2`."""
    trace = current()
    node, name = operand_and_dim("split", tile, None, _last_unless(dim, tile, "split"))
    (half,) = trace.dims([_named(trace, _size(trace, name) / 2)], "half of the dim")
    is_even = index.equal(trace.extent(name), 2 * trace.extent(half))
    require(trace, is_even, f"split needs {name} to be even", "pass pairs of elements")
    even, odd = (((name, 2 * ops.coordinate(half) + i),) for i in range(2))
    return Tile(_taken(trace, node, even, (half,))), Tile(_taken(trace, node, odd, (half,)))


@taggable
def join(even: Tile, odd: Tile, dim: IndexExpr | None = None, *, tag: str | None = None) -> Tile:
    """Undoes `split`: the two take turns along `dim`, or the last. The result has `2 * dim`."""
    trace = current()
    nodes = [trace.node(x, "an operand of join") for x in (even, odd)]
    both = ops.Broadcast(ops.union(*(type_of(x).dims for x in nodes)))
    first, second = (Tile(trace.add(both, x)) for x in nodes)
    _, half = operand_and_dim("join", first, None, _last_unless(dim, first, "join"))
    (name,) = trace.dims([_named(trace, _plain(_size(trace, half)) * 2)], "twice the dim")
    is_twice = index.equal(trace.extent(name), 2 * trace.extent(half))
    require(trace, is_twice, f"join needs {name} to be twice {half}", f"make {name} even")
    at = ((half, ops.coordinate(name) // 2),)
    is_even = trace.add(ops.Index(index.equal(ops.coordinate(name) % 2, 0), dtypes.i1))
    choices = (_taken(trace, x._node, at, (name,)) for x in (first, second))
    return Tile(trace.add(ops.Select(), is_even, *choices))


def _size(trace: Trace, dim: str) -> IndexExpr:
    size = literal_size(trace.symbolic(dim))
    return trace.symbolic(dim) if size is None else sympy.Integer(size)


def _plain(size: IndexExpr) -> IndexExpr:
    return size.replace(sympy.floor, lambda x: x).replace(sympy.ceiling, lambda x: x)


def _named(trace: Trace, size: IndexExpr) -> IndexLike:
    """A dimension of this size. `D / 2`, `D // 2` and `D - D // 2` are all the first one met."""
    if size.is_number:
        return int(size)
    known = (dim for dim, _ in trace.symbolic_dims.values() if _plain(dim) == _plain(size))
    return next(known, size)


def subscripted(tile: Tile, key: Any) -> Tile:
    """`tile[key]`, by position."""
    trace = current()
    dims = type_of(trace.node(tile, "the operand of []")).dims
    items = list(key) if isinstance(key, tuple) else [key]
    for item in items:
        _check_subscript(item)
    gaps = [position for position, item in enumerate(items) if item is ...]
    if len(gaps) > 1 or len(items) - len(gaps) > len(dims):
        raise ShapeError(
            f"a tile with the dimensions {show(dims)} has {len(items)} subscripts",
            "give at most one for each dimension, and at most one ...",
        )
    if gaps:
        items[gaps[0] : gaps[0] + 1] = [slice(None)] * (len(dims) + 1 - len(items))
    for dim, item in zip(dims, items, strict=False):
        tile = (_sliced if isinstance(item, slice) else _element)(trace, tile, dim, item)
    return tile


def _check_subscript(item: object) -> None:
    if item is None:
        raise UnsupportedError(
            "a tile has None as a subscript",
            "leave it out: tiles broadcast by the names of their dimensions",
        )
    parts = (item.start, item.stop, item.step) if isinstance(item, slice) else (item,)
    for part in (x for x in parts if x is not None and x is not ...):
        if not isinstance(part, numbers.Integral | sympy.Expr) or isinstance(part, bool):
            raise UnsupportedError(
                f"a tile has a subscript of type {type(part).__name__}",
                "use numbers, symbols and slices of them; gather with tkw.read(x, at={N: places})",
            )


def _counted(position: IndexLike, size: IndexExpr) -> IndexExpr:
    """From the end, if it is negative."""
    position = sympy.sympify(position)
    return (
        position + size if position.could_extract_minus_sign() and not position.is_Add else position
    )


def _element(trace: Trace, tile: Tile, dim: str, position: IndexLike) -> Tile:
    at = trace.resolver.index(_counted(position, _size(trace, dim)))
    problem = f"the subscript {position} does not lie within {dim}"
    require(trace, _is_inside(trace, at, dim), problem, "make it smaller")
    return Tile(_taken(trace, tile._node, ((dim, at),), ()))


def _sliced(trace: Trace, tile: Tile, dim: str, part: slice) -> Tile:
    size, step = _size(trace, dim), 1 if part.step is None else part.step
    if not isinstance(step, int) or not step:
        return narrow(tile, trace.symbolic(dim), 0, size, step)
    first, end = (0, size) if step > 0 else (size - 1, -1)
    start = sympy.sympify(first) if part.start is None else _counted(part.start, size)
    stop = sympy.sympify(end) if part.stop is None else _counted(part.stop, size)
    if (start, stop, step) == (0, size, 1):
        return tile
    length = sympy.ceiling((stop - start) / step)
    is_one_of_each = stop == size and start.is_Integer and 0 <= start < step and not size.is_number
    new = (
        trace.symbolic(dim)
        if length == size
        else _named(trace, size / step if is_one_of_each else length)
    )
    exact, named = trace.resolver.index(length), trace.resolver.index(new)
    problem = f"a slice of {dim} has {length} elements, and is given the dimension {new}"
    cure = "name its dimension yourself, with tkw.narrow(tile, dim, start, length, step)"
    require(trace, index.equal(exact, named), problem, cure)
    return narrow(tile, trace.symbolic(dim), start, new, step)
