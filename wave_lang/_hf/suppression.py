"""Suppresses tokens by their indices.

transformers searches the whole vocabulary for them at each step, which takes a small Whisper as
long as its decoder does.
"""

from __future__ import annotations

import math

from torch import Tensor
from transformers import (
    LogitsProcessor,
    LogitsProcessorList,
    SuppressTokensAtBeginLogitsProcessor,
    SuppressTokensLogitsProcessor,
)


class _Suppression(LogitsProcessor):
    def __init__(self, original: LogitsProcessor) -> None:
        self._original = original

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        own = self._original
        if isinstance(own, SuppressTokensLogitsProcessor):
            tokens = own.suppress_tokens
        elif input_ids.shape[-1] == own.begin_index:
            tokens = own.begin_suppress_tokens
        else:
            return scores
        tokens = tokens[(tokens >= 0) & (tokens < scores.shape[-1])]
        return scores.index_fill(-1, tokens.long(), -math.inf)


def with_quick_suppression(processors: LogitsProcessorList) -> LogitsProcessorList:
    slow = SuppressTokensLogitsProcessor, SuppressTokensAtBeginLogitsProcessor
    return LogitsProcessorList(_Suppression(x) if type(x) in slow else x for x in processors)
