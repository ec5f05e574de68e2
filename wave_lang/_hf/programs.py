"""Captures the entry points of a model that generates.

`prefill` takes any number of tokens, and `decode` one. Both read a cache and give its new part. An
encoder-decoder also has `encode`, and `attend` for the keys and values of the encoder's result.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.export import Dim, ExportedProgram
from transformers import DynamicCache, EncoderDecoderCache
from transformers.cache_utils import Cache, DynamicLayer, DynamicSlidingWindowLayer
from transformers.modeling_outputs import BaseModelOutput

from wave_lang import _progress, _pytorch
from wave_lang._export.capture.trace import capture
from wave_lang._hf.cache import layers_of
from wave_lang._hf.layout import Layout
from wave_lang._turbine.fx_programs import entry_module
from wave_lang.errors import ExportError

_BATCH, _TOKENS, _PAST, _CAPACITY, _KEPT, _SOURCE = 2, 3, 5, 11, 2, 7  # of the examples


Example = tuple[Any, Any]
"""An argument, and its dynamic sizes."""


class Programs(NamedTuple):
    entries: dict[str, ExportedProgram]
    layouts: list[Layout]
    """Of the decoder's own keys, and then of the encoder's."""


class _Layer(DynamicLayer):
    def __init__(self, layout: Layout) -> None:
        super().__init__()
        self.layout, self.new = layout, list[Tensor]()

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> Any:
        """New keys are rounded as they will be stored, so how a text is cut up does not matter."""
        self.new = self.layout.stacked(keys, values)
        keys, values = (x[number].float() for x in self.new for number in range(len(x)))
        return super().update(keys, values, *args, **kwargs)

    def get_seq_length(self) -> int:
        length: int = self.keys.shape[2]
        return length


def _traced_cache(layout: Layout, parts: Sequence[Tensor], length: int) -> Cache:
    return Cache(
        layers_of(partial(_Layer, layout), (x.narrow(2, 0, length).float() for x in parts))
    )


def _refusal(model: Any, reason: str) -> ExportError:
    return ExportError(
        f"{type(model).__name__} cannot generate here, as {reason}",
        "use transformers' own model, or WaveModel for its logits alone",
    )


def _new_cache(model: Any) -> Any:
    caches = [DynamicCache() for _ in range(1 + model.config.is_encoder_decoder)]
    return EncoderDecoderCache(*caches) if caches[1:] else caches[0]


def _layouts(model: Any, inputs: Mapping[str, Any], dtype: str) -> list[Layout]:
    """From a call in PyTorch."""
    layers = DynamicCache(config=model.config.get_text_config(decoder=True)).layers
    is_plain = all(type(x) in (DynamicLayer, DynamicSlidingWindowLayer) for x in layers)
    if not is_plain or not model._supports_default_dynamic_cache():
        raise _refusal(model, "it keeps other state than the keys and values of attention")
    with torch.no_grad():
        model(**inputs, cache=(cache := _new_cache(model)), use_cache=True)
    is_pair = isinstance(cache, EncoderDecoderCache)
    found = []
    for own in (cache.self_attention_cache, cache.cross_attention_cache) if is_pair else (cache,):
        parts = [x for layer in own.layers for x in (layer.keys, layer.values)]
        if not parts or any(x is None or x.ndim != 4 or len(x) != _BATCH for x in parts):
            raise _refusal(model, "not all of its layers put keys and values in the cache")
        found.append(Layout([[x.shape[1], x.shape[3]] for x in parts], dtype))
    return found


def _captured(model: Any, function: Callable[..., object], *inputs: Example) -> ExportedProgram:
    examples, shapes = zip(*inputs, strict=True)
    with _progress.step("Tracing the model"):
        return capture(entry_module(model, function), examples, None, shapes, strict=False)


def _listed(examples: Collection[Example]) -> Example:
    return [x for x, _ in examples], [sizes for _, sizes in examples]


def _dynamic(x: Tensor, *axes: int) -> Example:
    """The batch always is."""
    return x, dict.fromkeys((0, *axes), Dim.DYNAMIC)


def _tokens(count: int) -> Tensor:
    return torch.arange(_BATCH * count).view(_BATCH, count) % 4


def _source_of(model: Any) -> dict[str, Example]:
    """The encoder's arguments."""
    config = model.config
    if not config.is_encoder_decoder:
        return {}
    if config.model_type == "whisper":
        shape = _BATCH, config.num_mel_bins, 2 * config.max_source_positions
        return {"input_features": _dynamic(torch.rand(shape) - 0.5)}
    if model.main_input_name != "input_ids":
        raise _refusal(model, f"its encoder takes {model.main_input_name}")
    tokens = _tokens(_SOURCE)
    return {
        "input_ids": _dynamic(tokens, 1),
        "attention_mask": _dynamic(torch.ones_like(tokens), 1),
    }


def _same_sizes(axis: int, size: int, tensors: Sequence[Tensor]) -> None:
    for x in tensors:
        _pytorch.check(x.shape[axis] == size)


