"""Before autograd sees a graph, puts in the library's layers, which have backward kernels.

Matmuls are left: both of their directions are matmuls, which the rewrites take later.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import GraphModule, map_arg

from wave_lang._export.backend.devices import has_target
from wave_lang._export.graph.editing import is_fixed
from wave_lang._library import layers

_LONGEST_ROW = 1 << 16
_DEEPEST = 256


def _fits_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: object,
    dropout_p: object,
    scale: object,
    **_: object,
) -> bool:
    depths = query.shape[-1], value.shape[-1]
    is_plain = (
        not dropout_p
        and isinstance(scale, float | int | None)
        and query.dtype == key.dtype == value.dtype
    )
    is_shallow = is_fixed(*depths) and max(depths) <= _DEEPEST
    return is_plain and is_shallow and not getattr(attn_mask, "requires_grad", False)


def _fits_norm(input: Tensor, normalized_shape: object, eps: object, **_: object) -> bool:
    if not isinstance(normalized_shape, list | tuple) or not isinstance(eps, float | None):
        return False
    row = input.shape[-len(normalized_shape) :]
    return is_fixed(*row) and row.numel() <= _LONGEST_ROW


def _fits_softmax(input: Tensor, dim: object) -> bool:
    is_last = input.ndim > 0 and dim in (-1, input.ndim - 1)
    return is_last and is_fixed(input.shape[-1]) and input.shape[-1] <= _LONGEST_ROW


_LAYERS: dict[object, tuple[Callable[..., Tensor], Callable[..., bool]]] = {
    F.scaled_dot_product_attention: (layers.scaled_dot_product_attention, _fits_attention),
    F.layer_norm: (layers.layer_norm, _fits_norm),
    torch.layer_norm: (layers.layer_norm, _fits_norm),
    F.rms_norm: (layers.rms_norm, _fits_norm),
    torch.rms_norm: (layers.rms_norm, _fits_norm),
    F.softmax: (layers.softmax, _fits_softmax),
    torch.softmax: (layers.softmax, _fits_softmax),
    "softmax": (layers.softmax, _fits_softmax),
}


def use_library_layers(module: GraphModule) -> None:
    for node in module.graph.nodes:
        if not node.op.startswith("call") or node.target not in _LAYERS:
            continue
        layer, fits = _LAYERS[node.target]
        kwargs = {
            k: x for k, x in node.kwargs.items() if k != "_stacklevel" and (k, x) != ("dtype", None)
        }
        args, named = map_arg((node.args, kwargs), lambda x: x.meta.get("example_value"))
        try:
            given = inspect.signature(layer).bind(*args, **named)
        except TypeError:
            continue
        if layer is layers.softmax and "dim" not in given.arguments:
            continue
        given.apply_defaults()
        first, result = given.args[0], node.meta.get("example_value")
        is_plain = isinstance(result, Tensor) and result.requires_grad and has_target(result.device)
        if (
            is_plain
            and result.dtype == first.dtype
            and first.dtype in layers.FLOATS
            and fits(**given.arguments)
        ):
            node.op, node.target, node.kwargs = "call_function", layer, kwargs
    module.recompile()
