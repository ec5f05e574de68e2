"""Which nodes can be computed inside one kernel."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor
from torch.fx import Node

from wave_lang._export.fuse import elementwise
from wave_lang._export.graph.editing import (
    FLOATS,
    RESHAPES,
    arguments,
    aten,
    is_fixed,
    tensor_of,
    users,
    value,
)
from wave_lang._export.graph.positions import is_view

FILLS = {
    aten.full.default: "fill_value",
    aten.full_like.default: "fill_value",
    aten.scalar_tensor.default: "s",
}
STATISTICS = (aten.mean.dim, aten.sum.dim_IntList, aten.amax.default, aten.var.correction)
ROW_WISE = (aten.layer_norm.default, aten._softmax.default, aten._log_softmax.default)
_MOST_NODES = 60
_MOST_PIECES = 4


def is_first_result(node: Node) -> bool:
    """Whether it takes the only result of an operator that anything uses."""
    return node.target is operator.getitem and all(
        user.args[1] == 0 or not user.users for user in node.all_input_nodes[0].users
    )


def is_elementwise(node: Node) -> bool:
    if node.target is operator.getitem:
        return node.all_input_nodes[0].target == elementwise.BATCH_NORM and is_first_result(node)
    if node.op != "call_function" or not isinstance(tensor_of(node), Tensor):
        return False
    if tensor_of(node).dtype not in elementwise.DTYPES:
        return False
    if node.target in FILLS:
        return isinstance(arguments(node)[FILLS[node.target]], int | float)
    if node.target == aten.cat.default:
        pieces, whole = [value(x) for x in arguments(node)["tensors"]], value(node)
        return len(pieces) <= _MOST_PIECES and all(
            (x.ndim, x.dtype) == (whole.ndim, whole.dtype)
            and is_fixed(x.shape[arguments(node)["dim"]])
            for x in pieces
        )
    return not is_view(node) and elementwise.rule_of(node) is not None


def folded_axes(node: Node) -> int:
    """How many of its operand's last axes a statistic or a norm runs along. 0 for other nodes."""
    if node.target not in (*STATISTICS, *ROW_WISE):
        return 0
    given, x = arguments(node), value(node.args[0])
    if not x.ndim or not {x.dtype, value(node).dtype}.issubset(FLOATS):
        return 0
    if node.target == aten.layer_norm.default:
        axes = [*range(-len(given["normalized_shape"]), 0)]
    else:
        axes = [given["dim"]] if isinstance(given["dim"], int) else given["dim"] or []
    count = len(axes)
    is_last = {axis % x.ndim for axis in axes} == set(range(x.ndim - count, x.ndim))
    return count if is_last and is_fixed(*x.shape[x.ndim - count :]) else 0


def _can_join(node: Node, folds: bool) -> bool:
    return is_elementwise(node) or (folds and folded_axes(node) > 0)


def needed_only_by(roots: Iterable[Node], folds: bool, taken: Iterable[Node] = ()) -> set[Node]:
    """The roots, and the views and elementwise work that only they and the `taken` need."""
    inside = {*roots, *taken}
    pending = {x for node in inside for x in node.all_input_nodes} - inside
    while pending and len(inside) < 2 * _MOST_NODES:
        pending.remove(node := max(pending))
        is_own = all(user in inside for user in users(node)) or node.target in FILLS
        if is_own and (is_view(node) or _can_join(node, folds)):
            inside.add(node)
            pending |= set(node.all_input_nodes) - inside
    return inside


def _dequantises(node: Node) -> bool:
    if node.target != aten._to_copy.default or not value(node).is_floating_point():
        return False
    return value(node.all_input_nodes[0]).dtype in (torch.int8, torch.uint8)


def endings(seeds: Sequence[Node], folds: bool) -> list[Node]:
    """The nodes after the seeds that all their uses pass through, furthest first.

    The way there is elementwise work, reshapes and permutations.
    """
    inside, found = set(seeds), list(seeds[: len(seeds) == 1])
    pending = {user for node in seeds for user in users(node)} - inside
    while pending and len(inside) < _MOST_NODES:
        pending.remove(node := min(pending))
        moves = node.target in (*RESHAPES, aten.permute.default)
        if node.target == aten.cat.default or not (moves or _can_join(node, folds)):
            break
        if _dequantises(node):
            break  # the next layer may take the integers
        inside.add(node)
        if not pending and not moves and getattr(value(node), "dtype", torch.bool) != torch.bool:
            found.append(node)
        pending |= set(users(node))
    return found[::-1]


def path_to(last: Node, first: Node) -> list[Node]:
    """The nodes after `first` on one way to `last`."""
    earlier: dict[Node, Node] = {first: first}
    pending = [first]
    while last not in earlier:
        node = pending.pop()
        fresh = [user for user in users(node) if user not in earlier and user <= last]
        earlier |= dict.fromkeys(fresh, node)
        pending += fresh
    path = []
    while last is not first:
        path.append(last)
        last = earlier[last]
    return path[::-1]
