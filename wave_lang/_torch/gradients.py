"""The backward pass of a kernel's operator: by the author's kernels, or by derived ones."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from wave_lang._ir.types import Buffer, Parameter
from wave_lang._torch.derived import Derived, cure
from wave_lang._torch.pure import PureOperator, Results
from wave_lang.errors import SignatureError, UnsupportedError


def register(operator: PureOperator, derived: Callable[[tuple[str, ...]], Derived]) -> None:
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
        names = [p.name for p in operator.inputs]
        wanted = tuple(x for x, needs in zip(names, ctx.needs_input_grad, strict=False) if needs)
        if operator.backward:
            found = operator.backward(known, [f"grad_{name}" for name in wanted])
        else:
            found = derived(wanted)(known)
        if missing := [name for name in wanted if f"grad_{name}" not in found]:
            raise UnsupportedError(
                f"no backward kernel of {operator.definition.name} writes grad_{missing[0]}",
                f"{cure(operator, missing)}, or detach that input",
                operator.definition.location,
            )
        return tuple(found[f"grad_{name}"] if name in wanted else None for name in names)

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
