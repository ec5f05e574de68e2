"""The elementwise work that follows a product, as far as a kernel can take it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from torch.fx import Node

from wave_lang._export.fuse import regions
from wave_lang._export.fuse.walker import Unfit, Walker, has_product
from wave_lang._export.graph.editing import RESHAPES, Editor, aten, value
from wave_lang._export.graph.positions import Position
from wave_lang._library.terms import Below, Term, parts_of, product


@dataclass
class Epilogue:
    first: Node
    path: list[Node]
    result: Term

    @property
    def last(self) -> Node:
        return [self.first, *self.path][-1]

    def replace(self, editor: Editor, result: Node) -> None:
        """`result` has the first node's shape, and is moved as the path moves it."""
        for node in self.path:
            if node.target == aten.permute.default:
                result = editor.call(node.target, result, *node.args[1:], **node.kwargs)
            elif node.target in RESHAPES:
                result = editor.reshape(result, value(node).shape)
        editor.finish(result)


def with_bias(walker: Walker, bias: Node | None, at: Position) -> Term:
    """A convolution's result."""
    return product() + walker.operand(bias, at[1:2]) if bias else product()


def can_be_scattered(epilogue: Epilogue) -> bool:
    """Whether it serves a kernel whose tiles have other dimensions than its result."""
    return not any(isinstance(x.op, Below) for x in parts_of(epilogue.result))


def epilogues(walker: Walker, at: Position, products: Mapping[Node, Term]) -> Iterator[Epilogue]:
    """The longest first. Each of the nodes has its term at this position."""
    first = next(iter(products))
    walker.products = {node: (at, x) for node, x in products.items()}
    for last in regions.endings(list(products), folds=False):
        inside = regions.needed_only_by([last], folds=False)
        # A later convolution will take the work, and with it the layout that both give.
        operands = (x for node in inside - {first} for x in node.all_input_nodes)
        if any(x.target == aten.convolution.default and x > first for x in operands):
            continue
        try:
            path = regions.path_to(last, first)
            walker.restart(inside)
            result = walker.visit(last, walker.carried(at, first, path))
        except Unfit:
            continue
        if has_product(result, len(products)):
            yield Epilogue(first, path, result)
