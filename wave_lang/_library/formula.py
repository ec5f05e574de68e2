"""Elementwise work and row statistics, as data that a kernel or PyTorch can evaluate.

A dimension is a letter, and a coordinate is the variable of that name. A term is f32 or bool.
"""

from __future__ import annotations

import ctypes
import functools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch import Tensor

from wave_lang._ir import dtypes
from wave_lang._ir.dtypes import DataType, f32, i1, i32
from wave_lang._ir.graph import type_of
from wave_lang._ir.index import Expr
from wave_lang._language.ops import elementwise, tiles
from wave_lang._language.ops.elementwise import cast
from wave_lang._language.ops.memory import read
from wave_lang._language.symbols import IndexExpr, index_symbol
from wave_lang._language.tracer import Tile
from wave_lang._library import statistics
from wave_lang._library.indexing import at, load

_OPERATORS = (
    "add",
    "sub",
    "mul",
    "truediv",
    "neg",
    "lt",
    "le",
    "eq",
    "ne",
    "and_",
    "or_",
    "invert",
)
NAMED = ("abs", "erf", "exp", "log", "maximum", "minimum", "rsqrt", "sqrt", "tanh")
# On tiles, and on tensors.
_FUNCTIONS: dict[str, tuple[Callable[..., Any], Callable[..., Any]]] = {
    **{name: (getattr(operator, name),) * 2 for name in _OPERATORS},
    **{name: (getattr(elementwise, name), getattr(torch, name)) for name in NAMED},
    "select": (elementwise.select, torch.where),
    "rounded": (
        lambda x, dtype: cast(cast(x, dtype), f32),
        lambda x, dtype: x.to(dtypes.to_torch(dtype)).float(),
    ),
}


def _variance(x: Tensor, dim: int, keepdim: bool) -> Tensor:
    centred = x - x.mean(dim, keepdim=True)
    return (centred * centred).mean(dim, keepdim)


FOLDS: dict[str, tuple[Callable[..., Any], Callable[..., Any]]] = {
    "sum": (tiles.sum, torch.sum),
    "max": (tiles.max, torch.amax),
    "mean": (statistics.mean, torch.mean),
    "norm_mean": (lambda x, dim: statistics.moments(x, dim)[0], torch.mean),
    "norm_variance": (lambda x, dim: statistics.moments(x, dim)[1], _variance),
}


def _operator(name: str, swap: bool = False) -> Callable[..., Term]:
    return lambda *args: apply(name, *(args[::-1] if swap else args))


@dataclass(frozen=True, eq=False)
class Term:
    """Only `term` makes one, so equal terms are the same object.

    Besides a function, the name may be `constant`; `input` or `product`, with a number; `below`,
    with a position and a bound; or a fold, with a term and a dimension.
    """

    name: str
    args: tuple[Any, ...]

    __add__, __radd__ = _operator("add"), _operator("add", swap=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", swap=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", swap=True)
    __truediv__, __rtruediv__ = _operator("truediv"), _operator("truediv", swap=True)
    __neg__ = _operator("neg")


@functools.cache
def term(name: str, *args: Any) -> Term:
    return Term(name, args)


def constant(value: float) -> Term:
    return term("constant", ctypes.c_float(value).value.hex())


def apply(name: str, *args: Term | float) -> Term:
    return term(name, *(x if isinstance(x, Term) else constant(x) for x in args))


PRODUCT = term("product", 0)


def parts_of(*terms: Term) -> list[Term]:
    """Operands come before their users."""
    found: dict[Term, None] = {}

    def visit(x: Any) -> None:
        if isinstance(x, Term) and x not in found:
            for operand in x.args:
                visit(operand)
            found[x] = None

    for x in terms:
        visit(x)
    return list(found)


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


