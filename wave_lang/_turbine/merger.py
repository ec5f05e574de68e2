"""Moves the contents of one module into another."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

from wave_lang._export.mlir.building import body_of, free_name, ir, nested, symbol_names


def _constant_key(op: ir.Operation) -> tuple[ir.Attribute, ir.Attribute] | None:
    own = op.attributes
    if op.name != "util.global" or "is_mutable" in own or "initial_value" not in own:
        return None
    return own["initial_value"], own["type"]


def _rename_entry_points(operations: Sequence[ir.Operation], renamed: Collection[str]) -> None:
    """Kernels are linked into one library, so the function of a renamed one is renamed too."""
    names = set()
    for op in operations:
        name = op.attributes["sym_name"].value if op.name == "hal.executable.source" else ""
        if name in renamed and name.startswith("wave_"):
            export, inner, _ = body_of(op).operations
            for part in (export, *body_of(inner).operations):
                part.attributes["sym_name"] = op.attributes["sym_name"]
            names.add(name)
    for op in (x for parent in operations for x in nested(parent) if x.name == "flow.dispatch"):
        name = ir.SymbolRefAttr(op.attributes["entry_points"][0]).value[0]
        if name in names:
            with op.context:
                op.attributes["entry_points"] = ir.ArrayAttr.get(
                    [ir.SymbolRefAttr.get([name, name])]
                )


class Merger:
    """A symbol whose name is taken gets a new one, and equal constants are shared."""

    def __init__(
        self,
        source_module: ir.Operation | ir.Module,
        target_module: ir.Operation | ir.Module,
        *,
        user_rename_map: Mapping[str, str] | None = None,
        target_symbol_table: ir.SymbolTable | None = None,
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
        _rename_entry_points(moving, set(changed.values()))
        for op in moving:
            body_of(self._target).append(op)
            if self._table is not None and "sym_name" in op.attributes:
                self._table.insert(op)

    def translate_symbol(self, source_symbol_name: str) -> str:
        return self._names.get(source_symbol_name, source_symbol_name)
