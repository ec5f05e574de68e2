"""Reads and writes at computed coordinates, without a mapping to spell out each time."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import sympy

from wave_lang._language.mapping import IndexMapping
from wave_lang._language.ops.memory import read, write
from wave_lang._language.symbols import IndexExpr, index_symbol
from wave_lang._language.tracer import Tile, current
from wave_lang._library.factory import Dims

Place = Mapping[IndexExpr, Any]
"""The coordinate, an expression or a tile, along each of a tensor's dimensions that is not `at`."""


def at(dim: IndexExpr) -> IndexExpr:
    """An element's own coordinate."""
    return index_symbol(f"$at.{dim}")


def _mapping(memory: Any, dims: Dims, place: Place, is_write: bool) -> dict[str, Any]:
    tile = {dim: IndexMapping.iterator(i) for i, dim in enumerate(dims)}
    iterators = {at(dim): iterator for dim, iterator in tile.items()}
    values: list[Tile] = []
    coordinates = {}
    for name in memory._buffer.dims:
        dim = current().symbolic(name)
        coordinate = place.get(dim, at(dim))
        if isinstance(coordinate, Tile):
            values.append(coordinate)
            coordinate = IndexMapping.dynamic_val(len(values) - 1)
        coordinates[dim] = sympy.sympify(coordinate).xreplace(iterators)
    sides = (tile, coordinates) if is_write else (coordinates, tile)
    return {"mapping": IndexMapping(len(dims), *sides), "mapping_dynamic_vals": values}


def load(memory: Any, dims: Dims, place: Place, tag: str | None = None) -> Tile:
    """A tile with these dimensions."""
    return read(memory, **_mapping(memory, dims, place, False), tag=tag)


def store(value: Tile, memory: Any, dims: Dims, place: Place) -> None:
    write(value, memory, **_mapping(memory, dims, place, True))
