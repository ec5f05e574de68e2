"""Puts a kernel in the place of each group, and chooses the order of its result's axes.

Needs graphs of primitives. Gives them with kernels' operators, and `NO_KERNEL` on what is left.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from wave_lang._export.decompose import legalise
from wave_lang._export.decompose.sizes import Sizes, Unsupported
from wave_lang._export.graph.editing import aten, move_to, value
from wave_lang._export.graph.positions import shape_of, sizes_in
from wave_lang._export.group import fusible, kernel
from wave_lang._export.group.building import Builder, Order
from wave_lang._export.group.lifting import Lifter, scalar_dtype
from wave_lang._export.group.nest import Input, Nest, nest_of
from wave_lang._export.group.partition import Partition, elements_along, estimate
from wave_lang._export.group.splitting import split_reductions
from wave_lang._export.program import Reference
from wave_lang._ir import dtypes, ops
from wave_lang._ir.index import ONE, Expr
from wave_lang._library.terms import Load, Matmul, bound_by, parts_of
from wave_lang._torch.operator import KernelOperator

NO_KERNEL = "wave_lang.no_kernel"
"""In a node's `meta`: why it is left to IREE."""
FEWEST_ELEMENTS = 2048
"""For fewer, a kernel gains nothing over IREE's own loop."""
_MOST_PARAMETERS = 60


class GroupOperator(KernelOperator):
    """It takes dense tensors, in graphs that PyTorch's transforms are done with."""

    def _add_rules(self) -> None: ...


_operators: dict[tuple[Nest, str], GroupOperator] = {}


def fuse_groups(
    root: GraphModule, kept: Collection[object], has_strides: bool = False
) -> list[Reference]:
    """In place. Gives each new operator's reference. If tensors have strides, views stay views."""
    references: dict[object, Reference] = {}
    for module in [x for x in root.modules() if isinstance(x, GraphModule)]:
        _read_sizes_early(module.graph)
        split_reductions(Builder(module.graph, legalise.fake_mode_of(module)), kept)
        references |= _Rewriter(module, Partition(module.graph, kept), has_strides).run()
    return list(references.values())


def _sizes_for(graph: Graph) -> Sizes:
    def add(target: Any, args: tuple[Any, ...], found: object) -> Node:
        node = graph.call_function(target, args)
        node.meta["val"] = found
        return node

    return Sizes(add)


def _read_sizes_early(graph: Graph) -> None:
    """From the arguments, so that no tensor is stored for the sake of its size."""
    sizes = _sizes_for(graph)
    for node in list(graph.nodes):
        if node.op == "placeholder":
            sizes.note(node)
        elif node.target == aten.sym_size.int and not fusible.refusal(node.all_input_nodes[0]):
            expr = value(node).node.expr
            try:
                with graph.inserting_before(node):
                    found = sizes.of(expr) if sizes.has(expr) else None
            except Unsupported:
                continue
            if isinstance(found, Node):
                node.replace_all_uses_with(found)
                graph.erase_node(node)


@dataclass(frozen=True)
class _Stored:
    node: Node
    order: Order
    """For each of its axes, that of the value which it holds."""


def _inverse(order: Order) -> Order:
    return tuple(map(order.index, range(len(order))))


