"""`torch.compile(model, backend="wave")`: kernels are launched among PyTorch's own operators."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import nullcontext

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node
from torch.multiprocessing.reductions import StorageWeakRef

from wave_lang import _pytorch
from wave_lang._export.backend.composites import DECOMPOSITIONS, restore_composites
from wave_lang._export.backend.devices import CPU, as_on_cpu, device_of, has_target, tensors_in
from wave_lang._export.backend.groups import use_groups
from wave_lang._export.backend.training import use_library_layers
from wave_lang._export.decompose.strides import outermost_first
from wave_lang._export.functional.updates import results_of
from wave_lang._export.fuse.model import rewrite_graph
from wave_lang._export.graph.editing import RESHAPES, aten, is_fixed, same_sizes, value
from wave_lang._export.graph.positions import base_of, is_view
from wave_lang._export.group.rewrite import GroupOperator
from wave_lang._torch.implementations import implementation_of
from wave_lang._torch.operator import KernelOperator
from wave_lang.errors import CompileError, KernelError, OptionError

logger = logging.getLogger("wave_lang.backend")


def backend(module: GraphModule, examples: Sequence[object], **settings: object) -> object:
    for name in (name for name, given in settings.items() if given):
        raise OptionError(f"the backend wave has no use for {name}=", "leave it out")
    if torch.is_grad_enabled():
        use_library_layers(module)
    compiler = _pytorch.aot_autograd(
        fw_compiler=_compile,
        decompositions=DECOMPOSITIONS,
        partition_fn=_pytorch.min_cut_rematerialization_partition,
    )
    return compiler(module, examples)


def _compile(module: GraphModule, examples: Sequence[object]) -> object:
    graph, device = module.graph, device_of(module.graph)
    if has_target(device) and all(x.layout == torch.strided for x in tensors_in(*graph.nodes)):
        with nullcontext() if device == CPU else as_on_cpu(graph, device):
            traced = [value(x) for x in results_of(graph)]
            restore_composites(graph)
            rewrite_graph(graph, is_for_gpu=device != CPU)
            use_groups(module, is_for_gpu=device != CPU)
            _join_reshapes(graph)
            _restore_results(graph, traced)
    left: Counter[str] = Counter()
    for node in module.graph.nodes:
        if operator := implementation_of(node.target, KernelOperator):
            node.target = _launcher(operator, _is_static(node))
        elif node.target == aten.reshape.default:
            node.target = torch.reshape  # whose arguments are parsed faster
        elif (
            hasattr(node.target, "namespace") and not is_view(node) and node.target not in RESHAPES
        ):
            left[str(node.target)] += isinstance(value(node), Tensor | tuple | list)
    if left := +left:
        logger.info("left to PyTorch: %s", ", ".join(f"{x} ({n})" for x, n in left.most_common()))
    module.recompile()
    return _pytorch.make_boxed_func(module.forward)


def _join_reshapes(graph: Graph) -> None:
    """Each costs a call of PyTorch's, so one of another starts from the first's source."""
    for node in graph.find_nodes(op="call_function", target=aten.reshape.default):
        (inner, *_) = node.all_input_nodes
        if inner.target == aten.reshape.default:
            node.update_arg(0, inner := inner.all_input_nodes[0])
        is_result = any(user.op == "output" for user in node.users)
        if not is_result and same_sizes(value(inner).shape, value(node).shape):
            node.replace_all_uses_with(inner)
    graph.eliminate_dead_code()


def _restore_results(graph: Graph, traced: Sequence[object]) -> None:
    """The rewrites look through copies, but a result shares memory only where PyTorch's does.

    It is also laid out as PyTorch would have it, which later views rely on.
    """
    output, results = graph.output_node(), results_of(graph)
    owners = {x: value(x) for x in graph.find_nodes(op="placeholder")}
    for position, x in enumerate(traced):
        if not isinstance(x, Tensor):
            continue
        result = results[position]
        owner = owners.setdefault(base_of(result), x)
        with graph.inserting_before(output):
            if StorageWeakRef(owner.untyped_storage()) != StorageWeakRef(x.untyped_storage()):
                result = graph.call_function(torch.clone, (result,))
            if x.ndim > 1 and _pytorch.is_non_overlapping_and_dense_or_false(x):
                result = graph.call_function(_stored_as, (result, outermost_first(x.stride())))
        results[position] = result
    output.args = (tuple(results),)


def _stored_as(x: Tensor, order: list[int]) -> Tensor:
    stored = x.permute(order)
    return x if stored.is_contiguous() else stored.contiguous().movedim(list(range(x.ndim)), order)


def _is_static(node: Node) -> bool:
    values = (value(x) for x in node.all_input_nodes)
    return all(isinstance(x, Tensor) and is_fixed(*x.shape) for x in values)


def _launcher(operator: KernelOperator, is_static: bool) -> Callable[..., object]:
    """It skips PyTorch's dispatcher. A library kernel that cannot be compiled gives way."""
    function: Callable[..., object] = (
        operator.static_runner() if is_static and operator.reference else operator.run
    )

    def launch(*args: object) -> object:
        nonlocal function
        if isinstance(operator, GroupOperator):
            args = tuple(x.contiguous() if isinstance(x, Tensor) else x for x in args)
        try:
            return function(*args)
        except (KernelError, CompileError) as error:
            if operator.reference is None:
                raise
            logger.warning("left to PyTorch: %s, since %s", operator.definition.name, error.problem)
            function = operator.reference
            return function(*args)

    launch.__name__ = launch.__qualname__ = operator.name
    return launch
