"""Reading and editing a functional ATen graph whose nodes hold fake values."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node, map_arg
from torch.fx.experimental.symbolic_shapes import statically_known_true

from wave_lang.ir import dtypes
from wave_lang.ir.dtypes import DataType

aten = torch.ops.aten

_COPIES = (aten.clone.default, aten.alias.default, aten.view.default, aten.reshape.default)


def value(node: Any) -> Any:
    return node.meta["val"] if isinstance(node, Node) else node


def arguments(node: Node) -> dict[str, Any]:
    """An operator's arguments by name, with its defaults."""
    schema = node.target._schema.arguments  # type: ignore[union-attr]
    named = {argument.name: argument.default_value for argument in schema}
    return named | dict(zip(named, node.args, strict=False)) | dict(node.kwargs)


def common_dtype(*nodes: Node | None) -> DataType | None:
    """The one dtype of the tensors, if the library's kernels take it."""
    found = {dtypes.FROM_TORCH.get(value(node).dtype) for node in nodes if node is not None}
    return (
        found.pop() if len(found) == 1 and found <= {dtypes.f32, dtypes.f16, dtypes.bf16} else None
    )


def same_sizes(a: Sequence[Any], b: Sequence[Any]) -> bool:
    """Whether they are equal for every input."""
    return len(a) == len(b) and all(
        statically_known_true(x == y) for x, y in zip(a, b, strict=True)
    )


def is_fixed(*sizes: Any) -> bool:
    """Whether the sizes are static, and not 0."""
    return all(isinstance(size, int) and size > 0 for size in sizes)


def _is_copy(node: Node) -> bool:
    return node.target in _COPIES and same_sizes(value(node).shape, value(node.args[0]).shape)


def source(node: Node) -> Node:
    """The node that this one is a copy of."""
    while _is_copy(node):
        node = node.all_input_nodes[0]
    return node


def sole_use(node: Node) -> tuple[Node, Node] | None:
    """The only node that uses the value, and the copy of it that it uses."""
    while len(node.users) == 1:
        (user,) = node.users
        if not _is_copy(user):
            return user, node
        node = user
    return None


class Replacement:
    """Builds nodes just before `old`, and then puts the last in its place."""

    def __init__(self, old: Node) -> None:
        self.old = old

    def call(self, target: Any, *args: Any, **kwargs: Any) -> Node:
        with self.old.graph.inserting_before(self.old):
            node = self.old.graph.call_function(target, args, kwargs)
        node.meta = {
            k: v for k, v in self.old.meta.items() if k in ("stack_trace", "nn_module_stack")
        }
        with value(self.old).fake_mode:
            node.meta["val"] = target(*map_arg(args, value), **kwargs)
        return node

    def sizes(self, node: Node) -> list[Any]:
        """For use as arguments: ints, and nodes for dynamic sizes."""
        return [
            size if isinstance(size, int) else self.call(aten.sym_size.int, node, axis)
            for axis, size in enumerate(value(node).shape)
        ]

    def reshape(self, node: Node, shape: Sequence[Any]) -> Node:
        return self.call(aten.reshape.default, node, list(shape))

    def as_rows(self, node: Node, width: int) -> Node:
        tensor: Tensor = value(node)
        is_matrix = tensor.ndim == 2 and same_sizes(tensor.shape[1:], [width])
        return node if is_matrix else self.reshape(node, [-1, width])

    def finish(self, new: Node) -> None:
        new.meta["val"] = value(self.old)
        self.old.replace_all_uses_with(new)
        self.old.graph.erase_node(self.old)
