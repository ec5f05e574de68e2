"""Decomposes a deep model in the time that one of its layers takes.

PyTorch traces a program that has each distinct use of an operator once, on operands of its own.
What it makes of each is then copied to every such use. That is right only if no use affects
another but through its result, so any other program is `Entangled`.
"""

from __future__ import annotations

import copy
import operator
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram, ExportGraphSignature, ModuleCallEntry, ModuleCallSignature
from torch.export.graph_signature import (
    InputKind,
    InputSpec,
    OutputKind,
    OutputSpec,
    SymIntArgument,
    TensorArgument,
)
from torch.fx import Graph, GraphModule, Node, map_arg
from torch.multiprocessing.reductions import StorageWeakRef

from wave_lang import _pytorch
from wave_lang._export.decompose.legalise import KEPT_META, fake_mode_of
from wave_lang._export.decompose.sizes import SYMBOLIC, size_node
from wave_lang._export.decompose.strides import STRIDED
from wave_lang._export.functional import updates
from wave_lang._export.graph.editing import aten, value
from wave_lang._pytorch import pytree

FEWEST_REPEATS = 100
"""Fewer are traced in no time."""


class Entangled(Exception):
    """The program has to be traced as a whole."""


def decomposed_by_parts(
    program: ExportedProgram, retrace: Callable[[ExportedProgram], ExportedProgram]
) -> ExportedProgram:
    _require_plain(program)
    keys = {x: _key(x) for x in program.graph.nodes if _is_traced(x)}
    distinct = {key: x for x, key in keys.items()}
    if len(keys) - len(distinct) < FEWEST_REPEATS:
        raise Entangled
    buffers = program.graph_signature.inputs_to_buffers
    _require_simple_writes(program.graph, [x for x in keys if _writes(x)], buffers)
    given = _sampler(program, list(distinct.values()))
    samples = _Samples(given, retrace(given), distinct)

    graph, copies = Graph(), dict[Node, Any]()
    changed: dict[Node, Node] = {}  # by each node that is written to, the first of its line
    for node in program.graph.nodes:
        if node.op == "output":
            results = map_arg(node.args[0], copies.__getitem__)
        elif node in keys:
            meta = {key: node.meta[key] for key in KEPT_META if key in node.meta}
            operands = [copies[x] for x in node.all_input_nodes]
            copies[node] = samples.copy(keys[node], operands, graph.output([]), meta)
        elif node.target is operator.getitem:
            copies[node] = copies[node.all_input_nodes[0]][node.args[1]]
        elif node.target == aten.detach_.default:
            copies[node] = copies[node.all_input_nodes[0]]
        else:
            copies[node] = graph.node_copy(node, copies.__getitem__)
            if node.op == "placeholder":
                copies[node].name = node.name  # even a builtin's, as the signature goes by it
        if _writes(node):
            first = changed[node] = changed.get(target := node.all_input_nodes[0], target)
            copies |= {
                x: copies[node] for x, own in (*changed.items(), (first, first)) if own is first
            }
    state = {buffers[x.name]: copies[x] for x in changed.values() if x.name in buffers}
    return _finished(program, graph, state, results)


def _is_traced(node: Node) -> bool:
    """Not arithmetic on sizes, or a check."""
    is_operator = isinstance(node.target, _pytorch.OpOverload)
    has_tensors = isinstance(value(node), Tensor | list | tuple)
    return is_operator and has_tensors and node.target != aten.detach_.default


def _writes(node: Node) -> bool:
    return _is_traced(node) and _pytorch.schema_of(node.target).is_mutable


