"""Legalisation.

Needs a functional graph whose nodes have fake values. Gives one of primitives and custom operators,
in which any other node is marked `REFUSED` or `UNKNOWN`, or is one that the user keeps whole.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node, map_arg
from torch.fx.node import Argument

from wave_lang import _pytorch
from wave_lang._export.decompose import primitives
from wave_lang._export.decompose.expand import expand, is_known, is_legal
from wave_lang._export.decompose.rules.loops import HIGHER_ORDER
from wave_lang._export.decompose.sizes import FROM_PYTHON, SYMBOLIC, Unsupported, constant_of
from wave_lang._export.decompose.strides import STRIDED, resolve_strides
from wave_lang._export.decompose.tracer import Region, Tracer, aten
from wave_lang._export.types import shape_of
from wave_lang._location import layer_of
from wave_lang._pytorch import pytree
from wave_lang.support.logging import aot_logger

REFUSED = "wave_lang.refused"
"""In a node's `meta`, and then on its operation: the circumstances in which it is refused."""
UNKNOWN = "wave_lang.unknown"
"""Likewise, for an operator that IREE may know, though we do not."""
_DROPPED = (
    aten._assert_tensor_metadata.default,
    aten.sym_constrain_range.default,
    aten.sym_constrain_range_for_size.default,
)
KEPT_META = ("stack_trace", "nn_module_stack")


def fake_mode_of(module: GraphModule) -> _pytorch.FakeTensorMode:
    values = pytree.tree_leaves([node.meta.get("val") for node in module.graph.nodes])
    modes = (x.fake_mode for x in values if isinstance(x, _pytorch.FakeTensor))
    return next(modes, None) or _pytorch.FakeTensorMode(shape_env=_pytorch.ShapeEnv())


def legalise(root: GraphModule, kept: Collection[object] = ()) -> None:
    """In place. The `kept` operators are left to IREE."""
    for module in [x for x in root.modules() if isinstance(x, GraphModule)]:
        if module not in root.modules():  # a rule has taken it in
            continue
        graph, mode, region = module.graph, fake_mode_of(module), Region(module)
        resolve_strides(graph)
        for node in (x for x in graph.nodes if x.target in STRIDED):
            node.meta[REFUSED] = "on a tensor with gaps"
        for node in graph.find_nodes(op="call_function", target=aten.masked_select.default):
            _drop_false_bound(node)
        with mode, _pytorch.enable_python_dispatcher(), torch.no_grad():
            for node in list(graph.nodes):
                node.meta.pop("tensor_meta", None)
                is_call = node.op == "call_function" and node.target not in kept
                if is_call and not _pytorch.is_erased(node):
                    region.meta = {k: node.meta[k] for k in KEPT_META if k in node.meta}
                    with graph.inserting_before(node):
                        _visit(region, node, mode)
                if not _pytorch.is_erased(node):
                    region.sizes.note(node)
        # A check waits for its result, so it comes last, and interrupts nothing.
        for node in graph.find_nodes(op="call_function", target=primitives.require):
            graph.output_node().prepend(node)
        drop_unused(module)


def legalise_where(
    module: GraphModule, is_wanted: Callable[[Node], bool], suits: Callable[[Node], bool]
) -> None:
    """In place, for the operators that are wanted and whose every primitive suits.

    The others are marked `REFUSED`, and PyTorch can still run them.
    """
    graph, mode, region = module.graph, fake_mode_of(module), Region(module)
    with mode, _pytorch.enable_python_dispatcher(), torch.no_grad():
        for node in list(graph.nodes):
            if isinstance(node.target, _pytorch.OpOverload) and not _pytorch.is_erased(node):
                if not is_wanted(node):
                    node.meta[REFUSED] = ""
                with graph.inserting_before(node):
                    _visit_operator(region, node, mode, suits)
            if not _pytorch.is_erased(node):
                region.sizes.note(node)


def drop_unused(module: GraphModule) -> None:
    for node in reversed(module.graph.nodes):
        # What gives nothing is there for its effect, as a custom operator may be.
        is_pure = node.meta.get("val") is not None and "auto_functional" not in str(node.target)
        if not node.users and node.op in ("call_function", "get_attr") and is_pure:
            module.graph.erase_node(node)
    used = {node.target for node in module.graph.find_nodes(op="get_attr") if node.users}
    for name in dict(module.named_children()).keys() - used:
        if isinstance(getattr(module, name), GraphModule):
            for node in [x for x in module.graph.find_nodes(op="get_attr") if x.target == name]:
                module.graph.erase_node(node)
            delattr(module, name)


def _drop_false_bound(node: Node) -> None:
    """PyTorch asserts that `masked_select` gives no more than it had before it was broadcast."""
    size, had = node.meta["val"].shape[0], node.all_input_nodes[0].meta["val"].numel()
    for check in node.graph.find_nodes(op="call_function", target=aten._assert_scalar.default):
        if f" {size} <= {had} " in str(check.args[1]):
            node.graph.erase_node(check)


def _visit(region: Region, node: Node, mode: _pytorch.FakeTensorMode) -> None:
    value = node.meta.get("val")
    if node.target in _DROPPED:
        node.graph.erase_node(node)
    elif isinstance(value, (*SYMBOLIC, bool, int, float)):
        _scalar(region, node, value)
    elif _higher_order_rule(node):
        _expand(region, node, mode)
    else:
        _visit_operator(region, node, mode)


