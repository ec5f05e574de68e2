"""The programs and the models of Hugging Face that the commands start from."""

from __future__ import annotations

import argparse
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from torch.export import ExportedProgram

from wave_lang._cli.progress import step
from wave_lang._export.capture import pt2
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


def require_transformers(why: str) -> None:
    try:
        import transformers
    except ImportError:
        raise ExportError(
            f"{why} needs transformers", "pip install 'wave-lang-portable[hf]'"
        ) from None
    transformers.logging.disable_progress_bar()


def load_pretrained(name: str, auto_class: object = None) -> Any:
    from wave_lang._hf import base

    return base.load_pretrained(name, auto_class, use_safetensors=True, trust_remote_code=False)


def from_pretrained(model: Any) -> ExportedProgram:
    """The batch is dynamic, and so is the length of a text."""
    from wave_lang._hf.plain import examples_for, program_of

    model.config.use_cache = False
    return program_of(model, examples_for(model, has_token_types=False))


def preprocessor_of(name: str, auto_class: Any) -> Any:
    try:
        return auto_class.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise LoadError(
            f"{name} has no tokenizer or processor: {str(error).splitlines()[0][:300]}",
            "save one into its folder with save_pretrained",
        ) from None


def compiled_model(kind: Any, options: argparse.Namespace) -> Any:
    """From a saved folder, or else compiled now."""
    from wave_lang._hf.folder import description_in

    is_saved = description_in(Path(options.model))
    with step(f"Loading {options.model}"):
        source = options.model if is_saved else load_pretrained(options.model, kind.auto_class)
    with (
        nullcontext() if is_saved else step("Compiling, which `wave-lang export` does once for all")
    ):
        return kind.from_pretrained(
            source, weight_format=options.weight_format, threads=options.threads
        )
