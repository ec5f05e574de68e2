"""Runs a rule on fake tensors, and records the primitives that it comes down to.

Every tensor here is dense and has memory of its own, as in MLIR, so strides never matter.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node, map_arg
from torch.fx.node import Argument, Target

from wave_lang import _pytorch
from wave_lang._export.decompose import primitives
from wave_lang._export.decompose.sizes import SYMBOLIC, Sizes, Unsupported
from wave_lang._pytorch import pytree

aten = torch.ops.aten
Operator: TypeAlias = "_pytorch.OpOverload"
Args = Sequence[Any]
Kwargs = Mapping[str, Any]
"""The types of an operator's arguments are known only to its schema."""
Expansion = Callable[[Operator, Args, Kwargs], object]
_CURRENT: ContextVar[Tracer] = ContextVar("tracer")
_MAX_DEPTH = 40
_IDENTITIES = (aten.detach.default, aten.lift_fresh.default, aten.lift_fresh_copy.default)


def attach(module: GraphModule, stem: str, value: object) -> str:
    name = next(f"{stem}_{n}" for n in range(10**9) if not hasattr(module, f"{stem}_{n}"))
    setattr(module, name, value)
    return name


class Region:
    """A graph that nodes are added to. A loop's body takes what it uses of its parent's."""

    def __init__(self, module: GraphModule, parent: Region | None = None) -> None:
        self.module, self.graph, self.parent = module, module.graph, parent
        self.sizes = Sizes(self.add)
        self.meta: dict[str, object] = dict(parent.meta) if parent else {}
        self.added: list[Node] = []
        self.captured: dict[Node, Node] = {}
        self._nodes: dict[int, tuple[Tensor, Node]] = {}

    def add(
        self, target: Target, args: tuple[Argument, ...], value: object, **kwargs: Argument
    ) -> Node:
        kind = "get_attr" if isinstance(target, str) else "call_function"
        node = self.graph.create_node(kind, target, args, kwargs)
        node.meta = {**self.meta, "val": value}
        self.added.append(node)
        return node

    def parameter(self, value: object) -> Node:
        known = self.graph.find_nodes(op="placeholder")
        with self.graph.inserting_after(known[-1]) if known else self.graph.inserting_before():
            node = self.graph.placeholder(f"p{len(known)}")
        node.meta["val"] = value
        return node

    def bind(self, value: object, node: Node) -> None:
        if isinstance(value, Tensor):
            self._nodes[id(value)] = value, node
        if isinstance(value, list | tuple):
            for position, item in enumerate(value):
                if item is not None:
                    self.bind(item, self.add(operator.getitem, (node, position), item))
        else:
            self.sizes.note(node)

    def node_of(self, value: object) -> Any:
        if isinstance(value, Tensor) and id(value) in self._nodes:
            return self._nodes[id(value)][1]
        if not isinstance(value, (Tensor, *SYMBOLIC)):
            return value
        if self.parent is None:
            if isinstance(value, Tensor):
                raise Unsupported
            return self.sizes.of(value.node.expr)
        outer = self.parent.node_of(value)
        if isinstance(outer, Node) and outer not in self.captured:
            self.captured[outer] = self.parameter(value)
        return self.captured[outer] if isinstance(outer, Node) else outer


