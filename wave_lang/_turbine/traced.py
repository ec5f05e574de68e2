"""The values of a function that is being traced. Using one writes MLIR."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, NoReturn, Protocol

import torch

from wave_lang._export.types import Shape, builtin_tensor
from wave_lang._location import caller
from wave_lang._turbine.abstract import SCALARS, Abstract, AbstractScalar, AbstractTensor
from wave_lang.errors import ExportError

if TYPE_CHECKING:
    from iree.compiler import ir

    from wave_lang._export.mlir.weights import Global

TRACE: ContextVar[Trace] = ContextVar("trace")
_ORDER = ("i1", "i32", "i64", "index", "f32", "f64")
"""Arithmetic takes the later of its operands' types."""


class TraceError(ExportError, TypeError, ValueError):
    def __init__(self, problem: str, cure: str = "") -> None:
        at = caller()
        super().__init__(f"{at}: {problem}\n    {at.source}" if at else problem, cure)


class Trace(Protocol):
    """The function that is being traced."""

    def constant(self, data: torch.Tensor) -> TracedTensor: ...

    def call_jittable(
        self, function: Any, args: Sequence[object], kwargs: Mapping[str, object], shapes: object, /
    ) -> object: ...


def tracing(what: str) -> Trace:
    if (trace := TRACE.get(None)) is None:
        raise TraceError(f"{what} is used outside a trace", "use it in a def of a CompiledModule")
    return trace


def type_of(abstract: Abstract) -> str:
    if isinstance(abstract, AbstractScalar):
        return abstract.type
    return builtin_tensor(abstract.size, abstract.dtype)


class Traced:
    """`source` is the global that it was loaded from."""

    def __init__(self, value: ir.Value, abstract: Any, source: Global | None = None) -> None:
        self._value, self._abstract, self._source = value, abstract, source
        self._trace = tracing("a traced value")

    @property
    def ir_value(self) -> ir.Value:
        if self._trace is not tracing("a traced value"):
            raise TraceError("a value comes from another function", "keep it in a mutable global")
        return self._value

    @property
    def dtype(self) -> torch.dtype:
        return self._abstract.dtype  # type: ignore[no-any-return]

    def __bool__(self) -> bool:
        raise TraceError("a traced value is not known yet", "branch with torch.cond in a jittable")

    def set(self, value: object) -> None:
        """Store to the global that this was read from."""
        if self._source is None:
            raise TraceError("only a global can be set", "call set on self.<global>")
        self._value = store(self._source, self._abstract, value)


class TracedTensor(Traced):
    def __init__(
        self, value: ir.Value, abstract: AbstractTensor, source: Global | None = None
    ) -> None:
        super().__init__(value, abstract, source)
        self._sizes: dict[int, ir.Value] = {}

    @property
    def rank(self) -> int:
        return len(self._shape)

    @property
    def _shape(self) -> Shape:
        return self._abstract.size  # type: ignore[no-any-return]

    def _size(self, axis: int) -> ir.Value:
        from wave_lang._export.mlir import building

        if axis not in self._sizes:
            self._sizes[axis] = building.size_of(self.ir_value, axis)
        return self._sizes[axis]

    def _dynamic_sizes(self) -> list[ir.Value]:
        return [self._size(axis) for axis, size in enumerate(self._shape) if size is None]

    @classmethod
    def __torch_function__(cls, func: object, *_: object, **__: object) -> NoReturn:
        raise TraceError("PyTorch cannot compute with a traced tensor", "do that in a jittable")

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __matmul__ = __torch_function__


def _arithmetic(
    name: str, is_reflected: bool = False
) -> Callable[[TracedScalar, object], TracedScalar]:
    def apply(self: TracedScalar, other: object) -> TracedScalar:
        from wave_lang._export.mlir.building import create

        own = self._abstract.type
        literal = "f32" if isinstance(other, float) else "i32"
        theirs = other._abstract.type if isinstance(other, TracedScalar) else literal
        kind = max(own, theirs, "i32", key=_ORDER.index)
        operands = [scalar(x, kind) for x in (self, other)][:: -1 if is_reflected else 1]
        return TracedScalar(
            create(f"arith.{name}{kind[0]}", operands, [kind]).result, SCALARS[kind]
        )

    return apply


