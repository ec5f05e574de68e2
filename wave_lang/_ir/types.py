"""The types of tiles and of a kernel's parameters."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property

from wave_lang._ir import index
from wave_lang._ir.dtypes import DataType
from wave_lang._ir.index import Expr
from wave_lang._location import Location

Dims = tuple[str, ...]


def show(dims: Dims) -> str:
    return f"[{', '.join(dims)}]"


@dataclass(frozen=True)
class TileType:
    """A tile's axes are matched by name; their sizes are in `Kernel.dimensions`."""

    dims: Dims
    dtype: DataType

    def __str__(self) -> str:
        return f"{self.dtype}{show(self.dims)}"


@dataclass(frozen=True)
class Dense:
    """Row-major, with no gaps."""


@dataclass(frozen=True)
class Strided:
    """Strides arrive at run time, except along `unit_axis`, where the stride is 1."""

    unit_axis: int | None


@dataclass(frozen=True)
class Panels:
    """Row-major panels that hold `width` entries of `axis`, innermost. The last is zero-filled."""

    axis: int
    width: int


Layout = Dense | Strided | Panels


@dataclass(frozen=True)
class Buffer:
    """A tensor parameter."""

    name: str
    dims: Dims
    declared: tuple[Expr, ...]
    dtype: DataType
    shared: bool = False
    """A hint to stage reads through a GPU's shared memory."""
    own_size: bool = False
    """The argument's sizes may differ from the declared ones."""
    physical: tuple[Expr | None, ...] = ()
    """With `own_size`, any sizes that the argument must have all the same."""
    layout: Layout = field(default_factory=Dense)
    constant: bool = False
    """The data is known when compiling, so a target may ask for any layout."""
    is_initialised: bool = field(default=False, repr=False)
    """Of an allocation that a pass has made: nothing is read that has not been written."""
    location: Location | None = field(default=None, repr=False, compare=False)

    def actual_size(self, axis: int) -> Expr:
        return index.var(f"{self.name}.size{axis}")

    def actual_stride(self, axis: int) -> Expr:
        return index.var(f"{self.name}.stride{axis}")

    @property
    def shape(self) -> tuple[Expr, ...]:
        if not self.own_size:
            return self.declared
        required = self.physical or (None,) * len(self.dims)
        return tuple(size or self.actual_size(axis) for axis, size in enumerate(required))

    @cached_property
    def addresses(self) -> dict[tuple[Expr, ...], Expr]:
        """A cache for code generators, by index."""
        return {}

    @cached_property
    def strides(self) -> tuple[Expr, ...]:
        axes = range(len(self.dims))
        if isinstance(self.layout, Strided):
            unit = self.layout.unit_axis
            return tuple(index.ONE if axis == unit else self.actual_stride(axis) for axis in axes)
        return tuple(index.product(self.shape[axis + 1 :]) for axis in axes)


@dataclass(frozen=True)
class Scalar:
    """A number passed at run time."""

    name: str
    dtype: DataType
    is_symbol: bool = False
    """It is also the value of the size symbol with its name."""
    location: Location | None = field(default=None, repr=False, compare=False)

    @property
    def word(self) -> str:
        """The variable that a launch passes it in, as an i64 or the bits of an f64."""
        return self.name if self.is_symbol else f"{self.name}.value"


Parameter = Buffer | Scalar


@dataclass(frozen=True)
class Log:
    """What to do after a call with the hidden parameter that a `debug_log` writes."""

    parameter: str
    label: str
    symbolic_shape: tuple[object, ...]
    iteration_dimensions: tuple[object, ...]
    printer: Callable[..., object] | None
    handler: Callable[..., object] | None


CHECKS = "$checks"
"""A hidden parameter. Element `i` becomes 1 if the kernel's assertion `i` fails."""


@dataclass(frozen=True)
class Assertion:
    """What a call reports when a check has failed."""

    problem: str
    cure: str
    location: Location | None


def is_hidden(name: str) -> bool:
    """Whether a parameter is the compiler's own, which a call makes and fills with zeros."""
    return name.startswith("$")


def size_source(parameters: Iterable[Parameter], symbol: str) -> tuple[Buffer, int] | None:
    """The tensor and axis that a size is read from: by preference, one that must agree with it."""
    buffers = (p for p in parameters if isinstance(p, Buffer))
    for buffer in sorted(buffers, key=lambda b: b.own_size):
        if index.var(symbol) in buffer.declared:
            return buffer, buffer.declared.index(index.var(symbol))
    return None
