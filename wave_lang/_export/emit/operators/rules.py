"""The primitives that we lower ourselves, as IREE lacks them or gets some input wrong."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeGuard

import torch

from wave_lang._codegen.mlir.code import Value
from wave_lang._codegen.mlir.host import TensorValue
from wave_lang._export.decompose import primitives
from wave_lang._export.emit.operators import host, loops, scalars, seeds
from wave_lang._export.emit.operators.scalars import apply, convert
from wave_lang._export.emit.operators.tensors import TensorCode
from wave_lang._export.types import Shape, TorchType, compute_dtype, element_of, identity_element
from wave_lang._ir import index


@dataclass(frozen=True)
class Given:
    """An operand that is known only at run time: a tensor, or a scalar as an i64 or an f64."""

    value: Any
    dtype: torch.dtype

    @staticmethod
    def of(value: TensorValue | Value, kind: TorchType) -> Given:
        is_truth = kind.shape is None and kind.dtype == torch.bool
        return Given(value, torch.int64 if is_truth else kind.dtype)

    @property
    def is_tensor(self) -> bool:
        return isinstance(self.value, TensorValue)


Operand = Given | float
Size = Given | int
Rule = Callable[..., TensorValue | Value | None]
"""Takes the code, the result's type, and the operator's arguments."""
RULES: dict[str, Rule] = {}


def _lowers(*names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, rule))
        return rule

    return register


def _constant(code: TensorCode, number: float, dtype: torch.dtype) -> Value:
    """In the compute dtype, but rounded or wrapped as the dtype would have it."""
    exact = torch.tensor(number, dtype=torch.float64 if isinstance(number, float) else torch.int64)
    return code.constant(exact.to(dtype).item(), element_of(compute_dtype(dtype)))


def _operand(code: TensorCode, x: Operand, element: Value | None, dtype: torch.dtype) -> Value:
    if not isinstance(x, Given):
        return _constant(code, x, dtype)
    value = convert(code, element or code.inside(x.value), x.dtype, dtype)
    return convert(code, value, dtype, compute_dtype(dtype))


def _is_tensor(x: Operand) -> TypeGuard[Given]:
    return isinstance(x, Given) and x.is_tensor


def _pointwise(
    code: TensorCode,
    result: TorchType,
    operands: Sequence[tuple[Operand, torch.dtype]],
    function: Callable[..., Value],
) -> TensorValue:
    """`function` gets each operand in the compute dtype for its own."""

    def body(*elements: Value) -> Value:
        rest = iter(elements)
        y = function(
            *(_operand(code, x, next(rest) if _is_tensor(x) else None, t) for x, t in operands)
        )
        return (
            y if y.element == "i1" else convert(code, y, compute_dtype(result.dtype), result.dtype)
        )

    tensors = [x.value for x, _ in operands if _is_tensor(x)]
    return code.map(tensors, result.shape or (), result.element, body)


def _common_dtype(a: Operand, b: Operand) -> torch.dtype:
    def stand_in(x: Operand) -> torch.Tensor | float:
        if _is_tensor(x):
            return torch.empty([1] * len(x.value.shape), dtype=x.dtype)
        return (0.0 if x.dtype.is_floating_point else 0) if isinstance(x, Given) else x

    return torch.result_type(stand_in(a), stand_in(b))


def _function(name: str, code: TensorCode, result: TorchType, *given: Operand) -> TensorValue:
    dtype = _common_dtype(*given) if name in scalars.COMPARISONS else result.dtype
    # PyTorch does not round a number to a narrow float before arithmetic.
    is_exact = dtype.is_floating_point and name in ("add", "sub", "mul", "div")
    operands = [
        (x, compute_dtype(dtype) if is_exact and not _is_tensor(x) else dtype) for x in given
    ]

    def function(*values: Value) -> Value:
        if name in ("add", "sub") and len(values) == 3:
            a, b, alpha = values
            values = a, b if given[2] == 1 else apply(code, "mul", b, alpha)
        return apply(code, name, *values)

    return _pointwise(code, result, operands, function)


RULES.update({f"aten.{x}": functools.partial(_function, x) for x in primitives.ELEMENTWISE})
RULES["wave_lang.scaled_erfc"] = functools.partial(_function, "scaled_erfc")


@_lowers("aten.div")
def _divide(
    code: TensorCode, result: TorchType, a: Operand, b: Operand, mode: str | None = None
) -> TensorValue:
    return _function(f"{mode}_divide" if mode else "div", code, result, a, b)


@_lowers("aten._to_copy")
def _to_copy(code: TensorCode, result: TorchType, x: Given, *_: object) -> TensorValue:
    return _function("copy", code, result, x)


@_lowers("aten.where")
def _where(
    code: TensorCode, result: TorchType, condition: Operand, a: Operand, b: Operand
) -> TensorValue:
    operands = [(condition, torch.bool), (a, result.dtype), (b, result.dtype)]
    return _pointwise(
        code, result, operands, lambda c, x, y: code.select(code.compare("ne", c, 0), x, y)
    )


@_lowers("wave_lang.bitcast")
def _bitcast(code: TensorCode, result: TorchType, x: Given, dtype: int) -> TensorValue:
    bitcast = functools.partial(code.convert, "bitcast", element=result.element)
    return code.map([x.value], x.value.shape, result.element, bitcast)


@_lowers("aten.complex")
def _complex(code: TensorCode, result: TorchType, real: Given, imaginary: Given) -> TensorValue:
    def body(a: Value, b: Value) -> Value:
        return code.fixed(f"complex.create {a}, {b} : {result.element}", result.element)

    return code.map([real.value, imaginary.value], result.shape or (), result.element, body)


@_lowers("wave_lang.part")
def _part(code: TensorCode, result: TorchType, x: Given, name: str) -> TensorValue:
    def body(z: Value) -> Value:
        return code.fixed(f"complex.{name} {z} : {z.type}", result.element)

    return code.map([x.value], x.value.shape, result.element, body)


def _index(code: TensorCode, size: Size) -> Value:
    return code.to_index(size.value) if isinstance(size, Given) else code.index(size)


def _generate(
    code: TensorCode, result: TorchType, sizes: Sequence[Size], element: Callable[[], Value]
) -> TensorValue:
    shape = result.shape or ()
    output = code.empty(shape, result.element, lambda axis: _index(code, sizes[axis]))
    return code.generic([], (output, range(len(shape))), len(shape), lambda _: element())


@_lowers("aten.full")
def _full(
    code: TensorCode, result: TorchType, sizes: Sequence[Size], fill: Operand, *_: object
) -> TensorValue:
    dtype = result.dtype
    if 0 in (result.shape or ()):
        lengths = [_index(code, size) for size in sizes]
        return code.new_tensor(result.shape or (), result.element, lengths, zeroed=False)

    def element() -> Value:
        return convert(code, _operand(code, fill, None, dtype), compute_dtype(dtype), dtype)

    return _generate(code, result, sizes, element)


@_lowers("wave_lang.iota")
def _iota(code: TensorCode, result: TorchType, size: Size) -> TensorValue:
    return _generate(
        code, result, [size], lambda: code.convert("index_cast", code.position(0), "i64")
    )


@_lowers("wave_lang.next_seed")
def _next_seed(code: TensorCode, result: TorchType) -> TensorValue:
    return seeds.next_seed(code)


@_lowers("aten.expand")
def _expand(
    code: TensorCode, result: TorchType, x: Given, sizes: Sequence[Size], *_: object
) -> TensorValue:
    shape, own = result.shape or (), x.value.shape
    first = len(shape) - len(own)
    axes = [None if n == 1 != shape[loop] else loop for loop, n in enumerate(own, first)]

    def size(loop: int) -> Value:
        if loop in axes:
            return code.tensor_size(x.value, loop - first)
        return _index(code, sizes[loop])

    output = code.empty(shape, result.element, size), range(len(shape))
    return code.generic([(x.value, axes)], output, len(shape), lambda element, _: element)


@_lowers("aten.reshape", "aten.view", "aten._unsafe_view")
def _reshape(code: TensorCode, result: TorchType, x: Given, given: Sequence[Size]) -> TensorValue:
    """IREE's own lowering guesses which dynamic sizes pair up, and can silently take one for 1."""
    old = [code.variable(code.tensor_size(x.value, axis)) for axis in range(len(x.value.shape))]
    new = [code.variable(_index(code, size), signed=True) for size in given]
    inferred = index.product(old) // index.product(index.maximum(size, 1) for size in new)
    sizes = [code.index(index.select(index.less(size, 0), inferred, size)) for size in new]
    return code.reshape(x.value, result.shape or (), sizes)


