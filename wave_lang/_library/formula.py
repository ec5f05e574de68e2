"""The terms around a library kernel's loops, evaluated by the kernel or by PyTorch.

A dimension is a letter, and a coordinate is the variable of that name. `$K` is the extent of K.
"""

from __future__ import annotations

import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch import Tensor

from wave_lang._ir import dtypes, ops
from wave_lang._ir.dtypes import DataType, i32
from wave_lang._ir.graph import type_of
from wave_lang._ir.index import Expr
from wave_lang._language.ops import tiles
from wave_lang._language.ops.memory import read
from wave_lang._language.symbols import IndexExpr, index_symbol
from wave_lang._language.tracer import Tile, current
from wave_lang._library import statistics
from wave_lang._library.indexing import at, load, load_in_range
from wave_lang._library.terms import Below, Operand, Statistic, Term, parts_of, product


def _variance(x: Tensor, dim: int, keepdim: bool) -> Tensor:
    centred = x - x.mean(dim, keepdim=True)
    return (centred * centred).mean(dim, keepdim)


# On tiles, and on tensors.
STATISTICS: dict[str, tuple[Callable[..., Any], Callable[..., Any]]] = {
    "sum": (tiles.sum, torch.sum),
    "max": (tiles.max, torch.amax),
    "mean": (statistics.mean, torch.mean),
    "norm_mean": (lambda x, dim: statistics.moments(x, dim)[0], torch.mean),
    "norm_variance": (lambda x, dim: statistics.moments(x, dim)[1], _variance),
}


@dataclass(frozen=True)
class Input:
    dtype: DataType
    axes: tuple[str | Expr, ...]
    """For each, the dimension that it is, or the position to take along it."""


@dataclass(frozen=True)
class Inputs:
    """The tensors that a kernel's terms refer to by number."""

    tensors: tuple[Input, ...]
    sizes: tuple[tuple[str, int], ...] = ()
    """Of the dimensions that are static."""

    def axes(self, number: int) -> Iterator[str]:
        for position, axis in enumerate(self.tensors[number].axes):
            yield axis if isinstance(axis, str) else f"X{number}_{position}"

    def parameters(self) -> dict[str, tuple[Sequence[str], DataType]]:
        return {f"x{i}": (list(self.axes(i)), x.dtype) for i, x in enumerate(self.tensors)}


def positions(expr: Expr, coordinate: Callable[[str], Any]) -> Any:
    """The expression over symbols, tiles or tensors."""
    functions = {"floordiv": operator.floordiv, "mod": operator.mod}
    return expr.fold(lambda x: coordinate(x.name), lambda name, *args: functions[name](*args))


class _Evaluator(ABC):
    def __init__(self, inputs: Inputs, given: Mapping[str, Any]) -> None:
        self.inputs, self.given = inputs, given
        self.known: dict[Term, Any] = {}

    def __call__(self, root: Term, *products: Any) -> Any:
        self.known |= {product(number): x for number, x in enumerate(products)}
        for x in (x for x in parts_of(root) if x not in self.known):
            op, operands = x.op, [self.known[y] for y in x.operands]
            if isinstance(op, Operand):
                self.known[x] = self.input(op.number)
            elif isinstance(op, Below):
                self.known[x] = positions(op.position, self.coordinate) < op.bound
            elif isinstance(op, Statistic):
                self.known[x] = self.statistic(op, *operands)
            else:
                assert isinstance(op, ops.Op)
                self.known[x] = self.computed(op, operands)
        return self.known[root]

    @abstractmethod
    def input(self, number: int) -> Any: ...

    @abstractmethod
    def coordinate(self, letter: str) -> Any: ...

    @abstractmethod
    def statistic(self, op: Statistic, x: Any) -> Any: ...

    @abstractmethod
    def computed(self, op: ops.Op, operands: Sequence[Any]) -> Any: ...


