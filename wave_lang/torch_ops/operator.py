"""`torch_op`: a kernel as a `torch.library` operator."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from wave_lang.compiler.options import named_subs, subs_for
from wave_lang.errors import ArgumentError, MissingSymbolError, UnsupportedError
from wave_lang.frontend.definition import Definition
from wave_lang.ir import dtypes
from wave_lang.ir.index import variables_in
from wave_lang.ir.kernel import Kernel
from wave_lang.ir.types import Buffer, Parameter, size_source
from wave_lang.language import arguments as checks
from wave_lang.language.kernel import WaveKernel, definition_of
from wave_lang.passes.coverage import writes_all_of

NAMESPACE = "wave_kernels"
_LIBRARY = torch.library.Library(NAMESPACE, "FRAGMENT")
_SCALARS = {"int": "SymInt", "float": "float", "bool": "bool"}
_OPERATORS: dict[str, KernelOperator] = {}


class KernelOperator:
    """A kernel as a pure operator, whose results are the new values of all it writes.

    `largest` bounds dynamic sizes. `reference` computes the same with PyTorch's operators.
    The `updated` parameters are inputs too, though the kernel may not read them.
    """

    def __init__(
        self,
        definition: Definition,
        subs: Mapping[str, Any],
        largest: Mapping[str, int] | None = None,
        reference: Callable[..., Any] | None = None,
        updated: Collection[str] = (),
    ) -> None:
        self.definition, self.subs, self.reference = definition, subs, reference
        self.largest = largest or {}
        self.takes_any_layout = False
        """Whether export may give it a constant as another kernel has had that packed."""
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
        self._check_result_sizes()
        self._covered: dict[tuple[object, ...], set[str]] = {}

        stem = re.sub(r"\W", "_", definition.name, flags=re.ASCII)
        numbered = (f"{stem}_{n}" for n in itertools.count())
        self.name = next(name for name in numbered if name not in _OPERATORS)
        _OPERATORS[self.name] = self
        schema = _schema(self.inputs, len(self.results), mutated=())
        custom = torch.library.custom_op(
            f"{NAMESPACE}::{self.name}", self._run, mutates_args=(), schema=schema
        )
        custom.register_fake(self._empty_results)
        self.overload = _overload(self.name)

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

    def build(self, sizes: Mapping[str, int | None], target: str) -> Kernel:
        """The kernel's graph, with None for a size that is dynamic."""
        known = {symbol: size for symbol, size in sizes.items() if size is not None}
        dynamic = sizes.keys() - known.keys()
        return self.definition.build(
            {**self.subs, **known, **subs_for(target)}, dynamic, self.largest
        )

    def _bind(self, args: Sequence[Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        name = self.definition.name
        arguments = checks.bind(name, self.inputs, args, {})
        return arguments, checks.check_shapes(name, self.inputs, arguments)

    def _empty(
        self, buffer: Buffer, arguments: Mapping[str, Any], sizes: Mapping[str, Any]
    ) -> Tensor:
        if buffer.name in arguments:
            shape = arguments[buffer.name].shape
        else:
            shape = [checks.evaluate(size, sizes) for size in buffer.declared]
            if any(isinstance(size, int) and size < 0 for size in shape):
                raise ArgumentError(
                    f"result '{buffer.name}' of {self.definition.name} would have shape {shape}",
                    "pass larger inputs",
                )
        devices = (x.device for x in arguments.values() if isinstance(x, Tensor))
        return torch.empty(shape, dtype=dtypes.to_torch(buffer.dtype), device=next(devices, "cpu"))

    def _empty_results(self, *args: Any) -> Any:
        arguments, sizes = self._bind(args)
        return _unpacked([self._empty(buffer, arguments, sizes) for buffer in self.results])

    def _run(self, *args: Any) -> Any:
        arguments, sizes = self._bind(args)
        covered = self._fully_written(sizes)
        for buffer in self.results:
            result = self._empty(buffer, arguments, sizes)
            if buffer.name in arguments:
                result.copy_(arguments[buffer.name])
            elif buffer.name not in covered:
                result.zero_()
            arguments[buffer.name] = result
        self._kernel(*(arguments[p.name] for p in self.outline.parameters))
        return _unpacked([arguments[buffer.name] for buffer in self.results])

    def _fully_written(self, sizes: Mapping[str, int]) -> set[str]:
        outline = self._kernel._signature()  # a new one, if the kernel's source has changed
        key = (outline, *(sizes[symbol] for symbol in sorted(outline.fixed & sizes.keys())))
        if key not in self._covered:
            kernel = self._kernel._graph(sizes)
            self._covered[key] = {name for name in kernel.written if writes_all_of(kernel, name)}
        return self._covered[key]


def _unpacked(results: Sequence[Tensor]) -> Any:
    return results[0] if len(results) == 1 else tuple(results) or None


def _overload(name: str) -> Any:
    return getattr(getattr(torch.ops, NAMESPACE), name).default


def _schema(inputs: Sequence[Parameter], results: int, mutated: Sequence[str]) -> str:
    def declare(position: int, parameter: Parameter) -> str:
        kind = "Tensor" if isinstance(parameter, Buffer) else _SCALARS[dtypes.kind(parameter.dtype)]
        if parameter.name in mutated:
            kind += f"(a{position}!)"
        return f"{kind} {parameter.name if parameter.name.isascii() else f'arg{position}'}"

    declared = ", ".join(itertools.starmap(declare, enumerate(inputs)))
    return f"({declared}) -> ({', '.join(['Tensor'] * results)})"


def operator_named(name: str) -> KernelOperator | None:
    """The operator behind a name such as `wave_kernels.matmul_0`, with any prefix."""
    _, found, rest = name.partition(f"{NAMESPACE}.")
    return _OPERATORS.get(rest.removesuffix(".default")) if found else None


def torch_op(kernel: WaveKernel, subs: Mapping[Any, Any] | None = None) -> Callable[..., Any]:
    """Register the kernel as an operator, which models can call and `aot.export` compiles in.

    Parameters that are only written become its results, zero where the kernel does not write.
    Parameters that are read and written are updated in place.
    """
    pure = KernelOperator(definition_of(kernel, "torch_op"), named_subs(subs))
    names = [p.name for p in pure.inputs]
    updated = [buffer.name for buffer in pure.results if buffer.name in names]
    if not updated:
        return pure.overload  # type: ignore[no-any-return]

    def update(*args: Any) -> Any:
        values = pure.overload(*args)
        values = values if isinstance(values, tuple) else (values,)
        results = dict(zip((buffer.name for buffer in pure.results), values, strict=True))
        for name in updated:
            args[names.index(name)].copy_(results.pop(name))
        return _unpacked(list(results.values()))

    name = f"{pure.name}_in_place"
    _LIBRARY.define(name + _schema(pure.inputs, len(pure.results) - len(updated), updated))
    _LIBRARY.impl(name, update, "CompositeImplicitAutograd")
    return _overload(name)  # type: ignore[no-any-return]
