"""`set_symbol`, `conditional` and `check`."""

from collections.abc import Callable, Sequence
from typing import Any

import sympy
from torch.fx import Node

from wave_lang._ir import dtypes, index, ops
from wave_lang._ir.graph import type_of
from wave_lang._ir.index import Expr
from wave_lang._language.ops.loops import first_values, next_values, repeat_while, unpacked
from wave_lang._language.symbols import LANE, IndexSymbol
from wave_lang._language.tracer import Operand, Tile, Trace, current, is_number, taggable
from wave_lang._location import caller
from wave_lang.errors import DTypeError, KernelError, ShapeError


def set_symbol(symbol: IndexSymbol, register_: Tile, *, tag: str | None = None) -> None:
    """Give the symbol this value, from here to the end of the enclosing loop or conditional.

    It holds in mappings, bounds, expressions and loop counts. If the symbol is a dimension, it is
    that dimension's new extent; if it is the axis of a while loop, it is the axis's next value.
    A tile of several elements gives each element of an access or an expression its own value.
    """
    trace = current()
    if not isinstance(symbol, sympy.Symbol) or symbol.name.startswith("$"):
        raise DTypeError(f"set_symbol cannot set {symbol}", "pass a symbol such as tkl.sym.OFFSET")
    name = symbol.name
    if name in trace.open_axes:
        raise KernelError(
            f"the extent of {symbol} is set inside a loop over it", "set it before the loop"
        )
    value = trace.let(name, trace.node(register_, f"the value for {symbol}"))
    trace.resolver.set_symbols[name] = value
    is_single = trace.tiling.vector_shapes.get(name) == 1 and not trace.tiling.is_tiled(name)
    if trace.varies(value) and is_single:
        # The symbol is no extent here, but a coordinate for each element.
        trace.tiling.batch_dims.add(name)
        trace.unit_dims |= {name}
        trace.unmasked_dims |= {name}


def conditional(
    condition: Operand, else_return: Sequence[Tile] | None = None, *, tag: str | None = None
) -> Callable[[Callable[[], object]], Any]:
    """Run the decorated function where a predicate of symbols, or a tile, is not 0.

    With `else_return`, the function's name becomes what it returns, or else those tiles.
    """
    trace, at = current(), caller()
    if is_number(condition):
        test = trace.resolver.index(condition)
    else:
        test = trace.let("$condition", trace.node(condition, "the condition"))
    holds = 1 - index.equal(test, 0)
    defaults = first_values(trace, [] if else_return is None else else_return, "else_return")

    def run(function: Callable[[], object]) -> Tile | tuple[Tile, ...] | None:
        def results() -> list[Node]:
            returned = function()
            if returned is not None and not defaults:
                raise KernelError(
                    "a conditional has no results, but its function returns one",
                    "write the value inside it, or pass else_return=[value otherwise]",
                    at,
                )
            return next_values(trace, returned, list(map(type_of, defaults)), at)

        if not defaults and not trace.varies(test):
            with trace.region() as body:
                trace.add(ops.Yield(), *results())
            trace.add(ops.Conditional(body, test))
            return None
        flag = trace.add(ops.Index(holds, dtypes.i1))
        if not trace.varies(test):
            done = trace.number(0, dtypes.i1)
            return unpacked(repeat_while(trace, flag, defaults, lambda _: [done, *results()]))
        trace.conditions.append(holds)
        with trace.resolver.as_if(trace.resolver.set_symbols):
            pairs = list(zip(results(), defaults, strict=True))
        trace.conditions.pop()
        return unpacked([trace.add(ops.Select(), flag, *pair) for pair in pairs]) if pairs else None

    return run


def require(trace: Trace, holds: Expr, problem: str, cure: str) -> None:
    """A fact of sizes: it is checked now if they are known, and else in each call."""
    if holds == index.ZERO:
        raise ShapeError(problem, cure)
    if holds != index.ONE:
        trace.add(ops.Check.of((), (), index.equal(holds, 0), problem, cure))


@taggable
def check(condition: Operand, message: str, *, tag: str | None = None) -> None:
    """Make the call raise `CheckError` if a tile, or a predicate of symbols, is 0 anywhere.

    Padding is not checked, nor is what an enclosing conditional leaves out. The kernel runs on to
    its end. On a GPU, a later call raises.
    """
    trace = current()
    if not isinstance(message, str):
        raise DTypeError(
            f"the message of check is of type {type(message).__name__}",
            'write it like tkw.check(x >= 0, "x is negative")',
        )
    if is_number(condition):
        holds = 1 - index.equal(trace.resolver.index(condition), 0)
        if holds == index.ONE:
            return
        node = trace.add(ops.Index(holds, dtypes.i1))
    else:
        node = trace.add(ops.Cast(dtypes.i1), trace.node(condition, "the condition of check"))
    own = type_of(node).dims
    dims = tuple(dim for dim in ops.union(own, trace.conditioned_dims()) if dim != LANE)
    bounds = tuple((dim, trace.extent(dim)) for dim in dims if dim not in trace.unmasked_dims)
    trace.add(ops.Check.of(dims, bounds, index.equal(ops.operand(0), 0), message), node)