class TracedScalar(Traced):
    __add__, __radd__ = _arithmetic("add"), _arithmetic("add", True)
    __sub__, __rsub__ = _arithmetic("sub"), _arithmetic("sub", True)
    __mul__, __rmul__ = _arithmetic("mul"), _arithmetic("mul", True)


def traced(value: ir.Value, abstract: Abstract, source: Global | None = None) -> Traced:
    if isinstance(abstract, AbstractTensor):
        return TracedTensor(value, abstract, source)
    return TracedScalar(value, abstract, source)


def scalar(x: object, kind: str) -> ir.Value:
    """A Python number or a traced scalar, as a value of a builtin type."""
    from wave_lang._export.mlir.building import create, ir

    is_float = not kind.startswith("i")
    if isinstance(x, TracedScalar):
        value, own = x.ir_value, x._abstract.type
    elif isinstance(x, int) or (isinstance(x, float) and is_float):
        parsed, bits = ir.Type.parse(kind), 64 if kind == "index" or is_float else int(kind[1:])
        if not is_float and not -(2 ** (bits - 1)) <= x < 2**bits:
            raise TraceError(f"{x} does not fit {kind}", "use a wider type")
        number = ir.FloatAttr.get(parsed, x) if is_float else ir.IntegerAttr.get(parsed, int(x))
        return create("arith.constant", [], [kind], value=number).result
    else:
        raise TraceError(f"{x!r} is no {kind}", "give such a number, or a traced scalar")
    if own == kind:
        return value
    if own == "index" and is_float:
        value, own = create("arith.index_cast", [value], ["i64"]).result, "i64"
    if own.startswith("f") and not is_float:
        raise TraceError(f"a float is given for {kind}", "give an integer")
    if "index" in (own, kind):
        name = "index_castui" if own in ("index", "i1") else "index_cast"
    elif is_float and not own.startswith("f"):
        name = "uitofp" if own == "i1" else "sitofp"
    elif ir.Type.parse(kind).width <= value.type.width:
        name = "truncf" if is_float else "trunci"
    else:
        name = "extf" if is_float else "extui" if own == "i1" else "extsi"
    return create(f"arith.{name}", [value], [kind]).result


def tensor(x: object, what: str) -> TracedTensor:
    """A PyTorch tensor is a constant, or the global that it was exported as."""
    if isinstance(x, torch.Tensor):
        return tracing(what).constant(x)
    if not isinstance(x, TracedTensor):
        raise TraceError(f"{what} is of type {type(x).__name__}", "give a tensor")
    return x


def conformed(x: object, wanted: AbstractTensor, what: str) -> ir.Value:
    """The tensor's value, with the wanted type. Sizes that may differ are checked at run time."""
    from wave_lang._export.mlir import building

    x = tensor(x, what)
    pairs = list(zip(x._shape, wanted.size, strict=False))
    clashes = any(None not in pair and pair[0] != pair[1] for pair in pairs)
    if x.dtype != wanted.dtype or x.rank != len(wanted.size) or clashes:
        raise TraceError(f"{what} is {x._abstract}", f"give {wanted}")
    for axis, (own, size) in enumerate(pairs):
        if own is None and size is not None:
            require(
                "eq", x._size(axis), building.index(size), f"axis {axis} of {what} must be {size}"
            )
    return building.cast(x.ir_value, type_of(wanted))


def require(predicate: str, a: ir.Value, b: ir.Value, message: str) -> None:
    """A check in the module, of two indices. `predicate` is "eq" or "sle"."""
    from wave_lang._export.mlir.building import create, quoted

    number = ("eq", "ne", "slt", "sle").index(predicate)
    holds = create("arith.cmpi", [a, b], ["i1"], predicate=f"{number} : i64")
    create("cf.assert", [holds.result], msg=quoted(message))


def store(target: Global, abstract: Abstract, x: object) -> ir.Value:
    if not target.is_mutable:
        raise TraceError(f"the global {target.symbol} is a constant", "export it with mutable=True")
    if isinstance(abstract, AbstractScalar):
        value = scalar(x, abstract.type)
    else:
        value = conformed(x, abstract, f"the new value of {target.symbol}")
    target.store(value)
    return value
