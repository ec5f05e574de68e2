"""The operator of a generic kernel: a function that hands each call to an ordinary operator."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from wave_lang._ir import dtypes, ops
from wave_lang._ir.graph import location_of, op_of, operands_of, type_of, walk
from wave_lang._jit.dispatch import MISSES, Recompilations, Table
from wave_lang._language.definition import Definition, Outline
from wave_lang._language.generic import Generic
from wave_lang._torch.pure import apart
from wave_lang.errors import ArgumentError, DTypeError

Names = frozenset[str]
Maker = Callable[[Definition, Collection[str]], Callable[..., Any]]
"""Registers an operator, in which the named parameters are updated though they are not read."""

_MOST_GUESSES = 256
_IN_GRAPHS = (type(None), bool, int, float, str, torch.dtype)
"""The types, besides tensors, that a graph of `torch.compile` can hold."""
_KEPT: dict[int, object] = {}
"""Constants of other types, by the number that stands for each in such a graph."""


class GenericOperator:
    """A call leaves out the results. Only a trace shows which those are, and that needs the call's
    constants and dtypes. So the results are guessed, until a trace bears the guess out.
    """

    def __init__(self, generic: Generic, subs: Mapping[str, object], make: Maker) -> None:
        self._generic, self._subs, self._make = generic, subs, make
        memories = [p for p in generic.parameters.values() if p.is_memory]
        self._required = [p.name for p in memories if not p.is_optional]
        self._optional = frozenset(p.name for p in memories if p.is_optional)
        self._tables: dict[Names, Table] = {}
        """By the parameters that calls leave out. It is replaced and never changed."""
        self._operators: dict[tuple[Definition, Names], Callable[..., Any]] = {}
        self._recompilations = Recompilations()

    def call(self, args: Sequence[object], kwargs: Mapping[str, object]) -> Any:
        for table in self._tables.values():
            try:
                key, values = table.split(*args, **kwargs)
                operator, pick = table.entries[key]
            except MISSES:
                continue
            return operator(*pick(values))
        results, arguments, definition, outline = self._resolve(args, kwargs)
        self._recompilations.note(definition)
        filled = self._optional & (outline.written - outline.read)
        if (definition, filled) not in self._operators:
            self._operators[definition, filled] = apart(self._make, definition, filled)
        operator = self._operators[definition, filled]
        if results not in self._tables:
            self._tables = {**self._tables, results: Table(self._generic, results)}
        inputs = [name for name in definition.annotations if name not in results]
        self._tables[results].add(arguments, operator, inputs)
        return operator(*(arguments[name] for name in inputs))

    def _resolve(
        self, args: Sequence[object], kwargs: Mapping[str, object]
    ) -> tuple[Names, dict[str, object], Definition, Outline]:
        """What the call leaves out, what it gives, and the specialisation for it."""
        guesses, refuted = self._first_guesses(args, kwargs), set[Names]()
        misfits: list[Exception] = []
        failures: list[Exception] = []
        for _ in range(_MOST_GUESSES):
            if (left_out := next((x for x in guesses if x not in refuted), None)) is None:
                break
            try:
                arguments = self._generic.bind(args, kwargs, left_out)
            except ArgumentError as error:
                misfits.append(error)
                continue
            try:
                generic, assumed = self._specialised(arguments, left_out)
                definition = generic.definition()
                outline = apart(definition.outline, self._subs)
            except Exception as error:  # the kernel's own Python may object to a wrong guess
                failures.append(error)
                continue
            results = (outline.written - outline.read).intersection(self._required)
            unused = [x for x in self._required if x not in outline.written | outline.read]
            if results <= left_out <= results.union(unused):
                _check_assumed_dtypes(outline, assumed)
                if dropped := left_out - results:
                    definition = generic.with_constants(dict.fromkeys(dropped)).definition()
                return left_out, arguments, definition, outline
            guesses = map(results.union, _subsets(unused, range(len(unused) + 1)))
            refuted.add(left_out)
            misfits, failures = [], []
        unclear = ArgumentError(
            f"it is not clear which parameters of {self._generic.name} these arguments are for",
            "pass its inputs by keyword",
        )
        raise next(iter([*failures, *misfits]), unclear)

    def _first_guesses(
        self, args: Sequence[object], kwargs: Mapping[str, object]
    ) -> Iterator[Names]:
        """Earlier calls' come first. After those, the last tensors are the likeliest results."""
        open_names = [name for name in self._required if name not in kwargs]
        fewest = max(len(open_names) - sum(isinstance(x, Tensor) for x in args), 0)
        counts = range(fewest, fewest + len(self._optional) + 1)
        yield from self._tables
        yield from _subsets(open_names, sorted(counts, key=lambda count: count == 0))

    def _specialised(
        self, arguments: Mapping[str, object], results: Names
    ) -> tuple[Generic, Collection[str]]:
        """Also gives the results that state no dtype, and so take that of the inputs."""
        is_autocast = torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda")
        generic = self._generic.with_arguments(arguments, promotes=is_autocast)
        inputs = {
            dtype
            for name, p in generic.binding.declared.items()
            if isinstance(arguments.get(name), Tensor)
            and (dtype := generic.binding.dtypes.get(p.variable or ""))
        }
        shared = set(filter(dtypes.is_float, inputs)) or inputs
        assumed = [name for name in results if generic.parameters[name].dtype is None]
        if len(shared) == 1:
            generic = generic.with_dtypes(dict.fromkeys(assumed, *shared))
        return generic, assumed


