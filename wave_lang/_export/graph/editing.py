"""Reading and editing a functional ATen graph whose nodes hold fake values."""

from __future__ import annotations

import operator
from collections.abc import Collection, Sequence
from typing import Any, cast

import torch
from torch.fx import Graph, Node, map_arg

from wave_lang import _pytorch
from wave_lang._export.decompose import primitives
from wave_lang._export.decompose.legalise import fake_mode_of
from wave_lang._export.decompose.sizes import size_node
from wave_lang._ir import dtypes
from wave_lang._ir.dtypes import DataType
from wave_lang._torch.operator import KernelOperator

aten = torch.ops.aten

RESHAPES = (
    aten.alias.default,
    aten.clone.default,
    aten.detach.default,
    aten.reshape.default,
    aten.squeeze.dim,
    aten.squeeze.dims,
    aten.unsqueeze.default,
    aten.view.default,
)
"""The operators that keep the elements, and their order."""
FLOATS = (torch.float32, torch.float16, torch.bfloat16)
"""What the library's kernels take."""


def value(node: Any) -> Any:
    return node.meta.get("val") if isinstance(node, Node) else node


def tensor_of(node: Node) -> Any:
    """The node's value, or the first of them."""
    found = value(node)
    return found[0] if isinstance(found, list | tuple) else found


def dtype_of(node: Node) -> DataType:
    return dtypes.FROM_TORCH[tensor_of(node).dtype]


def arguments(node: Node) -> dict[str, Any]:
    """An operator's arguments by name, with its defaults."""
    schema = _pytorch.schema_of(node.target).arguments
    named = {argument.name: argument.default_value for argument in schema}
    return named | dict(zip(named, node.args, strict=False)) | dict(node.kwargs)


def are_floats(*nodes: Node | None) -> bool:
    """Whether the tensors have one dtype, which the library's kernels take, and can hold data."""
    tensors = [tensor_of(node) for node in nodes if node is not None]
    found = {x.dtype for x in tensors}
    is_empty = any(isinstance(size, int) and not size for x in tensors for size in x.shape)
    return len(found) == 1 and found.issubset(FLOATS) and not is_empty


def same_sizes(a: Sequence[Any], b: Sequence[Any]) -> bool:
    """Whether they are equal for every input."""
    return len(a) == len(b) and all(
        _pytorch.statically_known_true(x == y) for x, y in zip(a, b, strict=True)
    )


def is_fixed(*sizes: object) -> bool:
    """Whether the sizes are static, and not 0."""
    return all(isinstance(size, int) and size > 0 for size in sizes)


def users(node: Node) -> list[Node]:
    """Those that need its elements."""
    return [user for user in node.users if user.target != aten.sym_size.int]


def _is_copy(node: Node) -> bool:
    return node.target in RESHAPES and same_sizes(value(node).shape, value(node.args[0]).shape)


def source(node: Node) -> Node:
    """The node that this one is a copy of."""
    while _is_copy(node):
        node = node.all_input_nodes[0]
    return node


def unshaped(node: Node) -> Node:
    while node.target in RESHAPES:
        node = node.all_input_nodes[0]
    return node


def sole_use(node: Node) -> Node | None:
    """The only node that uses the value, or copies of it."""
    while len(users(node)) == 1:
        (node,) = users(node)
        if not _is_copy(node):
            return node
    return None


def move_to(graph: Graph, device: torch.device) -> None:
    """Makes it the device of every operator that names one, or that has no tensor to follow."""
    for node in graph.nodes:
        if node.target == primitives.iota and device.type != "cpu":
            node.target, node.kwargs = torch.arange, {"device": device}
        elif isinstance(node.target, _pytorch.OpOverload) and "device" in arguments(node):
            follows = any(isinstance(value(x), torch.Tensor) for x in node.all_input_nodes)
            if "device" in node.kwargs or not follows:
                node.update_kwarg("device", device)


