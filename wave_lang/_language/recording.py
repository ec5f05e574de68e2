"""What a trace has found out about a kernel. Its tiling is completed from this."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from torch.fx import Graph, Node

from wave_lang._ir.dtypes import DataType
from wave_lang._ir.graph import Builder
from wave_lang._ir.index import Expr
from wave_lang._ir.types import Buffer, Dims, Log, Parameter
from wave_lang._language.annotations import checked_dims
from wave_lang._language.symbols import IndexExpr, IndexLike, Resolver, dim_name
from wave_lang._location import Location, caller


@dataclass(frozen=True)
class Walk:
    """An open while loop."""

    offset: Expr
    """Where the tile of its axis is in this step."""
    outer_symbols: Mapping[str, Expr]
    """The set symbols before the loop, in which the axis's symbol is still its extent."""


class Recording:
    def __init__(self, resolver: Resolver, unit_dims: frozenset[str]) -> None:
        self.resolver, self.builder = resolver, Builder()
        self.unit_dims = unit_dims
        """The dimensions that have one element in each program."""
        self.lets: list[str] = []
        """The symbol of each `Let`."""
        self.parameters: dict[str, Parameter] = {}
        self.allocations: dict[str, Buffer] = {}
        self.logs: list[Log] = []
        self.mapped: set[str] = set()
        """The memories that are reached through more than a permutation."""
        self.symbolic_dims: dict[str, tuple[IndexExpr, Location | None]] = {}
        self.named_by_size: set[tuple[str, Location | None]] = set()
        """Each dimension that was asked for by a bare number, and where."""
        self.dtype_variables: Mapping[str, DataType] = {}
        self.walks: dict[str, Walk] = {}
        """The open while loops, by axis."""
        self.walked: set[str] = set()
        """The axis of every while loop."""
        self.lane_widths: list[tuple[Node, IndexLike]] = []
        """The accesses that state their `elements_per_thread`."""

    @property
    def graph(self) -> Graph:
        return self.builder.regions[0]

    def dims(self, dims: object, what: str, at: Location | None = None) -> Dims:
        """The names of symbolic dimensions, which the trace now knows of."""
        named = [(dim_name(dim), dim) for dim in checked_dims(dims, what, at)]
        assert isinstance(dims, Sequence)
        sizes = [x for x in dims if type(x) is int]
        self.named_by_size.update((str(x), caller()) for x in sizes if sizes.count(x) == 1)
        for name, dim in named:
            if name not in self.symbolic_dims:
                self._declare(name, dim, at or caller())
        return tuple(name for name, _ in named)

    def _declare(self, name: str, dim: IndexExpr, at: Location | None) -> None:
        self.symbolic_dims[name] = dim, at

    def symbolic(self, dim: str) -> IndexExpr:
        """The dimension as its author wrote it."""
        return self.symbolic_dims[dim][0]

    def extent(self, dim: str) -> Expr:
        walk = self.walks.get(dim)
        with self.resolver.as_if(walk.outer_symbols if walk else self.resolver.set_symbols):
            return self.resolver.index(*self.symbolic_dims[dim])

    def declared_extent(self, dim: str) -> Expr:
        """As it is before any `set_symbol`."""
        with self.resolver.as_if({}):
            return self.resolver.index(*self.symbolic_dims[dim])