def _subsets(names: Sequence[str], counts: Sequence[int]) -> Iterator[Names]:
    """Of each count, those of the last names come first."""
    for count in counts:
        yield from map(frozenset, itertools.combinations(reversed(names), count))


def _check_assumed_dtypes(outline: Outline, assumed: Collection[str]) -> None:
    """A write would quietly round indices to the floats that the inputs have."""
    for node in walk(outline.body):
        if isinstance(op := op_of(node), ops.Write) and op.memory in assumed:
            value = operands_of(node)[-1]
            is_converted = isinstance(op_of(value), ops.Cast) and dtypes.is_float(op.dtype)
            if is_converted and not dtypes.is_float(own := type_of(operands_of(value)[0]).dtype):
                raise DTypeError(
                    f"the result {op.memory} states no dtype, so it would have the inputs' "
                    f"{op.dtype}, but it is given a tile of {own}",
                    "state its dtype, or share a TypeVar with an input",
                    location_of(node),
                )


def specialised_for_backward(generic: Generic, forward: Definition) -> Definition | None:
    """It takes by name the constants and dtypes of `forward`, and lacks what that lacks.

    None if it needs a tensor that `forward` was not given.
    """
    values: dict[str, object] = {}
    given: dict[str, Any] = {}
    for name, p in generic.parameters.items():
        own = name if name in forward.annotations else name.removeprefix("grad_")
        if p.is_constant:
            values |= {name: forward.constants[name]} if name in forward.constants else {}
        elif own in forward.annotations:
            values[name] = True
            annotation = forward.annotations[own]
            if p.variable:
                given.setdefault(p.variable, getattr(annotation, "dtype", annotation))
        elif own in forward.constants and forward.constants[own] is None:
            if p.is_optional:
                values[name] = None
            elif name == own:
                return None
    generic = generic.with_constants(values).with_dtypes({**forward.dtypes, **given})
    return generic.with_defaults().definition()


def as_function(operator: GenericOperator, like: Callable[..., object]) -> Callable[..., Any]:
    """`torch.compile` keeps the call whole at first, and then traces it to the operator's node."""

    @torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
    def keep(value: object) -> int:
        _KEPT[id(value)] = value
        return id(value)

    @torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
    def in_graph(names: Sequence[str], kept: Sequence[bool], *values: Any) -> Any:
        values = tuple(_KEPT[x] if is_kept else x for x, is_kept in zip(values, kept, strict=True))
        count = len(values) - len(names)
        return operator.call(values[:count], dict(zip(names, values[count:], strict=True)))

    def call(*args: object, **kwargs: object) -> Any:
        if not torch.compiler.is_dynamo_compiling():
            return operator.call(args, kwargs)
        values = [*args, *kwargs.values()]
        kept = tuple(not _fits_a_graph(x) for x in values)
        for position, is_kept in enumerate(kept):
            if is_kept:
                id(values[position])  # the graph now holds for this very object only
                values[position] = keep(values[position])
        return in_graph(tuple(kwargs), kept, *values)

    functools.update_wrapper(call, like, ("__name__", "__doc__"), ())
    del call.__wrapped__  # type: ignore[attr-defined]
    return call


def _fits_a_graph(value: Any) -> bool:
    if type(value) in (tuple, torch.Size):
        return all(_fits_a_graph(x) for x in value)
    return isinstance(value, Tensor | torch.SymInt | torch.SymFloat) or type(value) in _IN_GRAPHS