def _visit_operator(
    region: Region,
    node: Node,
    mode: _pytorch.FakeTensorMode,
    suits: Callable[[Node], bool] = bool,
) -> None:
    if isinstance(node.target, _pytorch.OpOverload) and REFUSED not in node.meta:
        values = map_arg((node.args, node.kwargs), lambda x: x.meta.get("val"))
        if not is_known(node.target) and node.target.namespace == "aten":
            node.meta[UNKNOWN] = ""
        elif not is_legal(
            node.target, values[0], pytree.tree_leaves((values, node.meta.get("val")))
        ):
            _expand(region, node, mode, suits)


def _higher_order_rule(node: Node) -> Callable[..., object] | None:
    is_higher_order = getattr(node.target, "namespace", "") == "higher_order"
    return HIGHER_ORDER.get(getattr(node.target, "__name__", "")) if is_higher_order else None


def _expand(
    region: Region, node: Node, mode: _pytorch.FakeTensorMode, suits: Callable[[Node], bool] = bool
) -> None:
    state, region.added = region.sizes.state(), []
    assert mode.shape_env is not None
    try:
        with mode.shape_env.ignore_fresh_unbacked_symbols():
            found = _traced(region, node)
            if not all(map(suits, region.added)):
                raise Unsupported
            _replace(region, node, found)
    except _pytorch.MissingName:
        raise
    except Exception as error:
        aot_logger.debug("%s is refused", node.target, exc_info=True)
        node.meta[REFUSED] = str(error) if isinstance(error, Unsupported) else ""
        region.sizes.restore(state)
        for added in reversed(region.added):
            node.graph.erase_node(added)


def _scalar(region: Region, node: Node, value: Any) -> None:
    expr = value.node.expr if isinstance(value, SYMBOLIC) else None
    known = value if expr is None else constant_of(expr)
    if node.target in (aten._local_scalar_dense.default, aten.item.default):
        node.target = primitives.item
    elif node.target is operator.getitem or (node.target == aten.sym_size.int and known is None):
        return
    elif node.target in FROM_PYTHON:
        # The value is not to be trusted here: it may count on the assertion that it feeds.
        node.args = (FROM_PYTHON[node.target], *node.args)
        node.target = primitives.compute
    elif node.target is torch.sym_not:
        node.target, node.args = primitives.compute, ("eq", node.args[0], 0)
    elif expr is not None or str(node.target).startswith("aten.sym_"):
        try:
            _substitute(node, known if expr is None else region.sizes.of(expr))
        except Unsupported as error:
            node.meta[REFUSED] = str(error)


def _substitute(node: Node, new: Argument) -> None:
    for user in list(node.users):
        user.args, user.kwargs = map_arg(
            (user.args, user.kwargs), lambda x: new if x is node else x
        )
    node.graph.erase_node(node)


def name_in_messages(node: Node) -> str:
    layer = layer_of(node.meta)
    return str(node.target).split(".")[:2][-1] + (f" in '{layer}'" if layer else "")


def _traced(region: Region, node: Node) -> dict[Node, Tensor]:
    """The new value of the node or, if it has several results, of each `getitem` of it."""
    tracer = Tracer(region, expand, name_in_messages(node))
    args, kwargs = map_arg((node.args, node.kwargs), tracer.stand_in)
    with tracer.running():
        wanted = node.meta.get("val")
        if rule := _higher_order_rule(node):
            found: Any = rule(*args, **kwargs, results=wanted)
        else:
            found = tracer.call(node.target, args, kwargs)
        return _by_node(node, found, wanted)


def _by_node(node: Node, found: Any, wanted: Any) -> dict[Node, Tensor]:
    if isinstance(wanted, Tensor):
        return {node: _conformed(found, wanted)}
    used = {user: int(user.args[1]) for user in node.users}  # type: ignore[arg-type]
    if any(position >= len(found) for position in used.values()):
        raise Unsupported("with more than its first result")
    parts = (_by_node(user, found[i], wanted[i]) for user, i in used.items())
    return {old: new for part in parts for old, new in part.items()}


def _conformed(found: Tensor, wanted: Tensor) -> Tensor:
    """A rule need not be exact in the dtype, in sizes of 1, or in a result that is empty."""
    shape = shape_of(wanted.shape)
    if 0 in shape and shape_of(found.shape) != shape:
        return torch.zeros(wanted.shape, dtype=wanted.dtype)
    if shape_of(found.shape) != shape:
        if (
            _non_unit_sizes(found.shape) != _non_unit_sizes(wanted.shape)
            and found.ndim != wanted.ndim
        ):
            raise Unsupported
        found = found.reshape(wanted.shape)
    return found.to(wanted.dtype)


def _non_unit_sizes(sizes: Sequence[int]) -> list[int | None]:
    return [size for size in shape_of(sizes) if size != 1]


def _replace(region: Region, node: Node, found: dict[Node, Tensor]) -> None:
    news = {old: region.node_of(value) for old, value in found.items()}
    for old, new in news.items():
        if new in region.added:
            # Later nodes know a size that depends on data by the old symbol.
            new.meta["val"] = old.meta["val"]
            region.sizes.note(new)
        old.replace_all_uses_with(new)
        old.graph.erase_node(old)
    for old in () if node in news else (*node.users, node):
        old.graph.erase_node(old)
