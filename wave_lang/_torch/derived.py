"""The operator that computes a kernel's gradients, by the kernels that are derived from it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch import Tensor

from wave_lang import _pytorch
from wave_lang._codegen.gradient.activity import NoGradient
from wave_lang._codegen.gradient.memories import final, gradient_of, incoming
from wave_lang._codegen.gradient.plan import Plan, Step, own_size, with_plain_sizes
from wave_lang._codegen.launch import evaluate
from wave_lang._ir import dtypes
from wave_lang._ir.dtypes import DataType
from wave_lang._ir.kernel import Kernel
from wave_lang._ir.types import Buffer
from wave_lang._jit.arguments import device_of
from wave_lang._jit.cache import Compiling
from wave_lang._jit.kernel import WaveKernel
from wave_lang._language.annotations import Memory
from wave_lang._language.definition import Definition
from wave_lang._language.given import GivenDefinition
from wave_lang._language.ops import tiles
from wave_lang._language.ops.loops import iterate
from wave_lang._language.ops.memory import read, write
from wave_lang._language.symbols import sym
from wave_lang._language.tracer import Tile
from wave_lang._torch.implementations import attach
from wave_lang._torch.pure import (
    NAMESPACE,
    PureOperator,
    Results,
    apart,
    declared_inputs,
    floats,
    unpacked,
)
from wave_lang.errors import UnsupportedError

Known = dict[str, Any]
"""Tensors and numbers, by the names that the steps have for them."""
_ON_A_GPU, _EXPORTED = 256, 16  # workgroups to aim for
_MOST_CALLS = 256


def cure(operator: PureOperator, wanted: Sequence[str]) -> str:
    given = ", ".join(f"grad_{p.name}" for p in floats(operator.results))
    written = ", ".join(f"grad_{name}" for name in wanted)
    return f"pass torch_op a backward= kernel that reads {given} and writes {written}"


class Derived:
    """From the inputs and the results' gradients, to the gradients of the `wanted` inputs."""

    def __init__(self, operator: PureOperator, wanted: Sequence[str]) -> None:
        self.operator, self.wanted = operator, wanted
        self.given = floats(operator.results)
        self.found = [p for p in floats(operator.inputs) if p.name in wanted]
        self._plans: dict[tuple[object, ...], Plan] = {}
        self._calls: dict[tuple[object, ...], tuple[Plan, list[Step], dict[str, int]]] = {}
        self._kernels: dict[Step, WaveKernel] = {}
        more = [f"Tensor gradient{i}_" for i in range(len(self.given))]
        inputs = ", ".join([declared_inputs(operator.inputs, mutated=()), *more])
        schema = f"({inputs}) -> ({', '.join(['Tensor'] * len(self.found))})"
        flags = "".join(str(int(p in self.found)) for p in floats(operator.inputs))
        name = f"{operator.name}_backward_{flags}"
        custom = torch.library.custom_op(
            f"{NAMESPACE}::{name}", self._run, mutates_args=(), schema=schema
        )
        custom.register_fake(self._empty)
        self.overload = attach(NAMESPACE, name, self)

    def __call__(self, known: Mapping[str, object]) -> dict[str, Tensor]:
        names = [*(p.name for p in self.operator.inputs), *(f"grad_{p.name}" for p in self.given)]
        found = _listed(self.overload(*(known[name] for name in names)))
        return {f"grad_{p.name}": x for p, x in zip(self.found, found, strict=True)}

    def _empty(self, *args: Any) -> Results:
        like = (x for p, x in zip(self.operator.inputs, args, strict=False) if p in self.found)
        return unpacked([x.new_empty(x.shape) for x in like])

    def _plan(self, forward: Kernel, differing: Sequence[tuple[str, int]], is_gpu: bool) -> Plan:
        inputs = [p.name for p in self.operator.inputs]
        try:
            return Plan(with_plain_sizes(forward, differing), inputs, self.wanted, is_gpu)
        except NoGradient as refusal:
            raise UnsupportedError(
                f"the gradient of {forward.name} cannot be derived, as it {refusal.reason}",
                cure(self.operator, self.wanted),
                refusal.location,
            ) from None

    def _bound(self, args: Sequence[object]) -> tuple[Known, Known, list[tuple[str, int]]]:
        """The arguments, the sizes, and the axes of mapped tensors that are not as declared."""
        arguments, sizes = self.operator.bind(args[: len(self.operator.inputs)])
        differing = []
        for p in (p for p in self.operator.inputs if isinstance(p, Buffer) and p.own_size):
            for axis, size in enumerate(arguments[p.name].shape):
                is_known = p.declared[axis].variables <= sizes.keys()
                is_same = is_known and size == evaluate(p.declared[axis], sizes)
                if not _pytorch.statically_known_true(is_same):
                    differing.append((p.name, axis))
                    sizes[own_size(p.name, axis)] = size
        return arguments, sizes, differing

    # In a call

    def _run(self, *args: Any) -> Results:
        outline, threads = self.operator.current_outline(), torch.get_num_threads()
        shapes = (
            (x.shape, x.device) if isinstance(x, Tensor) else x if isinstance(x, int) else None
            for x in args
        )
        if (call := self._calls.get(key := (outline, threads, *shapes))) is None:
            with Compiling.lock:
                if len(self._calls) >= _MOST_CALLS:
                    self._calls.clear()
                call = self._calls[key] = self._prepare(args, threads)
        plan, steps, sizes = call

        def launch(step: Step, known: Known) -> Known:
            device, made = device_of(known), {}
            for name in step.kernel.written - step.updated:
                buffer, make = (
                    step.kernel.buffers[name],
                    torch.zeros if name in step.zeroed else torch.empty,
                )
                shape = [evaluate(size, sizes) for size in buffer.declared]
                made[name] = make(shape, dtype=dtypes.to_torch(buffer.dtype), device=device)
            self._kernels[step](
                *(made.get(p.name, known.get(p.name)) for p in step.kernel.parameters)
            )
            return made

        return self._gradients(args, plan, steps, launch, lambda operator: operator.run)

    def _prepare(self, args: Sequence[object], threads: int) -> tuple[Plan, list[Step], Known]:
        (arguments, sizes, differing), outline = self._bound(args), self.operator.current_outline()
        is_gpu = device_of(arguments).type != "cpu"
        key = (outline, is_gpu, *differing, *(sizes.get(x) for x in sorted(outline.fixed)))
        if key not in self._plans:
            declared = {name: n for name, n in sizes.items() if "." not in name}
            self._plans[key] = self._plan(self.operator.graph(declared), differing, is_gpu)
        steps = self._plans[key].steps(sizes, _ON_A_GPU if is_gpu else 2 * threads - 1)
        for step in (x for x in steps if x not in self._kernels):
            self._kernels[step] = WaveKernel(GivenDefinition(step.kernel, step.updated), {})
        return self._plans[key], steps, sizes

    # In an export

    def decomposed(self, *args: Any) -> Results:
        """The same, by an operator for each kernel."""
        operator, (_, sizes, differing) = self.operator, self._bound(args)
        static, largest = {}, {}
        for name, size in ((k, x) for k, x in sizes.items() if "." not in k):
            is_symbolic = isinstance(size, torch.SymInt)
            most = size.node.shape_env.bound_sympy(size.node.expr).upper if is_symbolic else None
            if name in operator.outline.untiled and isinstance(most, sympy.Integer):
                largest[name] = int(most)
            elif not is_symbolic or name in operator.outline.fixed:
                static[name] = int(size)
        dynamic = [name for name in sizes if name not in static and "." not in name]
        forward = apart(operator.definition.build, {**operator.subs, **static}, dynamic, largest)
        plan = apart(self._plan, forward, differing, False)
        steps = plan.steps({k: _pytorch.optimization_hint(x) for k, x in sizes.items()}, _EXPORTED)

        def launch(step: Step, known: Known) -> Known:
            definition = GivenDefinition(step.kernel, step.updated)
            own = type(operator)(definition, {}, updated=step.updated)
            found = _listed(own.overload(*(known[p.name] for p in own.inputs)))
            return dict(zip((p.name for p in own.results), found, strict=True))

        return self._gradients(args, plan, steps, launch, lambda operator: operator.overload)

    # In both

    def _gradients(
        self,
        args: Sequence[Any],
        plan: Plan,
        steps: Sequence[Step],
        launch: Callable[[Step, Known], Known],
        function_of: Callable[[PureOperator], Callable[..., Any]],
    ) -> Results:
        operator, count = self.operator, len(self.operator.inputs)
        known: Known = {p.name: x for p, x in zip(operator.inputs, args, strict=False)}
        known |= {
            incoming(p.name): x.contiguous() for p, x in zip(self.given, args[count:], strict=True)
        }
        for step in steps:
            finals = [final(p.name) for p in operator.results]
            if step.kernel.buffers.keys() & finals - known.keys():
                known |= zip(finals, _listed(function_of(operator)(*args[:count])), strict=True)
            for name in step.kernel.buffers.keys() & plan.copies.keys() - known.keys():
                known[name] = _copy(known[plan.copies[name]], step.kernel.buffers[name].dtype)
            known |= launch(step, known)
        results = []
        for p in self.found:
            x, name = known[p.name], gradient_of(p.name)
            if (found := known.get(name)) is None:
                is_passed_on = name in plan.copies
                found = (
                    _copy(known[plan.copies[name]], p.dtype)
                    if is_passed_on
                    else x.new_zeros(x.shape)
                )
            elif (found.ndim, found.dtype) != (x.ndim, x.dtype):
                copies = found.reshape(found.shape[0] if found.ndim > x.ndim else 1, x.numel())
                found = function_of(_total(type(operator), p.dtype))(copies).reshape(x.shape)
            results.append(found)
        return unpacked(results)


def _listed(results: Results) -> Sequence[Tensor]:
    return (results,) if isinstance(results, Tensor) else results or ()


def _copy(x: Tensor, dtype: DataType) -> Tensor:
    return x.to(dtypes.to_torch(dtype), copy=True, memory_format=torch.contiguous_format)


@functools.cache
def _total(kind: type[PureOperator], dtype: DataType) -> PureOperator:
    """Sums the copies of a gradient, and rounds it to its own dtype."""
    wide = dtypes.widened(dtype)

    def sum_of_copies(copies: Memory, total: Memory) -> None:
        @iterate(sym.P, init_args=[tiles.register([sym.N], wide, 0.0)])
        def found(so_far: Tile) -> Tile:
            return tiles.sum(read(copies), so_far, dim=sym.P)

        write(found, total)

    given, result = (Memory.__class_getitem__(x) for x in ((sym.P, sym.N, wide), (sym.N, dtype)))
    sum_of_copies.__annotations__ = {"copies": given, "total": result}
    return apart(kind, Definition(sum_of_copies, (), {}), {})