@_lowers("aten.slice_scatter")
def _slice_scatter(
    code: TensorCode,
    result: TorchType,
    x: Given,
    values: Given,
    dim: int,
    start: Size | None,
    _: object,
    step: Size,
) -> TensorValue:
    axis = dim % len(x.value.shape)
    size = x.value.shape[axis] or code.variable(code.tensor_size(x.value, axis))
    if isinstance(start, Given):
        at = code.variable(_index(code, start), signed=True)
    else:
        at = index.wrap(start or 0)
    at = index.minimum(index.select(index.less(at, 0), index.maximum(at + size, 0), at), size)
    return code.insert(x.value, values.value, axis, code.index(at), _index(code, step))


def _combination(name: str) -> loops.Combine:
    return lambda code, old, new: apply(code, name, old, new)


@_lowers("wave_lang.reduce", "wave_lang.sum_in_double")
def _reduce(
    code: TensorCode, result: TorchType, x: Given, dims: Sequence[int], name: str = "add"
) -> TensorValue:
    rank, dtype = len(x.value.shape), compute_dtype(result.dtype)
    kept = [axis for axis in range(rank) if axis not in dims]
    shape: Shape = tuple(x.value.shape[axis] for axis in kept)
    output = code.empty(shape, element_of(dtype), lambda i: code.tensor_size(x.value, kept[i]))
    output = code.fill(output, code.constant(identity_element(name, dtype), output.element))

    def body(element: Value, total: Value) -> Value:
        element = convert(code, element, x.dtype, dtype)
        if dtype.is_floating_point and name in ("maximum", "minimum"):
            return code.op(f"arith.{name}f", element, total)
        return apply(code, name, element, total)

    # Fused, a constant operand would be counted once, and a dynamic one could go on the stack.
    operand = code.settled(x.value)
    # Fused with a use such as `total[:, None] * total`, IREE would compute only the diagonal.
    total = code.settled(code.generic([(operand, range(rank))], (output, kept), rank, body))
    if dtype == result.dtype:
        return total
    return code.map([total], shape, result.element, lambda y: convert(code, y, dtype, result.dtype))


