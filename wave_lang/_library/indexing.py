"""Reads and writes at computed coordinates, without a mapping to spell out each time."""

import functools
from collections.abc import Mapping
from dataclasses import replace

import sympy

from wave_lang._ir import ops
from wave_lang._ir.graph import op_as
from wave_lang._language.annotations import Memory
from wave_lang._language.mapping import IndexMapping
from wave_lang._language.ops.memory import buffer_of, read, write
from wave_lang._language.symbols import IndexExpr, IndexLike, index_symbol
from wave_lang._language.tracer import Tile, current
from wave_lang._library.factory import Dims

Place = Mapping[IndexExpr, IndexLike | Tile]
"""The coordinate, an expression or a tile, along each of a tensor's dimensions that is not `at`."""


@functools.lru_cache(1024)
def at(dim: IndexExpr) -> IndexExpr:
    """An element's own coordinate."""
    return index_symbol(f"$at.{dim}")


def _mapping(
    memory: Memory, dims: Dims, place: Place, is_write: bool
) -> tuple[IndexMapping, list[Tile]]:
    tile = {dim: IndexMapping.iterator(i) for i, dim in enumerate(dims)}
    iterators = {at(dim): iterator for dim, iterator in tile.items()}
    values: list[Tile] = []
    coordinates = {}
    for name in buffer_of(memory, is_write).dims:
        dim = current().symbolic(name)
        coordinate = place.get(dim, at(dim))
        if isinstance(coordinate, Tile):
            values.append(coordinate)
            coordinate = IndexMapping.dynamic_val(len(values) - 1)
        coordinates[dim] = sympy.sympify(coordinate).xreplace(iterators)
    sides = (tile, coordinates) if is_write else (coordinates, tile)
    return IndexMapping(len(dims), *sides), values


def load(memory: Memory, dims: Dims, place: Place, tag: str | None = None) -> Tile:
    """A tile with these dimensions."""
    mapping, values = _mapping(memory, dims, place, is_write=False)
    return read(memory, mapping=mapping, mapping_dynamic_vals=values, tag=tag)


def load_in_range(memory: Memory, dims: Dims, place: Place) -> Tile:
    """For a place that is sure to lie in the tensor, so that no address is checked."""
    found = load(memory, dims, place)
    found._node.target = replace(op_as(ops.Read, found._node), in_range=True)
    return found


def store(value: Tile, memory: Memory, dims: Dims, place: Place) -> None:
    mapping, values = _mapping(memory, dims, place, is_write=True)
    write(value, memory, mapping=mapping, mapping_dynamic_vals=values)
