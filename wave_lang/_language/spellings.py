"""What PyTorch's, NumPy's and Triton's names mean for a tile, or what to write in their place.

A line of `METHODS` serves `tile.name(...)`, `torch.name(tile, ...)`, `F.name` and `numpy.name`. It
has PyTorch's parameters and meaning. Any other name is refused, with its line of `ADVICE`.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import TypeAlias

import torch

from wave_lang._ir import dtypes
from wave_lang._ir.dtypes import DataType
from wave_lang._ir.graph import type_of
from wave_lang._language.annotations import torch_dtype_to_wave
from wave_lang._language.ops import elementwise as ew
from wave_lang._language.ops import reshaping, scans, sorting, tiles
from wave_lang._language.symbols import IndexExpr
from wave_lang._language.tracer import Operand, Tile, current
from wave_lang.errors import DTypeError, ShapeError, UnsupportedError

Method = Callable[..., object]
Along: TypeAlias = IndexExpr | Sequence[IndexExpr] | None
"""The dimensions to reduce. None is all of them."""
AnyDType = DataType | torch.dtype


def dtype_of(x: Tile) -> DataType:
    return type_of(current().node(x, "the operand")).dtype


def shape_of(x: Tile) -> tuple[IndexExpr, ...]:
    return tuple(map(current().symbolic, type_of(current().node(x, "the operand")).dims))


# Conversions


def _to(x: Tile, dtype: AnyDType | Tile) -> Tile:
    if isinstance(dtype, torch.dtype):
        return ew.cast(x, torch_dtype_to_wave(dtype))
    return ew.cast(x, dtype_of(dtype) if isinstance(dtype, Tile) else dtype)


def _conversion(dtype: DataType) -> Method:
    return lambda x: ew.cast(x, dtype)


def _full_like(x: Tile, fill_value: float, dtype: AnyDType | None = None) -> Tile:
    return tiles.register(shape_of(x), dtype_of(_to(x, dtype or x)), fill_value)


# Elementwise functions


def _in_one_rounding(formula: Callable[..., Tile]) -> Method:
    """A narrow float is widened for the whole formula, as in PyTorch."""

    @functools.wraps(formula)
    def method(x: Tile, *args: object, **kwargs: object) -> Tile:
        wide = ew.cast(x, dtypes.widened(dtype_of(x)))
        return ew.cast(formula(wide, *args, **kwargs), dtype_of(x))

    return method


def _binary(function: Callable[[Operand, Operand], object]) -> Method:
    return lambda x, other: function(x, other)


def _logical(function: Callable[..., Tile]) -> Method:
    return lambda x, other: function(ew.cast(x, dtypes.i1), ew.cast(other, dtypes.i1))


def _scaled(other: Operand, alpha: float) -> Operand:
    return other if alpha == 1 else other * alpha


def _divide(x: Operand, other: Operand, rounding_mode: str | None = None) -> Tile:
    a, b = map(Tile, current().operands([x, other], "an operand of div"))
    if rounding_mode not in (None, "trunc", "floor"):
        raise UnsupportedError(
            f"div has no rounding_mode {rounding_mode!r}", 'pass None, "trunc" or "floor"'
        )
    if rounding_mode is None and not dtypes.is_float(dtype_of(a)):
        raise DTypeError(
            f"div of {dtype_of(a)} would give a float",
            "convert it first, with tkw.cast(x, tkl.f32), or pass rounding_mode",
        )
    if rounding_mode == "floor":
        return a // b
    return _trunc(a / b) if rounding_mode else a / b


def _trunc(x: Tile) -> Tile:
    return ew.select(x < 0, ew.ceil(x), ew.floor(x))


def _is_infinite(x: Tile) -> Tile:
    return abs(ew.cast(x, dtypes.f64 if dtype_of(x) == dtypes.f64 else dtypes.f32)) == math.inf


def _gelu(x: Tile, approximate: str = "none") -> Tile:
    if approximate == "tanh":  # (1 + tanh(y)) / 2 is sigmoid(2 * y)
        return x * ew.sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3))
    if approximate != "none":
        raise UnsupportedError(f"gelu has no form {approximate!r}", 'pass "none" or "tanh"')
    return x * 0.5 * (1.0 + ew.erf(x * math.sqrt(0.5)))


def _softplus(x: Tile, beta: float = 1.0, threshold: float = 20.0) -> Tile:
    scaled = x * beta
    curve = ew.log1p(ew.exp(ew.clamp(scaled, max=threshold))) / beta
    return ew.select(scaled > threshold, x, curve)


def _elu(x: Tile, alpha: float = 1.0) -> Tile:
    return ew.select(x > 0, x, alpha * ew.expm1(ew.clamp(x, max=0.0)))


def _leaky_relu(x: Tile, negative_slope: float = 0.01) -> Tile:
    return ew.select(x > 0, x, x * negative_slope)


# Reductions


def named(x: Tile, dim: IndexExpr | int) -> IndexExpr:
    """The dimension, once it is clear that it is no position."""
    if isinstance(dim, int):
        shape = shape_of(x)
        meant = f"dim={shape[dim]}" if -len(shape) <= dim < len(shape) else "one of those"
        raise ShapeError(
            f"dim is {dim}, but a tile's dimensions, here {list(shape)}, go by name",
            f"pass {meant}",
        )
    return dim


def _reduction(reduce: Callable[..., Tile]) -> Callable[..., Tile]:
    """`keepdim` changes nothing, since the result broadcasts by name."""

    def method(x: Tile, dim: Along = None, keepdim: bool = False) -> Tile:
        dims = dim if isinstance(dim, Sequence) else () if dim is None else [dim]
        for one in [named(x, d) for d in dims or shape_of(x)]:
            x = reduce(x, dim=one)
        return x

    return method


def _summand(x: Tile, dtype: AnyDType | None) -> Tile:
    is_small = not dtypes.is_float(dtype_of(x)) and dtype_of(x).bitwidth() < 32
    return _to(x, dtype or (dtypes.i32 if is_small else x))


def _sum(
    x: Tile, dim: Along = None, keepdim: bool = False, dtype: AnyDType | None = None
) -> object:
    return _in_one_rounding(_reduction(tiles.sum))(_summand(x, dtype), dim, keepdim)


def _sort(
    x: Tile, dim: IndexExpr, descending: bool = False, stable: bool = True
) -> tuple[Tile, Tile]:
    """It is stable, asked or not."""
    return sorting.sort(x, named(x, dim), descending)


def _flip(x: Tile, dims: IndexExpr | Sequence[IndexExpr]) -> Tile:
    for dim in dims if isinstance(dims, Sequence) else [dims]:
        x = reshaping.narrow(x, named(x, dim), dim - 1, dim, step=-1)
    return x


def _cumsum(x: Tile, dim: IndexExpr, dtype: AnyDType | None = None) -> Tile:
    return tiles.cumsum(_summand(x, dtype), dim=named(x, dim))


def _extreme(name: str, of_two: Callable[..., Tile], of_all: Callable[..., Tile]) -> Method:
    def method(
        x: Tile, other: Tile | None = None, keepdim: bool = False, dim: IndexExpr | None = None
    ) -> Tile:
        if isinstance(other, Tile):
            return of_two(x, other)
        if other is None and dim is None:
            return _reduction(of_all)(x)
        along = named(x, other if dim is None else dim)
        raise UnsupportedError(
            f"{name} along a dimension also gives places in PyTorch, but not in NumPy or Triton",
            f"for the values, write tkw.{name}(x, dim={along}) or x.a{name}({along})",
        )

    return method


def _any(x: Tile, dim: Along = None, keepdim: bool = False) -> Tile:
    return _reduction(tiles.max)(ew.cast(ew.cast(x, dtypes.i1), dtypes.i32), dim) != 0


_SAME_AS_OURS = (
    *("abs", "cbrt", "ceil", "clamp", "cos", "erf", "exp", "exp2", "expm1", "floor", "log"),
    *("log10", "log1p", "log2", "reciprocal", "rsqrt", "sigmoid", "sin", "sinh", "sqrt", "tanh"),
)
_OF_TWO = ("atan2", "eq", "fmod", "ge", "gt", "le", "lt", "maximum", "minimum", "ne")

METHODS: dict[str, Method] = {
    **{name: getattr(ew, name) for name in _SAME_AS_OURS},
    **{name: _binary(getattr(ew, name)) for name in _OF_TWO},
    # Shapes and conversions
    "dim": lambda x: len(shape_of(x)),
    "size": lambda x, dim=None: shape_of(x) if dim is None else shape_of(x)[dim],
    "clone": lambda x: x,
    "contiguous": lambda x: x,
    "to": _to,
    "type_as": lambda x, other: _to(x, other),
    "bfloat16": _conversion(dtypes.bf16),
    "bool": _conversion(dtypes.i1),
    "byte": _conversion(dtypes.u8),
    "char": _conversion(dtypes.i8),
    "double": _conversion(dtypes.f64),
    "float": _conversion(dtypes.f32),
    "half": _conversion(dtypes.f16),
    "int": _conversion(dtypes.i32),
    "long": _conversion(dtypes.i64),
    "short": _conversion(dtypes.i16),
    "full_like": _full_like,
    "ones_like": lambda x, dtype=None: _full_like(x, 1, dtype),
    "zeros_like": lambda x, dtype=None: _full_like(x, 0, dtype),
    # Operators
    "add": lambda x, other, alpha=1: x + _scaled(other, alpha),
    "sub": lambda x, other, alpha=1: x - _scaled(other, alpha),
    "mul": _binary(operator.mul),
    "div": _divide,
    "floor_divide": _binary(operator.floordiv),
    "remainder": _binary(operator.mod),
    "pow": lambda x, exponent: x**exponent,
    "square": lambda x: x * x,
    "neg": lambda x: -x,
    "bitwise_and": _binary(operator.and_),
    "bitwise_or": _binary(operator.or_),
    "bitwise_xor": _binary(operator.xor),
    "bitwise_not": lambda x: ~x,
    "bitwise_left_shift": _binary(operator.lshift),
    "bitwise_right_shift": _binary(operator.rshift),
    "logical_and": _logical(operator.and_),
    "logical_or": _logical(operator.or_),
    "logical_xor": _logical(operator.xor),
    "logical_not": lambda x: ~ew.cast(x, dtypes.i1),
    # Other elementwise functions
    "clamp_max": lambda x, max: ew.clamp(x, max=max),
    "clamp_min": lambda x, min: ew.clamp(x, min=min),
    "isfinite": lambda x: (x == x) & ~_is_infinite(x),
    "isinf": _is_infinite,
    "isnan": lambda x: x != x,
    "masked_fill": lambda x, mask, value: ew.select(mask, value, x),
    "round": lambda x: ew.roundeven(x) if dtypes.is_float(dtype_of(x)) else x,
    "sign": lambda x: _to(x > 0, x) - _to(x < 0, x),
    "tan": _in_one_rounding(lambda x: ew.sin(x) / ew.cos(x)),
    "trunc": _trunc,
    "where": lambda x, condition, other: ew.select(condition, x, other),
    # Activations
    "elu": _in_one_rounding(_elu),
    "gelu": _in_one_rounding(_gelu),
    "leaky_relu": _in_one_rounding(_leaky_relu),
    "log_sigmoid": _in_one_rounding(lambda x: -_softplus(-x, threshold=40.0)),
    "mish": _in_one_rounding(lambda x: x * ew.tanh(_softplus(x))),
    "relu": lambda x: ew.select(x <= 0, 0, x),
    "silu": _in_one_rounding(lambda x: x * ew.sigmoid(x)),
    "softplus": _in_one_rounding(_softplus),
    # Along dimensions
    "all": lambda x, dim=None, keepdim=False: ~_any(~ew.cast(x, dtypes.i1), dim),
    "any": _any,
    "amax": _reduction(tiles.max),
    "amin": _reduction(tiles.min),
    "argmax": lambda x, dim, keepdim=False: sorting.argmax(x, named(x, dim)),
    "argmin": lambda x, dim, keepdim=False: sorting.argmin(x, named(x, dim)),
    "argsort": lambda x, *args, **kwargs: _sort(x, *args, **kwargs)[1],
    "cumprod": lambda x, dim: scans.scan(operator.mul, x, named(x, dim)),
    "cumsum": _cumsum,
    "flip": _flip,
    "sort": _sort,
    "topk": lambda x, k, dim: sorting.topk(x, k, named(x, dim)),
    "unflatten": lambda x, dim, sizes: reshaping.unflatten(x, named(x, dim), sizes),
    "max": _extreme("max", ew.maximum, tiles.max),
    "min": _extreme("min", ew.minimum, tiles.min),
    "sum": _sum,
}
FUNCTIONS: dict[str, Method] = {
    "where": lambda condition, input, other: ew.select(condition, input, other),
}
"""Those whose parameters differ from the method's."""
PROPERTIES: dict[str, Method] = {"dtype": dtype_of, "ndim": METHODS["dim"], "shape": shape_of}
SYNONYMS = {
    **{"absolute": "abs", "fabs": "abs", "arctan2": "atan2", "astype": "to", "clip": "clamp"},
    **{"subtract": "sub", "multiply": "mul", "divide": "div", "true_divide": "div"},
    **{"negative": "neg", "power": "pow", "rint": "round", "invert": "bitwise_not"},
    **{"left_shift": "bitwise_left_shift", "right_shift": "bitwise_right_shift"},
    **{"greater": "gt", "greater_equal": "ge", "less": "lt", "less_equal": "le"},
    **{"not_equal": "ne", "special_expit": "sigmoid", "special_erf": "erf"},
}
KEYWORDS = {"axis": "dim", "keepdims": "keepdim", "keep_dims": "keepdim"}
KEYWORDS |= {"a_min": "min", "a_max": "max"}

