"""Linear layers, softmax and norms on the rows of a matrix, each with its backward kernels."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

from wave_lang._ir.dtypes import DataType, f32
from wave_lang._language.ops import tiles
from wave_lang._language.ops.elementwise import cast, exp, rsqrt
from wave_lang._language.ops.loops import iterate
from wave_lang._language.ops.memory import read, write
from wave_lang._language.symbols import sym
from wave_lang._language.tracer import Tile
from wave_lang._library.factory import Declaration, make_operator
from wave_lang._library.formula import PRODUCT, Input, Inputs, term
from wave_lang._library.linear import Linear
from wave_lang._library.statistics import moments
from wave_lang._torch.gradients import use_kernels
from wave_lang._torch.operator import KernelOperator
from wave_lang._torch.torch_op import make_shardable

M, N, K = sym.M, sym.N, sym.K
Kernels = Mapping[Callable[..., None], Mapping[str, Declaration | None]]


def with_backward(forward: KernelOperator, kernels: Kernels) -> KernelOperator:
    steps = [make_operator(body, None, parameters) for body, parameters in kernels.items()]
    use_kernels(forward, steps)
    make_shardable(forward, *steps)
    return forward


def wide(memory: Any) -> Tile:
    return cast(read(memory), f32)


def _column_sums(of: Callable[[], Tile]) -> Tile:
    total: Tile = iterate(M, init_args=[tiles.register([N], f32, 0.0)])(
        lambda total: tiles.sum(of(), total, dim=M)
    )
    return total


def _product(a: Any, b: Any, dims: list[Any], over: Any) -> Tile:
    total: Tile = iterate(over, init_args=[tiles.register(dims, f32, 0.0)])(
        lambda total: tiles.mma(read(a), read(b), total)
    )
    return total


@functools.cache
def linear_layer(dtype: DataType, has_bias: bool) -> KernelOperator:
    """It takes the arguments of `F.linear`, with a matrix as the first."""
    shapes = ["MK", "NK", "N"][: 2 + has_bias]
    inputs = Inputs(tuple(Input(dtype, tuple(axes)) for axes in shapes))
    x, weight, bias = (term("input", number) for number in range(3))
    form = Linear(inputs, x, (weight,), PRODUCT + bias if has_bias else PRODUCT, dtype)
    own = {**inputs.parameters(), "out": ("MN", dtype)}

    def linear_to_input(grad_out: Any, x1: Any, grad_x0: Any) -> None:
        write(_product(grad_out, x1, [M, K], N), grad_x0)

    def linear_to_weight(grad_out: Any, x0: Any, grad_x1: Any) -> None:
        write(_product(grad_out, x0, [N, K], M), grad_x1)

    def linear_to_bias(grad_out: Any, grad_x2: Any) -> None:
        write(_column_sums(lambda: wide(grad_out)), grad_x2)

    kernels: dict[Any, Any] = {
        linear_to_input: {"grad_out": own["out"], "x1": own["x1"], "grad_x0": own["x0"]},
        linear_to_weight: {"grad_out": own["out"], "x0": own["x0"], "grad_x1": own["x1"]},
    }
    if has_bias:
        kernels[linear_to_bias] = {"grad_out": own["out"], "grad_x2": own["x2"]}
    return with_backward(make_operator(form.linear, form.reference, own), kernels)


@functools.cache
def softmax_layer(dtype: DataType) -> KernelOperator:
    def softmax(x: Any, out: Any) -> None:
        weights = exp(wide(x) - tiles.max(wide(x), dim=N))
        write(weights * (1.0 / tiles.sum(weights, dim=N)), out)

    def softmax_backward(grad_out: Any, out: Any, grad_x: Any) -> None:
        y, gradient = wide(out), wide(grad_out)
        write(y * (gradient - tiles.sum(y * gradient, dim=N)), grad_x)

    matrix = "MN", dtype
    forward = make_operator(softmax, lambda x: x.softmax(-1), {"x": matrix, "out": matrix})
    return with_backward(
        forward, {softmax_backward: dict.fromkeys(["grad_out", "out", "grad_x"], matrix)}
    )


@functools.cache
def norm_layer(
    dtype: DataType, centres: bool, has_weight: bool, has_bias: bool, eps: float
) -> KernelOperator:
    """Layer norm, or RMS norm. The other results are each row's mean and its factor."""

    def norm(
        x: Any, out: Any, mean: Any, factor: Any, weight: Any = None, bias: Any = None
    ) -> None:
        if centres:
            middle, squares = moments(wide(x), N)
        else:
            middle, squares = tiles.register([M], f32, 0.0), tiles.sum(wide(x) * wide(x), dim=N) / N
        row, scale = wide(x) - middle, rsqrt(squares + eps)
        y = row * scale * wide(weight) if weight else row * scale
        write(y + wide(bias) if bias else y, out)
        write(middle, mean)
        write(scale, factor)

    def normal(x: Any, mean: Any, factor: Any) -> Tile:
        return (wide(x) - read(mean)) * read(factor)

    def norm_to_input(grad_out: Any, grad_x: Any, weight: Any = None, **row: Any) -> None:
        y, gradient = normal(**row), wide(grad_out) * wide(weight) if weight else wide(grad_out)
        along = gradient - y * (tiles.sum(y * gradient, dim=N) / N)
        along = along - tiles.sum(gradient, dim=N) / N if centres else along
        write(along * read(row["factor"]), grad_x)

    def norm_to_weight(grad_out: Any, grad_weight: Any, **row: Any) -> None:
        write(_column_sums(lambda: wide(grad_out) * normal(**row)), grad_weight)

    def norm_to_bias(grad_out: Any, grad_bias: Any) -> None:
        write(_column_sums(lambda: wide(grad_out)), grad_bias)

    matrix, vector, statistics = (
        ("MN", dtype),
        ("N", dtype),
        dict.fromkeys(["mean", "factor"], ("M", f32)),
    )
    weight, bias = (vector if has else None for has in (has_weight, has_bias))
    given = {"grad_out": matrix, "x": matrix, **statistics}
    kernels: dict[Any, Any] = {norm_to_input: {**given, "weight": weight, "grad_x": matrix}}
    kernels |= {norm_to_weight: {**given, "grad_weight": vector}} if has_weight else {}
    kernels |= {norm_to_bias: {"grad_out": matrix, "grad_bias": vector}} if has_bias else {}
    parameters = {"x": matrix, "weight": weight, "bias": bias, "out": matrix, **statistics}
    return with_backward(make_operator(norm, None, parameters), kernels)
