"""Operations that make, reshape, reduce and multiply tiles."""

import builtins
from collections.abc import Callable, Sequence
from functools import partial

import sympy
from torch.fx import Node

from wave_lang._ir import dtypes, functions, ops
from wave_lang._ir.dtypes import DataType
from wave_lang._ir.functions import Reduction
from wave_lang._ir.graph import type_of
from wave_lang._ir.types import show
from wave_lang._language.annotations import split_subscript
from wave_lang._language.constraints import (
    MMAKind,
    check_mma_type,
)
from wave_lang._language.symbols import IndexExpr, IndexLike
from wave_lang._language.tracer import Operand, Tile, current, taggable
from wave_lang.errors import KernelError, ShapeError, UnsupportedError

Shape = Sequence[IndexExpr]
Along = IndexExpr | Shape | None
"""The dimension of a reduction, or several."""


@taggable
def scalar(value: float | IndexExpr, dtype: DataType, *, tag: str | None = None) -> Tile:
    """A tile without dimensions, from a number or an expression of symbols."""
    return Tile(current().number(value, dtype))


@taggable
def register(
    shape: Shape, dtype: DataType, value: float | IndexExpr, *, tag: str | None = None
) -> Tile:
    """A tile filled with a number or an expression of symbols."""
    return broadcast(scalar(value, dtype), shape)


class Register:
    """`Register[*dims, dtype](value)` is a tile filled with `value`. It also annotates tiles."""

    def __class_getitem__(cls, items: object) -> Callable[..., Tile]:
        return partial(register, *split_subscript("Register", items))


@taggable
def broadcast(arg: Tile, target_shape: Shape, *, tag: str | None = None) -> Tile:
    """Repeat a tile along the dimensions that it lacks."""
    trace = current()
    dims = trace.dims(target_shape, "the shape")
    node = trace.squeezed(trace.node(arg, "the operand of broadcast"), dims)
    return Tile(trace.add(ops.Broadcast(dims), node))


@taggable
def permute(arg: Tile, target_shape: Shape, *, tag: str | None = None) -> Tile:
    """Reorder a tile's dimensions."""
    trace = current()
    have = type_of(trace.node(arg, "the operand of permute")).dims
    want = trace.dims(target_shape, "the shape")
    if not trace.unit_dims >= set(have) ^ set(want):
        raise ShapeError(
            f"{show(want)} is not a reordering of {show(have)}",
            "list the same dimensions; tkw.broadcast adds new ones",
        )
    return broadcast(arg, target_shape)


def reshape(
    args: Tile | Sequence[Tile], target_vector_shape: object, *, tag: str | None = None
) -> Tile:
    """Regroups a GPU thread's vectors, so on a whole tile it does nothing."""
    tiles = args if isinstance(args, list | tuple) else [args]
    if len(tiles) != 1:
        raise UnsupportedError(f"reshape got {len(tiles)} tiles to join", "pass one tile")
    return Tile(current().node(tiles[0], "the operand of reshape"))


@taggable
def self_index(
    dim: IndexExpr,
    dtype: DataType,
    elements_per_thread: IndexLike | None = None,
    *,
    tag: str | None = None,
) -> Tile:
    """The coordinates of the current tile along `dim`."""
    trace = current()
    (name,) = trace.dims([dim], "self_index")
    return Tile(trace.add(ops.Index(ops.coordinate(name), trace.dtype(dtype))))


@taggable
def apply_expr(
    register_: Tile | Sequence[Tile], expr: Callable[..., IndexLike], *, tag: str | None = None
) -> Tile:
    """Evaluate `expr`, a function of one symbol per integer tile, for each element.

    The arithmetic is sympy's, in 64 bits. The result has the first tile's dtype.
    """
    trace = current()
    values = register_ if isinstance(register_, list | tuple) and register_ else [register_]
    nodes = [trace.node(value, "an operand of apply_expr") for value in values]
    bound = {f"$operand{i}": ops.operand(i) for i in range(len(nodes))}
    try:
        result = expr(*(sympy.Symbol(name, integer=True) for name in bound))
    except TypeError as error:
        raise KernelError(
            f"the function of apply_expr failed on {len(nodes)} sympy symbols: {error}",
            "take one parameter for each tile, and use sympy.Piecewise, Min, Max, & and | "
            "in place of Python's if, min, max, and, or",
        ) from error
    op = ops.Index(trace.resolver.index(result, bound=bound), type_of(nodes[0]).dtype)
    node = trace.add(op, *nodes)
    is_boolean = isinstance(result, sympy.logic.boolalg.Boolean | bool)
    if is_boolean and not isinstance(result, sympy.Symbol):
        trace.predicates.add(node)
    return Tile(node)


