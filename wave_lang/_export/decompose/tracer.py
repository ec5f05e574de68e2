"""Runs a rule on fake tensors, and records the basic operators that it comes down to.

Every tensor here is dense and has memory of its own, as in MLIR, so strides never matter.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node, map_arg

from wave_lang import _pytorch
from wave_lang._export.decompose import primitives
from wave_lang._export.decompose.sizes import SYMBOLIC, Sizes, Unsupported
from wave_lang._pytorch import pytree

aten = torch.ops.aten
Expansion = Callable[[Any, Sequence[Any], dict[str, Any]], Any]
_CURRENT: ContextVar[Tracer] = ContextVar("tracer")
_DEEPEST = 40
_SAME = (aten.detach.default, aten.lift_fresh.default, aten.lift_fresh_copy.default)


def attach(module: GraphModule, stem: str, value: Any) -> str:
    name = next(f"{stem}_{n}" for n in range(10**9) if not hasattr(module, f"{stem}_{n}"))
    setattr(module, name, value)
    return name


class Region:
    """A graph that nodes are added to. A loop's body takes what it uses of its parent's."""

    def __init__(self, module: GraphModule, parent: Region | None = None) -> None:
        self.module, self.graph, self.parent = module, module.graph, parent
        self.sizes = Sizes(self.add)
        self.meta: dict[str, Any] = dict(parent.meta) if parent else {}
        self.added: list[Node] = []
        self.captured: dict[Node, Node] = {}
        self._nodes: dict[int, tuple[Tensor, Node]] = {}

    def add(self, target: Any, args: tuple[Any, ...], value: Any, **kwargs: Any) -> Node:
        kind = "get_attr" if isinstance(target, str) else "call_function"
        node = self.graph.create_node(kind, target, args, kwargs)
        node.meta = {**self.meta, "val": value}
        self.added.append(node)
        return node

    def parameter(self, value: Any) -> Node:
        known = self.graph.find_nodes(op="placeholder")
        with self.graph.inserting_after(known[-1]) if known else self.graph.inserting_before():
            node = self.graph.placeholder(f"p{len(known)}")
        node.meta["val"] = value
        return node

    def bind(self, value: Any, node: Node) -> None:
        if isinstance(value, Tensor):
            self._nodes[id(value)] = value, node
        if isinstance(value, list | tuple):
            for position, item in enumerate(value):
                if item is not None:
                    self.bind(item, self.add(operator.getitem, (node, position), item))
        else:
            self.sizes.note(node)

    def node_of(self, value: Any) -> Any:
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


class Tracer(_pytorch.TorchDispatchMode):
    """`expand` gives an operator's results by calling others, or NotImplemented for a basic one."""

    def __init__(self, region: Region, expand: Expansion, subject: str = "") -> None:
        super().__init__()
        self.region, self._expand, self.subject = region, expand, subject
        """`subject` names the model's operator, for messages."""
        self._stack: list[Any] = []
        self._aliased: dict[int, Tensor] = {}

    @contextmanager
    def running(self) -> Iterator[None]:
        token = _CURRENT.set(self)
        try:
            with _pytorch.AutoDispatchBelowADInplaceOrView(), self:
                yield
        finally:
            _CURRENT.reset(token)

    def stand_in(self, node: Node) -> Any:
        """A value for a rule to compute with."""
        value = node.meta["val"]
        if isinstance(value, Tensor):
            self.region.bind(value := _fresh(value), node)
        return value

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.namespace == "prim" or func.__name__.startswith(("sym_", "is_contiguous")):
            return func(*args, **kwargs)
        if func in _SAME:
            x = args[0]
            return self._renamed(x) if isinstance(x, _pytorch.FakeTensor) else self._constant(x)
        if func._schema.is_mutable and func._schema.name.endswith("_"):
            return self._in_place(func, args, kwargs)
        if len(self._stack) > _DEEPEST:
            raise Unsupported
        self._stack.append(func)
        try:
            with self:
                result = self._expand(func, args, kwargs)
        finally:
            self._stack.pop()
        if result is NotImplemented:
            result = self._record(func, args, kwargs)
        given = {id(x) for x in pytree.tree_leaves((args, kwargs))}
        result = pytree.tree_map_only(
            Tensor, lambda x: self._renamed(x) if id(x) in given else x, result
        )
        if func.is_view:
            self._aliased.update({id(x): x for x in pytree.tree_leaves((args[0], result))})
        return result

    def call(self, func: Any, args: Any, kwargs: Any) -> Any:
        """Not through the dispatcher, so a rule may leave results out, or give an `Unsupported`."""
        with untraced():
            return self.__torch_dispatch__(func, (), args, kwargs)

    def _renamed(self, x: Tensor) -> Tensor:
        self.region.bind(other := _fresh(x), self.region.node_of(x))
        return other

    def _constant(self, data: Tensor) -> Tensor:
        name = attach(self.region.module, "_table", data)
        self.region.bind(value := _fresh(data), self.region.add(name, (), value))
        return value

    def _in_place(self, func: Any, args: Any, kwargs: Any) -> Tensor:
        target: Tensor = args[0]
        pure = getattr(aten, func.overloadpacket.__name__.removesuffix("_"), None)
        if pure is None or id(target) in self._aliased:
            raise Unsupported
        with self:
            result = pure(*args, **kwargs).to(target.dtype)
        if result.ndim != target.ndim:
            raise Unsupported
        self.region.bind(target, self.region.node_of(result))
        return target

    def _record(self, func: Any, args: Any, kwargs: Any) -> Any:
        value = pytree.tree_map_only(Tensor, _fresh, func(*args, **kwargs))
        args, kwargs = pytree.tree_map(self.region.node_of, (args, kwargs))
        self.region.bind(value, self.region.add(func, tuple(args), value, **kwargs))
        return value


def _fresh(x: Tensor) -> Tensor:
    return torch.empty(x.shape, dtype=x.dtype)


def current() -> Tracer:
    return _CURRENT.get()


def producer_of(x: Tensor) -> tuple[Any, Sequence[Any]]:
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


def repeat(step: Callable[..., Sequence[Tensor]], going: Tensor, *first: Tensor) -> list[Tensor]:
    """While `going`, a bool. `step` takes the other values, and gives it and them anew."""
    tracer, carried = current(), (going, *first)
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
    places = [test.parameter(x.meta["val"]) for x in body.graph.find_nodes(op="placeholder")]
    test.graph.output(places[:1])
    functions = (outer.add(attach(outer.module, "_loop", x.module), (), None) for x in (test, body))
    operands = tuple(map(outer.node_of, carried)), tuple(body.captured)
    loop = outer.add(torch.ops.higher_order.while_loop, (*functions, *operands), tuple(results))
    outer.bind(results, loop)
    return results[1:]


def steps(count: Any, step: Callable[..., Sequence[Tensor]], *first: Tensor) -> list[Tensor]:
    """`step(i, *values)` for each `i` below `count`. `i` is a tensor."""
    if isinstance(count, int) and count == 0:
        return list(first)

    def counted(i: Tensor, *values: Tensor) -> list[Tensor]:
        return [i + 1 < count, i + 1, *step(i, *values)]

    zero = torch.zeros([], dtype=torch.int64)
    return repeat(counted, zero < count, zero, *first)[1:]