_ADVICE = {
    "load": "write tkw.read(x), which finds the tile's addresses and masks its edges",
    "store": "write tkw.write(value, out), which finds the tile's addresses and masks its edges",
    "where": "write tkw.select(condition, a, b)",
    "dot matmul mm bmm einsum linear": "write tkw.mma(a, b, acc), with [M, K], [N, K] and [M, N]",
    "dot_scaled": "write tkw.scaled_mma(a, a_scale, b, b_scale, acc)",
    "arange": "write tkw.self_index(N, tkl.i32), which has the tile's coordinates along N",
    "program_id num_programs": "a WorkgroupConstraint places the tiles; tkw.self_index(N, tkl.i32) "
    "has their coordinates, and global_symbols.WORKGROUP_0 the id",
    "zeros ones full empty new_zeros new_ones new_full": "write tkl.Register[M, N, tkl.f32](0.0)",
    "range static_range": "write @tkw.iterate(K, init_args=[...]), or unroll with Python's range",
    "constexpr": "annotate the parameter with tkl.constexpr, or with int, bool or str",
    "jit": "decorate the function with @tkw.wave()",
    "autotune": "call tkw.tune(kernel, *arguments)",
    "cdiv": "write (a + b - 1) // b",
    "pow power": "write a ** b",
    "fma addcmul": "write a * b + c, which the compiler may fuse",
    "umulhi": "write tkw.cast(a, tkl.u64) * tkw.cast(b, tkl.u64) >> 32",
    "to astype type": "write tkw.cast(x, tkl.f16)",
    "view": "write tkw.bitcast(x, tkl.i32) for the same bits in another dtype",
    "T mT t trans transpose permute swapaxes": "leave it out, since axes are matched by name",
    "unsqueeze squeeze expand_dims": "leave it out, since operands broadcast by name",
    "expand expand_as broadcast_to repeat": "write tkw.broadcast(x, [M, N])",
    "mean": "write tkw.sum(x, dim=N) / N",
    "var std norm": "build it from tkw.sum(x, dim=N) and tkw.sum(x * x, dim=N)",
    "softmax log_softmax logsumexp": "build it from e = tkw.exp(x - tkw.max(x, dim=N)) "
    "and tkw.sum(e, dim=N)",
    "associative_scan cummax cummin": "write tkw.scan(combine, x, dim=N)",
    "prod": "write tkw.reduce(lambda a, b: a * b, x, 1.0, dim=N)",
    "flatten ravel": "write tkw.flatten(x, (A, B), N)",
    "reshape": "write tkw.unflatten(x, N, (A, B)) or tkw.flatten(x, (A, B), N)",
    "chunk split narrow": "slice it, as in x[..., : N // 2]; tkw.split is for interleaved pairs",
    "interleave stack": "write tkw.join(even, odd)",
    "cat concatenate": "write each part to its place, with tkw.write(x, out, at={N: places})",
    "atomic_xchg": "write tkw.atomic_cas(expected, value, memory)",
    "histogram bincount": "write tkw.atomic_add(1, counts, at={BINS: x})",
    "gather index_select take take_along_dim": "gather from memory: tkw.read(x, at={N: places})",
    "scatter_add index_add": "write tkw.atomic_add or tkw.scatter_add",
    "tril triu": "write tkw.select(tkw.self_index(M, tkl.i32) >= tkw.self_index(N, tkl.i32), x, 0)",
    "dropout": "write tkw.select(tkw.rand(seed, counters) < p, 0.0, x / (1 - p))",
    "rand_like randint randn_like bernoulli": "use tkw.rand(seed, counters) or tkw.randn",
    "device_assert static_assert": 'write tkw.check(condition, "message")',
    "device_print static_print item tolist numpy": "see its values with tkw.debug_log(x)",
    "debug_barrier": "write tkw.workgroup_barrier()",
    "math extra libdevice": "the functions are in tkw itself, as tkw.exp is",
    "make_block_ptr make_tensor_descriptor advance stride": "declare tkl.Memory[M, N, tkl.f32] "
    "and tkw.read it; the strides come from the tensor",
    "multiple_of max_contiguous": "leave it out, since the compiler knows the addresses",
}
ADVICE = {name: cure for names, cure in _ADVICE.items() for name in names.split()}
