"""Symbols."""

from __future__ import annotations

from collections.abc import Mapping
from contextvars import ContextVar

from wave_lang._language.symbols import (
    IndexExpr,
    IndexLike,
    IndexSymbol,
    Resolver,
    index_symbol,
    sym,
)
from wave_lang.errors import KernelError

__all__ = ["IndexExpr", "IndexSymbol", "IndexingContext", "index_symbol", "sym"]

_OPEN: ContextVar[tuple[IndexingContext, ...]] = ContextVar("indexing", default=())


class IndexingContext:
    """Values for symbols, for host code that evaluates expressions. Compiling uses only `subs`."""

    def __init__(self) -> None:
        self.subs: dict[IndexSymbol, IndexLike] = {}

    def __enter__(self) -> IndexingContext:
        _OPEN.set((*_OPEN.get(), self))
        return self

    def __exit__(self, *error: object) -> None:
        _OPEN.set(_OPEN.get()[:-1])

    @staticmethod
    def current() -> IndexingContext:
        if not _OPEN.get():
            raise KernelError("no IndexingContext is open", "use `with IndexingContext():`")
        return _OPEN.get()[-1]

    def set_subs(self, subs: Mapping[IndexSymbol, IndexLike]) -> None:
        self.subs = dict(subs)

    def bind_constant(self, sym: IndexSymbol, value: int) -> None:
        if self.subs.setdefault(sym, value) != value:
            raise KernelError(f"{sym} is {self.subs[sym]} already", "bind each symbol once")

    def finalize(self) -> None:
        """Resolve the values that are expressions of other symbols."""
        self.subs = {symbol: self.subs_expr(value) for symbol, value in self.subs.items()}

    def subs_expr(self, expr: IndexLike) -> IndexExpr:
        return Resolver({str(symbol): value for symbol, value in self.subs.items()}).expand(expr)

    def get_static_value(self, expr: IndexLike) -> int | None:
        value = self.subs_expr(expr)
        return int(value) if value.is_Integer else None
