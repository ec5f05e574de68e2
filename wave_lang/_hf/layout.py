"""Where each layer's keys and values lie in a few large tensors."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Layout:
    """A *part* is a layer's keys or its values: `[batch, heads, tokens, depth]`.

    A *store* is a stack of all the parts that have the same heads and depth.
    """

    shapes: list[list[int]]
    """The heads and the depth of each part: the first layer's keys, its values, and so on."""
    dtype: str

    def _kinds(self) -> Counter[tuple[int, ...]]:
        return Counter(map(tuple, self.shapes))

    def empty(self, batch: int, tokens: int) -> list[Tensor]:
        sizes = ((n, batch, heads, tokens, depth) for (heads, depth), n in self._kinds().items())
        return [torch.empty(own, dtype=getattr(torch, self.dtype)) for own in sizes]

    def parts(self, stores: Sequence[Tensor]) -> list[Tensor]:
        rows = {kind: iter(x.unbind()) for kind, x in zip(self._kinds(), stores, strict=True)}
        return [next(rows[tuple(shape)]) for shape in self.shapes]

    def stacked(self, keys: Tensor, values: Tensor) -> list[Tensor]:
        """A layer's share of the stores."""
        own = [[keys, values]] if keys.shape == values.shape else [[keys], [values]]
        return [torch.stack(x).to(getattr(torch, self.dtype)) for x in own]

    def stores(self, shares: Sequence[Tensor]) -> list[Tensor]:
        return [torch.cat([x for x in shares if x.shape[2::2] == kind]) for kind in self._kinds()]
