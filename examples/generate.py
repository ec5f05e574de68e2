"""Generates text with SmolLM2 from one VMFB, whose entry points share weights and a KV cache."""

import argparse
import tempfile
import time
from pathlib import Path

import torch
import transformers

from wave_lang import aot

MODEL = "HuggingFaceTB/SmolLM2-135M"
PROMPT = "The quickest way to make a program faster is to"


class LayerCache(torch.nn.Module):
    def __init__(self, shape, dtype):
        super().__init__()
        self.register_buffer("keys", torch.zeros(shape, dtype=dtype), persistent=False)
        self.register_buffer("values", torch.zeros(shape, dtype=dtype), persistent=False)


class Cache:
    """As much of a `transformers` cache as its attention layers use."""

    def __init__(self, layers, positions):
        self.layers, self.positions = layers, positions

    def update(self, keys, values, number, *_, **__):
        layer = self.layers[number]
        return (
            layer.keys.index_copy_(2, self.positions, keys),
            layer.values.index_copy_(2, self.positions, values),
        )


class Generator(torch.nn.Module):
    def __init__(self, model, capacity):
        super().__init__()
        config, self.model, self.capacity = model.config, model, capacity
        shape = (1, config.num_key_value_heads, capacity, config.head_dim)
        layers = (LayerCache(shape, model.dtype) for _ in range(config.num_hidden_layers))
        self.cache = torch.nn.ModuleList(layers)
        self.register_buffer("length", torch.zeros([], dtype=torch.int64), persistent=False)

    def forward(self, tokens, positions):
        """The logits of the token that follows."""
        self.length.copy_(positions[-1] + 1)
        is_seen = torch.arange(self.capacity) <= positions[:, None]
        return self.model(
            input_ids=tokens[None],
            attention_mask=is_seen[None, None],
            position_ids=positions[None],
            past_key_values=Cache(self.cache, positions),
            logits_to_keep=1,
        ).logits[0, 0]


def entry_points(model, capacity=1024):
    programs = aot.FxProgramsBuilder(Generator(model, capacity).eval())
    length = torch.export.Dim("length", min=1, max=capacity)

    @programs.export_program(args=(torch.arange(5),), dynamic_shapes={"tokens": {0: length}})
    def prefill(generator, tokens):
        return generator(tokens, torch.arange(tokens.shape[0]))

    @programs.export_program(args=(torch.tensor(0),))
    def decode(generator, token):
        return generator(token[None], generator.length[None].clone())

    return programs


def export(model, path, capacity=1024, weight_dtype=None):
    aot.export(entry_points(model, capacity), weight_dtype=weight_dtype).compile(path)


def generate(loaded, prompt, count):
    """Yields the likeliest token each time."""
    logits = loaded.prefill(prompt)
    for left in reversed(range(count)):
        # PyTorch's argmax would wake its threads, to spin on the cores that the model needs.
        token = int(logits.numpy().argmax())
        yield token
        logits = loaded.decode(torch.tensor(token)) if left else None


def generate_in_pytorch(model, prompt, count, **options):
    options |= {
        "max_new_tokens": count,
        "do_sample": False,
        "eos_token_id": None,
        "pad_token_id": 0,
    }
    found = model.generate(prompt[None], attention_mask=torch.ones_like(prompt[None]), **options)
    return found[0, len(prompt) :].tolist()


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default=PROMPT)
    parser.add_argument("--tokens", type=int, default=48, help="how many to generate")
    parser.add_argument("--int8", action="store_true", help="round the weights")
    parser.add_argument("--model", default=MODEL, help="a Llama-like model's name or folder")
    options = parser.parse_args()
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    prompt = torch.tensor(tokenizer.encode(options.prompt), dtype=torch.int64)
    if not len(prompt) or options.tokens < 1:
        parser.error("give a prompt of some words, and at least 1 for --tokens")
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)

    print("Exporting, which takes about a minute ...", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        path, capacity = Path(folder, "model.vmfb"), len(prompt) + options.tokens
        export(model, path, max(capacity, 8), torch.int8 if options.int8 else None)
        loaded = aot.load(path)

    start = time.perf_counter()
    tokens = list(generate(loaded, prompt, options.tokens))
    middle = time.perf_counter()
    print(options.prompt + tokenizer.decode(tokens))
    is_same = tokens == generate_in_pytorch(model, prompt, options.tokens)
    ours, theirs = (len(tokens) / x for x in (middle - start, time.perf_counter() - middle))
    print(f"{ours:.0f} tokens a second, against PyTorch's {theirs:.0f}")
    print(f"PyTorch generates {'the same' if is_same else 'another'} text.")
    if not (is_same or options.int8):
        raise SystemExit(1)


if __name__ == "__main__":
    main()