class _Evaluator:
    side: int

    def __init__(self, inputs: Inputs, given: Mapping[str, Any]) -> None:
        self.inputs, self.given = inputs, given
        self.known: dict[Term, Any] = {}

    def __call__(self, root: Term, *products: Any) -> Any:
        self.known |= {term("product", i): x for i, x in enumerate(products)}
        for x in parts_of(root):
            if x not in self.known:
                args = [self.known[y] if isinstance(y, Term) else y for y in x.args]
                if x.name in _FUNCTIONS:
                    self.known[x] = _FUNCTIONS[x.name][self.side](*args)
                elif x.name in FOLDS:
                    self.known[x] = self.fold(FOLDS[x.name][self.side], *args)
                else:
                    self.known[x] = getattr(self, x.name)(*args)
        return self.known[root]

    def fold(self, function: Any, x: Any, dim: str) -> Any:
        raise NotImplementedError


class OnTiles(_Evaluator):
    """`anchor` is any dimension of the result. A letter names a symbol, or one of `aliases`.

    A letter in `places` is no dimension of the tiles, but has that coordinate in terms of `dims`.
    """

    side = 0

    def __init__(
        self,
        inputs: Inputs,
        given: Mapping[str, Any],
        anchor: str,
        aliases: Mapping[str, IndexExpr] | None = None,
        places: Mapping[str, IndexExpr] | None = None,
        dims: Sequence[IndexExpr] = (),
    ) -> None:
        super().__init__(inputs, given)
        self.anchor, self.aliases = anchor, aliases or {}
        self.places, self.dims = places or {}, dims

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

    def constant(self, text: str) -> Tile:
        return tiles.scalar(float.fromhex(text), f32)

    def input(self, number: int) -> Tile:
        own, memory = self.inputs.tensors[number], self.given[f"x{number}"]
        place, letters = {}, []
        for name, axis in zip(self.inputs.axes(number), own.axes, strict=True):
            letters += [axis] if isinstance(axis, str) else sorted(axis.variables)
            if not isinstance(axis, str):
                position = positions(axis, lambda x: self.places.get(x, at(self.dim(x))))
                place[index_symbol(name)] = sympy.sympify(position)
            elif axis in self.places:
                place[self.dim(axis)] = self.places[axis]
        dims = [self.dim(letter) for letter in dict.fromkeys(letters or [self.anchor])]
        if not self.places.keys().isdisjoint(letters):
            dims = list(self.dims)
        x = load(memory, dims, place) if place else read(memory)
        return x if own.dtype == i1 else cast(x, f32)

    def below(self, position: Expr, bound: int) -> Tile:
        return positions(position, lambda x: tiles.self_index(self.dim(x), i32)) < bound  # type: ignore[no-any-return]

    def fold(self, function: Any, x: Tile, dim: str) -> Any:
        return function(self.spread(x, [dim]), dim=self.dim(dim))


class OnTensors(_Evaluator):
    """A result has an axis for each of the `dims`, which may be of size 1."""

    side = 1

    def __init__(self, inputs: Inputs, given: Mapping[str, Tensor], dims: str) -> None:
        super().__init__(inputs, given)
        self.dims = dims
        self.sizes: dict[str, Any] = dict(inputs.sizes)
        for number in range(len(inputs.tensors)):
            self.sizes |= dict(zip(inputs.axes(number), given[f"x{number}"].shape, strict=True))

    def __call__(self, root: Term, *products: Tensor) -> Any:
        for product in products:
            self.sizes |= dict(zip(self.dims, product.shape, strict=True))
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

    def coordinate(self, letter: str) -> Tensor:
        return self.arranged(torch.arange(self.sizes[letter]), letter)

    def constant(self, text: str) -> Tensor:
        return torch.full([1] * len(self.dims), float.fromhex(text), dtype=torch.float32)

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
        return x if own.dtype == i1 else x.float()

    def below(self, position: Expr, bound: int) -> Tensor:
        return positions(position, self.coordinate) < bound  # type: ignore[no-any-return]

    def fold(self, function: Any, x: Tensor, dim: str) -> Any:
        sizes = [self.sizes[dim] if letter == dim else -1 for letter in self.dims]
        return function(x.expand(sizes), self.dims.index(dim), keepdim=True)
