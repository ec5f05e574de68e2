"""Imports FX graphs as functions of the torch dialect, with IREE's importer for plain nodes."""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection, Mapping, Sequence

import torch
from iree.compiler.extras import fx_importer
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node

from wave_lang import _pytorch
from wave_lang._export.decompose.legalise import REFUSED, UNKNOWN
from wave_lang._export.mlir.building import (
    body_of,
    call,
    create,
    finish,
    free_name,
    inside,
    ir,
    new_function,
    quoted,
    symbol_names,
)
from wave_lang._export.mlir.module import LAYER, Module
from wave_lang._export.types import TorchType, shape_of
from wave_lang._location import layer_of, line_in
from wave_lang._torch.implementations import implementation_of
from wave_lang._torch.operator import KernelOperator
from wave_lang.errors import ExportError


class _Types(fx_importer.ContextCache):  # type: ignore[misc]
    def get_vtensor_type(self, shape: torch.Size, dtype: torch.dtype, **_: object) -> ir.Type:
        """A symbolic size that has turned out to be a number is static."""
        return ir.Type.parse(TorchType.tensor(shape_of(shape), dtype).text, self._c)

    def value_info_to_type(self, val: object, **more: object) -> ir.Type:
        if isinstance(val, Tensor):
            return self.get_vtensor_type(val.shape, val.dtype)
        return super().value_info_to_type(val, **more)


class _Nodes(fx_importer.GraphNodeImporter):  # type: ignore[misc]
    owner: Importer

    def _values(self, location: ir.Location, items: Sequence[object]) -> list[ir.Value]:
        return [self._import_argument(location, item) for item in items]

    def _function(self, node: Node) -> ir.Operation:
        return self.owner.subgraph(operator.attrgetter(str(node.target))(node.graph.owning_module))

    def _bind_all(self, node: Node, results: Sequence[ir.Value]) -> None:
        self._multi_result_nodes.add(node)
        for position, result in enumerate(results):
            self.bind_node_value(node, result, position)

    def _import_hop_cond(self, location: ir.Location, node: Node, hop: object) -> None:
        condition, *branches, operands = node.args
        types = list(map(self._cc.value_info_to_type, node.meta["val"]))
        given = self._values(location, [condition, *operands])  # type: ignore[misc]
        with location:
            choice = ir.Operation.create("torch.prim.If", types, [_truth(given[0])], regions=2)
            for region, branch in zip(choice.regions, branches, strict=True):
                function = self._function(branch)  # type: ignore[arg-type]
                with ir.InsertionPoint(ir.Block.create_at_start(region)):
                    create("torch.prim.If.yield", _conformed(_call(function, given[1:]), types))
        self._bind_all(node, choice.results)

    def _import_hop_while_loop(self, location: ir.Location, node: Node, hop: object) -> None:
        test, body = map(self._function, node.args[:2])  # type: ignore[arg-type]
        first, others = (self._values(location, x) for x in node.args[2:])  # type: ignore[arg-type]
        types = list(map(self._cc.value_info_to_type, node.meta["val"]))
        most, true = self._values(location, [node.kwargs.get("count", 2**63 - 1), True])
        with location:

            def state(values: Sequence[ir.Value]) -> list[ir.Value]:
                goes_on = true if node.kwargs else _truth(_call(test, [*values, *others])[0])
                return [goes_on, *_conformed(values, types)]

            loop = ir.Operation.create("torch.prim.Loop", types, [most, *state(first)], regions=1)
            block = ir.Block.create_at_start(loop.regions[0], [most.type, *types])
            with ir.InsertionPoint(block):
                found = _call(body, [*list(block.arguments)[1:], *others])
                create("torch.prim.Loop.condition", state(found))
        self._bind_all(node, loop.results)

    def _import_hop_auto_functionalized(
        self, location: ir.Location, node: Node, hop: object
    ) -> None:
        """The operator gives the new values of what it changes after its own results."""
        schema = _pytorch.schema_of(node.args[0])
        operands = [
            self._import_argument(location, node.kwargs[x.name], x.type)
            if x.name in node.kwargs
            else self._import_default_value(location, x.default_value, x.type)
            for x in schema.arguments
        ]
        values, nothing = node.meta["val"], [None] * (not schema.returns)
        types = list(map(self._cc.value_info_to_type, values[len(nothing) :]))
        name = ".".join(filter(None, ["torch", *schema.name.split("::"), schema.overload_name]))
        with location:
            results = create("torch.operator", operands, types, name=quoted(name)).results
        self._bind_all(node, [*nothing, *results])


def _truth(value: ir.Value) -> ir.Value:
    if TorchType.of(value).text == "!torch.bool":
        return value
    name = quoted("torch.wave_lang.item")
    return create("torch.operator", [value], ["!torch.bool"], name=name).result


def _conformed(values: Sequence[ir.Value], types: Sequence[ir.Type]) -> list[ir.Value]:
    return [
        x if x.type == kind else create("torch.tensor_static_info_cast", [x], [kind]).result
        for x, kind in zip(values, types, strict=True)
    ]