def _require_plain(program: ExportedProgram) -> None:
    has_updates = len(program.graph_signature.user_outputs) < len(updates.results_of(program.graph))
    if has_updates and any(map(_writes, program.graph.nodes)):
        raise Entangled
    for node in program.graph.nodes:
        space = getattr(node.target, "namespace", "aten")
        is_foreign = space != "aten" and (space == "higher_order" or not _is_traced(node))
        if is_foreign or node.op == "get_attr" or node.meta.get("unbacked_bindings"):
            raise Entangled
        is_mutable = (
            hasattr(node.target, "namespace") and _pytorch.schema_of(node.target).is_mutable
        )
        if is_mutable and not _is_traced(node) and node.target != aten.detach_.default:
            raise Entangled
        for x in pytree.tree_leaves(value(node)):
            is_dense = type(x) is _pytorch.FakeTensor and x.layout == torch.strided
            if isinstance(x, Tensor) and (not is_dense or x.is_conj() or x.is_neg()):
                raise Entangled


def _require_simple_writes(
    graph: Graph, writes: Sequence[Node], buffers: Mapping[str, str]
) -> None:
    """Each changes all of its first operand, a buffer or a result, which no live view shows."""
    sharers: dict[object, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        for x in pytree.tree_leaves(value(node)) if node.op != "output" else ():
            if isinstance(x, Tensor):
                sharers[StorageWeakRef(x.untyped_storage())].append(node)
    for node in writes:
        formals = _pytorch.schema_of(node.target).arguments
        written = [i for i, x in enumerate(formals) if x.alias_info and x.alias_info.is_write]
        reshapes = torch.Tag.inplace_view in getattr(node.target, "tags", ())
        if written != [0] or reshapes or not isinstance(value(node), Tensor):
            raise Entangled
        first, *others = sharers[StorageWeakRef(value(node).untyped_storage())]
        line = {first, *filter(_writes, others)}
        views = (x for x in others if x not in line and x < node)
        is_own = first.name in buffers if first.op == "placeholder" else _is_traced(first)
        if not is_own or node.args[0] not in line or any(x.op == "placeholder" for x in others):
            raise Entangled
        if any(user >= node for x in views for user in x.users):
            raise Entangled


def _key(node: Node) -> Hashable:
    operands = node.all_input_nodes

    def described(x: Node) -> object:
        own = value(x)
        layout = (
            (own.shape, own.stride(), own.dtype, own.device) if isinstance(own, Tensor) else own
        )
        if not isinstance(own, Tensor | torch.SymInt):
            raise Entangled
        return operands.index(x), layout

    arguments = map_arg((node.args, node.kwargs), lambda x: f"${described(x)}")
    return node.target, repr(arguments)


def _sampler(program: ExportedProgram, nodes: Sequence[Node]) -> ExportedProgram:
    """It takes the operands of each of the nodes in turn, and gives their results."""
    graph, results = Graph(), []

    def parameter(like: Any) -> Node:
        node = graph.placeholder(f"x{len(graph.nodes)}")
        if isinstance(like, Tensor):
            like = torch.empty_strided(
                like.shape, like.stride(), dtype=like.dtype, device=like.device
            )
        node.meta["val"] = like
        return node

    def call(target: Any, args: Any, kwargs: Any, like: object) -> Node:
        node = graph.call_function(target, args, kwargs)
        node.meta["val"] = like
        return node

    with fake_mode_of(program.graph_module):
        operands = [{x: parameter(value(x)) for x in node.all_input_nodes} for node in nodes]
        # Every dynamic size is then that of some tensor.
        for node in program.graph.find_nodes(op="placeholder"):
            if any(isinstance(n, SYMBOLIC) for n in getattr(value(node), "shape", [value(node)])):
                parameter(value(node))
    for node, own in zip(nodes, operands, strict=True):
        if _writes(node):
            target = node.all_input_nodes[0]
            own[target] = call(aten.clone.default, (own[target],), {}, value(target))
        found = call(node.target, *map_arg((node.args, node.kwargs), own.__getitem__), value(node))
        if isinstance(value(node), Tensor):
            results.append(found)
        else:
            results += (
                call(operator.getitem, (found, i), {}, x) for i, x in enumerate(value(node))
            )
    if not all(isinstance(value(x), Tensor) for x in results):
        raise Entangled
    graph.output(tuple(results))
    given = graph.find_nodes(op="placeholder")
    specs = ExportGraphSignature(
        [InputSpec(InputKind.USER_INPUT, _argument(x), None) for x in given],
        [OutputSpec(OutputKind.USER_OUTPUT, _argument(x), None) for x in results],
    )
    taken, made = map(pytree.tree_structure, ((tuple(given), {}), tuple(results)))
    calls = [ModuleCallEntry("", ModuleCallSignature([], [], taken, made, [x.name for x in given]))]
    ranges = program.range_constraints
    return ExportedProgram({}, graph, specs, {}, ranges, calls, verifiers=program.verifiers)


def _argument(node: Node) -> TensorArgument | SymIntArgument:
    return (TensorArgument if isinstance(value(node), Tensor) else SymIntArgument)(node.name)


class _Samples:
    """What PyTorch has made of the sampler."""

    def __init__(
        self, given: ExportedProgram, found: ExportedProgram, distinct: Mapping[Hashable, Node]
    ) -> None:
        before, after = given.graph_signature, found.graph_signature
        sizes = ((len(x.input_specs), len(x.output_specs)) for x in (before, after))
        if len(set(sizes)) > 1 or any(map(_has_hidden_effect, found.graph.nodes)):
            raise Entangled
        operands = iter(found.graph.find_nodes(op="placeholder"))
        results = iter(updates.results_of(found.graph))
        self._parts: dict[Hashable, tuple[list[Node], Any, bool]] = {}
        for key, node in distinct.items():
            own = [next(operands) for _ in node.all_input_nodes]
            is_one = isinstance(value(node), Tensor)
            made = next(results) if is_one else [next(results) for _ in value(node)]
            self._parts[key] = own, made, _writes(node)

    def copy(
        self, key: Hashable, operands: Sequence[Node], end: Node, meta: Mapping[str, object]
    ) -> Any:
        """Its result or results. `end` marks the place, and is then erased."""
        (own, results, writes), graph = self._parts[key], end.graph
        copies: dict[Node, Any] = dict(zip(own, operands, strict=True))

        def call(target: Any, *args: Any) -> Node:
            node = graph.call_function(target, args)
            node.meta["val"] = target(*map_arg(args, value))
            return node

        def copied(x: Node) -> Any:
            if x in copies:
                return copies[x]
            if isinstance(value(x), SYMBOLIC):
                copies[x] = size_node(end, value(x), call)
            elif writes and x.target == aten.clone.default and x.args[0] is own[0]:
                copies[x] = operands[0]
            elif x.op == "call_function":
                args, kwargs = map_arg((x.args, x.kwargs), copied)
                copies[x] = graph.create_node(x.op, x.target, args, kwargs)
                copies[x].meta = {**meta, "val": value(x)}
            if copies.get(x) is None:
                raise Entangled
            return copies[x]

        with graph.inserting_before(end):
            found = map_arg(results, copied)
        graph.erase_node(end)
        return found


def _has_hidden_effect(node: Node) -> bool:
    """A check that a decomposition adds, a size that depends on data, or a view of storage."""
    is_check = node.op == "call_function" and value(node) is None
    is_check &= node.target != aten._assert_tensor_metadata.default
    return is_check or node.target in STRIDED or bool(node.meta.get("unbacked_bindings"))


def _finished(
    program: ExportedProgram, graph: Graph, state: Mapping[str, Node], results: Any
) -> ExportedProgram:
    specs = copy.deepcopy(program.graph_signature)
    names = [x for x in specs.inputs_to_buffers.values() if x in state]
    for spec, result in zip(specs.output_specs, results, strict=True):
        if isinstance(result, Node):
            spec.arg.name = result.name
    specs.output_specs[:0] = (
        OutputSpec(OutputKind.BUFFER_MUTATION, _argument(state[x]), x) for x in names
    )
    graph.output((*map(state.get, names), *results))
    module = GraphModule({}, graph)
    module.meta.update(program.graph_module.meta)
    updates.drop_idle_copies(module, specs)
    graph.eliminate_dead_code()
    return _pytorch.with_graph_module(program, module, specs)
