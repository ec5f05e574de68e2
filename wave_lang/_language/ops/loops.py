"""`iterate`, counted or while a condition holds."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import sympy
from torch.fx import Graph, Node

from wave_lang._ir import dtypes, index, ops
from wave_lang._ir.graph import type_of
from wave_lang._ir.types import TileType, show
from wave_lang._language.constraints import TilingConstraint
from wave_lang._language.recording import Walk
from wave_lang._language.symbols import ITER_ARG, IndexExpr, IndexLike
from wave_lang._language.tracer import Operand, Tile, Trace, current, is_number
from wave_lang._location import Location, caller
from wave_lang.errors import DTypeError, KernelError, ShapeError, UnsupportedError

Body = Callable[[list[Node]], list[Node]]


def iterate(
    axis: IndexExpr,
    init_args: Sequence[Tile],
    step: IndexLike = 1,
    start: Operand | None = None,
    condition: IndexExpr | None = None,
    *,
    reverse: bool = False,
    tag: str | None = None,
) -> Callable[[Callable[..., object]], Any]:
    """Run the decorated function for every `step`-th tile of `axis`.

    It takes the carried values, which begin as `init_args`, and returns the next ones. Its name
    becomes the last ones: one tile, or a tuple of them. With `reverse`, the steps run backwards.

    With `start`, the axis begins there, and the function runs while `condition` holds. It gives
    the axis its next value with `set_symbol`.
    """
    trace, at = current(), caller()
    if (start is None) != (condition is None):
        raise KernelError(
            "a while loop needs both a start and a condition",
            "pass both; to move a counted loop, give its TilingConstraint a start=",
        )
    if not isinstance(reverse, bool) or (reverse and start is not None):
        raise KernelError(
            f"{'a while' if start is not None else 'a'} loop has reverse={reverse!r}",
            "pass True or False to a counted loop; a while loop goes where set_symbol says",
        )
    first = first_values(trace, init_args, "init_args")
    (name,) = trace.dims([axis], "the axis of iterate")

    def run(function: Callable[..., object]) -> Tile | tuple[Tile, ...]:
        if name in (*trace.open_axes, *trace.walks):
            raise KernelError(
                f"this loop over {name} is inside another", "iterate over another dimension", at
            )
        try:
            inspect.signature(function).bind(*first)
        except TypeError:
            raise KernelError(
                f"the loop carries {len(first)} values, but its function does not take that many",
                "give it one parameter for each item of init_args",
                at,
            ) from None

        def body(carried: list[Node]) -> list[Node]:
            returned = function(*map(Tile, carried))
            return next_values(trace, returned, list(map(type_of, first)), at, name)

        if start is None:
            stride = trace.resolver.count(step, "the step of iterate", at)
            return unpacked(_counted(trace, name, stride, reverse, first, body, tag))
        return unpacked(_while(trace, axis, start, condition, first, body, at))

    return run


def unpacked(results: Sequence[Node]) -> Tile | tuple[Tile, ...]:
    return Tile(results[0]) if len(results) == 1 else tuple(map(Tile, results))


def _loop(
    trace: Trace,
    make: Callable[[Graph], ops.Loop],
    first: Sequence[Node],
    body: Body,
    tag: object = None,
) -> list[Node]:
    slots = list(enumerate(map(type_of, first)))
    with trace.region() as region:
        trace.add(ops.Yield(), *body([trace.add(ops.Carried(*slot)) for slot in slots]))
    with trace.tagged(tag):
        loop = trace.add(make(region), *first)
    return [trace.add(ops.Result(*slot), loop) for slot in slots]


def repeat_while(trace: Trace, flag: Node, first: Sequence[Node], body: Body) -> list[Node]:
    """`body` takes the carried values. It returns whether to go on, and then the next ones."""
    return _loop(trace, ops.While, [flag, *first], lambda carried: body(carried[1:]))[1:]


def _counted(
    trace: Trace,
    axis: str,
    stride: int,
    reverse: bool,
    first: Sequence[Node],
    body: Body,
    tag: object,
) -> list[Node]:
    limit = trace.extent(axis)
    start, tiles = trace.tiling.steps(axis, limit)
    count = index.ceildiv(tiles, stride)
    trace.open_axes[axis] = len(trace.builder.regions)
    results = _loop(
        trace,
        lambda g: ops.Iterate(g, axis, limit, stride, start, count, reverse),
        first,
        body,
        tag,
    )
    del trace.open_axes[axis]
    return results


def _while(
    trace: Trace,
    axis: IndexExpr,
    start: Operand,
    condition: IndexExpr,
    first: Sequence[Node],
    body: Body,
    at: Location | None,
) -> list[Node]:
    resolver = trace.resolver
    if not isinstance(axis, sympy.Symbol) or not is_number(condition):
        raise DTypeError(
            "a while loop needs a symbol as its axis, and a condition made of symbols",
            "write it like iterate(I, start=zero, condition=I < LIMIT, init_args=[])",
            at,
        )
    if trace.conditions:
        raise UnsupportedError(
            "a while loop is inside a conditional that differs from element to element",
            "reduce that condition to one element",
            at,
        )
    name, outer = axis.name, dict(resolver.set_symbols)
    if trace.tiling.loops.setdefault(name, TilingConstraint(axis)).tile_size is None:
        trace.unit_dims |= {name}
    trace.walked.add(name)
    used = sorted(s.name for s in getattr(condition, "free_symbols", ()) if ITER_ARG in s.name)
    positions = [int(symbol.removeprefix(ITER_ARG)) for symbol in used]
    if any(position >= len(first) or position < 0 for position in positions):
        raise KernelError(
            f"the condition uses GET_ITER_ARG({max(positions)}), of {len(first)} carried values",
            "count init_args from 0",
            at,
        )

    def goes_on(where: Node, carried: Sequence[Node]) -> Node:
        bound = {symbol: ops.operand(i) for i, symbol in enumerate([name, *used])}
        with resolver.as_if(outer):
            holds = 1 - index.equal(resolver.index(condition, at, bound), 0)
        flag = trace.add(ops.Index(holds, dtypes.i1), where, *(carried[i] for i in positions))
        return _single(trace, flag, "the condition", at)

    def step(carried: list[Node]) -> list[Node]:
        here = resolver.set_symbols[name] = trace.let(name, carried[0])
        trace.walks[name] = Walk(here * trace.tiling.step_size(name), outer)
        values = body(carried[1:])
        del trace.walks[name]
        if resolver.set_symbols[name] == here and not used:
            raise KernelError(
                f"the loop never changes {name}, so it would not end",
                f"end its function with tkw.set_symbol({name}, next_value)",
                at,
            )
        following = trace.add(ops.Index(resolver.set_symbols[name], dtypes.i64))
        following = _single(trace, following, f"the next value of {name}", at)
        return [goes_on(following, values), following, *values]

    begin = trace.number(start, dtypes.i64) if is_number(start) else trace.node(start, "the start")
    ops.require_integers("the start of iterate", [type_of(begin)])
    begin = trace.add(ops.Cast(dtypes.i64), _single(trace, begin, "the start", at))
    return repeat_while(trace, goes_on(begin, first), [begin, *first], step)[1:]


def _single(trace: Trace, node: Node, what: str, at: Location | None) -> Node:
    node = trace.squeezed(node, ())
    if dims := type_of(node).dims:
        raise ShapeError(
            f"{what} of a while loop must have one element, but has dimensions {show(dims)}",
            f"reduce it, or give {dims[0]} tiles of size 1",
            at,
        )
    return node


def first_values(trace: Trace, values: object, what: str) -> list[Node]:
    if not isinstance(values, list | tuple):
        raise DTypeError(f"{what} must be a list of tiles", f"write {what}=[acc]")
    return [trace.node(value, f"an item of {what}") for value in values]


def next_values(
    trace: Trace, returned: object, slots: Sequence[TileType], at: Location | None, axis: str = ""
) -> list[Node]:
    if not isinstance(returned, list | tuple):
        returned = [] if returned is None else [returned]
    if len(returned) != len(slots):
        raise KernelError(
            f"the body carries {len(slots)} values, but its function returns {len(returned)}",
            "return one value for each item of init_args or else_return",
            at,
        )
    nodes = []
    for position, (value, slot) in enumerate(zip(returned, slots, strict=True)):
        node = trace.squeezed(trace.node(value, "a value that the body returns"), slot.dims)
        found = type_of(node)
        problem = f"carried value {position} begins as {slot} but is returned as {found}"
        if found.dtype != slot.dtype:
            raise DTypeError(problem, f"convert it with tkw.cast(x, tkl.{slot.dtype})", at)
        if axis in found.dims and axis not in slot.dims:
            raise ShapeError(
                f"{problem}, since a step takes a whole tile of {axis} at once",
                f"for a recurrence along {axis}, use tkw.scan(combine, tiles, dim={axis}), or take "
                f"one element in each step, with tkw.TilingConstraint({axis}, 1); for a total, "
                f"reduce along {axis}",
                at,
            )
        if not set(found.dims) <= set(slot.dims):
            raise ShapeError(problem, "reduce the extra dimension, or add it to the init", at)
        nodes.append(node)
    return nodes