def _call(function: ir.Operation, operands: Sequence[ir.Value]) -> list[ir.Value]:
    return call(function, _conformed(operands, function.attributes["function_type"].value.inputs))


class Importer:
    """`constant` makes the value of a weight, wherever it is first used in a function."""

    def __init__(self, module: Module, constant: Callable[[Tensor], ir.Value]) -> None:
        self._module, self._constant = module, constant
        context = module.operation.context
        self._stock, self._types = fx_importer.FxImporter(context=context), _Types(context)
        self._subgraphs: dict[GraphModule, ir.Operation] = {}

    def subgraph(self, module: GraphModule) -> ir.Operation:
        if module not in self._subgraphs:
            name = free_name(symbol_names(self._module.operation), "region")
            self._subgraphs[module] = self.function(module, name, is_public=False)
        return self._subgraphs[module]

    def function(
        self,
        module: GraphModule,
        name: str,
        is_public: bool,
        weights: Mapping[Node, Tensor] | None = None,
        updates: Sequence[Node | Callable[[ir.Value], None]] = (),
        ranges: ExportedProgram | None = None,
    ) -> ir.Operation:
        """The graph's first results are `updates`: for an argument, or for a function that stores.

        With `ranges`, sizes keep their symbols, within that program's `range_constraints`.
        """
        graph = module.graph
        known: dict[Node, object] = dict(weights or {})
        for node in graph.find_nodes(op="get_attr"):
            known[node] = operator.attrgetter(str(node.target))(module)
        arguments = [x for x in graph.find_nodes(op="placeholder") if x not in known]
        changed: Collection[Node] = [x for x in updates if isinstance(x, Node)]
        types = [self._types.value_info_to_type(x.meta["val"]) for x in arguments]
        declared = [
            str(kind).replace("vtensor", "tensor") if node in changed else kind
            for node, kind in zip(arguments, types, strict=True)
        ]
        with inside(body_of(self._module.operation)):
            function, block = new_function(name, declared, is_public)
        nodes = _Nodes(self._stock, function.context, self._types, block)
        nodes.owner = self
        with inside(block):
            for node, value, kind in zip(arguments, block.arguments, types, strict=True):
                if node in changed:
                    value = create("torch.copy.to_vtensor", [value], [kind]).result
                nodes.bind_node_value(node, value)
            for node, tensor in known.items():
                if isinstance(tensor, Tensor) and node.users:
                    nodes.bind_node_value(node, self._constant(tensor))
            if ranges is not None:
                self._types.set_symbolic_guards(ranges)
                nodes._import_shape_symbols_with_guards(
                    function.location, self._types.get_symbolic_guards()
                )
            for node in graph.nodes:
                if node.op == "call_function":
                    _import_node(nodes, node, block)
                if ranges is not None and _has_plain_sizes(node, self._types.get_symbolic_guards()):
                    nodes._create_bind_symbolic_shape_ops(function.location, node)
            found = graph.output_node().args[0]
            results = nodes._values(
                function.location, found if isinstance(found, list | tuple) else [found]
            )
            for target, value in zip(updates, results, strict=False):
                if isinstance(target, Node):
                    position = arguments.index(target)
                    value = _conformed([value], [types[position]])[0]
                    create("torch.overwrite.tensor.contents", [value, block.arguments[position]])
                else:
                    target(value)
            finish(function, results[len(updates) :])
        return function


def _has_plain_sizes(node: Node, symbols: Collection[str]) -> bool:
    value = node.meta.get("val")
    sizes: Sequence[object] = value.shape if isinstance(value, Tensor) and node.users else ()
    exprs = [size.node.expr for size in sizes if isinstance(size, torch.SymInt)]
    return bool(exprs) and all(
        expr.is_polynomial() and all(x.name in symbols for x in expr.free_symbols) for expr in exprs
    )


def _import_node(nodes: _Nodes, node: Node, block: ir.Block) -> None:
    at = line_in(node.meta.get("stack_trace"))
    try:
        nodes.import_nodes([node])
    except (TypeError, AssertionError, KeyError, RuntimeError, ValueError) as error:
        if isinstance(error, ExportError) and error.__cause__:  # raised below, for a subgraph
            raise
        when = node.meta.get(REFUSED) or (
            f"({error.problem})" if isinstance(error, ExportError) else ""
        )
        raise ExportError(
            f"{f'{at}: ' if at else ''}{node.target} cannot be exported {when}".rstrip(),
            "rewrite that line with the operators in docs/operators.md",
        ) from error
    marks = {mark: node.meta[mark] for mark in node.meta.keys() & {REFUSED, UNKNOWN}}
    if implementation_of(node.target, KernelOperator):
        marks[LAYER] = layer_of(node.meta)
    for mark, text in marks.items():
        last = block.operations[len(block.operations) - 1]
        last.attributes[mark] = ir.StringAttr.get(text)