class _Rewriter:
    def __init__(self, module: GraphModule, partition: Partition, has_strides: bool) -> None:
        self.module, self.partition, self.has_strides = module, partition, has_strides
        self.outer = Builder(module.graph, legalise.fake_mode_of(module))
        self.sizes = _sizes_for(module.graph)
        self.stored: dict[Node, _Stored] = {}
        self.references: dict[object, Reference] = {}

    def run(self) -> dict[object, Reference]:
        graph, replacements = self.module.graph, {}
        for node in list(graph.nodes):
            if node not in self.partition.fusible:
                self.sizes.note(node)
            elif group := self.partition.groups.get(node):
                self.outer.meta = {k: node.meta[k] for k in legalise.KEPT_META if k in node.meta}
                try:
                    with graph.inserting_before(node):
                        self.stored[node] = own = self._replacement(group)
                        replacements[node] = self.outer.permuted(own.node, _inverse(own.order))
                except Unsupported as reason:
                    for x in group.visits:
                        x.meta[NO_KERNEL] = str(reason)
        for old, new in replacements.items():
            old.replace_all_uses_with(new)
        legalise.drop_unused(self.module)
        return self.references

    def _where(self, node: Node) -> _Stored:
        return self.stored.get(node) or _Stored(node, tuple(range(getattr(value(node), "ndim", 0))))

    def _order(self, group: Lifter) -> Order:
        """That of the largest input which has all of the result's axes, if any order will do."""
        order, parts = tuple(range(len(group.at))), parts_of(group.result)
        if group.root in self.partition.pinned or any(isinstance(x.op, Matmul) for x in parts):
            return order
        dims, nodes = group.elements.dims_in(group.at), list(group.inputs)
        loads = [(x, x.op) for x in parts if isinstance(x.op, Load) and dims <= x.free]
        if not loads:
            return order
        term, load = max(loads, key=lambda x: _count(nodes[x[1].input]))

        def has(position: Expr, dim: str) -> bool:
            own = enumerate(term.operands)
            return dim in ops.coordinates_in(position) or any(
                dim in x.free and str(ops.operand(i)) in position.variables for i, x in own
            )

        def depth(axis: int) -> int:
            positions = enumerate(load.at[i] for i in self._where(nodes[load.input]).order)
            own = ops.coordinates_in(group.at[axis])
            return next((i for i, x in positions if any(has(x, dim) for dim in own)), 0)

        return tuple(sorted(order, key=depth))

    def _replacement(self, group: Lifter) -> _Stored:
        root, order, inside = group.root, self._order(group), _inside(group)
        scalars = (x for node in inside for x in node.all_input_nodes if x not in inside)
        nodes = list(dict.fromkeys([*group.inputs, *scalars]))
        stored = list(map(self._where, nodes))
        nest, old_sizes = nest_of(
            group.result,
            [dim for axis in order for dim in ops.coordinates_in(group.at[axis])],
            {name.removeprefix("@"): x for name, x in group.elements.extents.items()},
            [_input(x.node) for x in stored],
            {number: x.order for number, x in enumerate(stored)},
        )
        shape = [value(root).shape[axis] for axis in order]
        if nest.is_copy and isinstance(load := nest.result.op, Load):
            found = stored[load.input].node
        else:
            _require_worthwhile(group)
            if self.has_strides and all(x.target in fusible.VIEWS for x in inside):
                raise Unsupported("it is a view")
            known = sizes_in(
                x for node in (*nodes, *inside) for x in getattr(value(node), "shape", ())
            )
            sizes = {new: known[old] for new, old in zip(nest.sizes, old_sizes, strict=True)}
            found = self._launch(nest, sizes, dict(zip(nodes, stored, strict=True)), inside, order)
        return _Stored(self.outer.reshaped(found, list(map(self._size, shape)), shape), order)

    def _size(self, size: object) -> Node | float:
        expr = size.node.expr if isinstance(size, torch.SymInt) else sympy.sympify(size)
        if not self.sizes.has(expr):
            raise Unsupported("no argument gives one of its sizes")
        return self.sizes.of(expr)

    def _launch(
        self,
        nest: Nest,
        sizes: Mapping[str, sympy.Expr],
        inputs: Mapping[Node, _Stored],
        inside: Sequence[Node],
        order: Order,
    ) -> Node:
        root = inside[-1]
        extents = {x: n.fold(lambda v: sizes[v.name], lambda *_: None) for x, n in nest.extents}
        scalars = {**sizes, **{dim: extents[dim] for dim in kernel.dynamic_extents(nest)}}
        if len(inputs) + len(scalars) > _MOST_PARAMETERS:
            raise Unsupported("it has too many operands")
        args = [x.node for x in inputs.values()]
        args = [self.outer.reshaped(x, [1], [1]) if _is_0d(x) else x for x in args]
        given = {name: self._size(size) for name, size in scalars.items()}
        assert self.outer.mode.shape_env or not scalars
        shape = [self._fake_size(extents[dim]) for dim in nest.dims] or [1]

        inner = Builder(Graph(), self.outer.mode)
        holders = [inner.graph.placeholder(f"x{i}") for i in range(len(args) + len(given))]
        for holder, x in zip(holders, (*args, *given.values()), strict=True):
            holder.meta["val"] = value(x)
        copies = {
            old: inner.reshaped(x, [], [])
            if _is_0d(old)
            else inner.permuted(x, _inverse(own.order))
            for (old, own), x in zip(inputs.items(), holders, strict=False)
        }
        for node in inside:
            copies[node] = inner.graph.node_copy(node, copies.__getitem__)
        named = dict(zip(given, holders[len(args) :], strict=True))
        lengths = [named.get(dim, extents[dim]) for dim in nest.dims] or [1]
        inner.graph.output(inner.reshaped(inner.permuted(copies[root], order), lengths, shape))
        for number, node in enumerate(inner.graph.nodes):
            node.name = node.name if node.op == "placeholder" else f"v{number}"

        if (key := (nest, str(inner.graph))) not in _operators:
            _operators[key] = GroupOperator(
                *kernel.definition_of(nest), None, partial(_in_pytorch, inner.graph)
            )
            _operators[key].is_for_cpus = True
        overload = _operators[key].overload
        self.references.setdefault(
            overload, Reference(overload, partial(GraphModule, {}, inner.graph))
        )
        return self.outer.add(overload, [*args, *given.values()], shape, value(root).dtype)

    def _fake_size(self, size: sympy.Expr | int) -> object:
        shape_env = self.outer.mode.shape_env
        is_static = isinstance(size, int) or shape_env is None
        return size if is_static or not shape_env else shape_env.create_symintnode(size, hint=None)


def _in_pytorch(graph: Graph, *args: object) -> object:
    move_to(graph := copy.deepcopy(graph), next(x.device for x in args if isinstance(x, Tensor)))
    return GraphModule({}, graph)(*args)


def _is_0d(node: Node) -> bool:
    return isinstance(value(node), Tensor) and not value(node).ndim


def _count(node: Node) -> int:
    return math.prod(map(estimate, shape_of(node)))


def _input(node: Node) -> Input:
    if not isinstance(value(node), Tensor):
        return Input(dtypes.FROM_TORCH[scalar_dtype(node)], None)
    return Input(dtypes.FROM_TORCH[value(node).dtype], shape_of(node) or (ONE,))


def _inside(group: Lifter) -> list[Node]:
    """What lies between the inputs and the root, in order."""
    found, pending = set[Node](), [group.root]
    while pending:
        if (node := pending.pop()) in group.visits and not (node in found or node in group.inputs):
            found.add(node)
            pending += node.all_input_nodes
    return sorted(found)


def _require_worthwhile(group: Lifter) -> None:
    parts = parts_of(group.result)
    domains = [group.elements.dims_in(group.at), *({*x.free, *bound_by(x.op)} for x in parts)]
    is_static = not any(x.terms for x in group.elements.extents.values())
    if is_static and max(elements_along(group, x) for x in domains) < FEWEST_ELEMENTS:
        raise Unsupported("it is too small to gain from one")
    if not any(isinstance(value(x), Tensor) for x in group.inputs):
        raise Unsupported("it reads no tensor")