class _Entries:
    def __init__(self, model: Any, cache_dtype: str) -> None:
        self.source = _source_of(model)
        self.prefix = "decoder_" * bool(self.source)
        self.accepted = inspect.signature(model.forward).parameters
        examples = {name: x for name, (x, _) in self.source.items()}
        examples[f"{self.prefix}input_ids"] = _tokens(_TOKENS)
        self.layouts = _layouts(model, examples, cache_dtype)

    def encode(self, model: Any, inputs: Sequence[Tensor]) -> Tensor:
        hidden: Tensor = model.get_encoder()(**dict(zip(self.source, inputs, strict=True)))[0]
        return hidden

    def attend(self, model: Any, hidden: Tensor) -> list[Tensor]:
        start, cache = hidden.new_zeros([hidden.shape[0], 1], dtype=torch.int64), _new_cache(model)
        encoded = BaseModelOutput(hidden)
        model(encoder_outputs=encoded, decoder_input_ids=start, cache=cache, use_cache=True)
        layout, layers = self.layouts[1], cache.cross_attention_cache.layers
        return layout.stores([x for own in layers for x in layout.stacked(own.keys, own.values)])

    def prefill(
        self,
        model: Any,
        inputs: Sequence[Tensor],
        seen: Tensor,
        parts: Sequence[Tensor],
        context: Sequence[Tensor],
        kept: Tensor | None,
    ) -> tuple[Tensor, list[Tensor]]:
        """`seen` is the mask of the cache, and `kept` has the tokens whose logits are wanted."""
        tokens, mask, positions = inputs
        _same_sizes(0, tokens.shape[0], [*parts, *context, seen, mask, positions])
        _same_sizes(2, parts[0].shape[2], parts)
        _same_sizes(1, tokens.shape[1], [mask, positions])
        cache = own = _traced_cache(self.layouts[0], parts, seen.shape[1])
        given = {"input_ids": tokens, "attention_mask": torch.cat([seen, mask], 1)}
        given |= (
            {"position_ids": positions} if f"{self.prefix}position_ids" in self.accepted else {}
        )
        named: dict[str, object] = {self.prefix + name: x for name, x in given.items()}
        if self.source:
            (hidden, *masks), keys = context[: len(self.source)], context[len(self.source) :]
            _same_sizes(1, hidden.shape[1], masks)
            _same_sizes(2, hidden.shape[1], keys)
            named |= dict(zip(["attention_mask"], masks, strict=False)) | {
                "encoder_outputs": BaseModelOutput(hidden)
            }
            cache = EncoderDecoderCache(own, _traced_cache(self.layouts[1], keys, hidden.shape[1]))
        if kept is not None and "logits_to_keep" in self.accepted:
            named["logits_to_keep"], kept = kept, None
        logits = model(**named, cache=cache, use_cache=True).logits
        new = self.layouts[0].stores([x for layer in own.layers for x in layer.new])
        return logits if kept is None else logits[:, kept], new

    def decode(
        self,
        model: Any,
        inputs: Sequence[Tensor],
        seen: Tensor,
        parts: Sequence[Tensor],
        context: Sequence[Tensor],
    ) -> tuple[Tensor, list[Tensor]]:
        return self.prefill(model, inputs, seen, parts, context, None)

    def examples(self, count: int, context: Sequence[Example]) -> list[Example]:
        """Of a call with that many tokens."""
        tokens, positions = _tokens(count), _PAST + torch.arange(count).repeat(_BATCH, 1)
        inputs = (tokens, torch.ones_like(tokens), positions)
        seen = _dynamic(torch.ones(_BATCH, _PAST, dtype=torch.int64), 1)
        parts = self.layouts[0].parts(self.layouts[0].empty(_BATCH, _CAPACITY))
        return [
            _listed([_dynamic(x, *[1] * (count > 1)) for x in inputs]),
            seen,
            _listed([_dynamic(torch.randn_like(x), 2) for x in parts]),
            _listed(context),
        ]


def _allow_empty_cache(program: ExportedProgram) -> None:
    """Tracing takes every dynamic size for 2 or more."""
    seen = next(x for x in program.graph.nodes if x.name == "seen")
    past = seen.meta["val"].shape[1].node.expr
    traced = program.range_constraints[past]
    program.range_constraints[past] = type(traced)(0, traced.upper)


def programs_of(model: Any, cache_dtype: str) -> Programs:
    with torch.random.fork_rng([]), torch.no_grad():
        own, found, context = _Entries(model, cache_dtype), {}, list[Example]()
        if own.source:
            source = _listed(own.source.values())
            is_text, hidden = len(own.source) > 1, torch.randn_like(own.encode(model, source[0]))
            context = [_dynamic(hidden, *[1] * is_text), *list(own.source.values())[1:]]
            parts = own.layouts[1].parts(own.attend(model, hidden))
            context += (_dynamic(x.clone(), *[2] * is_text) for x in parts)
            found["encode"] = _captured(model, own.encode, source)
            found["attend"] = _captured(model, own.attend, context[0])
        kept = _dynamic(torch.arange(_KEPT))
        found["prefill"] = _captured(model, own.prefill, *own.examples(_TOKENS, context), kept)
        found["decode"] = _captured(model, own.decode, *own.examples(1, context))
    for name in ("prefill", "decode"):
        _allow_empty_cache(found[name])
    return Programs(found, own.layouts)
