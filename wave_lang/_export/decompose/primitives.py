"""Basic operators of our own. Most exist only in graphs, so they have shapes but no kernels."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.node import has_side_effect

_LIBRARY = torch.library.Library("wave_lang", "FRAGMENT")


def _primitive(schema: str) -> Callable[[Callable[..., Any]], Any]:
    def define(result: Callable[..., Any]) -> Any:
        _LIBRARY.define(result.__name__ + schema)
        torch.library.register_fake(f"wave_lang::{result.__name__}", result, lib=_LIBRARY)
        return getattr(torch.ops.wave_lang, result.__name__).default

    return define


@_primitive("(SymInt size) -> Tensor")
def iota(size: int) -> Tensor:
    return torch.empty([size], dtype=torch.int64)


@_primitive("(Tensor x, int[] dims, str how) -> Tensor")
def reduce(x: Tensor, dims: Sequence[int], how: str) -> Tensor:
    """By "add", "mul", "maximum" or "minimum"."""
    return x.new_empty([size for dim, size in enumerate(x.shape) if dim not in dims])


@_primitive("(Tensor x, int[] dims) -> Tensor")
def sum_in_double(x: Tensor, dims: Sequence[int]) -> Tensor:
    """Of real floats, with no widened copy of them."""
    return reduce(x, dims, "add").double()  # type: ignore[no-any-return]


@_primitive("(Tensor x, str how) -> Tensor")
def scan(x: Tensor, how: str) -> Tensor:
    """Along the rows of a matrix, of a dtype with 32 or 64 bits."""
    return x.new_empty(x.shape)


@_primitive("(Tensor x, Tensor[] places) -> Tensor")
def take(x: Tensor, places: Sequence[Tensor]) -> Tensor:
    """There is an index tensor for each axis. They are broadcast, and are not checked."""
    return x.new_empty(torch.broadcast_shapes(*(place.shape for place in places)))


@_primitive("(Tensor x, Tensor places, Tensor values, str how) -> Tensor")
def put(x: Tensor, places: Tensor, values: Tensor, how: str) -> Tensor:
    """Of vectors, in order, and not checked. `how` may be "copy", which takes any dtype."""
    return x.new_empty(x.shape)


@_primitive("(Tensor x, SymInt[] sizes, SymInt[] strides, SymInt offset) -> Tensor")
def strided(x: Tensor, sizes: Sequence[int], strides: Sequence[int], offset: int) -> Tensor:
    """`as_strided`, as if the tensor were contiguous and had memory of its own."""
    return x.new_empty(sizes)


@_primitive("(Tensor x, Tensor y, SymInt[] sizes, SymInt[] strides, SymInt offset) -> Tensor")
def strided_scatter(x: Tensor, y: Tensor, *_: Any) -> Tensor:
    """Likewise for `as_strided_scatter`."""
    return x.new_empty(x.shape)


def _dense(x: Tensor) -> Tensor:
    return x.clone(memory_format=torch.contiguous_format)


_LIBRARY.impl("strided", lambda x, *how: _dense(x).as_strided(*how), "CPU")
_LIBRARY.impl("strided_scatter", lambda x, *how: _dense(x).as_strided_scatter(*how), "CPU")


@_primitive("(Tensor x, Tensor count) -> Tensor")
def leading(x: Tensor, count: Tensor) -> Tensor:
    """The first elements of a vector."""
    return x.new_empty([torch.library.get_ctx().new_dynamic_size()])


@_primitive("(Tensor x, str name) -> Tensor")
def part(x: Tensor, name: str) -> Tensor:
    """The "re" or the "im" of complex numbers."""
    return x.new_empty(x.shape, dtype=x.dtype.to_real())


@_primitive("(Tensor x, ScalarType dtype) -> Tensor")
def bitcast(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.new_empty(x.shape, dtype=dtype)


@_primitive("(Tensor x) -> Tensor")
def scaled_erfc(x: Tensor) -> Tensor:
    """exp(x * x) * erfc(x), for f64 from 2 upwards."""
    return x.new_empty(x.shape)


@_primitive("() -> Tensor")
def next_seed() -> Tensor:
    """An i64 that no other use, or other run of this one, gives."""
    return torch.empty([], dtype=torch.int64)


@_primitive("(Tensor x) -> Scalar")
def item(x: Tensor) -> Any:
    return torch.ops.aten._local_scalar_dense(x)


@_primitive("(str function, Scalar a, Scalar? b=None, Scalar? c=None) -> Scalar")
def compute(function: str, *operands: Any) -> Any:
    """Arithmetic on sizes. Its nodes are given their values, and are never traced."""
    raise AssertionError(function)


@has_side_effect
@_primitive("(Tensor condition, str message) -> ()")
def require(condition: Tensor, message: str) -> None:
    """IREE's importer drops PyTorch's own assertions."""
