"""Causal language models."""

from __future__ import annotations

from typing import Any

import transformers
from torch import Tensor
from transformers.modeling_outputs import CausalLMOutputWithPast
from transformers.utils.deprecation import deprecate_kwarg

from wave_lang._hf.cache import KeyValueCache
from wave_lang._hf.decoder import Decoder


class WaveModelForCausalLM(Decoder):
    """It keeps the cache of its last `generate`, for a next prompt that begins in the same way."""

    auto_class = transformers.AutoModelForCausalLM
    _last: KeyValueCache | None = None

    def _prefill(
        self,
        input_ids: Tensor,
        config: Any,
        model_kwargs: dict[str, Any],
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        cache, last = model_kwargs.get("cache"), self._last
        if isinstance(cache, KeyValueCache) and not cache.length:
            if last and model_kwargs.get("logits_to_keep") == 1 and input_ids.shape[1] > 1:
                given = model_kwargs.get("attention_mask"), model_kwargs.get("position_ids")
                cache.begin_like(last, [x[:, :-1] for x in self._inputs(0, input_ids, *given)])
            self._last = cache
        return super()._prefill(input_ids, config, model_kwargs, *args, **kwargs)

    @deprecate_kwarg("past_key_values", "6.0.0", new_name="cache")
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Any = None,
        use_cache: bool | None = None,
        logits_to_keep: int | Tensor = 0,
        **others: object,
    ) -> CausalLMOutputWithPast:
        self._refuse(others)
        own = self._new_cache() if cache is None else self._own(cache)
        inputs = self._inputs(own.length, input_ids, attention_mask, position_ids)
        logits = self._logits(own, inputs, logits_to_keep)
        return CausalLMOutputWithPast(logits=logits, cache=cache if use_cache is False else own)
