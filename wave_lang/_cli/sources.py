"""The programs that `wave-lang export` starts from."""

from __future__ import annotations

from inspect import Parameter, Signature
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.export import Dim, ExportedProgram

from wave_lang._export.capture import pt2
from wave_lang._export.capture.trace import capture
from wave_lang._turbine.fx_programs import entry_module
from wave_lang.errors import ExportError, LoadError


def from_pt2(path: Path) -> ExportedProgram:
    with path.open("rb") as file:
        try:
            return pt2.load(file)
        except Exception as error:
            raise LoadError(
                f"{path} cannot be read as a .pt2 file of tensors: {str(error)[:300]}",
                "write it with torch.export.save, or export the model from Python",
            ) from None


def load_pretrained(name: str) -> Any:
    try:
        import transformers
    except ImportError:
        raise ExportError(
            f"{name} is no .pt2 file, and a Hugging Face model needs transformers",
            "pip install transformers",
        ) from None
    transformers.logging.disable_progress_bar()
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        kind = getattr(transformers, (config.architectures or [""])[0], transformers.AutoModel)
        model = kind.from_pretrained(name, use_safetensors=True, dtype=torch.float32)
    except (OSError, ValueError) as error:
        raise LoadError(
            f"the model {name} cannot be loaded: {str(error).splitlines()[0][:300]}",
            "give a .pt2 file, or a Hugging Face model that has safetensors weights",
        ) from None
    model.config.use_cache = False
    return model.eval()


def from_pretrained(model: Any) -> ExportedProgram:
    """The batch is dynamic, and so is the length of a text."""
    config, batch, kind = model.config, Dim.DYNAMIC(min=1), model.main_input_name
    longest = getattr(config, "max_position_embeddings", None)
    text = {0: batch, 1: Dim.DYNAMIC(min=1, max=longest)}
    if kind == "input_ids":
        inputs = {name: torch.ones(2, 9, dtype=torch.int64) for name in (kind, "attention_mask")}
        shapes = dict.fromkeys(inputs, text)
    elif kind == "pixel_values":
        size = getattr(config, "image_size", 224)
        sizes = [size, size] if isinstance(size, int) else size
        inputs, shapes = (
            {kind: torch.zeros(2, getattr(config, "num_channels", 3), *sizes)},
            {kind: {0: batch}},
        )
    else:
        raise ExportError(
            f"the model takes {kind}, and only models of text or images are known here",
            "call aot.export from Python, with an example argument",
        )
    if config.is_encoder_decoder and "Detr" not in type(model).__name__:
        inputs["decoder_input_ids"], shapes["decoder_input_ids"] = (
            torch.ones(2, 5, dtype=torch.int64),
            text,
        )

    def tensors(model: torch.nn.Module, *given: Tensor) -> dict[str, Tensor]:
        """A plain dict, so that loading needs no class of `transformers`."""
        results = model(**dict(zip(inputs, given, strict=True)))
        return {name: x for name, x in results.items() if isinstance(x, Tensor)}

    parameters = [Parameter(name, Parameter.POSITIONAL_OR_KEYWORD) for name in ("self", *inputs)]
    tensors.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
    try:
        return capture(
            entry_module(model, tensors), list(inputs.values()), None, shapes, strict=False
        )
    except Exception as error:
        raise ExportError(
            f"torch.export cannot capture the model: {str(error)[:600]}",
            "call aot.export from Python, with your own arguments and shapes",
        ) from None
