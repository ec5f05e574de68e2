"""Parses the command line, and turns errors and interrupts into exit statuses."""

from __future__ import annotations

import argparse
import importlib
import signal
import sys
from collections.abc import Sequence

import wave_lang
from wave_lang._runtime.installation import MissingCompiler, require_compiler
from wave_lang.errors import WaveError


def _size(text: str) -> tuple[str, int]:
    name, _, value = text.rpartition("=")
    if not name or not value.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not like input_ids.1=128")
    return name, int(value)


def _count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least 1")
    return int(text)


def _cpus(text: str) -> str | list[str]:
    return text.removesuffix(",").split(",") if "," in text else text


def _add_model(command: argparse.ArgumentParser) -> None:
    command.add_argument("file")
    command.add_argument(
        "--parameters", metavar="FILE", action="append", help="the external weights"
    )
    command.add_argument("--function", help="default: main, or the only one")
    command.add_argument(
        "--threads", type=_count, help="default: one for each core that it may use"
    )


def _add_weight_format(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "--weight-format", choices=["int8", "int4", "bf16"], help="default: exact weights"
    )


def _add_pretrained(command: argparse.ArgumentParser) -> None:
    command.add_argument("model", help="a Hugging Face model, or a folder that export has written")
    _add_weight_format(command)
    command.add_argument("--threads", type=_count, help="default: as many as PyTorch has")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="wave-lang", description="Export, inspect, run and time models, and talk with them."
    )
    parser.add_argument("--version", action="version", version=wave_lang.__version__)
    commands = parser.add_subparsers(dest="command", required=True)

    export = commands.add_parser("export", help="compile a model to a VMFB")
    export.add_argument("model", help="a .pt2 file, or the name or folder of a Hugging Face model")
    export.add_argument(
        "-o",
        "--output",
        help="the VMFB, or a folder/ for a model that generates (default: the model's name, here)",
    )
    _add_weight_format(export)
    export.add_argument(
        "--parameters", metavar="FILE", help="keep the weights in this .irpa or .safetensors file"
    )
    export.add_argument("--target", help="a GPU, such as gfx942 (default: cpu)")
    export.add_argument(
        "--target-cpu",
        type=_cpus,
        help="x86-64-v2, -v3, -v4 or aarch64, or several with commas (default: this one)",
    )
    export.add_argument(
        "--no-verify", action="store_true", help="do not compare the result with PyTorch's"
    )

    inspect = commands.add_parser("inspect", help="describe a VMFB or a file of parameters")
    inspect.add_argument("file")

    run = commands.add_parser("run", help="call a VMFB on arrays from files")
    _add_model(run)
    run.add_argument(
        "inputs",
        nargs="*",
        metavar="INPUT",
        help="[NAME=]FILE.npy, [NAME=]NUMBER, or a .npz or .safetensors file",
    )
    run.add_argument("-o", "--output", required=True, help="a .npy, .npz or .safetensors file")
    run.add_argument("--seed", type=int, help="for the model's random operators")

    bench = commands.add_parser("bench", help="time a VMFB on made-up arguments")
    _add_model(bench)
    bench.add_argument(
        "--size",
        type=_size,
        action="append",
        default=[],
        metavar="ARGUMENT.AXIS=N",
        help="a dynamic size (default: 1 for a first axis, else 128)",
    )
    bench.add_argument("--runs", type=_count, default=20, help="default: 20")
    bench.add_argument("--profile", action="store_true", help="show the time of each layer")

    chat = commands.add_parser("chat", help="talk with a language model, a line at a time")
    _add_pretrained(chat)
    chat.add_argument("--system", help="the system message")
    chat.add_argument(
        "--max-new-tokens", type=_count, default=512, help="of an answer (default: 512)"
    )

    transcribe = commands.add_parser("transcribe", help="write down speech, with Whisper")
    _add_pretrained(transcribe)
    transcribe.add_argument(
        "sounds", nargs="+", metavar="SOUND", help="a WAV, FLAC, Ogg or MP3 file"
    )
    transcribe.add_argument("--language", help="such as en (default: detected)")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    options, others = (parser := _parser()).parse_known_args(argv)
    # argparse takes no more inputs once an option has come between them.
    if others and (options.command != "run" or any(x.startswith("--") for x in others)):
        parser.error(f"unrecognized arguments: {' '.join(others)}")
    vars(options).get("inputs", []).extend(others)
    # Whatever is half written is removed as the exception passes.
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        if options.command in ("export", "chat", "transcribe"):
            require_compiler(options.command)
        importlib.import_module(f"wave_lang._cli.{options.command}").run(options)
    except KeyboardInterrupt:
        print("wave-lang: interrupted", file=sys.stderr)
        return 130
    except (WaveError, OSError, MissingCompiler) as error:
        print(f"wave-lang: {error}", file=sys.stderr)
        return 1
    finally:
        signal.signal(signal.SIGTERM, before)
    return 0
