"""The backward pass of a kernel's operator: by other kernels, or derived from the interpreter."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from wave_lang import _pytorch
from wave_lang._codegen.interpreter.grid import interpret
from wave_lang._ir import dtypes, ops
from wave_lang._ir.graph import location_of, op_of, operands_of, type_of, walk
from wave_lang._ir.kernel import Kernel
from wave_lang._ir.types import Buffer, Parameter
from wave_lang._torch.implementations import attach
from wave_lang._torch.pure import (
    NAMESPACE,
    PureOperator,
    Results,
    declared_inputs,
    floats,
    unpacked,
)
from wave_lang.errors import KernelWarning, SignatureError, UnsupportedError

_WIDE = (dtypes.f16, dtypes.bf16, dtypes.f32, dtypes.f64)


def _cure(operator: PureOperator, wanted: Collection[str]) -> str:
    given = ", ".join(f"grad_{p.name}" for p in floats(operator.results))
    return f"pass torch_op a backward= kernel that reads {given} and writes {', '.join(wanted)}"


def register(operator: PureOperator, derived: Callable[[], Derived]) -> None:
    def keep(ctx: Any, inputs: Sequence[object], output: Results) -> None:
        results = output if isinstance(output, tuple) else [output] * len(operator.results)
        known: dict[str, object] = dict(
            zip((p.name for p in operator.results), results, strict=True)
        )
        # Of a tensor that is updated, the value before.
        known |= dict(zip((p.name for p in operator.inputs), inputs, strict=True))
        kept = operator.saved or [p.name for p in operator.inputs]
        ctx.names = [name for name in known if name in kept and isinstance(known[name], Tensor)]
        ctx.numbers = {name: x for name, x in known.items() if not isinstance(x, Tensor)}
        ctx.save_for_backward(*(known[name] for name in ctx.names))

    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        known = dict(zip(ctx.names, ctx.saved_tensors, strict=True)) | ctx.numbers
        known |= {f"grad_{p.name}": x for p, x in zip(operator.results, gradients, strict=True)}
        names = [f"grad_{p.name}" for p in operator.inputs]
        wanted = [x for x, needs in zip(names, ctx.needs_input_grad, strict=False) if needs]
        found = (operator.backward or derived().backward)(known, wanted)
        if missing := [name for name in wanted if name not in found]:
            raise UnsupportedError(
                f"no backward kernel of {operator.definition.name} writes {missing[0]}",
                f"{_cure(operator, missing)}, or detach that input",
                operator.definition.location,
            )
        return tuple(found[name] if name in wanted else None for name in names)

    torch.library.register_autograd(operator.overload, backward, setup_context=keep)


def _rank(p: Parameter) -> int:
    return len(p.dims) if isinstance(p, Buffer) else 0


def use_kernels(operator: PureOperator, steps: Sequence[PureOperator]) -> None:
    """A step's parameters are matched by name with the operator's, and with earlier results."""
    own = {p.name: p for p in (*operator.inputs, *operator.results)}
    known = own | {f"grad_{p.name}": p for p in operator.results}
    like = own | {f"grad_{name}": p for name, p in own.items()}
    for step in steps:
        for p in step.inputs:
            if p.name not in known:
                raise SignatureError(
                    f"the backward kernel {step.definition.name} reads '{p.name}', "
                    f"which {operator.definition.name} does not have",
                    f"name it as one of {', '.join(known)}",
                    p.location,
                )
        for p in (*step.inputs, *step.results):
            if _rank(p) != _rank(like.get(p.name, p)):
                raise SignatureError(
                    f"'{p.name}' of {step.definition.name} has another rank than in "
                    f"{operator.definition.name}",
                    "declare it with the same dimensions",
                    p.location,
                )
        known |= {p.name: p for p in step.results}

    def backward(given: dict[str, object], wanted: Collection[str]) -> dict[str, Tensor]:
        needed, chosen = set(wanted), []
        found: dict[str, Tensor] = {}
        for step in reversed(steps):
            if needed & {p.name for p in step.results}:
                needed |= {p.name for p in step.inputs}
                chosen.append(step)
        for step in reversed(chosen):
            found |= step.call(given | found)
        return found

    operator.backward = backward
    operator.saved = {p.name for step in steps for p in step.inputs}


class Derived:
    """An operator from the inputs and the results' gradients to those of the inputs."""

    def __init__(self, operator: PureOperator) -> None:
        self.operator = operator
        self.given, self.found = floats(operator.results), floats(operator.inputs)
        inputs = declared_inputs(operator.inputs, mutated=())
        more = [f"Tensor gradient{i}_" for i in range(len(self.given))]
        schema = f"({', '.join([inputs, *more])}) -> ({', '.join(['Tensor'] * len(self.found))})"
        name = f"{operator.name}_backward"
        custom = torch.library.custom_op(
            f"{NAMESPACE}::{name}", self._run, mutates_args=(), schema=schema
        )
        custom.register_fake(lambda *args: unpacked(self._empty(args)))
        self.overload = attach(NAMESPACE, name, self)

    def backward(self, known: dict[str, object], wanted: Collection[str]) -> dict[str, Tensor]:
        names = [*(p.name for p in self.operator.inputs), *(f"grad_{p.name}" for p in self.given)]
        found = self.overload(*(known[name] for name in names))
        found = found if isinstance(found, tuple) else (found,)
        return {f"grad_{p.name}": x for p, x in zip(self.found, found, strict=True)}

    def _empty(self, args: Sequence[object]) -> list[Tensor]:
        like = (x for p, x in zip(self.operator.inputs, args, strict=False) if p in self.found)
        return [x.new_empty(x.shape) for x in like if isinstance(x, Tensor)]

    def _require_smooth(self, kernel: Kernel) -> None:
        for node in walk(kernel.body):
            op, what = op_of(node), None
            used = [type_of(x).dtype for x in (node, *operands_of(node)) if x.meta["type"]]
            own = [dtype for dtype in used if dtypes.is_float(dtype)]
            if isinstance(op, ops.Bitcast) and dtypes.is_float(used[-1]):
                what = "takes the bits of a float"
            elif isinstance(op, ops.Cast) and len(own) == 2 and own[0] not in _WIDE:
                what = f"rounds to {own[0]}"
            elif kernel.waits and isinstance(op, ops.While):
                what = "waits for other workgroups"
            if what:
                raise UnsupportedError(
                    f"the gradient of {kernel.name} cannot be derived, as it {what}",
                    _cure(self.operator, [f"grad_{p.name}" for p in self.found]),
                    location_of(node),
                )

    def _run(self, *args: Any) -> Results:
        operator, count = self.operator, len(self.operator.inputs)
        arguments, sizes = operator.bind(args[:count])
        self._require_smooth(kernel := operator.graph(sizes))
        # PyTorch runs an operator's body with autograd shut out.
        excluded = _pytorch.dispatch_tls_local_exclude_set()
        for key in (
            _pytorch.DispatchKey.AutogradFunctionality,
            _pytorch.DispatchKey.AutogradOther,
            _pytorch.DispatchKey.ADInplaceOrView,
        ):
            excluded = excluded.remove(key)
        keys = _pytorch.ForceDispatchKeyGuard(_pytorch.dispatch_tls_local_include_set(), excluded)
        with (
            keys,
            torch.enable_grad(),
            torch.autocast("cpu", enabled=False),
            warnings.catch_warnings(),
        ):
            warnings.simplefilter("ignore", KernelWarning)
            local = {
                k: x.detach().cpu() if isinstance(x, Tensor) else x for k, x in arguments.items()
            }
            leaves = [local[p.name].requires_grad_() for p in self.found]
            for p in operator.results:
                local.setdefault(p.name, operator.empty(p, arguments, sizes).cpu().zero_())
            results = interpret(kernel, local, sizes)
            pairs = zip(self.given, args[count:], strict=True)
            live = {results[p.name]: x.cpu() for p, x in pairs if results[p.name].requires_grad}
            found = (
                torch.autograd.grad(list(live), leaves, list(live.values()), materialize_grads=True)
                if live
                else map(torch.zeros_like, leaves)
            )
        fresh = self._empty(args)
        for target, x in zip(fresh, found, strict=True):
            target.copy_(x)
        return unpacked(fresh)