def operand_and_dim(
    reduction: object, arg: Tile, init: Operand | None, dim: IndexExpr | None
) -> tuple[Node, str]:
    trace = current()
    node = trace.node(arg, f"the operand of {reduction}")
    dims = type_of(node).dims
    verb = "reduce" if isinstance(reduction, Reduction) else "work along"
    if dim is None:
        hint = "; the second argument is init" if isinstance(init, sympy.Symbol) else ""
        raise ShapeError(
            f"{reduction} is not told which of {show(dims)} to {verb}{hint}",
            f"pass dim={dims[-1] if dims else '...'}",
        )
    (name,) = trace.dims([dim], f"the dim of {reduction}")
    if name not in dims:
        raise ShapeError(
            f"{reduction} is along {name}, but the tile has dimensions {show(dims)}",
            f"{verb} one of those, or broadcast the tile first",
        )
    return node, name


def _reduce(reduction: Reduction, arg: Tile, init: Operand | None, dim: Along, block: bool) -> Tile:
    """Over several dimensions, a narrow float is still rounded only once."""
    trace, dims = current(), list(dim) if isinstance(dim, Sequence) and dim else [dim]
    node, names = trace.node(arg, f"the operand of {reduction}"), []
    dtype = type_of(node).dtype
    node = trace.add(ops.Cast(dtypes.widened(dtype)), node) if len(dims) > 1 else node
    for one in dims:
        node, name = operand_and_dim(reduction, Tile(node), init, one)
        node = trace.add(ops.Reduce(name, trace.extent(name), reduction, block=bool(block)), node)
        names.append(name)
    result = Tile(trace.add(ops.Cast(dtype), node) if len(dims) > 1 else node)
    for name in (x for x in names if isinstance(init, Tile) and x in type_of(init._node).dims):
        raise ShapeError(
            f"the init of {reduction} has the reduced dimension {name}",
            f"give it the dimensions of the result, {show(type_of(result._node).dims)}",
        )
    return result if init is None else trace.apply(reduction.combine, init, result)


@taggable
def sum(
    arg: Tile,
    init: Operand | None = None,
    dim: Along = None,
    block: bool = False,
    *,
    tag: str | None = None,
) -> Tile:
    """Add up the tile along `dim`, and add `init`. `block` also joins the workgroup's waves."""
    return _reduce(functions.SUM, arg, init, dim, block)


@taggable
def max(
    arg: Tile,
    init: Operand | None = None,
    dim: Along = None,
    block: bool = False,
    *,
    tag: str | None = None,
) -> Tile:
    """The largest of the tile along `dim` and of `init`. NaN wins."""
    return _reduce(functions.MAX, arg, init, dim, block)


@taggable
def min(
    arg: Tile,
    init: Operand | None = None,
    dim: Along = None,
    block: bool = False,
    *,
    tag: str | None = None,
) -> Tile:
    """The smallest of the tile along `dim` and of `init`. NaN wins."""
    return _reduce(functions.MIN, arg, init, dim, block)


@taggable
def cumsum(
    arg: Tile,
    init: Operand | None = None,
    dim: IndexExpr | None = None,
    block: bool = False,
    *,
    tag: str | None = None,
) -> Tile:
    """The inclusive prefix sums along `dim`, plus `init`. `block` runs on through the waves."""
    trace = current()
    node, name = operand_and_dim("cumsum", arg, init, dim)
    sums = trace.add(ops.Scan(name, trace.extent(name), block=bool(block)), node)
    result = Tile(trace.add(ops.Broadcast(type_of(node).dims), sums))
    return result if init is None else result + init


@taggable
def mma(
    lhs: Tile,
    rhs: Tile,
    acc: Tile,
    mma_type: MMAKind | None = None,
    *,
    tag: str | None = None,
) -> Tile:
    """`acc + sum(lhs * rhs)` along the dimension that both operands have and `acc` lacks."""
    trace = current()
    check_mma_type(mma_type)
    left, right = (trace.node(x, "an operand of mma") for x in (lhs, rhs))
    accumulator = trace.node(acc, "the accumulator of mma")
    left_dims, right_dims, dims = (type_of(x).dims for x in (left, right, accumulator))
    shared = [d for d in left_dims if d in right_dims and d not in dims]
    wide = [d for d in shared if d not in trace.unit_dims]
    if not shared or len(wide) > 1:
        raise ShapeError(
            f"mma of {show(left_dims)} and {show(right_dims)} into {show(dims)} "
            f"has {len(wide)} dimensions to contract",
            "exactly one must be in both operands and not in the accumulator, "
            "as K is in [M, K] and [N, K] into [M, N]",
        )
    dim = builtins.max(reversed(shared), key=lambda d: (d in wide, d in trace.open_axes))
    left, right = (trace.squeezed(x, (*dims, dim)) for x in (left, right))
    op = ops.Mma(dim, trace.extent(dim), dims, str(mma_type) if mma_type else None)
    return Tile(trace.add(op, left, right, accumulator))
