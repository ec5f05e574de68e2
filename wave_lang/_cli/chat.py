"""`wave-lang chat`."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Iterator

from wave_lang._cli import sources
from wave_lang.errors import LoadError


def _messages() -> Iterator[str]:
    """A line each, until the input ends."""
    while True:
        try:
            if line := input("> " if sys.stdin.isatty() else "").strip():
                yield line
        except EOFError:
            return


def run(options: argparse.Namespace) -> None:
    sources.require_transformers("a chat")
    import transformers

    from wave_lang.hf import WaveModelForCausalLM

    tokenizer = sources.preprocessor_of(options.model, transformers.AutoTokenizer)
    if not tokenizer.chat_template:
        raise LoadError(
            f"{options.model} has no chat template",
            "give a model that is tuned for chats, as those called Instruct are",
        )
    model = sources.compiled_model(WaveModelForCausalLM, options)
    turns = [{"role": "system", "content": options.system}] * bool(options.system)
    for message in _messages():
        turns.append({"role": "user", "content": message})
        inputs = tokenizer.apply_chat_template(
            turns, add_generation_prompt=True, return_tensors="pt"
        )
        streamer = transformers.TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
        tokens = model.generate(**inputs, max_new_tokens=options.max_new_tokens, streamer=streamer)
        answer = tokenizer.decode(
            tokens[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True
        )
        turns.append({"role": "assistant", "content": answer})
