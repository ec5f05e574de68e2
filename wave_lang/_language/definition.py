"""A kernel as its author wrote it, and the way from there to a tile graph."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from torch.fx import Graph

from wave_lang._codegen.passes.recompute import recompute_taken
from wave_lang._ir import index, ops
from wave_lang._ir.dtypes import DataType
from wave_lang._ir.graph import domain_of, op_of, walk
from wave_lang._ir.kernel import Kernel, workgroup_id
from wave_lang._ir.types import Buffer, Log, Parameter, Scalar, is_hidden, size_source
from wave_lang._ir.verifier import verify
from wave_lang._language import checks, truth
from wave_lang._language.annotations import Annotation, MemoryType, SymbolBind
from wave_lang._language.constraints import Constraint
from wave_lang._language.literals import check_literals
from wave_lang._language.signature import Binding, definition_site, read_signature
from wave_lang._language.symbols import MOST_TILE, IndexExpr, Resolver, index_symbol, literal_size
from wave_lang._language.tiling import Tiling
from wave_lang._language.tracer import ACTIVE, MemoryArgument, Tile, Trace
from wave_lang.errors import MissingSymbolError, OptionError, SignatureError

Subs = Mapping[str, object]


@dataclass(frozen=True)
class TensorArgument(MemoryArgument):
    shape: tuple[IndexExpr, ...] = ()
    """Its dimensions, which serve as `dim=` and as sizes."""


class Definition:
    def __init__(
        self,
        function: Callable[..., object],
        constraints: Sequence[Constraint],
        scope: Mapping[str, object],
        hints: bool = True,
        binding: Binding | None = None,
    ) -> None:
        """Without `hints`, address spaces and `elements_per_thread` need no values.

        A generic kernel's specialisation has a `binding`, in which nothing is left open.
        """
        binding = binding or read_signature(function, scope)
        self.function, self.hints = function, hints
        self.name = function.__name__
        self.constraints = constraints
        self.location = definition_site(function)
        self.annotations: dict[str, Annotation] = {}
        for name, declared in binding.parameters.items():
            assert isinstance(declared.annotation, Annotation)
            self.annotations[name] = declared.annotation
        self.binding, self._declared, self.dtypes = binding, binding.declared, binding.dtypes
        self.constants = dict(sorted(binding.constants.items()))
        self.sizes = {name: x for name, x in self.constants.items() if type(x) is int}
        """An integer constant is also the value of its symbol, unless the tuner gives another."""
        self._bound_symbols = {n for n, a in self.annotations.items() if isinstance(a, SymbolBind)}

    @property
    def specialisation(self) -> str:
        """Text that tells it from the kernel's other specialisations. A plain kernel has none."""
        values = [*self.constants.items(), *sorted(self.dtypes.items())]
        return _without_addresses(", ".join(f"{name}={x!r}" for name, x in values))

    @cached_property
    def _dimension_symbols(self) -> frozenset[str]:
        dims = [getattr(constraint, "dim", None) for constraint in self.constraints]
        dims += (x for p in self._declared.values() for x in getattr(p.annotation, "items", ()))
        return frozenset(s.name for dim in dims for s in getattr(dim, "free_symbols", ()))

    def _memories(self, resolver: Resolver) -> dict[str, MemoryType]:
        """Where one of them names an address space, the others may give theirs by number."""
        found = {name: x for name, x in self.annotations.items() if isinstance(x, MemoryType)}
        numbered = {name: x.ending_in_a_space() for name, x in found.items()}
        has_spaces = numbered != found and any(
            len(x.resolve(name, resolver, self.hints)[0]) < len(x.items)
            for name, x in found.items()
        )
        return numbered if has_spaces else found

    def outline(self, subs: Subs) -> Outline:
        """What can be said of the kernel before the sizes outside `subs` are known."""
        static = {k: v for k, v in subs.items() if k not in self._bound_symbols}
        return Outline.of(*self._trace(static))

    def identity(self, subs: Subs) -> tuple[str, frozenset[str]]:
        """A digest of its work and its tiling, whatever its sizes; and the symbols of those.

        Tuning entries are stored under it, so the names and reprs that it hashes must not change.
        """
        resolver = Resolver(subs)
        memories = self._memories(resolver).values()
        symbols = frozenset(
            str(s)
            for x in memories
            for dim in x.resolve("", resolver, self.hints)[0]
            if literal_size(dim) is None
            for s in dim.free_symbols
        ).union(self._bound_symbols)
        others = {k: v for k, v in sorted(subs.items()) if k not in symbols}
        trace, _ = self._trace(others, tested=subs)
        parts: list[object] = [others, self.constraints]
        parts += [(p.name, p.dtype, getattr(p, "dims", ())) for p in trace.parameters.values()]
        for node in walk(trace.graph):
            op = op_of(node)
            facts = [getattr(op, x, None) for x in ("function", "reduction", "memory", "value")]
            parts.append((op.name, domain_of(node), facts, list(op.expressions())))
        parts += [self.specialisation] if self.specialisation else []
        text = _without_addresses(repr(parts))
        return hashlib.sha256(text.encode()).hexdigest()[:32], symbols

    def build(
        self, subs: Subs, dynamic: Collection[str], largest: Mapping[str, int] | None = None
    ) -> Kernel:
        """The checked and tiled graph. `largest` holds any known limits of dynamic sizes."""
        for name in sorted(self.sizes.keys() & dynamic):
            raise OptionError(
                f"dynamic_symbols has {name}, which is a constant of {self.name}",
                f"remove it from there, or annotate it as {name}: tkl.SymbolBind[tkl.i32]",
            )
        dynamic = {*dynamic, *self._bound_symbols}
        trace, tiling = self._trace({k: v for k, v in subs.items() if k not in dynamic})
        with truth.by_value(tiling.functions, trace.resolver, {}):
            dimensions, grid, body = tiling.apply(trace, dynamic, largest or {})
        parameters = tuple(trace.parameters.values())
        kernel = Kernel(
            self.name,
            parameters,
            body,
            dimensions,
            grid,
            tuple(sorted(dynamic)),
            tiling.threads_per_wave,
            {name: most for name, most in (largest or {}).items() if name in dynamic},
            allocations=tuple(trace.allocations.values()),
            logs=tuple(trace.logs),
            names_threads=trace.threads.are_named,
            mma_type=tiling.mma_type,
            supplied=tuple(tiling.supplied),
            location=self.location,
            with_most_tile=lambda n: self.build({**subs, MOST_TILE.name: n}, dynamic, largest),
        )
        known = {*dynamic, *(str(workgroup_id(axis)) for axis in range(len(grid)))}
        known |= set(trace.lets) - _variables_in(kernel)
        for name, at in trace.resolver.unresolved.items():
            if name not in known:
                raise MissingSymbolError(
                    f"{name} has no value",
                    f"give {name} in subs or, if it is a tensor's size, in dynamic_symbols",
                    at,
                )
        for name in sorted(dynamic - self._bound_symbols):
            if size_source(parameters, name) is None:
                raise OptionError(
                    f"dynamic_symbols has {name}, which is no dimension of a parameter of "
                    f"{self.name}, so no argument can give its value",
                    f"remove {name} from dynamic_symbols, and give it in subs if it is used",
                )
        checks.check(kernel, trace, tiling)
        trace.threads.check()
        verify(kernel, after="tracing")
        return kernel

    def _trace(self, subs: Subs, tested: Subs | None = None) -> tuple[Trace, Tiling]:
        """`tested` has values that only the function's own tests of symbols see."""
        resolver = Resolver({**self.sizes, **subs})
        tiling = Tiling(self.constraints, resolver, self.location)
        trace = Trace(resolver, tiling)
        trace.dtype_variables = self.dtypes
        arguments = dict(self.constants)
        for name in self.sizes:
            is_dimension = name in self._dimension_symbols
            arguments[name] = index_symbol(name) if is_dimension else resolver.subs[name]
        for name, annotation in (self.annotations | self._memories(resolver)).items():
            if isinstance(annotation, MemoryType):
                assert isinstance(annotation.dtype, DataType)
                symbolic, shared = annotation.resolve(name, resolver, self.hints)
                dims = trace.dims(symbolic, name, annotation.location)
                sizes = tuple(resolver.index(dim, annotation.location) for dim in symbolic)
                physical = annotation.physical(name, len(dims), resolver)
                buffer = Buffer(
                    name, dims, sizes, annotation.dtype, shared, bool(physical), physical
                )
                trace.parameters[name] = replace(buffer, location=annotation.location)
                arguments[name] = TensorArgument(buffer, annotation.usage, symbolic)
            else:
                dtype = annotation.dtype if isinstance(annotation, SymbolBind) else annotation
                trace.parameters[name] = Scalar(
                    name, dtype, name in self._bound_symbols, self.location
                )
                arguments[name] = Tile(trace.add(ops.Argument(name, dtype)))
        keywords = {
            name: arguments.pop(name) for name, p in self._declared.items() if p.is_keyword_only
        }
        positional = [arguments[name] for name in self._declared if name in arguments]
        token, resolver.thread = ACTIVE.set(trace), trace.threads.id_of
        try:
            with truth.by_value([self.function], resolver, tested or {}):
                result = self.function(*positional, **keywords)
        finally:
            ACTIVE.reset(token)
        resolver.set_symbols, resolver.thread = {}, None
        if not self.hints:
            trace.lane_widths.clear()
        if result is not None:
            raise SignatureError(
                f"{self.name} returns a value",
                "add a Memory parameter for the result, and tkw.write to it",
                self.location,
            )
        for name in trace.mapped:
            if isinstance(mapped := trace.parameters.get(name), Buffer) and not is_hidden(name):
                trace.parameters[name] = self._with_own_size(mapped, trace)
        check_literals(trace, self.constraints)
        trace.builder.regions[0] = recompute_taken(trace.graph)
        tiling.complete(trace)
        return trace, tiling

    def _with_own_size(self, buffer: Buffer, trace: Trace) -> Buffer:
        """A mapped argument may have any size, but for those that are numbers or constants."""
        physical = []
        for dim, size in zip(map(trace.symbolic, buffer.dims), buffer.declared, strict=True):
            is_stated = literal_size(dim) is not None or str(dim) in self.sizes
            physical.append(size if is_stated else None)
        if buffer.own_size or all(size is None for size in physical):
            return replace(buffer, own_size=True)
        return replace(buffer, own_size=True, physical=tuple(physical))


