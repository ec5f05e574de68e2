"""Moves the contents of one module into another."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from wave_lang.bindings.building import body_of, free_name, ir, symbol_names


def _constant_key(op: Any) -> tuple[Any, Any] | None:
    own = op.attributes
    if op.name != "util.global" or "is_mutable" in own or "initial_value" not in own:
        return None
    return own["initial_value"], own["type"]


class Merger:
    """A symbol whose name is taken gets a new one, and equal constants are shared."""

    def __init__(
        self,
        source_module: Any,
        target_module: Any,
        *,
        user_rename_map: Mapping[str, str] | None = None,
        target_symbol_table: Any = None,
    ) -> None:
        self._source, self._target = source_module.operation, target_module.operation
        self._wished, self._table = dict(user_rename_map or {}), target_symbol_table
        self._names: dict[str, str] = {}

    def merge(self) -> None:
        """Leaves the source empty."""
        present = [op.operation for op in body_of(self._target).operations]
        constants = {
            key: op.attributes["sym_name"].value for op in present if (key := _constant_key(op))
        }
        theirs, own = symbol_names(self._target), symbol_names(self._source)
        moving = []
        for op in [op.operation for op in body_of(self._source).operations]:
            if "sym_name" in op.attributes:
                old = op.attributes["sym_name"].value
                if shared := constants.get(_constant_key(op)):  # type: ignore[arg-type]
                    self._names[old] = shared
                    op.erase()
                    continue
                self._names[old] = free_name(theirs | (own - {old}), self._wished.get(old, old))
                theirs.add(self._names[old])
                op.attributes["sym_name"] = ir.StringAttr.get(self._names[old], op.context)
            moving.append(op)
        # In two steps, as a shared constant may have a name that the source uses for another.
        changed = {old: new for old, new in self._names.items() if old != new}
        for renames in (
            {x: f"{x}$moving" for x in changed},
            {f"{x}$moving": y for x, y in changed.items()},
        ):
            for old, new in renames.items():
                for op in moving:
                    ir.SymbolTable.replace_all_symbol_uses(old, new, op)
        for op in moving:
            body_of(self._target).append(op)
            if self._table is not None and "sym_name" in op.attributes:
                self._table.insert(op)

    def translate_symbol(self, source_symbol_name: str) -> str:
        return self._names.get(source_symbol_name, source_symbol_name)