class OnTiles(_Evaluator):
    """`anchor` is any dimension of the result. A letter names a symbol, or one of `aliases`.

    A letter in `places` is no dimension of the tiles, but has that coordinate in terms of `dims`.
    With `in_range`, no input is read outside its tensor, and no address is checked.
    """

    def __init__(
        self,
        inputs: Inputs,
        given: Mapping[str, Any],
        anchor: str,
        aliases: Mapping[str, IndexExpr] | None = None,
        places: Mapping[str, IndexExpr] | None = None,
        dims: Sequence[IndexExpr] = (),
        in_range: bool = False,
    ) -> None:
        super().__init__(inputs, given)
        self.anchor, self.aliases = anchor, aliases or {}
        self.places, self.dims, self.in_range = places or {}, dims, in_range

    def dim(self, letter: str) -> IndexExpr:
        return self.aliases.get(letter) or index_symbol(letter)

    def spread(self, x: Tile, letters: Sequence[str]) -> Tile:
        """With these dimensions, and any others that it has."""
        dims = [self.dim(letter) for letter in letters]
        own = type_of(x._node).dims
        if set(map(str, dims)) <= set(own):
            return x
        others = [self.dim(name) for name in own if name not in map(str, dims)]
        return tiles.broadcast(x, [*others, *dims])

    def computed(self, op: ops.Op, operands: Sequence[Tile]) -> Tile:
        return Tile(current().add(op, *(x._node for x in operands)))

    def _variable(self, name: str) -> IndexExpr:
        return self.dim(name[1:]) if name[0] == "$" else self.places.get(name, at(self.dim(name)))

    def input(self, number: int) -> Tile:
        own, memory = self.inputs.tensors[number], self.given[f"x{number}"]
        place, letters = {}, []
        for name, axis in zip(self.inputs.axes(number), own.axes, strict=True):
            letters += (
                [axis]
                if isinstance(axis, str)
                else sorted(x for x in axis.variables if x[0] != "$")
            )
            if not isinstance(axis, str):
                position = positions(axis, self._variable)
                place[index_symbol(name)] = sympy.sympify(position)
            elif axis in self.places:
                place[self.dim(axis)] = self.places[axis]
        dims = [self.dim(letter) for letter in dict.fromkeys(letters or [self.anchor])]
        if not self.places.keys().isdisjoint(letters):
            dims = list(self.dims)
        if self.in_range:
            return load_in_range(memory, dims, place)
        return load(memory, dims, place) if place else read(memory)

    def coordinate(self, letter: str) -> Tile:
        return tiles.self_index(self.dim(letter), i32)

    def statistic(self, op: Statistic, x: Tile) -> Any:
        return STATISTICS[op.name][0](self.spread(x, [op.dim]), dim=self.dim(op.dim))


class OnTensors(_Evaluator):
    """A result has an axis for each of the `dims`, which may be of size 1."""

    def __init__(self, inputs: Inputs, given: Mapping[str, Tensor], dims: str) -> None:
        super().__init__(inputs, given)
        self.dims = dims
        self.sizes: dict[str, Any] = dict(inputs.sizes)
        for number in range(len(inputs.tensors)):
            self.sizes |= dict(zip(inputs.axes(number), given[f"x{number}"].shape, strict=True))

    def __call__(self, root: Term, *products: Tensor) -> Any:
        for x in products:
            self.sizes |= dict(zip(self.dims, x.shape, strict=True))
        return super().__call__(root, *products)

    def whole(self, x: Tensor, letters: str) -> Tensor:
        """With exactly these axes, at their full sizes."""
        for position in reversed(range(len(self.dims))):
            x = x if self.dims[position] in letters else x.squeeze(position)
        have = [letter for letter in self.dims if letter in letters]
        x = x.permute([have.index(letter) for letter in letters])
        return x.expand([self.sizes[letter] for letter in letters])

    def arranged(self, x: Tensor, have: Sequence[Any]) -> Tensor:
        x = x.permute([have.index(letter) for letter in self.dims if letter in have])
        for position in (i for i, letter in enumerate(self.dims) if letter not in have):
            x = x.unsqueeze(position)
        return x

    def coordinate(self, letter: str) -> Any:
        if letter[0] == "$":
            return self.sizes[letter[1:]]
        return self.arranged(torch.arange(self.sizes[letter]), letter)

    def computed(self, op: ops.Op, operands: Sequence[Tensor]) -> Tensor:
        if isinstance(op, ops.Constant):
            return torch.full([1] * len(self.dims), op.value, dtype=dtypes.to_torch(op.dtype))
        if isinstance(op, ops.Cast):
            return operands[0].to(dtypes.to_torch(op.dtype))
        if isinstance(op, ops.Elementwise):
            return op.function.reference(*operands)
        return torch.where(operands[0], operands[1], operands[2])

    def input(self, number: int) -> Tensor:
        own = self.inputs.tensors[number]
        x: Tensor = self.given[f"x{number}"]
        if all(isinstance(axis, str) for axis in own.axes):
            x = self.arranged(x, own.axes)
        else:
            zero = torch.zeros([1] * len(self.dims), dtype=torch.int64)
            places = (
                self.coordinate(axis)
                if isinstance(axis, str)
                else (zero + positions(axis, self.coordinate)).clamp(0, size - 1)
                for axis, size in zip(own.axes, x.shape, strict=True)
            )
            x = x[tuple(places)]
        return x

    def statistic(self, op: Statistic, x: Tensor) -> Any:
        sizes = [self.sizes[letter] if letter == op.dim else -1 for letter in self.dims]
        return STATISTICS[op.name][1](x.expand(sizes), self.dims.index(op.dim), keepdim=True)
