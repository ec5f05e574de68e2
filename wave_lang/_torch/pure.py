"""A kernel as a pure `torch.library` operator: its schema, its results, and how it is run."""

from __future__ import annotations

import itertools
import re
import zlib
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from wave_lang._codegen.launch import evaluate
from wave_lang._codegen.passes.checks import lower_checks
from wave_lang._codegen.passes.coverage import writes_all_of
from wave_lang._codegen.passes.splitting import Share, shares_of_results
from wave_lang._ir import dtypes, index
from wave_lang._ir.index import variables_in
from wave_lang._ir.kernel import Kernel
from wave_lang._ir.types import Buffer, Parameter, size_source
from wave_lang._jit import arguments as checks
from wave_lang._jit.kernel import WaveKernel
from wave_lang._jit.options import subs_for
from wave_lang._language.definition import Definition, Outline
from wave_lang._torch.implementations import attach
from wave_lang.errors import ArgumentError, MissingSymbolError, UnsupportedError

NAMESPACE = "wave_kernels"
_SCALARS = {"int": "SymInt", "float": "float", "bool": "bool"}
_MOST_PLANS = 256
_numbers: dict[str, Iterator[int]] = defaultdict(itertools.count)

T = TypeVar("T")
Results = Tensor | tuple[Tensor, ...] | None
Backward = Callable[[dict[str, Any], Collection[str]], Mapping[str, Tensor]]
"""From the inputs, results and `grad_` results by name, to the `grad_` inputs that are wanted."""


