"""The programs and the models of Hugging Face that the commands start from."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

from torch.export import ExportedProgram

from wave_lang._cli.progress import step
from wave_lang._export.capture import pt2
from wave_lang.errors import ExportError, LoadError

SAFE = {"use_safetensors": True, "trust_remote_code": False}
"""A command neither unpickles a model nor runs its code."""


def from_pt2(path: Path) -> ExportedProgram:
    with path.open("rb") as file:
        try:
            return pt2.load(file)
        except Exception as error:
            raise LoadError(
                f"{path} cannot be read as a .pt2 file of tensors: {str(error)[:300]}",
                "write it with torch.export.save, or export the model from Python",
            ) from None


def require_transformers(why: str) -> None:
    try:
        import transformers
    except ImportError:
        raise ExportError(
            f"{why} needs transformers", "pip install 'wave-lang-portable[hf]'"
        ) from None
    transformers.logging.disable_progress_bar()


def load_pretrained(name: str) -> Any:
    from wave_lang._hf import checkpoints

    return checkpoints.load_pretrained(name, **SAFE)


def class_for(name: str) -> Any:
    """Ours, for the task that the model's configuration names."""
    import transformers

    from wave_lang import hf
    from wave_lang._hf.checkpoints import class_named_by

    config = preprocessor_of(name, transformers.AutoConfig, "configuration")
    theirs = class_named_by(config)
    if theirs is None or not theirs.can_generate():
        return hf.WaveModel
    if not config.is_encoder_decoder:
        return hf.WaveModelForCausalLM
    is_text = theirs.main_input_name == "input_ids"
    return hf.WaveModelForSeq2SeqLM if is_text else hf.WaveModelForSpeechSeq2Seq


def from_pretrained(model: Any) -> ExportedProgram:
    """The batch is dynamic, and so is the length of a text."""
    from wave_lang._hf.plain import examples_for, program_of

    model.config.use_cache = False
    return program_of(model, examples_for(model, has_token_types=False))


def preprocessor_of(name: str, auto_class: Any, what: str = "tokenizer or processor") -> Any:
    try:
        return auto_class.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise LoadError(
            f"{name} has no {what}: {str(error).splitlines()[0][:300]}",
            "give a model on Hugging Face, or a folder that has one",
        ) from None


def compiled_model(kind: Any, options: argparse.Namespace) -> Any:
    """From a saved folder, or else compiled now."""
    from wave_lang._hf.folder import description_in

    is_saved = description_in(Path(options.model))
    with step("Loading" if is_saved else "Compiling, which `wave-lang export` would keep"):
        settings = {"weight_format": options.weight_format, "threads": options.threads}
        return kind.from_pretrained(options.model, **settings, **{} if is_saved else SAFE)
