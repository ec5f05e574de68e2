"""`scan` and `reduce`, by the author's own function."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

from torch.fx import Node

from wave_lang._codegen.passes.recompute import is_pointwise
from wave_lang._ir import dtypes, functions, index, ops
from wave_lang._ir.graph import combiner_of, location_of, op_of, operands_of, type_of
from wave_lang._ir.types import show
from wave_lang._language.ops.tiles import operand_and_dim
from wave_lang._language.symbols import IndexExpr
from wave_lang._language.tracer import Operand, Tile, current, is_number, taggable
from wave_lang.errors import DTypeError, KernelError, ShapeError, UnsupportedError

Tiles = TypeVar("Tiles", Tile, Sequence[Tile])


@taggable
def scan(
    combine: Callable[[Tiles, Tiles], Any],
    tiles: Tiles,
    dim: IndexExpr | None = None,
    reverse: bool = False,
    *,
    tag: str | None = None,
) -> Tiles:
    """Combine each element of the wave's tile with all that come before it along `dim`.

    `combine(earlier, later)` takes and gives a tile, or a tuple as `tiles` is. It must be
    elementwise and associative. With `reverse`, the higher coordinates are the earlier.
    """
    if not isinstance(reverse, bool):
        raise DTypeError(f"reverse is {reverse!r}", "pass True or False")
    own = _Combination("scan", combine, tiles, dim)
    trace, results = own.trace, []
    for position in range(own.combiner.width):
        op = ops.AssociativeScan(own.dim, trace.extent(own.dim), own.combiner, position, reverse)
        node = trace.add(op, *own.operands)
        in_order = ops.Broadcast(tuple(dict.fromkeys(own.dims + type_of(node).dims)))
        results.append(trace.add(in_order, node))
    return cast(Tiles, own.as_given(results))


@taggable
def reduce(
    combine: Callable[[Tiles, Tiles], Any],
    tiles: Tiles,
    init: Operand | Sequence[Operand],
    dim: IndexExpr | Sequence[IndexExpr] | None = None,
    *,
    tag: str | None = None,
) -> Tiles:
    """Combine `init` with every element of the wave's tile along `dim`, in order.

    `combine` is as for `scan`. Over several dimensions, the last varies fastest.
    """
    dims = list(dim) if isinstance(dim, Sequence) and dim else [dim]
    has_any = current().number(1, dtypes.i1)
    for one in reversed(dims):
        own = _Combination("reduce", combine, tiles, one)
        trace, limit = own.trace, own.trace.extent(own.dim)
        each = (
            ops.AssociativeReduce(own.dim, limit, own.combiner, i)
            for i in range(own.combiner.width)
        )
        totals = [trace.add(op, *own.operands) for op in each]
        tiles = cast(Tiles, own.as_given(totals))
        is_inside = trace.add(ops.Index(index.less(ops.coordinate(own.dim), limit), dtypes.i32))
        most = Tile(trace.add(ops.Reduce(own.dim, limit, functions.MAX), is_inside))
        has_any = (Tile(has_any) & (most > 0))._node
    first = own.like_tiles(init, "the init of reduce")
    for name in trace.dims(dims, "the dim of reduce"):
        if any(name in type_of(x).dims for x in first):
            raise ShapeError(
                f"the init of reduce has the reduced dimension {name}",
                f"give it the dimensions of the result, {show(type_of(totals[0]).dims)}",
            )
    pairs = zip(own.call(first, totals), first, strict=True)
    return cast(Tiles, own.as_given([trace.add(ops.Select(), has_any, *pair) for pair in pairs]))


class _Combination:
    """Traces the function once, on stand-ins for one element along the dimension."""

    def __init__(self, name: str, function: object, tiles: object, dim: object) -> None:
        self.trace = trace = current()
        self.name, self.function = name, _checked_function(name, function)
        self.is_tuple = isinstance(tiles, list | tuple)
        given = tiles if isinstance(tiles, list | tuple) and tiles else [tiles]
        self.nodes = [trace.node(x, f"an operand of {name}") for x in given]
        self.dims = ops.union(*(type_of(x).dims for x in self.nodes))
        whole = Tile(trace.add(ops.Broadcast(self.dims), self.nodes[0]))
        _, self.dim = operand_and_dim(name, whole, None, dim)
        others = ops.Broadcast(tuple(d for d in self.dims if d != self.dim))
        zeros = [trace.number(0, type_of(x).dtype) for x in self.nodes * 2]
        arguments, width = [trace.add(others, x) for x in zeros], len(self.nodes)
        results = self.call(arguments[:width], arguments[width:])
        self._require_elementwise(arguments)
        self.combiner, captured = combiner_of(arguments, results)
        self.operands = [*self.nodes, *captured]
        if any(self.dim in type_of(x).dims for x in captured):
            raise ShapeError(
                f"the function of {name} uses a tile from outside that varies along {self.dim}",
                "put that tile in the tuple, and have the function give its next value",
            )

    def as_given(self, nodes: Sequence[Node]) -> Tile | tuple[Tile, ...]:
        return tuple(map(Tile, nodes)) if self.is_tuple else Tile(nodes[0])

    def call(self, earlier: Sequence[Node], later: Sequence[Node]) -> list[Node]:
        found = self.function(self.as_given(earlier), self.as_given(later))
        return self.like_tiles(found, f"the result of the function of {self.name}")

    def like_tiles(self, values: object, what: str) -> list[Node]:
        listed = list(values) if isinstance(values, list | tuple) else [values]
        if len(listed) != len(self.nodes):
            raise KernelError(
                f"{what} has {len(listed)} values, but there are {len(self.nodes)} tiles",
                "give one value for each tile, in a tuple",
            )
        found = []
        for value, dtype in zip(listed, (type_of(x).dtype for x in self.nodes), strict=True):
            node = (
                self.trace.number(value, dtype)
                if is_number(value)
                else self.trace.node(value, what)
            )
            if type_of(node).dtype != dtype:
                raise DTypeError(
                    f"{what} has {type_of(node).dtype} in the place of a tile of {dtype}",
                    f"convert it with tkw.cast(x, tkl.{dtype})",
                )
            found.append(node)
        return found

    def _require_elementwise(self, arguments: Sequence[Node]) -> None:
        varying, nodes = set(arguments), list(arguments[0].graph.nodes)
        for node in nodes[nodes.index(arguments[-1]) + 1 :]:
            op = op_of(node)
            varying.update([node] if varying.intersection(operands_of(node)) else [])
            is_plain = is_pointwise(node) and all(name[0] == "#" for name in op.variables)
            if op.writes or op.is_structural or (node in varying and not is_plain):
                raise UnsupportedError(
                    f"the function of {self.name} must be elementwise, but has a {op.name}",
                    "use operators, tkw.select and elementwise functions, and do the rest outside",
                    location_of(node),
                )


def _checked_function(name: str, function: Any) -> Callable[..., object]:
    try:
        inspect.signature(function).bind(None, None)
    except TypeError:
        raise KernelError(
            f"the first argument of {name} must be a function of two values, earlier and later",
            f"write it like tkw.{name}(lambda a, b: a + b, x, ...); each is a tuple if x is one",
        ) from None
    except ValueError:
        pass  # a built-in function, such as max, has no signature
    return cast(Callable[..., object], function)