@_lowers("wave_lang.scan")
def _scan(code: TensorCode, result: TorchType, x: Given, combiner: str) -> TensorValue:
    return loops.scan(code, x.value, _combination(combiner))


def _require_elements(code: TensorCode, x: TensorValue, indices: Sequence[TensorValue]) -> None:
    """A bad index has been made 0, but in an empty tensor even that is no address."""

    def count(y: TensorValue) -> index.Expr:
        sizes = enumerate(y.shape)
        return index.product(
            code.variable(code.tensor_size(y, i)) if n is None else n for i, n in sizes
        )

    if None in x.shape:
        is_unused = index.equal(functools.reduce(index.minimum, map(count, indices)), 0)
        code.require(index.maximum(count(x), is_unused), "an empty tensor is indexed")


@_lowers("wave_lang.take")
def _take(code: TensorCode, result: TorchType, x: Given, indices: Sequence[Given]) -> TensorValue:
    # IREE cannot gather from a slice with a step, which it would fuse in.
    source = code.settled(x.value)

    def body(*at: Value) -> Value:
        return code.element(source, list(map(code.to_index, at)))

    _require_elements(code, x.value, [i.value for i in indices])
    return code.map([i.value for i in indices], result.shape or (), result.element, body)


@_lowers("wave_lang.put")
def _put(
    code: TensorCode, result: TorchType, x: Given, indices: Given, values: Given, combiner: str
) -> TensorValue:
    _require_elements(code, x.value, [indices.value])
    combine = None if combiner in ("copy", "place") else _combination(combiner)
    element = x.value.element if combine else f"i{8 * x.dtype.itemsize}"
    tensors = x.value, indices.value, values.value
    return loops.scatter(code, *tensors, element, combine, is_shared=combiner == "place")


@_lowers("wave_lang.leading")
def _leading(code: TensorCode, result: TorchType, x: Given, count: Given) -> TensorValue:
    return code.leading(x.value, code.to_index(code.only_element(count.value)))


@_lowers("wave_lang.item")
def _item(code: TensorCode, result: TorchType, x: Given) -> Value:
    # The host has no narrow floats.
    wide = _function("copy", code, TorchType.tensor(x.value.shape, compute_dtype(x.dtype)), x)
    source, dtype = (
        (wide, compute_dtype(x.dtype)) if x.dtype.is_floating_point else (x.value, x.dtype)
    )
    return convert(code, code.only_element(source), dtype, result.dtype)


@_lowers("wave_lang.compute")
def _compute(code: TensorCode, result: TorchType, name: str, *optional: Operand | None) -> Value:
    """Arithmetic on sizes and other scalars."""
    given = [x for x in optional if x is not None]
    floats = (
        x.dtype.is_floating_point if isinstance(x, Given) else isinstance(x, float) for x in given
    )
    dtype = torch.float64 if any(floats) or name in host.ON_FLOATS else torch.int64
    values = [_operand(code, x, None, dtype) for x in given]
    if name == "where":
        y = code.select(apply(code, "ne", values[0], _constant(code, 0, dtype)), *values[1:])
    else:
        y = host.apply(code, name, *values)
    return host.convert(code, y, torch.bool if y.element == "i1" else dtype, result.dtype)


@_lowers("wave_lang.require", "aten._assert_scalar")
def _require(code: TensorCode, result: None, condition: Operand, message: str) -> None:
    truth = condition.value if isinstance(condition, Given) else code.index(int(condition))
    truth = code.only_element(truth) if isinstance(truth, TensorValue) else truth
    code.require(code.variable(code.to_index(truth)), message)


IN_PLACE = (_scan, _put, _slice_scatter)
"""The rules that overwrite their first operand."""


def rule_for(
    operator: str, operands: Sequence[TorchType], results: Sequence[TorchType]
) -> Rule | None:
    """For an operation such as `torch.aten.add.Tensor`, unless IREE is to lower it."""
    name = ".".join(operator.split(".")[1:3])
    kinds = [*operands, *results]
    if name not in RULES or len(results) > 1 or not all(kind.is_plain for kind in kinds):
        return None
    if name.startswith("wave_lang") or not results:
        return RULES[name]
    if results[0].shape is None or operator.endswith((".decimals", ".dtype")):
        return None
    if any(kind.dtype.is_complex for kind in kinds) and name != "aten.complex":
        return None
    if RULES[name] is _reshape and not any(None in (kind.shape or ()) for kind in kinds):
        return None  # IREE fuses across its own
    return RULES[name]
