"""SmolLM2's speed for each further token, in f32 and int8, and what int8 does to its perplexity."""

import statistics
import sys
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
import transformers
from models import SMOL
from timing import describe_machine, report

from wave_lang import aot

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
import generate as example

PROMPT, FURTHER = 64, 32
PASSAGES, PASSAGE = 8, 256


def passages(tokenizer):
    """From the Python Language Reference, of which Python carries a copy."""
    texts = (tokenizer.encode(topics[name][:4000]) for name in sorted(topics))
    return torch.tensor([x[:PASSAGE] for x in texts if len(x) >= PASSAGE][:PASSAGES])


def perplexity(loaded, texts):
    losses = []
    for tokens in texts:
        logits = [loaded.prefill(tokens[:1]), *map(loaded.decode, tokens[1:-1])]
        losses.append(F.cross_entropy(torch.stack(logits), tokens[1:]))
    return torch.stack(losses).mean().exp().item()


class Clock:
    """A streamer for `generate`, which is told of the prompt and then of each token."""

    def __init__(self):
        self.times = []

    def put(self, _):
        self.times.append(time.perf_counter())

    def end(self):
        self.seconds = (self.times[-1] - self.times[1]) / FURTHER


def seconds_of_ours(loaded, prompt):
    clock = Clock()
    clock.put(prompt)
    for token in example.generate(loaded, prompt, FURTHER + 1):
        clock.put(token)
    clock.end()
    return clock.seconds


def seconds_of_pytorch(model, prompt):
    example.generate_in_pytorch(model, prompt, FURTHER + 1, streamer=(clock := Clock()))
    return clock.seconds


@torch.no_grad()
def main():
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    texts, loaded = passages(transformers.AutoTokenizer.from_pretrained(SMOL)), {}
    with tempfile.TemporaryDirectory() as folder:
        for name, dtype in (("f32", None), ("int8", torch.int8)):
            example.export(model, Path(folder, name), weight_dtype=dtype)
            loaded[name] = aot.load(Path(folder, name))
    prompt = texts[0, :PROMPT]
    expected = example.generate_in_pytorch(model, prompt, FURTHER)
    assert list(example.generate(loaded["f32"], prompt, FURTHER)) == expected

    print(describe_machine())
    rounds = [
        (*(seconds_of_ours(x, prompt) for x in loaded.values()), seconds_of_pytorch(model, prompt))
        for _ in range(9)
    ]
    wide, narrow, eager = zip(*rounds, strict=True)
    report("A token, against eager generate", wide, eager, 1.4)
    report("A token in int8, against our f32", narrow, wide, 2.0)
    weights = sum(x.nbytes for x in model.parameters())
    print(f"In f32, weights are read at {weights / statistics.median(wide) / 1e9:.0f} GB/s")
    for name, own in loaded.items():
        print(f"Perplexity in {name}, on {texts.numel()} tokens: {perplexity(own, texts):.3f}")


if __name__ == "__main__":
    main()
