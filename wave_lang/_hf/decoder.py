"""The calls of a compiled decoder, under transformers' own `generate`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from transformers import EncoderDecoderCache, GenerationMixin

from wave_lang._hf.base import CompiledModel
from wave_lang._hf.cache import KeyValueCache
from wave_lang._hf.folder import Description
from wave_lang._hf.suppression import with_quick_suppression
from wave_lang.errors import ArgumentError, OptionError

_CHUNK = 512  # tokens of a prompt at a time, which bounds the memory of masks and activations
_LIMITS = ("max_target_positions", "max_position_embeddings")


class Decoder(CompiledModel, GenerationMixin):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        text = self.config.get_text_config(decoder=True)
        self._limit = next(filter(None, (getattr(text, name, None) for name in _LIMITS)), None)

    @classmethod
    def _capture(cls, model: Any, description: Description) -> Mapping[str, ExportedProgram]:
        from wave_lang._hf.programs import programs_of

        if model.config.is_encoder_decoder != cls._has_encoder or not model.can_generate():
            raise OptionError(
                f"a {type(model).__name__} is no model for {cls.__name__}",
                "choose the class that has the name of its AutoModel",
            )
        narrow = {None: "float32", "bf16": "bfloat16"}.get(description.weight_format, "float16")
        entries, description.caches = programs_of(model, narrow)
        return entries

    _has_encoder = False

    def _new_cache(self) -> Any:
        caches = [KeyValueCache(layout) for layout in self._description.caches]
        return EncoderDecoderCache(*caches) if self._has_encoder else caches[0]

    def _prepare_cache_for_generation(
        self, generation_config: Any, model_kwargs: dict[str, Any], *args: Any, **kwargs: Any
    ) -> None:
        if generation_config.cache_implementation not in (None, "dynamic", "hybrid"):
            raise OptionError(
                f"cache_implementation is {generation_config.cache_implementation!r}",
                "leave it out, as the model has a cache of its own",
            )
        if model_kwargs.get("cache") is None and generation_config.use_cache is not False:
            model_kwargs["cache"] = self._new_cache()

    def _get_logits_processor(self, *args: Any, **kwargs: Any) -> Any:
        return with_quick_suppression(super()._get_logits_processor(*args, **kwargs))

    def _own(self, cache: object, number: int = 0) -> KeyValueCache:
        if isinstance(cache, KeyValueCache) and cache.layout == self._description.caches[number]:
            return cache
        raise ArgumentError(
            f"the cache is a {type(cache).__name__}, which this model has not made",
            "pass the cache that an earlier call returned, or none",
        )

    def _inputs(
        self, past: int, tokens: Tensor | None, mask: Tensor | None, positions: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The tokens, the mask of those and of the past, and the positions."""
        if (
            not isinstance(tokens, Tensor)
            or tokens.ndim != 2
            or not tokens.numel()
            or tokens.is_floating_point()
        ):
            raise ArgumentError(
                "the tokens are not a matrix of integers", "pass them as [batch, length]"
            )
        batch, count = tokens.shape
        if self._limit and past + count > self._limit:
            raise ArgumentError(
                f"the text has {past + count} tokens, and the model's limit is {self._limit}",
                "shorten it, or ask for fewer new tokens",
            )
        if mask is None:
            mask = torch.ones(batch, past + count, dtype=torch.int64)
        elif mask.shape != (batch, past + count):
            raise ArgumentError(
                f"the attention mask has shape {tuple(mask.shape)}, and not {batch, past + count}",
                "give it an element for each token, those in the cache included",
            )
        positions = torch.arange(past, past + count) if positions is None else positions
        return tokens.long(), mask.long(), positions.long().expand(batch, count)

    def _logits(
        self,
        cache: KeyValueCache,
        inputs: Sequence[Tensor],
        kept: int | Tensor,
        context: Sequence[Tensor] = (),
    ) -> Tensor:
        """Of the `kept` last tokens, or of all for 0, or of those at these indices."""
        (tokens, mask, positions), past = inputs, cache.length
        batch, count = tokens.shape
        if past and cache.batch_size != batch:
            raise ArgumentError(
                f"the cache has {cache.batch_size} sequences, and the tokens have {batch}",
                "pass as many, or repeat the cache with batch_repeat_interleave",
            )
        if isinstance(kept, Tensor):
            return self._logits(cache, inputs, 0, context)[:, kept]
        cache.reserve(batch, count)
        if count == 1:
            own = [tokens, mask[:, past:], positions]
            logits, new = self._compiled.decode(own, mask[:, :past], cache.parts, list(context))
            cache.append(new, own)
            return logits  # type: ignore[no-any-return]
        parts, wanted = [], count - kept if 0 < kept < count else 0
        for first in range(0, count, _CHUNK):
            end = min(first + _CHUNK, count)
            own = [
                tokens[:, first:end],
                mask[:, past + first : past + end],
                positions[:, first:end],
            ]
            rows = torch.arange(min(max(wanted, first), end - 1), end) - first
            seen = mask[:, : past + first]
            logits, new = self._compiled.prefill(own, seen, cache.parts, list(context), rows)
            cache.append(new, own)
            parts += [logits] * (end > wanted)
        return torch.cat(parts, 1) if parts[1:] else parts[0]
