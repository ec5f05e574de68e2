"""`Memory[...]`, and the other annotations of a kernel's parameters."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum
from typing import Any, ClassVar, TypeVar, Union

import sympy
import torch

from wave_lang._ir import dtypes
from wave_lang._ir.dtypes import DataType
from wave_lang._ir.index import Expr
from wave_lang._ir.types import Buffer
from wave_lang._language.symbols import (
    GLOBAL_ADDRESS_SPACE,
    SHARED_ADDRESS_SPACE,
    IndexExpr,
    IndexLike,
    Resolver,
    with_literals,
)
from wave_lang._location import Location, caller
from wave_lang.errors import DTypeError, MissingSymbolError, ShapeError, SignatureError

_SPACES = {GLOBAL_ADDRESS_SPACE: False, SHARED_ADDRESS_SPACE: True}


class _SpaceNumber(int):
    """Its type tells `Memory[N, AddressSpace.GLOBAL_MEMORY.value]` from `Memory[N, 2]`."""


class AddressSpace(Enum):
    REGISTER = _SpaceNumber(0)
    SHARED_MEMORY = _SpaceNumber(1)
    GLOBAL_MEMORY = _SpaceNumber(2)


class KernelBufferUsage(Enum):
    """An `INPUT` may not be written, and an `OUTPUT` may not be read."""

    NONE = 0
    INPUT = 1
    OUTPUT = 2
    TEMPORARY = 3


@dataclass(frozen=True)
class MemoryLayout:
    """A tensor's real shape, where that is not its dimensions' extents. None is any size."""

    shape: Sequence[IndexLike | None]


class ExactLayout(MemoryLayout):
    """Also fixes the first size. Only the library uses it."""


def checked_dims(dims: object, what: str, at: Location | None = None) -> tuple[IndexExpr, ...]:
    """The dimensions, once it is clear that they are sizes, or distinct expressions of symbols."""
    if not isinstance(dims, Sequence) or isinstance(dims, str):
        raise ShapeError(f"{what} is {dims!r}", "give a list of dimensions, such as [M, N]", at)
    dims = with_literals(dims)
    for position, dim in enumerate(dims):
        if not isinstance(dim, sympy.Expr) or (dim.is_number and not (dim.is_Integer and dim >= 0)):
            raise ShapeError(
                f"{what} has {dim!r} where a dimension belongs",
                "name it with a symbol, such as tkl.sym.N, or give its size",
                at,
            )
        if dim in dims[:position]:
            raise ShapeError(
                f"{what} has the dimension {dim} twice, and axes are matched by name",
                "give each axis a symbol of its own",
                at,
            )
    return tuple(dims)


def split_subscript(owner: str, items: object) -> tuple[list[IndexExpr], Any]:
    """What comes before the dtype in `owner[...]`, with a tuple of dimensions spread out."""
    *leading, dtype = items if isinstance(items, tuple) and items else (items,)
    if not isinstance(dtype, DataType | TypeVar):
        raise SignatureError(
            f"{owner}[...] must end with a dtype, not {dtype!r}",
            f"write it like {owner}[M, N, tkl.f32]",
        )
    return _spread(leading), dtype


def _spread(items: list[Any]) -> list[Any]:
    return [*items[0], *items[1:]] if items and isinstance(items[0], tuple | list) else items


@dataclass(frozen=True, eq=False)
class MemoryType:
    """The value of `Memory[...]`. Only `subs` can tell if the last item is an address space."""

    items: tuple[IndexExpr | AddressSpace | int, ...]
    dtype: DataType | TypeVar | None
    """Unless it is a dtype, the argument gives it."""
    location: Location | None
    layout: MemoryLayout | None = None
    usage: KernelBufferUsage = KernelBufferUsage.NONE

    def __or__(self, other: object) -> object:
        return Union[self, other]  # noqa: UP007

    __ror__ = __or__

    def physical(self, name: str, rank: int, resolver: Resolver) -> tuple[Expr | None, ...]:
        """The sizes that the layout fixes. The first affects no stride, so it is left free."""
        if self.layout is None:
            return ()
        if not isinstance(self.layout.shape, Sequence) or len(self.layout.shape) != rank:
            raise ShapeError(
                f"{name} has {rank} dimensions, but its layout's shape is {self.layout.shape}",
                "give a size, or None, for each dimension",
                self.location,
            )
        is_exact = isinstance(self.layout, ExactLayout)
        return tuple(
            None
            if (axis == 0 and not is_exact) or size is None
            else resolver.index(size, self.location)
            for axis, size in enumerate(self.layout.shape)
        )

    def ending_in_a_space(self) -> MemoryType:
        """With a last 0, 1 or 2 read as an `AddressSpace`, and not as a size."""
        if not self.items or type(last := self.items[-1]) is not int or last not in (0, 1, 2):
            return self
        return replace(self, items=(*self.items[:-1], AddressSpace(last)))

    def resolve(
        self, name: str, resolver: Resolver, hints: bool
    ) -> tuple[tuple[IndexExpr, ...], bool]:
        """The dimensions, and whether reads should be staged through shared memory."""
        dims, shared = self.items, None
        is_named = bool(dims) and isinstance(dims[-1], sympy.Symbol) and _names_a_space(dims[-1])
        if dims:
            shared = False if is_named and not hints else self._is_shared(dims[-1], resolver)
        if shared is not None:
            dims = dims[:-1]
        return checked_dims(dims, f"parameter {name}", self.location), bool(shared)

    def _is_shared(self, item: object, resolver: Resolver) -> bool | None:
        """None if the item is a dimension."""
        if isinstance(item, sympy.Symbol):
            value = resolver.subs.get(item.name, item)
            if isinstance(value, sympy.Basic):
                value = resolver.expand(value)
            if value in _SPACES:
                return _SPACES[value]
            # A small number in subs could be a size or an AddressSpace value: the name decides.
            if not isinstance(value, AddressSpace) and not _names_a_space(item):
                return None
            if isinstance(value, sympy.Symbol):
                raise MissingSymbolError(
                    f"the address space {value} has no value",
                    f"add {value}: GLOBAL_ADDRESS_SPACE to subs, or leave the address space out",
                    self.location,
                )
            item = value
        elif not isinstance(item, AddressSpace | _SpaceNumber):
            return None
        item = item.value if isinstance(item, AddressSpace) else item
        return item == AddressSpace.SHARED_MEMORY.value if item in (0, 1, 2) else None


def _names_a_space(symbol: sympy.Symbol) -> bool:
    return re.search(r"ADDR.*SPACE|_SPACE(_\w+)?$", symbol.name, re.IGNORECASE) is not None


class Memory:
    """`Memory[*dims, address_space, dtype, layout, usage]` annotates a tensor.

    A dimension is an expression of symbols, or a size. All after the dimensions is optional. With
    a `TypeVar` for the dtype, or none, the kernel compiles for that of each argument.
    """

    _usage = KernelBufferUsage.NONE
    _buffer: Buffer

    @property
    def dtype(self) -> DataType:
        return self._buffer.dtype

    def __class_getitem__(cls, items: Any) -> MemoryType:
        items = list(items) if isinstance(items, tuple) else [items]
        usage = items.pop() if items and isinstance(items[-1], KernelBufferUsage) else cls._usage
        layout = items.pop() if items and isinstance(items[-1], MemoryLayout | None) else None
        if not items or isinstance(items[-1], sympy.Expr | int | AddressSpace | tuple | list):
            return MemoryType(tuple(_spread(items)), None, caller(), layout, usage)
        leading, dtype = split_subscript(cls.__name__, tuple(items))
        return MemoryType(tuple(leading), dtype, caller(), layout, usage)


class KernelBuffer(Memory):
    """`Memory`, by another name."""


class InputBuffer(Memory):
    _usage = KernelBufferUsage.INPUT


class OutputBuffer(Memory):
    _usage = KernelBufferUsage.OUTPUT


class TemporaryBuffer(Memory):
    _usage = KernelBufferUsage.TEMPORARY


@dataclass(frozen=True)
class SymbolBind:
    """`NAME: SymbolBind[i32]` is a scalar parameter that also gives the symbol `NAME` its value."""

    dtype: DataType

    def __class_getitem__(cls, dtype: object) -> SymbolBind:
        if not isinstance(dtype, DataType) or dtypes.kind(dtype) != "int":
            raise SignatureError(f"a symbol cannot be a {dtype}", "write SymbolBind[tkl.i32]")
        return cls(dtype)


class Index(int):
    """An integer of the dtype `index`. As an annotation, it stands for that dtype."""


class Grid:
    """`Grid[*dims]` is a type that records the dimensions of a grid."""

    symbolic_shape: ClassVar[tuple[IndexExpr, ...]] = ()
    rank: ClassVar[int] = 0

    def __class_getitem__(cls, dims: object) -> type[Grid]:
        shape = dims if isinstance(dims, tuple) else (dims,)
        members = {"symbolic_shape": shape, "rank": len(shape)}
        return type(f"Grid[{', '.join(map(str, shape))}]", (cls,), members)


def torch_dtype_to_wave(torch_dtype: torch.dtype) -> DataType:
    if torch_dtype not in dtypes.FROM_TORCH:
        known = ", ".join(map(str, dtypes.FROM_TORCH))
        raise DTypeError(f"kernels have no dtype for {torch_dtype}", f"use one of {known}")
    return dtypes.FROM_TORCH[torch_dtype]


def check_storable(dtype: object, what: str, at: Location | None = None) -> None:
    if dtype in dtypes.SUB_BYTE:
        raise SignatureError(
            f"{what} is of {dtype}, which only a tile can hold",
            "keep the packed bits as i8, and tkw.bitcast the tile; or keep a wider type",
            at,
        )


Annotation = MemoryType | DataType | SymbolBind
