"""Runs a captured program in PyTorch, to say what its compiled form may give."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind
from torch.fx import GraphModule, Interpreter, Node
from torch.fx.node import Target
from torch.multiprocessing.reductions import StorageWeakRef

from wave_lang import _pytorch
from wave_lang._export.decompose.tracer import Args, Kwargs, aten
from wave_lang._export.options import INT8_ROWS
from wave_lang._pytorch import pytree

T = TypeVar("T")
_PRODUCTS: dict[object, list[tuple[int, list[int]]]] = {
    aten.linear: [(1, [1]), (0, [-1])],
    aten.addmm: [(2, [0]), (1, [-1])],
    **{x: [(1, [0]), (0, [-1])] for x in (aten.mm, aten.matmul)},
    aten._grouped_mm: [(1, [-2]), (0, [-1])],
}
"""The positions of a weight and of an input, each with the axes that are summed over."""
_CONVOLUTIONS = (aten.convolution, aten.conv1d, aten.conv2d, aten.conv3d)
_LEVELS = {INT8_ROWS: (127,), "int8": (127, 127), "int4": (10, 127), "bf16": (512,)}
"""How many steps of rounding make up the largest element of a weight's row, and of an input's."""
_UNINITIALISED = [aten.empty, aten.empty_like, aten.empty_strided, aten.empty_permuted]
_UNINITIALISED += [aten.new_empty, aten.new_empty_strided]
_CHOOSE_AMONG_EQUALS = (aten.kthvalue, aten.median, aten.mode, aten.nanmedian)
_VECTORS = {
    **dict.fromkeys([aten.svd, aten.linalg_svd, aten._linalg_svd], (0, 2)),
    **dict.fromkeys([aten.linalg_eigh, aten._linalg_eigh], (1,)),
}
"""The results whose signs, and whose bases where values repeat, are free."""
_MUTATIONS = (
    OutputKind.BUFFER_MUTATION,
    OutputKind.PARAMETER_MUTATION,
    OutputKind.USER_INPUT_MUTATION,
)
_SCATTERS = ("index_copy.default", "index_put.default", "put.default", "scatter.src")
# Functions of f32 and f64 are right to a dozen ulps, and sums to as many.
_ROUNDING = {torch.float32: 2e-6, torch.float64: 1e-13}


@dataclass(frozen=True)
class Noise:
    """Stands for the rounding of each operator. A negative `scale` gives the opposite errors.

    With a `scale` of 0, each operator computes in f64, which shows what PyTorch's own sums lose.
    """

    seed: int
    scale: float
    rounding: str | None


@dataclass(frozen=True)
class Captured:
    """One entry point, as it was captured."""

    name: str
    graph: GraphModule
    inputs: list[Any]
    """For each placeholder, a weight, or else an example."""
    arguments: list[int]
    """The positions of the examples among the inputs."""
    structure: _pytorch.TreeSpec
    outputs: list[int | None]
    """For each result of the graph, the input that it is the new value of, or None."""

    def examples(self) -> list[object]:
        return [copy_of(self.inputs[position]) for position in self.arguments]


def copy_of(x: T) -> T | Tensor:
    return x.detach().clone() if isinstance(x, Tensor) else x


def updated_inputs(program: ExportedProgram) -> list[int | None]:
    specs = program.graph_signature
    positions = {x.target or x.arg.name: i for i, x in enumerate(specs.input_specs)}
    return [positions[x.target] if x.kind in _MUTATIONS else None for x in specs.output_specs]


class Unspecified:
    """In the place of a result that is random, or that came through an overflow."""


def _tensors(values: object) -> list[Tensor]:
    return [x for x in pytree.tree_leaves(values) if isinstance(x, Tensor)]


def _memory(x: Tensor) -> StorageWeakRef:
    return StorageWeakRef(x.untyped_storage())


class Reference:
    """A series of calls. `weight` gives what a weight holds, and must copy any that changes."""

    def __init__(self, weight: Callable[[Tensor], Tensor], noise: Noise | None = None) -> None:
        self._weight, self._noise = weight, noise
        self._generator = torch.Generator().manual_seed(noise.seed if noise else 0)
        self._unspecified: set[StorageWeakRef] = set()

    def call(self, entry: Captured) -> list[object]:
        """The flat results, and then the arguments as the call left them."""
        examples = dict(zip(entry.arguments, map(self.rounded, entry.examples()), strict=True))
        inputs: list[Any] = [
            examples[i] if i in examples else self._weight(x) for i, x in enumerate(entry.inputs)
        ]
        run = _Run(entry.graph, self)
        found, nodes = run.run(*inputs), entry.graph.graph.output_node().args[0]
        results, updates = [], []
        for x, node, position in zip(found, nodes, entry.outputs, strict=True):  # type: ignore[arg-type]
            is_known = not self.is_unspecified(x) and node not in run.unspecified_numbers
            if position is None:
                results.append(copy_of(x) if is_known else Unspecified())
            else:
                updates.append((inputs[position], copy_of(x), is_known))
        for target, x, is_known in updates:
            target.copy_(x)
            self.mark([] if is_known else target)
        return results + [Unspecified() if self.is_unspecified(x) else x for x in examples.values()]

    def mark(self, values: object) -> None:
        self._unspecified.update(map(_memory, _tensors(values)))

    def is_unspecified(self, values: object) -> bool:
        known = self._unspecified
        return bool(known) and any(_memory(x) in known for x in _tensors(values))

    @property
    def marks(self) -> int:
        return len(self._unspecified)

    @property
    def is_exact(self) -> bool:
        return self._noise is not None and not self._noise.scale

    def _errors(self, like: Tensor) -> Tensor:
        assert self._noise is not None
        dtype = torch.float32
        dtype = torch.promote_types(like.dtype, dtype) if like.itemsize > 1 else dtype
        errors = torch.empty_like(like, dtype=dtype).normal_(generator=self._generator)
        return errors.mul_(self._noise.scale)

    def rounded(self, x: object) -> object:
        """Whole numbers, such as masks and positions, are taken to be exact."""
        if self._noise is None or self.is_exact or not isinstance(x, Tensor):
            return x
        if not (x.is_floating_point() or x.is_complex()):
            return x
        errors = self._errors(x)
        wide = x.to(errors.dtype)
        if not x.is_complex() and torch.equal(wide, wide.round()):
            return x
        size = _ROUNDING.get(x.dtype.to_real()) or torch.finfo(x.dtype).eps
        # A Fourier transform spreads its errors over all of its elements.
        scale = wide.abs() + wide.abs().mean() if x.is_complex() else wide
        moved = (wide + errors.mul_(size) * scale).to(x.dtype)
        return torch.where(moved.to(errors.dtype).isfinite(), moved, x)

    def operands(self, target: Target, args: Args) -> list[object]:
        """A weight is off by what rounding it would do, and so is an input that is rounded."""
        args, packet = list(args), getattr(target, "overloadpacket", None)
        rounding = self._noise.rounding if self._noise and not self.is_exact else None
        if not rounding:
            return args
        places = _PRODUCTS.get(packet, [])
        if packet is aten.embedding and rounding != INT8_ROWS:
            places = [(0, [1])]
        elif packet in _CONVOLUTIONS:
            places = [(1, list(range(1, args[1].ndim))), (0, [1 - args[1].ndim])]
        elif packet in (aten.linear, aten.matmul) and args[1].ndim != 2:
            return args
        for (position, axes), count in zip(places, _LEVELS[rounding], strict=False):
            if not (x := args[position]).is_floating_point() or not x.numel():
                break
            steps = x.abs().amax(axes, keepdim=True) / count
            args[position] = (x + self._errors(x) * steps / 3).to(x.dtype)
        return args


class _Run(Interpreter):
    def __init__(self, graph: GraphModule, reference: Reference) -> None:
        super().__init__(graph)
        self._reference, self.extra_traceback = reference, False
        self.unspecified_numbers: set[Node] = set()

    def get_attr(self, target: Target, args: Args, kwargs: Kwargs) -> object:
        found = self.fetch_attr(str(target))
        if not isinstance(found, GraphModule):
            return found
        return lambda *operands: _Run(found, self._reference).run(*operands)

    def run_node(self, n: Node) -> object:
        if n.op != "call_function":
            return super().run_node(n)
        reference, (args, kwargs) = self._reference, self.fetch_args_kwargs_from_env(n)
        packet = getattr(n.target, "overloadpacket", None)
        may_draw = torch.Tag.nondeterministic_seeded in getattr(n.target, "tags", ())
        state, marks = torch.get_rng_state() if may_draw else None, reference.marks
        function: Any = _stable_topk if n.target == aten.topk.default else n.target
        found = function(*reference.operands(n.target, args), **kwargs)
        if reference.is_exact and _is_pure(n.target) and not may_draw:
            found = _in_f64(function, args, kwargs, found)
        if packet in _UNINITIALISED:
            found.zero_()
        if packet in _CHOOSE_AMONG_EQUALS and isinstance(found, tuple):
            reference.mark(found[1])
            marks = reference.marks
        if packet in _VECTORS:
            reference.mark([found[position] for position in _VECTORS[packet]])
            marks = reference.marks
        if n.target is operator.getitem:
            is_unspecified = n.args[0] in self.unspecified_numbers
        else:
            given = _tensors((args, kwargs))
            is_unspecified = (
                (state is not None and not torch.equal(state, torch.get_rng_state()))
                or reference.marks > marks
                or reference.is_unspecified(given)
                or not self.unspecified_numbers.isdisjoint(n.all_input_nodes)
                or _overflows(given, found)
                or _writes_twice(n.target, args)
            )
            views = set(map(_memory, given))
            found = pytree.tree_map_only(
                Tensor, lambda x: x if _memory(x) in views else reference.rounded(x), found
            )
        if is_unspecified:
            reference.mark(found)
            self.unspecified_numbers.add(n)
        return found


def _is_pure(target: Target) -> bool:
    is_pytorchs = getattr(target, "namespace", None) == "aten"
    return is_pytorchs and not any(x.alias_info for x in _pytorch.schema_of(target).arguments)


def _writes_twice(target: Target, args: Args) -> bool:
    """Whether a scatter has two values for one element, of which either may stay."""
    name = getattr(target, "__name__", "").replace("_.", ".")
    if name not in _SCATTERS:
        return False
    positions = torch.arange(args[0].numel()).view(args[0].shape)
    match name, args[1:]:
        case "index_copy.default", (axis, index, _):
            positions = positions.index_select(axis, index)
        case "scatter.src", (axis, index, _):
            positions = positions.gather(axis, index)
        case "index_put.default", (indices, _) | (indices, _, False):
            positions = aten.index(positions, indices)
        case "put.default", (index, _) | (index, _, False):
            positions = positions.take(index)
        case _:  # It accumulates.
            return False
    return bool(positions.unique().numel() < positions.numel())


def _in_f64(function: Callable[..., object], args: Args, kwargs: Kwargs, usual: object) -> object:
    """The `usual` results again, rounded only once, if the operator takes f64."""

    def widened(x: Tensor) -> Tensor:
        return x.double() if x.is_floating_point() else x

    args, kwargs = pytree.tree_map_only(Tensor, widened, (args, kwargs))
    try:
        found = function(*args, **kwargs)
    except RuntimeError:
        return usual
    return pytree.tree_map(lambda x, y: y.to(x.dtype) if isinstance(x, Tensor) else x, usual, found)


def _overflows(given: Sequence[Tensor], found: object) -> bool:
    """In f16, where a kernel that fuses the operator computes in f32, and does not."""
    results = [x for x in _tensors(found) if x.dtype == torch.float16]
    return (
        bool(given and results)
        and any(x.isinf().any() for x in results)
        and not any(x.isinf().any() for x in given if x.dtype == torch.float16)
    )


def _stable_topk(
    x: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> tuple[Tensor, ...]:
    """Of the orders that PyTorch allows, the one that an export gives."""
    found = x.sort(stable=True, dim=dim, descending=largest)
    return tuple(y.narrow(dim, 0, k).contiguous() if x.ndim else y for y in found)
