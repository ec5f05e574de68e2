"""Generation in 8 and 4 bits against llama.cpp: speed, size, and divergence from f32.

Usage: python benchmarks/generation.py [MODEL ...] [--folder FOLDER]
"""

import argparse
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import llama_peer
import roofline
import torch
import torch.nn.functional as F
import transformers as hf
from models import SMOL
from timing import describe_machine, race, report

from wave_lang.hf import WaveModelForCausalLM

PROMPT, SHORT, LONG, FURTHER, BATCH = 512, 32, 2048, 32, 8
PASSAGES, PASSAGE = 4, 256
NAMES = {"135M": SMOL, "360M": "HuggingFaceTB/SmolLM2-360M-Instruct", "1B": None}


def original(name):
    if NAMES[name]:
        return hf.AutoModelForCausalLM.from_pretrained(NAMES[name], dtype=torch.float32)
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "vocab_size": 128256}
    heads = {"num_attention_heads": 32, "num_key_value_heads": 8}
    more = {"num_hidden_layers": 16, "max_position_embeddings": 8192, "tie_word_embeddings": True}
    torch.manual_seed(0)
    return hf.LlamaForCausalLM(hf.LlamaConfig(**sizes, **heads, **more)).eval()


def passages(tokenizer):
    """From the Python Language Reference, of which Python carries a copy."""
    texts = (tokenizer.encode(topics[name][:4000]) for name in sorted(topics))
    return torch.tensor([x[:PASSAGE] for x in texts if len(x) >= PASSAGE][:PASSAGES])


class Clock:
    """A streamer for `generate`, which is told of the prompt and then of each token."""

    def __init__(self):
        self.times = [time.perf_counter()]

    def put(self, _):
        self.times.append(time.perf_counter())

    def end(self):
        self.first, self.each = self.times[2] - self.times[0], None
        if further := len(self.times) - 3:
            self.each = (self.times[-1] - self.times[2]) / further


def ours(model, prompt, count):
    """It goes on from the cache of the last call, as far as the prompts agree."""
    options = {"do_sample": False, "eos_token_id": None, "pad_token_id": 0, "streamer": Clock()}
    model.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=count, **options)
    return options["streamer"]


def theirs(peer, prompt, count, known=0):
    peer.keep(known)
    clock, tokens = Clock(), prompt[0, known:].tolist()
    clock.put(tokens)
    for _ in range(count):
        clock.put(tokens := [int(peer.logits_after(tokens).argmax())])
    clock.end()
    return clock


def in_turns(functions, rounds):
    """Each function's seconds in each round. A pause lets the other side's threads go idle."""
    found = [[time.sleep(0.05) or own() for own in functions] for _ in range(rounds)]
    return list(zip(*found, strict=True))


def show(label, times, goal, tokens=1, more=""):
    mine, *others = times
    best = min(others, key=statistics.median)
    report(label, mine, best, goal)
    rates = (tokens / statistics.median(x) for x in (mine, best))
    print("    {:.0f} and {:.0f} tokens a second{}".format(*rates, more))


def speed(model, peers, size, rounds):
    def prompt(length, batch=1):
        return torch.randint(model.config.vocab_size, (batch, length))

    def first(run, side):
        return run(side, prompt(PROMPT), 1).first

    sides = [(ours, model), *((theirs, peer) for peer in peers)]
    show(
        f"  A prompt of {PROMPT}", in_turns([partial(first, *x) for x in sides], rounds), 3, PROMPT
    )
    (reading,) = race([roofline.traffic([torch.empty(size, dtype=torch.uint8)], [])], 5)
    for length, goal in ((SHORT, 1.3), (LONG, 1.5)):
        text = prompt(length)
        for run, side in sides:
            run(side, text, 1)
        functions = [lambda x=text: ours(model, x, FURTHER).each]
        functions += (lambda x=text, p=p: theirs(p, x, FURTHER, len(x[0]) - 1).each for p in peers)
        times = in_turns(functions, rounds)
        share = min(reading) / statistics.median(times[0])
        more = f"; our weights at {share:.0%} of {size / min(reading) / 1e9:.0f} GB/s"
        show(f"  A token after {length}", times, goal, more=more)
    many, one = in_turns(
        [lambda n=n: ours(model, prompt(SHORT, n), FURTHER).each / n for n in (BATCH, 1)], rounds
    )
    report(f"  {BATCH} sequences, against one", many, one, 4)


def divergence(logits, exact):
    wanted = exact.log_softmax(-1).flatten(0, 1)
    found = logits.log_softmax(-1).flatten(0, 1)
    return F.kl_div(found, wanted, reduction="batchmean", log_target=True)


def logits_of_peer(peer, texts):
    def each(tokens):
        peer.keep(0)
        return torch.stack([torch.tensor(peer.logits_after([x])) for x in tokens.tolist()])

    return torch.stack(list(map(each, texts)))


@torch.no_grad()
def compare(name, folder, formats, rounds):
    model = original(name)
    texts = passages(hf.AutoTokenizer.from_pretrained(NAMES[name])) if NAMES[name] else None
    exact = None if texts is None else model(texts).logits
    for own in formats:
        kind, saved = llama_peer.FORMATS[own], folder / f"{name}-{own}"
        if not (path := folder / f"{name}-{kind}.gguf").exists():
            llama_peer.write_gguf(model, wide := folder / "f32.gguf")
            llama_peer.quantise(wide, path, kind)
            wide.unlink()
        if not saved.exists():
            options = {"weight_format": own, "verify": False}
            WaveModelForCausalLM.from_pretrained(model, **options).save_pretrained(saved)
        loaded, size = (
            WaveModelForCausalLM.from_pretrained(saved),
            (saved / "model.vmfb").stat().st_size,
        )
        peers = [llama_peer.Llama(path, torch.get_num_threads(), flash) for flash in (False, True)]
        print(
            f"{name} in {own}: {size / 1e6:.1f} MB, and {kind}: {path.stat().st_size / 1e6:.1f} MB"
        )
        if texts is not None:
            both = loaded(texts).logits, logits_of_peer(peers[0], texts)
            print(
                "  KL divergence {:.4f}, and {:.4f}".format(*(divergence(x, exact) for x in both))
            )
        speed(loaded, peers, size, rounds)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", help=f"any of {', '.join(NAMES)}")
    parser.add_argument("--format", choices=llama_peer.FORMATS, action="append")
    parser.add_argument("--folder", type=Path, help="keep the files here, and use those it has")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    hf.logging.disable_progress_bar()
    print(describe_machine())
    with tempfile.TemporaryDirectory() as scratch:
        for name in options.models or NAMES:
            formats = options.format or llama_peer.FORMATS
            compare(name, options.folder or Path(scratch), formats, options.rounds)


if __name__ == "__main__":
    main()
