"""Checks of a function's arguments, inside its graph so that they hold under any runtime.

Needs a legal graph, its signature, and what tracing assumed. Gives the graph with an assertion of
each range and relation of sizes before its first operator.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection

import sympy
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node, map_arg
from torch.fx.node import Argument

from wave_lang import _pytorch
from wave_lang._export.decompose import primitives
from wave_lang._export.decompose.legalise import fake_mode_of
from wave_lang._export.decompose.sizes import Unsupported
from wave_lang._export.decompose.tracer import Region, aten
from wave_lang._pytorch import pytree
from wave_lang._runtime.signature import Signature


def assumptions(module: GraphModule) -> list[sympy.Basic]:
    """What tracing has so far taken to be true of the sizes."""
    shapes = fake_mode_of(module).shape_env
    return [guard.expr for guard in shapes.guards] if shapes else []


def require_merged_to_be_equal(given: ExportedProgram, program: ExportedProgram) -> None:
    """Where one example was given for two arguments, `torch.export` has used only one of them."""
    graph, names = program.graph, program.graph_signature.user_inputs
    nodes = {node.name: node for node in graph.find_nodes(op="placeholder")}
    examples = pytree.tree_leaves(given.example_inputs or ())
    groups: dict[int, list[Node]] = {}
    for name, example in zip(names, examples, strict=False):
        if isinstance(example, Tensor):
            groups.setdefault(id(example), []).append(nodes[str(name)])

    def call(target: Callable[..., object], *args: Argument) -> Node:
        node: Node = graph.call_function(target, args)
        node.meta["val"] = target(*map_arg(args, lambda x: x.meta["val"]))
        return node

    with graph.inserting_before(graph.output_node()), fake_mode_of(program.graph_module):
        for group in groups.values():
            used, unused = ([x for x in group if bool(x.users) == n] for n in (True, False))
            for a, b in itertools.product(used[:1], unused):
                nans = [call(aten.ne.Tensor, x, x) for x in (a, b)]
                both_nan = call(aten.logical_and.default, *nans)
                holds = call(aten.logical_or.default, call(aten.eq.Tensor, a, b), both_nan)
                message = (
                    f"arguments '{b.name}' and '{a.name}' must be equal, "
                    "since torch.export was given one tensor for both"
                )
                call(aten._assert_async.msg, call(aten.all.default, holds), message)


def add_guards(
    module: GraphModule, signature: Signature, weights: Collection[Node], assumed: list[sympy.Basic]
) -> None:
    """`assumed` is from the capture. Later inequalities only chose between equal computations."""
    graph, region = module.graph, Region(module)
    arguments = [node for node in graph.find_nodes(op="placeholder") if node not in weights]
    leaves = [leaf for leaf in signature.inputs if "value" not in leaf]

    def compute(function: str, *operands: Argument) -> Node:
        like = False if function in ("eq", "le", "ge") else 0
        return region.add(primitives.compute, (function, *operands), like)

    def require(condition: Argument, message: str) -> None:
        region.add(aten._assert_scalar.default, (condition, message), None)

    symbols: dict[str, tuple[Node, str]] = {}

    def check(size: Node, declared: tuple[str, int, int], what: str, name: str) -> None:
        symbol, factor, offset = declared
        value = compute("floor_divide", compute("sub", size, offset), factor)
        first, other = symbols.setdefault(symbol, (value, name))
        low, high = signature.ranges[symbol]
        if first is not value or factor != 1:
            is_right = compute("eq", size, compute("add", compute("mul", first, factor), offset))
            multiple = f"be a multiple of {factor}" + (f" plus {offset}" if offset else "")
            demand = multiple if first is value else f"agree with {other}"
            require(is_right, f"{what} must {demand}")
        for bound, function, word in ((low, "ge", "least"), (high, "le", "most")):
            if first is value and bound is not None:
                limit = bound * factor + offset
                require(compute(function, size, limit), f"{what} must be at {word} {limit}")

    with graph.inserting_before(next(x for x in graph.nodes if x.op != "placeholder")):
        for node, leaf in zip(arguments, leaves, strict=True):
            region.sizes.note(node)
            name = f"argument '{leaf['name']}'"
            if "size" in leaf:
                check(node, leaf["size"], name, name)
            for axis, declared in enumerate(leaf.get("shape", ())):
                if not isinstance(declared, int):
                    size = region.add(aten.sym_size.int, (node, axis), 0)
                    check(size, declared, f"axis {axis} of {name}", name)
        later = (x for x in assumptions(module) if isinstance(x, sympy.Rel) and x.rel_op != "!=")
        shapes = fake_mode_of(module).shape_env
        if shapes is None:
            return
        for expr in dict.fromkeys(map(shapes.replace, (*assumed, *later))):
            if not expr.free_symbols or not region.sizes.has(expr) or _is_implied(shapes, expr):
                continue
            # Tracing takes every dynamic size for 2 or more, and its graph holds for less too.
            weaker = sympy.Or(expr, *(sympy.Lt(x, 2, evaluate=False) for x in expr.free_symbols))
            axes = {x: sympy.Symbol(_axis_named(x.name, signature)) for x in expr.free_symbols}
            try:
                require(region.sizes.of(weaker), f"the export assumed {expr.xreplace(axes)}")
            except Unsupported:
                continue


def _is_implied(shapes: _pytorch.ShapeEnv, expr: sympy.Basic) -> bool:
    """By the ranges of the symbols, which are checked."""
    return bool(shapes.bound_sympy(expr).lower == sympy.true)


def _axis_named(symbol: str, signature: Signature) -> str:
    for leaf in signature.inputs:
        for axis, size in enumerate(leaf.get("shape", ())):
            if size == [symbol, 1, 0]:
                return f"{leaf['name']}.shape[{axis}]"
    return symbol