class Tracer:
    """`expand` gives an operator's results by calling others, or NotImplemented for a primitive."""

    def __init__(self, region: Region, expand: Expansion, subject: str = "") -> None:
        self.region, self._expand, self.subject = region, expand, subject
        """`subject` names the model's operator, for messages."""
        self._mode, self._depth = _pytorch.dispatch_mode(self._dispatch), 0
        self._aliased: dict[int, Tensor] = {}

    @contextmanager
    def running(self) -> Iterator[None]:
        token = _CURRENT.set(self)
        try:
            with _pytorch.AutoDispatchBelowADInplaceOrView(), self._mode:
                yield
        finally:
            _CURRENT.reset(token)

    def stand_in(self, node: Node) -> Any:
        """A value for a rule to compute with."""
        held = (
            getattr(self.region.module, str(node.target), None) if node.op == "get_attr" else None
        )
        if isinstance(held, GraphModule):
            return held
        value = node.meta["val"]
        if isinstance(value, Tensor):
            self.region.bind(value := _fresh(value), node)
        return value

    def _dispatch(self, func: Operator, args: Args, kwargs: Kwargs) -> object:
        if func.namespace == "prim" or func.__name__.startswith(("sym_", "is_contiguous")):
            return func(*args, **kwargs)
        if func in _IDENTITIES:
            x = args[0]
            return self._renamed(x) if isinstance(x, _pytorch.FakeTensor) else self._constant(x)
        if (schema := _pytorch.schema_of(func)).is_mutable and schema.name.endswith("_"):
            return self._in_place(func, args, kwargs)
        if self._depth > _MAX_DEPTH:
            raise Unsupported
        self._depth += 1
        try:
            with self._mode:
                result = self._expand(func, args, kwargs)
        finally:
            self._depth -= 1
        if result is NotImplemented:
            result = self._record(func, args, kwargs)
        given = {id(x) for x in pytree.tree_leaves((args, kwargs))}
        result = pytree.tree_map_only(
            Tensor, lambda x: self._renamed(x) if id(x) in given else x, result
        )
        if func.is_view:
            self._aliased.update({id(x): x for x in pytree.tree_leaves((args[0], result))})
        return result

    def call(self, func: Target, args: Args, kwargs: Kwargs) -> Any:
        """Not through the dispatcher, so a rule may leave results out, or give an `Unsupported`."""
        with untraced():
            return self._mode.__torch_dispatch__(func, (), args, kwargs)

    def _renamed(self, x: Tensor) -> Tensor:
        self.region.bind(other := _fresh(x), self.region.node_of(x))
        return other

    def _constant(self, data: Tensor) -> Tensor:
        name = attach(self.region.module, "_table", data)
        self.region.bind(value := _fresh(data), self.region.add(name, (), value))
        return value

    def _in_place(self, func: Operator, args: Args, kwargs: Kwargs) -> Tensor:
        target: Tensor = args[0]
        pure = getattr(aten, func.overloadpacket.__name__.removesuffix("_"), None)
        if pure is None or id(target) in self._aliased:
            raise Unsupported
        with self._mode:
            result = pure(*args, **kwargs).to(target.dtype)
        if result.ndim != target.ndim:
            raise Unsupported
        self.region.bind(target, self.region.node_of(result))
        return target

    def _record(self, func: Operator, args: Args, kwargs: Kwargs) -> object:
        value = pytree.tree_map_only(Tensor, _fresh, func(*args, **kwargs))
        args, kwargs = pytree.tree_map(self.region.node_of, (args, kwargs))
        self.region.bind(value, self.region.add(func, tuple(args), value, **kwargs))
        return value


def _fresh(x: Tensor) -> Tensor:
    return torch.empty(x.shape, dtype=x.dtype)


def current() -> Tracer:
    return _CURRENT.get()


def producer_of(x: Tensor) -> tuple[Target, Args]:
    """The operator that made a tensor, and its arguments."""
    tracer = current()
    node = tracer.region.node_of(x)
    with untraced():
        return node.target, map_arg(node.args, tracer.stand_in)


@contextmanager
def untraced() -> Iterator[None]:
    """Fake tensors stay fake, but nothing is recorded."""
    with _pytorch.pop_mode_temporarily():
        yield


def require(condition: Tensor, problem: str) -> None:
    """`problem` has {} for the model's operator."""
    primitives.require(condition.all(), problem.format(current().subject))


def while_loop(
    step: Callable[..., Sequence[Tensor]],
    condition: Tensor,
    *first: Tensor,
    count: int | None = None,
) -> list[Tensor]:
    """`step` takes the loop-carried values, and gives the next `condition` and then theirs.

    A `count` of the steps counts in the place of the condition, which the host would wait for.
    """
    tracer, carried = current(), (condition, *first)
    outer = tracer.region
    body, test = (Region(GraphModule(torch.nn.Module(), Graph()), outer) for _ in range(2))
    with untraced():
        inside, results = ([_fresh(x) for x in carried] for _ in range(2))
    for x in inside:
        body.bind(x, body.parameter(x))
    tracer.region = body
    try:
        found = zip(step(*inside[1:]), carried, strict=True)
        body.graph.output([body.node_of(x.to(y.dtype).expand(y.shape)) for x, y in found])
    finally:
        tracer.region = outer
    body.graph.eliminate_dead_code()
    parameters = [test.parameter(x.meta["val"]) for x in body.graph.find_nodes(op="placeholder")]
    test.graph.output(parameters[:1])
    functions = (outer.add(attach(outer.module, "_loop", x.module), (), None) for x in (test, body))
    operands = tuple(map(outer.node_of, carried)), tuple(body.captured)
    known = {} if count is None else {"count": outer.node_of(count)}
    hop = torch.ops.higher_order.while_loop
    loop = outer.add(hop, (*functions, *operands), tuple(results), **known)
    outer.bind(results, loop)
    return results[1:]


def for_loop(count: int, step: Callable[..., Sequence[Tensor]], *first: Tensor) -> list[Tensor]:
    """`step(i, *values)` for each `i` below `count`. `i` is a tensor."""
    if isinstance(count, int) and count == 0:
        return list(first)

    zero, true = torch.zeros([], dtype=torch.int64), torch.ones([], dtype=torch.bool)
    found = while_loop(lambda i, *x: [true, i + 1, *step(i, *x)], true, zero, *first, count=count)
    return found[1:]
