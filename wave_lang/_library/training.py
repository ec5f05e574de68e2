"""Linear layers, softmax and norms on the rows of a matrix, each with its backward kernels."""

import functools
from collections.abc import Callable, Mapping

from wave_lang._ir.dtypes import DataType, f32
from wave_lang._language.annotations import Memory
from wave_lang._language.ops import tiles
from wave_lang._language.ops.elementwise import cast, exp, rsqrt
from wave_lang._language.ops.memory import read, write
from wave_lang._language.symbols import IndexExpr, sym
from wave_lang._language.tracer import Tile
from wave_lang._library.factory import Declaration, Dims, make_operator
from wave_lang._library.formula import Input, Inputs
from wave_lang._library.gemms import accumulate
from wave_lang._library.linear import Linear
from wave_lang._library.statistics import moments
from wave_lang._library.terms import Operand, Term, product
from wave_lang._torch.gradients import use_kernels
from wave_lang._torch.operator import KernelOperator
from wave_lang._torch.torch_op import make_shardable

M, N, K = sym.M, sym.N, sym.K
Kernels = dict[Callable[..., None], Mapping[str, Declaration | None]]


def with_backward(forward: KernelOperator, kernels: Kernels) -> KernelOperator:
    steps = [make_operator(body, None, parameters) for body, parameters in kernels.items()]
    use_kernels(forward, steps)
    make_shardable(forward, *steps)
    return forward


def wide(memory: Memory) -> Tile:
    return cast(read(memory), f32)


def _column_sums(of: Callable[[], Tile]) -> Tile:
    return accumulate(M, [N], lambda acc: tiles.sum(of(), acc, dim=M))


def _matmul(a: Memory, b: Memory, dims: Dims, over: IndexExpr) -> Tile:
    return accumulate(over, dims, lambda acc: tiles.mma(read(a), read(b), acc))


@functools.cache
def linear_layer(dtype: DataType, has_bias: bool) -> KernelOperator:
    """It takes the arguments of `F.linear`, with a matrix as the first."""
    shapes = ["MK", "NK", "N"][: 2 + has_bias]
    inputs = Inputs(tuple(Input(dtype, tuple(axes)) for axes in shapes))
    x, weight, bias = (Term.of(Operand(number), (), dtype) for number in range(3))
    form = Linear(inputs, x, (weight,), product() + bias.to(f32) if has_bias else product(), dtype)
    own = {**inputs.parameters(), "out": ("MN", dtype)}

    def linear_to_input(grad_out: Memory, x1: Memory, grad_x0: Memory) -> None:
        write(_matmul(grad_out, x1, [M, K], N), grad_x0)

    def linear_to_weight(grad_out: Memory, x0: Memory, grad_x1: Memory) -> None:
        write(_matmul(grad_out, x0, [N, K], M), grad_x1)

    def linear_to_bias(grad_out: Memory, grad_x2: Memory) -> None:
        write(_column_sums(lambda: wide(grad_out)), grad_x2)

    kernels: Kernels = {
        linear_to_input: {"grad_out": own["out"], "x1": own["x1"], "grad_x0": own["x0"]},
        linear_to_weight: {"grad_out": own["out"], "x0": own["x0"], "grad_x1": own["x1"]},
    }
    if has_bias:
        kernels[linear_to_bias] = {"grad_out": own["out"], "grad_x2": own["x2"]}
    return with_backward(make_operator(form.linear, form.reference, own), kernels)


@functools.cache
def softmax_layer(dtype: DataType) -> KernelOperator:
    def softmax(x: Memory, out: Memory) -> None:
        weights = exp(wide(x) - tiles.max(wide(x), dim=N))
        write(weights * (1.0 / tiles.sum(weights, dim=N)), out)

    def softmax_backward(grad_out: Memory, out: Memory, grad_x: Memory) -> None:
        y, gradient = wide(out), wide(grad_out)
        write(y * (gradient - tiles.sum(y * gradient, dim=N)), grad_x)

    matrix = "MN", dtype
    forward = make_operator(softmax, lambda x: x.softmax(-1), {"x": matrix, "out": matrix})
    parameters = dict.fromkeys(["grad_out", "out", "grad_x"], matrix)
    return with_backward(forward, {softmax_backward: parameters})


@functools.cache
def norm_layer(
    dtype: DataType, centres: bool, has_weight: bool, has_bias: bool, eps: float
) -> KernelOperator:
    """Layer norm, or RMS norm. The other results are each row's mean and `1 / std`, as `factor`."""

    def norm(
        x: Memory,
        out: Memory,
        mean: Memory,
        factor: Memory,
        weight: Memory | None = None,
        bias: Memory | None = None,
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

    def normal(x: Memory, mean: Memory, factor: Memory) -> Tile:
        return (wide(x) - read(mean)) * read(factor)

    def norm_to_input(
        grad_out: Memory, grad_x: Memory, weight: Memory | None = None, **row: Memory
    ) -> None:
        y, gradient = normal(**row), wide(grad_out) * wide(weight) if weight else wide(grad_out)
        along = gradient - y * (tiles.sum(y * gradient, dim=N) / N)
        along = along - tiles.sum(gradient, dim=N) / N if centres else along
        write(along * read(row["factor"]), grad_x)

    def norm_to_weight(grad_out: Memory, grad_weight: Memory, **row: Memory) -> None:
        write(_column_sums(lambda: wide(grad_out) * normal(**row)), grad_weight)

    def norm_to_bias(grad_out: Memory, grad_bias: Memory) -> None:
        write(_column_sums(lambda: wide(grad_out)), grad_bias)

    matrix, vector = ("MN", dtype), ("N", dtype)
    statistics = dict.fromkeys(["mean", "factor"], ("M", f32))
    weight, bias = (vector if has else None for has in (has_weight, has_bias))
    given = {"grad_out": matrix, "x": matrix, **statistics}
    kernels: Kernels = {norm_to_input: {**given, "weight": weight, "grad_x": matrix}}
    if has_weight:
        kernels[norm_to_weight] = {**given, "grad_weight": vector}
    if has_bias:
        kernels[norm_to_bias] = {"grad_out": matrix, "grad_bias": vector}
    parameters = {"x": matrix, "weight": weight, "bias": bias, "out": matrix, **statistics}
    return with_backward(make_operator(norm, None, parameters), kernels)
