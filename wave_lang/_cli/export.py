"""`wave-lang export`."""

from __future__ import annotations

import argparse
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from wave_lang import aot
from wave_lang._cli import sources
from wave_lang._cli.progress import step
from wave_lang._export.compile import target as _target
from wave_lang._files import is_stream, replacing
from wave_lang._runtime.parameters.traits import externalize
from wave_lang.errors import LoadError, OptionError


def _wants_folder(options: argparse.Namespace) -> bool:
    output = options.output or ""
    return output.endswith("/") or bool(options.weight_format and not output.endswith(".vmfb"))


def _export_folder(options: argparse.Namespace) -> None:
    """For `from_pretrained`, `chat` and `transcribe`."""
    import transformers

    for name in (x for x in ("parameters", "target") if getattr(options, x) not in (None, "cpu")):
        raise OptionError(f"--{name} is given for a folder", "end --output in .vmfb")
    _target.choose(None, None, options.target_cpu)
    source = Path(options.model).resolve()
    folder = Path(options.output or f"{source.name}-{options.weight_format}")
    if folder.is_file() or any(folder.glob("*.safetensors")):
        raise OptionError(f"{folder} is a file, or holds another model", "give a new folder")
    with step("Compiling"):
        model = sources.class_for(options.model).from_pretrained(
            options.model,
            weight_format=options.weight_format,
            target_cpu=options.target_cpu,
            verify=not options.no_verify,
            **sources.SAFE,
        )
    model.save_pretrained(folder)
    try:
        sources.preprocessor_of(options.model, transformers.AutoProcessor).save_pretrained(folder)
    except (LoadError, ImportError) as error:
        print(f"wave-lang: the folder gets no tokenizer or processor: {error}", file=sys.stderr)
    print(f"Wrote {folder} ({sum(x.stat().st_size for x in folder.iterdir()) / 1e6:,.1f} MB)")


def run(options: argparse.Namespace) -> None:
    source = Path(options.model)
    is_file = source.suffix == ".pt2" or source.is_file()
    if not is_file:
        sources.require_transformers(f"{source} is no .pt2 file, and a Hugging Face model")
        if _wants_folder(options):
            return _export_folder(options)
    output = Path(options.output or f"{source.stem if is_file else source.resolve().name}.vmfb")
    weights = options.parameters and Path(options.parameters)
    if weights and weights.suffix not in (".irpa", ".safetensors"):
        raise OptionError(f"--parameters is {weights}", "end it in .irpa or .safetensors")
    written = [path for path in (output, weights) if path]
    if len({path.resolve() for path in (source, *written)}) <= len(written):
        raise OptionError("two of the files are the same", "give each a name of its own")
    _target.choose(options.target, None, options.target_cpu)

    # A path that cannot be written fails at once, and no old file goes until both new ones exist.
    with ExitStack() as stack:
        drafts = [stack.enter_context(replacing(path)) for path in written]
        with step(f"Loading {options.model}"):
            model: Any = (
                sources.from_pt2(source) if is_file else sources.load_pretrained(options.model)
            )
        state = model.state_dict if is_file else model.state_dict(keep_vars=True)
        tensors = list(state.items())
        if weights:
            externalize(tensors, "")
        with step("Exporting"):
            exported = aot.export(
                model if is_file else sources.from_pretrained(model),
                weight_format=options.weight_format,
            )
        with step("Compiling"):
            exported.compile(
                drafts[0],
                target=options.target,
                target_cpu=options.target_cpu,
                verify=not options.no_verify,
            )
        if weights:
            with step("Writing the weights"):
                archive = aot.ParameterArchiveBuilder()
                for name, tensor in tensors:
                    archive.add_tensor(name, tensor)
                archive._write(drafts[1], is_safetensors=weights.suffix == ".safetensors")
    for path in written:
        if any(map(is_stream, written)):  # which may be the standard output
            print(f"Wrote {path}", file=sys.stderr)
        else:
            print(f"Wrote {path} ({path.stat().st_size / 1e6:,.1f} MB)")
