"""Linear layers, with the activation and the residual sum that follow them."""

from __future__ import annotations

from torch.fx import Node

from wave_lang.library.linear import linear_operator
from wave_lang.rewrites.editing import (
    Replacement,
    arguments,
    aten,
    common_dtype,
    is_fixed,
    same_sizes,
    sole_use,
    value,
)

_ACTIVATIONS = {
    aten.relu.default: "relu",
    aten.gelu.default: "gelu",
    aten.silu.default: "silu",
    aten.sigmoid.default: "sigmoid",
    aten.tanh.default: "tanh",
}


def rewrite_linear(node: Node) -> None:
    given = arguments(node)
    _rewrite(node, given["input"], given["weight"], given["bias"], transposed=False)


def rewrite_addmm(node: Node) -> None:
    given = arguments(node)
    if given["alpha"] == given["beta"] == 1:
        _rewrite(node, given["mat1"], given["mat2"], given["self"], transposed=True)


def _rewrite(node: Node, x: Node, weight: Node, bias: Node | None, transposed: bool) -> None:
    dtype, shape = common_dtype(x, weight, bias), value(weight).shape
    if dtype is None or len(shape) != 2 or not is_fixed(*shape):
        return
    columns, depth = reversed(shape) if transposed else shape
    if bias is not None and not same_sizes(value(bias).shape, [columns]):
        return
    last, activation = _activation(node)
    last, residual = _residual(last)
    operator = linear_operator(
        dtype, transposed, bias is not None, activation, residual is not None
    )

    new = Replacement(last)
    rows = [new.as_rows(x, depth), weight, bias, residual and new.as_rows(residual, columns)]
    result = new.call(operator.overload, *filter(None, rows))
    if value(x).ndim != 2:
        result = new.reshape(result, [*new.sizes(x)[:-1], columns])
    new.finish(result)


def _activation(node: Node) -> tuple[Node, str | None]:
    use = sole_use(node)
    if use is None or use[0].target not in _ACTIVATIONS:
        return node, None
    is_approximate = arguments(use[0]).get("approximate") == "tanh"
    return use[0], "gelu_tanh" if is_approximate else _ACTIVATIONS[use[0].target]


def _residual(node: Node) -> tuple[Node, Node | None]:
    use = sole_use(node)
    if use is None or use[0].target != aten.add.Tensor or arguments(use[0])["alpha"] != 1:
        return node, None
    total, own = use
    others = [x for x in total.all_input_nodes if x is not own]
    if len(others) != 1 or not same_sizes(
        getattr(value(others[0]), "shape", ()), value(node).shape
    ):
        return node, None
    return (total, others[0]) if common_dtype(node, others[0]) else (node, None)
