"""Models that have an encoder, of text or of speech."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers import EncoderDecoderCache
from transformers.modeling_outputs import BaseModelOutput, Seq2SeqLMOutput
from transformers.models.whisper.generation_whisper import WhisperGenerationMixin
from transformers.utils.deprecation import deprecate_kwarg

from wave_lang._hf.decoder import Decoder
from wave_lang.errors import ArgumentError


class _Encoder:
    def __init__(self, model: _EncoderDecoder) -> None:
        self._model, self.main_input_name = model, model.main_input_name

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        input_features: Tensor | None = None,
        output_attentions: bool | None = None,
        output_hidden_states: bool | None = None,
        return_dict: bool | None = None,
    ) -> BaseModelOutput:
        model = self._model
        model._refuse(
            {"output_attentions": output_attentions, "output_hidden_states": output_hidden_states}
        )
        source = input_ids if self.main_input_name == "input_ids" else input_features
        if not isinstance(source, Tensor):
            raise ArgumentError(f"{self.main_input_name} is missing", "pass a tensor")
        inputs = [source.float()] if source is input_features else [source.long()]
        return BaseModelOutput(
            model._compiled.encode(inputs + model._masks(source, attention_mask))
        )

    __call__ = forward


class _EncoderDecoder(Decoder):
    _has_encoder = True

    def get_encoder(self, modality: str | None = None) -> _Encoder:
        return _Encoder(self)

    def _masks(self, source: Tensor, mask: Tensor | None) -> list[Tensor]:
        """Speech is never masked, as in transformers."""
        if self.main_input_name != "input_ids":
            return []
        return [torch.ones(source.shape[:2], dtype=torch.int64) if mask is None else mask.long()]

    def _reorder_cache(self, cache: EncoderDecoderCache, beams: Tensor) -> EncoderDecoderCache:
        """The beams of one input share the encoder's keys."""
        cache.self_attention_cache.reorder_cache(beams)
        return cache

    @deprecate_kwarg("past_key_values", "6.0.0", new_name="cache")
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        decoder_input_ids: Tensor | None = None,
        decoder_attention_mask: Tensor | None = None,
        *,
        input_features: Tensor | None = None,
        decoder_position_ids: Tensor | None = None,
        encoder_outputs: Any = None,
        cache: Any = None,
        use_cache: bool | None = None,
        logits_to_keep: int | Tensor = 0,
        **others: object,
    ) -> Seq2SeqLMOutput:
        self._refuse(others)
        if encoder_outputs is None:
            encoder_outputs = self.get_encoder()(input_ids, attention_mask, input_features)
        hidden, both = encoder_outputs[0], self._new_cache() if cache is None else cache
        own = self._own(getattr(both, "self_attention_cache", both))
        cross = self._own(both.cross_attention_cache, 1)
        inputs = self._inputs(
            own.length, decoder_input_ids, decoder_attention_mask, decoder_position_ids
        )
        if not cross.stores:
            cross.hold(self._compiled.attend(hidden), hidden.shape[1])
        context = [hidden, *self._masks(hidden, attention_mask), *cross.parts]
        return Seq2SeqLMOutput(
            logits=self._logits(own, inputs, logits_to_keep, context),
            cache=cache if use_cache is False else both,
            encoder_last_hidden_state=hidden,
        )


class WaveModelForSeq2SeqLM(_EncoderDecoder):
    auto_class = transformers.AutoModelForSeq2SeqLM


class WaveModelForSpeechSeq2Seq(WhisperGenerationMixin, _EncoderDecoder):
    """Whisper, with its own `generate`."""

    auto_class = transformers.AutoModelForSpeechSeq2Seq
    main_input_name = "input_features"

    @property
    def model(self) -> SimpleNamespace:
        """`generate` asks for the strides of the encoder's convolutions."""
        first, second = (SimpleNamespace(stride=(n,)) for n in (1, 2))
        encoder = SimpleNamespace(conv1=first, conv2=second, forward=self.get_encoder().forward)
        return SimpleNamespace(encoder=encoder, config=self.config)
