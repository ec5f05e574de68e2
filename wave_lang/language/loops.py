"""`iterate`."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any

from torch.fx import Node

from wave_lang._location import Location, caller
from wave_lang.errors import DTypeError, KernelError, ShapeError, UnsupportedError
from wave_lang.frontend.symbols import IndexExpr
from wave_lang.frontend.tracer import Tile, Trace, current
from wave_lang.ir import ops
from wave_lang.ir.graph import type_of
from wave_lang.ir.types import TileType


def iterate(
    axis: IndexExpr,
    init_args: Sequence[Tile],
    step: Any = 1,
    start: Any = None,
    condition: Any = None,
    *,
    tag: str | None = None,
) -> Callable[[Callable[..., Any]], Any]:
    """Run the decorated function for every `step`-th tile of `axis`.

    It takes the carried values, which begin as `init_args`, and returns the next ones. Its name
    becomes the last ones: one tile, or a tuple of several.
    """
    trace, at = current(), caller()
    if start is not None or condition is not None:
        raise UnsupportedError(
            "iterate has no while form",
            "give the TilingConstraint a start= and an iters= instead",
        )
    if not isinstance(init_args, list | tuple):
        raise DTypeError("init_args must be a list of tiles", "write init_args=[acc]")
    (name,) = trace.dims([axis], "the axis of iterate")
    stride = trace.resolver.count(step, "the step of iterate", at)
    first = [trace.node(value, "an item of init_args") for value in init_args]
    slots = [type_of(node) for node in first]

    def run(function: Callable[..., Any]) -> Any:
        if name in trace.open_axes:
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
        trace.open_axes.append(name)
        with trace.region() as body:
            carried = [Tile(trace.add(ops.Carried(i, slot))) for i, slot in enumerate(slots)]
            trace.add(ops.Yield(), *_next_values(trace, function(*carried), slots, at))
        trace.open_axes.pop()
        loop = trace.add(ops.Iterate(body, name, trace.extent(name), stride), *first)
        results = tuple(Tile(trace.add(ops.Result(i, s), loop)) for i, s in enumerate(slots))
        return results[0] if len(results) == 1 else results

    return run


def _next_values(
    trace: Trace, returned: Any, slots: Sequence[TileType], at: Location | None
) -> list[Node]:
    if not isinstance(returned, list | tuple):
        returned = [] if returned is None else [returned]
    if len(returned) != len(slots):
        raise KernelError(
            f"the loop carries {len(slots)} values, but its function returns {len(returned)}",
            "return one value for each item of init_args",
            at,
        )
    nodes = []
    for position, (value, slot) in enumerate(zip(returned, slots, strict=True)):
        node = trace.squeezed(trace.node(value, "a value that the loop returns"), slot.dims)
        found = type_of(node)
        problem = f"carried value {position} begins as {slot} but is returned as {found}"
        if found.dtype != slot.dtype:
            raise DTypeError(problem, f"convert it with tkw.cast(x, tkl.{slot.dtype})", at)
        if not set(found.dims) <= set(slot.dims):
            raise ShapeError(problem, "reduce the extra dimension, or add it to the init", at)
        nodes.append(node)
    return nodes