class PureOperator(ABC):
    """Its results are the new values of all that the kernel writes.

    `largest` bounds dynamic sizes. `reference` computes the same with PyTorch's operators.
    The `updated` parameters are inputs too, though the kernel may not read them.
    """

    def __init__(
        self,
        definition: Definition,
        subs: Mapping[str, object],
        largest: Mapping[str, int] | None = None,
        reference: Callable[..., object] | None = None,
        updated: Collection[str] = (),
    ) -> None:
        self.definition, self.subs, self.reference = definition, subs, reference
        self.largest = largest or {}
        self.takes_any_layout = False
        """Whether export may give it a constant as another kernel has had that packed."""
        self.is_for_cpus = False
        """Whether an export for a GPU takes its `reference`, decomposed to primitives."""
        self.writes_all = False
        """Whether its results are known to be covered, where their indices do not show that."""
        self._kernel = WaveKernel(definition, subs)
        self.outline = outline = self._kernel._signature()
        if outline.logs:
            raise UnsupportedError(
                f"{definition.name} has a debug_log, which an operator cannot report",
                "call the kernel directly, or remove the debug_log",
                definition.location,
            )
        write_only = outline.written - outline.read - set(updated)
        self.inputs = [p for p in outline.parameters if p.name not in write_only]
        self.results = [
            p for p in outline.parameters if isinstance(p, Buffer) and p.name in outline.written
        ]
        self.updated = [p.name for p in self.results if p in self.inputs]
        self.backward: Backward | None = None
        self.saved: Collection[str] = ()
        """The parameters that `backward` needs."""
        self._check_result_sizes()
        self._plans: dict[tuple[object, ...], list[Callable[[], Tensor]]] = {}
        self._splits: dict[tuple[object, ...], dict[str, dict[str, Share]]] = {}
        self._covered: dict[tuple[object, ...], set[str]] = {}

        stem = re.sub(r"\W", "_", definition.name, flags=re.ASCII)
        if definition.specialisation:  # PyTorch's caches and saved programs go by the name
            stem += f"_{zlib.crc32(definition.specialisation.encode()):08x}"
        self.name = f"{stem}_{next(_numbers[stem])}"
        schema = schema_of(self.inputs, len(self.results), mutated=())
        custom = torch.library.custom_op(
            f"{NAMESPACE}::{self.name}", self.run, mutates_args=(), schema=schema
        )
        custom.register_fake(self._empty_results)
        self.overload = attach(NAMESPACE, self.name, self)
        self._add_rules()

    @abstractmethod
    def _add_rules(self) -> None:
        """For PyTorch's transforms."""

    def _check_result_sizes(self) -> None:
        given = checks.symbol_arguments(self.inputs)
        for buffer in self.results:
            for symbol in sorted(variables_in(buffer.declared)):
                if symbol in given or size_source(self.inputs, symbol):
                    continue
                raise MissingSymbolError(
                    f"the shape of the result {buffer.name} needs {symbol}, which no input has",
                    f"give it a value, as in tkw.torch_op(kernel, subs={{{symbol}: 128}})",
                    buffer.location,
                )

    def build(
        self, sizes: Mapping[str, int | None], target: str, tuned: Mapping[str, int]
    ) -> Kernel:
        """The kernel's graph for a target's passes, with None for a size that is dynamic."""
        known = {symbol: size for symbol, size in sizes.items() if size is not None}
        dynamic = sizes.keys() - known.keys()
        subs = {**self.subs, **known, **subs_for(target), **tuned}
        return lower_checks(self.definition.build(subs, dynamic, self.largest))

    def current_outline(self) -> Outline:
        """A new one, if what the kernel's source refers to has changed."""
        return self._kernel._signature()

    def graph(self, sizes: Mapping[str, int]) -> Kernel:
        """As a direct call with these sizes has it."""
        return self._kernel._graph(sizes)

    def bind(self, args: Sequence[object]) -> tuple[dict[str, Any], dict[str, int]]:
        name = self.definition.name
        arguments = checks.bind(name, self.inputs, args, {}, self._kernel._signed)
        return arguments, checks.check_shapes(name, self.inputs, arguments)

    def empty(
        self, buffer: Buffer, arguments: Mapping[str, Any], sizes: Mapping[str, int]
    ) -> Tensor:
        if buffer.name in arguments:
            shape = arguments[buffer.name].shape
        else:
            shape = [evaluate(size, sizes) for size in buffer.declared]
            if any(isinstance(size, int) and size < 0 for size in shape):
                raise ArgumentError(
                    f"result '{buffer.name}' of {self.definition.name} would have shape {shape}",
                    "pass larger inputs",
                )
        devices = (x.device for x in arguments.values() if isinstance(x, Tensor))
        return torch.empty(shape, dtype=dtypes.to_torch(buffer.dtype), device=next(devices, "cpu"))

    def _empty_results(self, *args: object) -> Results:
        arguments, sizes = self.bind(args)
        return unpacked([self.empty(buffer, arguments, sizes) for buffer in self.results])

    def _plan(self, args: Sequence[object]) -> list[Callable[[], Tensor]]:
        """What makes each result. The launcher checks the arguments of all calls but the first."""
        shapes = (
            (x.shape, x.device) if isinstance(x, Tensor) else x if isinstance(x, int) else None
            for x in args
        )
        key = (self.current_outline(), *shapes)
        if (plan := self._plans.get(key)) is None:
            arguments, sizes = self.bind(args)
            covered, plan = self._fully_written(sizes).union(self.updated), []
            covered |= {x.name for x in self.results if self.writes_all}
            for buffer in self.results:
                x = self.empty(buffer, arguments, sizes)
                make = torch.empty if buffer.name in covered else torch.zeros
                plan.append(partial(make, x.shape, dtype=x.dtype, device=x.device))
            if len(self._plans) >= _MOST_PLANS:
                self._plans.clear()
            self._plans[key] = plan
        return plan

    def run(self, *args: Any, in_place: bool = False) -> Results:
        """With `in_place`, the arguments that are updated change, and are not among the results."""
        plan, results = self._plan(args), []
        arguments = {p.name: x for p, x in zip(self.inputs, args, strict=True)}
        for buffer, make in zip(self.results, plan, strict=True):
            old = arguments.get(buffer.name)
            if old is None or not in_place:
                new = arguments[buffer.name] = make()
                if old is not None and old.dtype != new.dtype:
                    self.bind(args)
                results.append(new if old is None else new.copy_(old))
        self._kernel(*[arguments[p.name] for p in self.outline.parameters])
        return unpacked(results)

    @cached_property
    def _static_kernel(self) -> WaveKernel:
        return WaveKernel(self.definition, self.subs, fixes_sizes=True)

    def static_runner(self) -> Callable[..., Results]:
        """Like `run`, but compiled and planned for sizes, and a kernel, that never change."""
        if self.updated:
            return self.run
        kernel, plan = self._static_kernel, list[Callable[[], Tensor]]()
        order = [[*self.inputs, *self.results].index(p) for p in self.outline.parameters]

        def run(*args: object) -> Results:
            if not plan:
                plan[:] = self._plan(args)
            results = [make() for make in plan]
            kernel(*map([*args, *results].__getitem__, order))
            return unpacked(results)

        return run

    def call(self, known: Mapping[str, Any]) -> dict[str, Tensor]:
        """Inputs and results are by name. Floats are converted to the declared dtypes."""
        wanted = {p.name: dtypes.to_torch(p.dtype) for p in floats(self.inputs)}
        args = (
            known[p.name].to(wanted[p.name]) if p.name in wanted else known[p.name]
            for p in self.inputs
        )
        found = self.overload(*args)
        results = found if isinstance(found, tuple) else (found,)
        return dict(zip((p.name for p in self.results), results, strict=True))

    def axis_of(self, parameter: Parameter, symbol: str) -> int | None:
        declared = parameter.declared if isinstance(parameter, Buffer) else ()
        return declared.index(index.var(symbol)) if index.var(symbol) in declared else None

    def splits(self, shapes: Mapping[str, Sequence[int]]) -> dict[str, dict[str, Share]]:
        """For each size that the work can be cut along, what a piece has of each result."""
        sizes = {s: int(n) for s, (n, _) in checks.read_sizes(self.inputs, shapes).items()}
        fixed = {s: n for s, n in sizes.items() if s in self.outline.fixed}
        if (key := tuple(fixed.items())) not in self._splits:
            static = {s: n for s, n in fixed.items() if s not in self.outline.untiled}
            kernel = self.definition.build(
                {**self.subs, **static}, sizes.keys() - static.keys(), fixed
            )
            found = {symbol: shares_of_results(kernel, symbol) for symbol in kernel.dynamic}
            self._splits[key] = {symbol: x for symbol, x in found.items() if x}
        return self._splits[key]

    def _fully_written(self, sizes: Mapping[str, int]) -> set[str]:
        outline = self.current_outline()
        key = (outline, *(sizes[symbol] for symbol in sorted(outline.fixed & sizes.keys())))
        if key not in self._covered:
            kernel = self._kernel._graph(sizes)
            self._covered[key] = {name for name in kernel.written if writes_all_of(kernel, name)}
        return self._covered[key]


def apart(function: Callable[..., T], *args: object) -> T:
    """In a thread of its own, which no tracer, fake mode or transform of PyTorch's reaches."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *args).result()


def unpacked(results: Sequence[Tensor]) -> Results:
    return results[0] if len(results) == 1 else tuple(results) or None


def floats(parameters: Sequence[Parameter]) -> list[Buffer]:
    return [p for p in parameters if isinstance(p, Buffer) and dtypes.is_float(p.dtype)]


def declared_inputs(inputs: Sequence[Parameter], mutated: Sequence[str]) -> str:
    def declare(position: int, parameter: Parameter) -> str:
        kind = "Tensor" if isinstance(parameter, Buffer) else _SCALARS[dtypes.kind(parameter.dtype)]
        if parameter.name in mutated:
            kind += f"(a{position}!)"
        is_plain = parameter.name.isascii() and parameter.name.isidentifier()
        return f"{kind} {parameter.name if is_plain else f'arg{position}'}"

    return ", ".join(itertools.starmap(declare, enumerate(inputs)))


def schema_of(inputs: Sequence[Parameter], results: int, mutated: Sequence[str]) -> str:
    return f"({declared_inputs(inputs, mutated)}) -> ({', '.join(['Tensor'] * results)})"
