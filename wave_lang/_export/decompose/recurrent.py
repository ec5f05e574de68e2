"""LSTMs, GRUs and RNNs, which PyTorch would unroll, as a matmul and a loop for each layer."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from wave_lang._export.decompose import primitives
from wave_lang._export.decompose.rules.common import aten
from wave_lang._library.recurrent import GATES

LAYERS = {getattr(aten, mode).input: mode for mode in GATES}


def _layer_by_layer(
    mode: str,
    x: Tensor,
    state: Sequence[Tensor],
    parameters: Sequence[Tensor],
    has_biases: bool,
    layers: int,
    batch_first: bool,
    dropout: float = 0,
) -> list[Tensor]:
    directions, last = state[0].shape[0] // layers, []
    count, size = len(parameters) // (layers * directions), state[-1].shape[-1]
    x = x.transpose(0, 1) if batch_first else x
    for first in range(0, layers * directions, directions):
        own = parameters[first * count : (first + directions) * count]
        inner, outer, *rest = (torch.stack(list(own[i::count])) for i in range(count))
        biases = rest[:2] if has_biases else [inner.new_zeros(inner.shape[:2])] * 2
        x = F.dropout(x, dropout) if first and dropout else x
        gates = F.linear(x, inner.flatten(0, 1), biases[0].flatten()).unflatten(
            -1, (directions, -1, size)
        )
        x, *found = primitives.recur(
            mode,
            gates,
            [y[first : first + directions] for y in state],
            outer.unflatten(1, (-1, size)),
            biases[1].unflatten(1, (-1, size)),
            rest[-1] if len(rest) % 2 else None,
        )
        x = x.flatten(2)
        last.append(found)
    return [x.transpose(0, 1) if batch_first else x, *map(torch.cat, zip(*last, strict=True))]


def _as_layers(
    function: Callable[..., Sequence[Tensor]],
    mode: str,
    x: Tensor,
    state: Tensor | Sequence[Tensor],
    parameters: Sequence[Tensor],
    has_biases: bool,
    layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> tuple[Tensor, ...]:
    """It takes the arguments of PyTorch's operators."""
    state = [state] if isinstance(state, Tensor) else list(state)
    more = [dropout] * bool(train and dropout)
    return tuple(function(mode, x, state, parameters, has_biases, layers, batch_first, *more))


def decompositions() -> dict[Any, Callable[..., object]]:
    found = {op: partial(_as_layers, _layer_by_layer, mode) for op, mode in LAYERS.items()}
    return {**found, primitives.recurrent_layers: _layer_by_layer}


class KeepingLayers(TorchFunctionMode):
    """During a capture, in which PyTorch would take every step to find a layer's shapes."""

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        mode = next((mode for mode in GATES if func is getattr(torch, mode)), None)
        # A packed sequence has one more tensor, where the others have `has_biases`.
        if mode and len(args) == 9 and isinstance(args[3], bool):
            drops = args[5] and args[6]
            if not drops and not torch.is_grad_enabled():
                return _as_layers(primitives.recurrent_layers, mode, *args)
        return func(*args, **kwargs or {})
