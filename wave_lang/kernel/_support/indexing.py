"""Symbols."""

from wave_lang.frontend.symbols import IndexExpr, IndexSymbol, index_symbol, sym

__all__ = ["IndexExpr", "IndexSymbol", "index_symbol", "sym"]
