"""Models that are called once for each input, such as encoders and classifiers."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from inspect import Parameter, Signature
from typing import Any

import torch
from torch import Tensor
from torch.export import Dim, ExportedProgram
from transformers.utils import ModelOutput

from wave_lang._export.capture.trace import capture
from wave_lang._hf.base import CompiledModel
from wave_lang._hf.folder import Description
from wave_lang._turbine.fx_programs import entry_module
from wave_lang.errors import ArgumentError, ExportError

Examples = dict[str, tuple[Tensor, dict[int, Dim]]]
_OPTIONAL = {"attention_mask": torch.ones_like, "token_type_ids": torch.zeros_like}


def examples_for(model: Any, has_token_types: bool) -> Examples:
    """With their dynamic sizes: the batch, and the length of a text or a sound."""
    config, batch, kind = model.config, Dim.DYNAMIC(min=1), model.main_input_name
    accepted = inspect.signature(model.forward).parameters
    text = {0: batch, 1: Dim.DYNAMIC(min=1, max=getattr(config, "max_position_embeddings", None))}
    if kind == "input_ids":
        names = [kind, "attention_mask"]
        found = {name: (torch.ones(2, 9, dtype=torch.int64), text) for name in names}
        if (
            has_token_types
            and "token_type_ids" in accepted
            and getattr(config, "type_vocab_size", False)
        ):
            found["token_type_ids"] = torch.zeros(2, 9, dtype=torch.int64), text
    elif kind == "pixel_values":
        size = getattr(config, "image_size", 224)
        sizes = [size, size] if isinstance(size, int) else size
        found = {kind: (torch.zeros(2, getattr(config, "num_channels", 3), *sizes), {0: batch})}
    elif kind == "input_values":
        sound = torch.arange(2 * 8000.0).sin().view(2, -1)
        found = {kind: (sound, {0: batch, 1: Dim.AUTO})}
    else:
        raise ExportError(
            f"the model takes {kind}, and only models of text, images or waveforms are known here",
            "call aot.export from Python, with an example argument",
        )
    if config.is_encoder_decoder and kind == "input_ids":
        found["decoder_input_ids"] = torch.ones(2, 5, dtype=torch.int64), text
    return found


def program_of(model: Any, examples: Examples) -> ExportedProgram:
    """It gives a plain dict, so that loading needs no class of `transformers`."""
    options = (
        {"use_cache": False} if "use_cache" in inspect.signature(model.forward).parameters else {}
    )

    def tensors(model: torch.nn.Module, *given: Tensor) -> dict[str, Tensor]:
        results = model(**dict(zip(examples, given, strict=True)), **options)
        return {name: x for name, x in results.items() if isinstance(x, Tensor)}

    parameters = [Parameter(name, Parameter.POSITIONAL_OR_KEYWORD) for name in ("self", *examples)]
    tensors.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
    inputs, shapes = zip(*examples.values(), strict=True)
    return capture(entry_module(model, tensors), inputs, None, shapes, strict=False)


class WaveModel(CompiledModel):
    """It has the head of the task that its configuration names."""

    @classmethod
    def _capture(cls, model: Any, description: Description) -> Mapping[str, ExportedProgram]:
        examples = examples_for(model, has_token_types=True)
        description.inputs = list(examples)
        return {"main": program_of(model, examples)}

    @property
    def main_input_name(self) -> str:
        return self._description.inputs[0]

    def forward(self, *args: Tensor, **named: Any) -> ModelOutput:
        names = self._description.inputs
        if len(args) > len(names) or not named.keys().isdisjoint(names[: len(args)]):
            raise ArgumentError(
                "an argument is repeated, or is one too many", f"pass {', '.join(names)}"
            )
        named |= dict(zip(names, args, strict=False))
        self._refuse({name: x for name, x in named.items() if name not in names})
        given = {name: named[name] for name in names if named.get(name) is not None}
        for name in (x for x in names if x in _OPTIONAL and x not in given and names[0] in given):
            given[name] = _OPTIONAL[name](given[names[0]])
        return ModelOutput(self._compiled(**given))
