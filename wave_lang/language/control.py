"""`set_symbol` and `conditional`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import sympy
from torch.fx import Node

from wave_lang._location import caller
from wave_lang.errors import DTypeError, KernelError, ShapeError
from wave_lang.frontend.symbols import IndexSymbol
from wave_lang.frontend.tracer import Tile, Trace, current, is_number
from wave_lang.ir import ops
from wave_lang.ir.graph import type_of
from wave_lang.ir.types import show


def _single(trace: Trace, value: Any, what: str) -> Node:
    node = trace.squeezed(trace.node(value, what), ())
    if dims := type_of(node).dims:
        raise ShapeError(
            f"{what} must have one element, but has dimensions {show(dims)}",
            f"reduce it, or give {dims[0]} tiles of size 1",
        )
    return node


def set_symbol(symbol: IndexSymbol, register_: Tile, *, tag: str | None = None) -> None:
    """Give the symbol this value, from here to the end of the enclosing loop or conditional.

    It holds in mappings, bounds, expressions and loop counts. If the symbol is a dimension, it is
    that dimension's new extent.
    """
    trace = current()
    if not isinstance(symbol, sympy.Symbol) or symbol.name.startswith("$"):
        raise DTypeError(f"set_symbol cannot set {symbol}", "pass a symbol such as tkl.sym.OFFSET")
    if symbol.name in trace.open_axes:
        raise KernelError(
            f"the extent of {symbol} is set inside a loop over it", "set it before the loop"
        )
    value = _single(trace, register_, f"the value for {symbol}")
    trace.resolver.set_symbols[symbol.name] = trace.let(symbol.name, value)


def conditional(condition: Any, *, tag: str | None = None) -> Callable[[Callable[[], Any]], None]:
    """Run the decorated function if a predicate of symbols, or a one-element tile, is not 0."""
    trace, at = current(), caller()
    if is_number(condition):
        test = trace.resolver.index(condition)
    else:
        test = trace.let("$condition", _single(trace, condition, "the condition"))

    def run(function: Callable[[], Any]) -> None:
        with trace.region() as body:
            if function() is not None:
                raise KernelError(
                    "a conditional has no results, but its function returns one",
                    "write the value inside it, or choose between values with tkw.select",
                    at,
                )
            trace.add(ops.Yield())
        trace.add(ops.Conditional(body, test))

    return run
