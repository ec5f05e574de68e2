"""`IndexMapping`: how a tile's coordinates become a tensor's."""

import copy
from collections.abc import Mapping, Sequence

import sympy

from wave_lang._ir import ops
from wave_lang._ir.index import Expr
from wave_lang._ir.types import Buffer, Dims
from wave_lang._language.symbols import (
    IndexExpr,
    IndexLike,
    IndexSymbol,
    Resolver,
    dim_name,
    index_symbol,
    scale_of,
    with_literals,
)
from wave_lang._location import caller
from wave_lang.errors import MappingError

_ITERATOR, _DYNAMIC = "$index", "$dynamic_val"

Side = Mapping[IndexExpr, IndexLike]


class IndexMapping:
    """Maps dimensions to expressions of iterators, on the tile's side and on the tensor's.

    On a read, `outputs` gives each dimension of the tile an iterator, and `inputs` gives each
    dimension of the tensor a coordinate. On a write the two swap.
    """

    def __init__(
        self,
        num_iterators: int,
        inputs: Side,
        outputs: Side,
        dynamic_val_mappings: Side | Sequence[Side] = (),
    ) -> None:
        sides = dynamic_val_mappings
        self._dynamic = tuple(map(_keyed, (sides,) if isinstance(sides, Mapping) else sides))
        inputs, outputs = _keyed(inputs), _keyed(outputs)
        self._location = caller()
        for side in (inputs, outputs, *self._dynamic):
            if not isinstance(side, Mapping) or not all(isinstance(d, sympy.Expr) for d in side):
                raise MappingError(
                    f"{side!r} is not a dict keyed by dimensions", "write it like {M: i, N: j}"
                )
            for value in side.values():
                for name in _symbols_named(_ITERATOR, value):
                    if int(name.removeprefix(_ITERATOR)) >= num_iterators:
                        raise MappingError(
                            f"the mapping uses iterator {name.removeprefix(_ITERATOR)}, "
                            f"but num_iterators is {num_iterators}",
                            "raise num_iterators; iterators count from 0",
                        )
        self.num_iterators = num_iterators
        self.input_mapping: dict[IndexExpr, IndexExpr] = dict(inputs)
        self.output_mapping: dict[IndexExpr, IndexExpr] = dict(outputs)

    @staticmethod
    def iterator(index: int) -> IndexSymbol:
        return index_symbol(f"{_ITERATOR}{index}")

    @staticmethod
    def dynamic_val(index: int) -> IndexSymbol:
        """The value of `mapping_dynamic_vals[index]` at the element being read or written."""
        return sympy.Symbol(f"{_DYNAMIC}{index}", integer=True)


def _keyed(side: Side) -> Side:
    """With dimensions in place of the keys that are numbers."""
    if not isinstance(side, Mapping):
        return side
    return dict(zip(with_literals(list(side)), side.values(), strict=True))


def _symbols_named(prefix: str, value: object) -> list[str]:
    symbols = getattr(value, "free_symbols", ())
    return sorted(s.name for s in symbols if s.name.startswith(prefix))


def with_scaled_keys(mapping: object, dims: Sequence[IndexExpr], is_write: bool) -> IndexMapping:
    """A mapping may say `K` for a tensor's dimension `K / 2`."""
    if not isinstance(mapping, IndexMapping):
        raise MappingError(f"mapping is {mapping!r}", "pass a tkw.IndexMapping")
    given = mapping.output_mapping if is_write else mapping.input_mapping
    meant = {scale_of(d)[1]: d for d in dims if d not in given and scale_of(d)[1] not in dims}
    renamed = copy.copy(mapping)
    renamed.input_mapping, renamed.output_mapping = (
        {meant.get(dim, dim): value for dim, value in side.items()}
        for side in (mapping.input_mapping, mapping.output_mapping)
    )
    return renamed


def dynamic_coordinates(
    mapping: IndexMapping, position: int, dims: Dims, is_write: bool, resolver: Resolver
) -> dict[str, Expr]:
    """Where the mapping indexes a dynamic value's `dims`, in the coordinates of the tile."""
    tile = mapping.input_mapping if is_write else mapping.output_mapping
    bound = {iterator.name: ops.coordinate(dim_name(dim)) for dim, iterator in tile.items()}
    side = mapping._dynamic[position] if position < len(mapping._dynamic) else {}
    named = {dim_name(dim): at for dim, at in side.items()}
    return {dim: resolver.index(named[dim], bound=bound) for dim in dims if dim in named}


def apply_mapping(
    mapping: IndexMapping, buffer: Buffer, is_write: bool, dynamic_count: int, resolver: Resolver
) -> tuple[tuple[IndexExpr, ...], tuple[Expr, ...]]:
    """The tile's dimensions, and the coordinate along each of the buffer's."""
    sides = {"inputs": mapping.input_mapping, "outputs": mapping.output_mapping}
    tile_name, memory_name = ("inputs", "outputs") if is_write else ("outputs", "inputs")
    where = f"the mapping from line {mapping._location.line}" if mapping._location else "mapping"

    bound = {f"{_DYNAMIC}{i}": ops.operand(i) for i in range(dynamic_count)}
    for dim, value in sides[tile_name].items():
        if not _symbols_named(_ITERATOR, value) or not value.is_Symbol or value.name in bound:
            raise MappingError(
                f"{where} has {dim}: {value} in its {tile_name}, which here describe the tile",
                f"give each dimension there its own iterator; do arithmetic in {memory_name}",
            )
        bound[value.name] = ops.coordinate(dim_name(dim))
    by_name = {dim_name(dim): value for dim, value in sides[memory_name].items()}
    coordinates = []
    for dim in buffer.dims:
        if dim not in by_name:
            raise MappingError(
                f"{where} gives no coordinate for dimension {dim} of {buffer.name}",
                f"add {dim} to its {memory_name}",
            )
        for name in _symbols_named("$", by_name[dim]):
            if name.startswith(_DYNAMIC) and name not in bound:
                raise MappingError(
                    f"{where} uses dynamic_val({name.removeprefix(_DYNAMIC)}), "
                    f"but {dynamic_count} were passed",
                    "pass one tile for each in mapping_dynamic_vals",
                )
            if name.startswith(_ITERATOR) and name not in bound:
                raise MappingError(
                    f"{where} uses iterator {name.removeprefix(_ITERATOR)} for {dim}, "
                    "but no dimension of the tile has it",
                    f"add it to the {tile_name}",
                )
        coordinates.append(resolver.index(by_name[dim], bound=bound))
    return tuple(sides[tile_name]), tuple(coordinates)
