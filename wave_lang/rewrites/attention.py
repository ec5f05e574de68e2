"""`scaled_dot_product_attention`, with its heads read and written where they lie."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch.fx import Node

from wave_lang.ir import dtypes
from wave_lang.library.attention import Attention, attention_operator
from wave_lang.rewrites.editing import (
    Replacement,
    arguments,
    aten,
    common_dtype,
    is_fixed,
    same_sizes,
    sole_use,
    source,
    value,
)

_BATCH_DIMS = {2: "", 3: "B", 4: "BH"}


def rewrite_attention(node: Node) -> None:
    given = arguments(node)
    query, key, values, mask = (given[name] for name in ("query", "key", "value", "attn_mask"))
    shapes = [value(x).shape for x in (query, key, values)]
    dtype, batch, depth = (
        common_dtype(query, key, values),
        _BATCH_DIMS.get(len(shapes[0])),
        shapes[0][-1],
    )
    if dtype is None or batch is None or given["dropout_p"] or not is_fixed(depth):
        return
    if not all(same_sizes(shape[:-2], shapes[0][:-2]) for shape in shapes):
        return
    scale = depth**-0.5 if given["scale"] is None else given["scale"]
    if isinstance(scale, Node):
        return

    new, mask_form = Replacement(node), None
    if mask is not None:
        mask = _unexpanded(mask)
        mask_dims = _mask_dims(value(mask).shape, batch + "QK", [*shapes[0][:-1], shapes[1][-2]])
        mask_dtype = dtypes.FROM_TORCH.get(value(mask).dtype)
        if mask_dims is None or mask_dtype is None:
            return
        mask_form = mask_dims, mask_dtype
        sizes = zip(new.sizes(mask), value(mask).shape, strict=True)
        mask = new.reshape(mask, [size for size, known in sizes if not same_sizes([known], [1])])

    query, query_dims = _unpermuted(query, batch + "QD")
    key, key_dims = _unpermuted(key, batch + "KD")
    values, value_dims = _unpermuted(values, batch + "KV")
    out_dims = _wanted_order(node, batch + "QV")
    form = Attention(
        dtype, query_dims, key_dims, value_dims, out_dims, scale, given["is_causal"], mask_form
    )
    result = new.call(attention_operator(form).overload, *filter(None, (query, key, values, mask)))
    if out_dims != batch + "QV":
        result = new.call(aten.permute.default, result, [out_dims.index(d) for d in batch + "QV"])
    new.finish(result)


def _unpermuted(node: Node, dims: str) -> tuple[Node, str]:
    """The tensor before any permutations that leave its last axis last, and its layout."""
    while source(node).target == aten.permute.default:
        given = arguments(source(node))
        order = [axis % len(dims) for axis in given["dims"]]
        if order[-1] != len(dims) - 1:
            break
        node, dims = given["self"], "".join(dims[order.index(i)] for i in range(len(dims)))
    return node, dims


def _wanted_order(node: Node, dims: str) -> str:
    """The layout that the result is about to be permuted to."""
    use = sole_use(node)
    if use is None or use[0].target != aten.permute.default:
        return dims
    return "".join(dims[axis] for axis in arguments(use[0])["dims"])


def _unexpanded(node: Node) -> Node:
    while source(node).target == aten.expand.default:
        node = arguments(source(node))["self"]
    return node


def _mask_dims(shape: Sequence[Any], dims: str, sizes: Sequence[Any]) -> str | None:
    """The dimensions that the mask varies along, or None if that depends on the input."""
    found = ""
    for own, dim, size in zip(reversed(shape), reversed(dims), reversed(sizes), strict=False):
        if not same_sizes([own], [1]):
            if not same_sizes([own], [size]):
                return None
            found = dim + found
    return found
