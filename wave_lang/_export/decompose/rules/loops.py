"""Operators that repeat a step, or that take a function."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from wave_lang._export.decompose import primitives
from wave_lang._export.decompose.rules.attention import flex_attention
from wave_lang._export.decompose.rules.common import iota, pick, put_along, rule
from wave_lang._export.decompose.tracer import for_loop
from wave_lang._export.types import compute_dtype
from wave_lang._pytorch import pytree

Function = Callable[..., Any]


def _with_step(stacked: Tensor, step: Tensor, value: Tensor) -> Tensor:
    return put_along(stacked, 0, step, value[None], "place")


@rule(primitives.recur)
def recur(
    mode: str,
    gates: Tensor,
    state: Sequence[Tensor],
    weight: Tensor,
    bias: Tensor,
    projection: Tensor | None,
) -> list[Tensor]:
    dtype, wide, (steps, batch, directions) = (
        gates.dtype,
        compute_dtype(gates.dtype),
        gates.shape[:3],
    )
    direction, matrix = iota(directions, 0, 3), weight.flatten(1, 2)
    inputs = gates.transpose(1, 2).flatten(3).to(wide)
    rows = [direction, iota(batch, 1, 3)]

    def times(x: Tensor, weights: Tensor) -> Tensor:
        return torch.bmm(x.to(dtype), weights.mT).to(wide)

    def step(i: Tensor, out: Tensor, hidden: Tensor, *memory: Tensor) -> list[Tensor]:
        time = i + direction * (steps - 1 - 2 * i)
        x = primitives.take(inputs, [time, *rows, iota(inputs.shape[3])]).chunk(gates.shape[3], -1)
        y = (times(hidden, matrix) + bias.flatten(1)[:, None]).chunk(gates.shape[3], -1)
        if mode == "lstm":
            added = torch.sigmoid(x[0] + y[0]) * torch.tanh(x[2] + y[2])
            memory = (torch.sigmoid(x[1] + y[1]) * memory[0] + added,)
            hidden = torch.sigmoid(x[3] + y[3]) * torch.tanh(memory[0])
        elif mode == "gru":
            new = torch.tanh(x[2] + torch.sigmoid(x[0] + y[0]) * y[2])
            hidden = new + torch.sigmoid(x[1] + y[1]) * (hidden - new)
        else:
            hidden = (torch.tanh if mode == "rnn_tanh" else torch.relu)(x[0] + y[0])
        hidden = hidden if projection is None else times(hidden, projection)
        return [put_along(out, 0, time, hidden[None], "place"), hidden, *memory]

    out = torch.zeros([steps, *state[0].shape], dtype=wide)
    out, *last = for_loop(steps, step, out, *(x.to(wide) for x in state))
    return [x.to(dtype) for x in (out.transpose(1, 2), *last)]


@rule(primitives.grouped_mm)
def grouped_mm(x: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
    experts = (iota(x.shape[0], 0, 2) >= ends).sum(1)
    own = pick(weight, 0, experts.clamp(max=weight.shape[0] - 1))
    return torch.where(experts[:, None] < weight.shape[0], torch.bmm(x[:, None], own)[:, 0], 0)


def scan(
    combine: Function,
    first: Sequence[Tensor],
    inputs: Sequence[Tensor],
    others: Sequence[object],
    *,
    results: Sequence[Tensor],
) -> list[Tensor]:
    def step(i: Tensor, *values: Tensor) -> list[Tensor]:
        own = (pick(x, 0, i) for x in inputs)
        found = pytree.tree_leaves(combine(*values[: len(first)], *own, *others))
        pairs = zip(values[len(first) :], found[len(first) :], strict=True)
        return [*found[: len(first)], *(_with_step(stacked, i, x) for stacked, x in pairs)]

    stacks = (torch.zeros(x.shape, dtype=x.dtype) for x in results[len(first) :])
    return for_loop(inputs[0].shape[0], step, *first, *stacks)


HIGHER_ORDER: dict[str, Function] = {"scan": scan, "flex_attention": flex_attention}
"""By name. A rule gets its functions as callables, and the operator's fake `results`."""


def _grouped(x: Tensor, weight: Tensor, offs: Tensor | None = None, *more: object) -> object:
    if offs is None or (x.ndim, weight.ndim) != (2, 3) or any(y is not None for y in more):
        return NotImplemented
    return primitives.grouped_mm(x, weight, offs)


GROUPED_MATMULS = dict.fromkeys(
    ["aten::_grouped_mm", "transformers::grouped_mm_fallback"], _grouped
)