def _without_addresses(text: str) -> str:
    return re.sub(r" at 0x\w+", "", text)


def _variables_in(kernel: Kernel) -> frozenset[str]:
    exprs = [*kernel.expressions(), *kernel.grid, *(d.start for d in kernel.dimensions.values())]
    exprs += (size for buffer in kernel.memories.values() for size in buffer.shape)
    return index.variables_in(exprs)


@dataclass(frozen=True, eq=False)
class Outline:
    """A kernel's parameters, and which of their sizes need a compilation each."""

    body: Graph
    parameters: tuple[Parameter, ...]
    read: frozenset[str]
    logs: tuple[Log, ...] = ()
    names_threads: bool = False
    threads_per_wave: int | None = None
    untiled: frozenset[str] = frozenset()
    """The symbols in the extents of dimensions that one tile holds whole."""
    fixed: frozenset[str] = frozenset()
    """Those, and any that a tile's size or the grid's validity depends on."""

    @staticmethod
    def of(trace: Trace, tiling: Tiling) -> Outline:
        untiled = tiling.untiled_symbols(trace)
        return Outline(
            trace.graph,
            tuple(trace.parameters.values()),
            frozenset[str]().union(*(op_of(node).reads for node in trace.graph.nodes)),
            tuple(trace.logs),
            trace.threads.are_named,
            tiling.threads_per_wave,
            untiled,
            untiled | tiling.tile_sizing_symbols(trace),
        )

    @cached_property
    def written(self) -> frozenset[str]:
        stored = (name for node in self.body.nodes for name in op_of(node).writes)
        return frozenset(p.name for p in self.parameters).intersection(stored)