class Editor:
    """Builds nodes just before `old`, and then puts one in its place."""

    old: Node

    def __init__(
        self, graph: Graph, frozen: Collection[Node], state: Collection[Node], rounding: str | None
    ) -> None:
        assert graph.owning_module is not None
        self.graph, self.rounding = graph, rounding
        self.frozen, self.state = frozen, state
        """The weights that the graph leaves as they are, and those that it changes."""
        self.data: dict[Node, torch.Tensor] = {}
        """Of the frozen weights that nothing can replace later."""
        self.tables: set[Node] = set()
        """The weights whose lookups have a kernel."""
        self._mode = fake_mode_of(graph.owning_module)
        self._made: dict[str, Node] = {}
        self._meta: dict[str, object] = {}

    def start(self, old: Node, named_after: Node | None = None) -> None:
        meta = (named_after or old).meta
        self.old = old
        self._meta = {key: meta[key] for key in ("stack_trace", "nn_module_stack") if key in meta}

    def add(self, target: Any, args: Sequence[Any], found: Any, **kwargs: Any) -> Node:
        with self.graph.inserting_before(self.old):
            node = self.graph.call_function(target, tuple(args), kwargs)
        node.meta = {**self._meta, "val": found}
        return node

    def call(self, target: Any, *args: Any, shape: Any = None, **kwargs: Any) -> Node:
        """What has been built before is used again. `shape` spares working out the result's."""
        key = repr((target, args, kwargs))
        if (known := self.known(key)) is None:
            with self._mode:
                if shape is None:
                    found = target(*map_arg(args, value), **kwargs)
                else:
                    found = self.empty(shape, value(args[0]).dtype)
            known = self.remembered(key, self.add(target, args, found, **kwargs))
        return known

    def known(self, key: str) -> Node | None:
        """What is remembered under the key, if it can be used here."""
        node = self._made.get(key)
        return None if node is None or _pytorch.is_erased(node) or not node < self.old else node

    def remembered(self, key: str, node: Node) -> Node:
        self._made[key] = node
        return node

    def empty(self, shape: Sequence[Any], dtype: torch.dtype) -> Any:
        with self._mode:
            return torch.empty(list(shape), dtype=dtype, device=tensor_of(self.old).device)

    def kernel(
        self, kernel: KernelOperator, args: Sequence[Node], shape: Sequence[Any], like: Node
    ) -> Node:
        return self.add(kernel.overload, args, self.empty(shape, tensor_of(like).dtype))

    def results(
        self, kernel: KernelOperator, args: Sequence[Node], found: Sequence[Any]
    ) -> list[Node]:
        """Of a kernel that has several, with their fake values."""
        node = self.add(kernel.overload, args, tuple(found))
        return [self.add(operator.getitem, (node, i), x) for i, x in enumerate(found)]

    def permute(self, node: Node, order: Sequence[int]) -> Node:
        """It undoes earlier permutations, if it can."""
        while (node := source(node)).target == aten.permute.default:
            order = [arguments(node)["dims"][axis] % len(order) for axis in order]
            node = node.all_input_nodes[0]
        is_same = list(order) == sorted(order)
        return node if is_same else self.call(aten.permute.default, node, list(order))

    def size(self, size: Any) -> Any:
        """A number, or a node that needs as little as it can. None if it cannot be had here."""
        return size_node(self.old, size, self.call)

    def reshape(self, node: Node, shape: Sequence[Any]) -> Node:
        """At most one dynamic size may be new to the graph."""
        if same_sizes(value(node).shape, shape):
            return node
        sizes = [-1 if (known := self.size(size)) is None else known for size in shape]
        return self.call(aten.reshape.default, node, sizes, shape=shape)

    def finish_all(self, results: Sequence[Node]) -> None:
        """For an old node that has several."""
        for user in list(self.old.users):
            self.old = user
            self.finish(results[cast(int, user.args[1])])

    def finish(self, new: Node) -> None:
        """What only the old node needed goes too."""
        self.old.replace_all_uses_with(new)
        pending = self.old.all_input_nodes
        self.graph.erase_node(self.old)
        while pending:
            node = pending.pop()
            if (
                node.op != "call_function"
                or _pytorch.is_erased(node)
                or users(node)
                or node.is_impure()
            ):
                continue
            for reader in list(node.users):
                self.old = reader
                size = self.size(value(reader))
                if isinstance(size, Node) and node not in size.all_input_nodes:
                    reader.replace_all_uses_with(size)
                    self.graph.erase_node(reader)
            if not node.users:
                pending += node.all_input_nodes
                self.graph.erase_node(node)
