"""The keys and values that a compiled model has seen, with room for more."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer

from wave_lang._hf.layout import Layout

_LEAST_CAPACITY = 256  # and one more, so that the heads fall in different sets of the CPU's caches
_ALL = slice(None)


class KeyValueCache(DynamicCache):
    """As much of a cache as `generate` and its users ask for. Only our models can fill one."""

    is_compileable, is_croppable, offloading = False, True, False
    history: list[list[Tensor]] | None
    """The tokens, mask and positions of each call, unless it has been edited since."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.reset()

    def hold(self, stores: Sequence[Tensor], length: int) -> None:
        self.stores, self.length = list(stores), length
        self.parts = self.layout.parts(stores) if stores else []

    @property
    def batch_size(self) -> int:
        return len(self.parts[0]) if self.parts else -1

    @property
    def layers(self) -> list[DynamicLayer]:
        return layers_of(DynamicLayer, (x[:, :, : self.length] for x in self.parts))

    def __len__(self) -> int:
        return len(self.layout.shapes) // 2

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.length

    def reserve(self, batch: int, more: int) -> None:
        """Memory that is not written to yet costs nothing."""
        if batch != self.batch_size or self.parts[0].shape[2] <= self.length + more:
            self._move(self.stores, batch, max(2 * (self.length + more), _LEAST_CAPACITY) + 1)

    def _move(self, old: Sequence[Tensor], batch: int, capacity: int, rows: Any = _ALL) -> None:
        self.hold(self.layout.empty(batch, capacity), self.length)
        for store, x in zip(self.stores, old, strict=False) if self.length else ():
            store[..., : self.length, :] = x[:, rows, :, : self.length]

    def append(self, new: Sequence[Tensor], inputs: Sequence[Tensor]) -> None:
        for store, x in zip(self.stores, new, strict=True):
            store.narrow(3, self.length, x.shape[3]).copy_(x)
        self.length += new[0].shape[3]
        if self.history is not None:
            self.history.append([x.clone() for x in inputs])

    def begin_like(self, other: KeyValueCache, inputs: Sequence[Tensor]) -> None:
        """Copies what the other has of the beginning of these tokens, mask and positions."""
        history, stores = list(other.history or ()), other.stores
        if not history or len(history[0][0]) != len(inputs[0]):
            return
        theirs = torch.stack([torch.cat(x, 1).long() for x in zip(*history, strict=True)])
        ours = torch.stack([x.long() for x in inputs])[..., : theirs.shape[2]]
        is_same = (ours == theirs[..., : ours.shape[2]]).all(0).all(0)
        self.length = int(is_same.cumprod(0).sum())
        self._move(stores, len(inputs[0]), 2 * inputs[0].shape[1] + _LEAST_CAPACITY + 1)
        self.history = [[x[:, : self.length].clone() for x in inputs]]

    def batch_select_indices(self, indices: Tensor) -> None:
        if self.stores:
            rows, self.history = torch.arange(self.batch_size)[indices], None
            self._move(self.stores, len(rows), self.parts[0].shape[2], rows)

    def reorder_cache(self, beam_idx: Tensor) -> None:
        """Only the rows that change are copied."""
        if len(beam_idx) != self.batch_size:
            return self.batch_select_indices(beam_idx)
        (moved,), self.history = torch.where(beam_idx != torch.arange(len(beam_idx))), None
        for store in self.stores:
            store[:, moved, :, : self.length] = store[:, beam_idx[moved], :, : self.length]

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.batch_select_indices(torch.arange(max(self.batch_size, 0)).repeat_interleave(repeats))

    def crop(self, tokens_to_remove: int) -> None:
        if tokens_to_remove > 0:
            raise ValueError(f"crop takes a negative count, as in crop(-{tokens_to_remove})")
        self.length, self.history = max(self.length + int(tokens_to_remove), 0), None

    def reset(self) -> None:
        self.hold([], 0)
        self.history = []


def layers_of(make: Callable[[], DynamicLayer], parts: Iterable[Tensor]) -> list[DynamicLayer]:
    found, each = [], iter(parts)
    for keys, values in zip(each, each, strict=True):
        found.append(layer := make())
        layer.keys, layer.values, layer.is_initialized = keys, values, True
    return found
