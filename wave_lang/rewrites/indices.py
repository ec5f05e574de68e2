"""Makes an index out of range an error. IREE would use it as an address."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import has_side_effect

from wave_lang.ir.dtypes import FROM_TORCH
from wave_lang.library.indices import check_indices_operator
from wave_lang.rewrites.editing import Replacement, arguments, aten, value

# These take a list with an index tensor, or None, for each axis. Negative indices count back.
_INDEXING = (aten.index.Tensor, aten.index_put.default)
# These take one index tensor, for the axis `dim`.
_ALONG_DIM = (
    aten.gather.default,
    aten.index_select.default,
    aten.scatter.src,
    aten.scatter.value,
    aten.scatter_add.default,
    aten.scatter_reduce.two,
)


# IREE's importer drops PyTorch's own assertions.
@torch.library.custom_op("wave_lang::require", mutates_args=())
def _require(condition: torch.Tensor, message: str) -> None:
    if not condition:
        raise IndexError(message)


_require.register_fake(lambda condition, message: None)
_REQUIRE: Any = has_side_effect(torch.ops.wave_lang.require.default)


def guard_indices(graph: Graph) -> None:
    """A bad index is replaced by 0, and reported at the end so as to interrupt nothing."""
    for node in list(graph.nodes):
        if node.target == aten.embedding.default:
            node.update_arg(1, _guarded(node, arguments(node)["indices"], 0, wraps=False))
        elif node.target in _ALONG_DIM:
            given = arguments(node)
            node.update_arg(2, _guarded(node, given["index"], given["dim"], wraps=False))
        elif node.target in _INDEXING:
            indices, axis = [], 0
            for item in arguments(node)["indices"]:
                is_mask = item is not None and value(item).dtype in (torch.bool, torch.uint8)
                indices.append(
                    item if item is None or is_mask else _guarded(node, item, axis, wraps=True)
                )
                axis += value(item).ndim if is_mask else 1
            node.update_arg(1, indices)


def _guarded(node: Node, indices: Node, axis: int, wraps: bool) -> Node:
    new = Replacement(node)
    size: Any = (new.sizes(node.all_input_nodes[0]) or [1])[axis]
    check = check_indices_operator(FROM_TORCH[value(indices).dtype], wraps).overload
    bound = new.call(aten.full.default, [], size, dtype=torch.int64)
    checked = new.call(check, new.reshape(indices, [-1]), bound)
    safe, is_fine = (new.call(operator.getitem, checked, i) for i in range(2))

    layers = [path for path, _ in node.meta.get("nn_module_stack", {}).values() if path]
    name = str(node.target).split(".")[1] + (f" in '{layers[-1]}'" if layers else "")
    limit = f" for size {size}" if isinstance(size, int) else ""
    with node.graph.inserting_before(node.graph.output_node()):
        message = f"an index of {name} is out of range{limit}"
        node.graph.call_function(_REQUIRE, (is_fine, message)).meta["val"] = None
    return new.reshape(safe, new.sizes(indices))
