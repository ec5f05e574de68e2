"""Ranks sentences against a query with MiniLM and a Wave kernel, exported to one VMFB."""

import argparse
import statistics
import time
from pathlib import Path

import huggingface_hub as hub
import torch
import transformers

import wave_lang.kernel.lang as tkl
import wave_lang.kernel.wave as tkw
from wave_lang import aot

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
QUERY = "How do I make my matrix code run faster?"
SENTENCES = [
    "Tiling a loop keeps its data in cache, which speeds up matrix multiplication.",
    "Let the dough rise overnight in a cool place.",
    "Vector instructions work on eight or sixteen numbers at once.",
    "The night train to Vienna leaves from platform four, a few minutes after ten.",
    "Profile the program before you optimise it.",
    "Otters hold hands while they sleep.",
    "A determinant of zero means that the matrix has no inverse.",
    "She ran her first marathon in under four hours.",
]

B, L, H = tkl.sym.B, tkl.sym.L, tkl.sym.H


@tkw.wave()
def masked_mean(
    tokens: tkl.Memory[B, L, H, tkl.f32],
    mask: tkl.Memory[B, L, tkl.i64],
    out: tkl.Memory[B, H, tkl.f32],
):
    zeros = [tkl.Register[B, H, tkl.f32](0.0), tkl.Register[B, tkl.f32](0.0)]

    @tkw.iterate(L, init_args=zeros)
    def sums(total, count):
        keep = tkw.cast(tkw.read(mask), tkl.f32)
        return tkw.sum(tkw.read(tokens) * keep, total, dim=L), tkw.sum(keep, count, dim=L)

    total, count = sums
    tkw.write(total / tkw.maximum(count, 1.0), out)


def torch_masked_mean(tokens, mask):
    return (tokens * mask[..., None]).sum(1) / mask.sum(1, keepdim=True).clamp(min=1)


class Embedder(torch.nn.Module):
    def __init__(self, encoder, pool):
        super().__init__()
        self.encoder, self.pool = encoder, pool

    def forward(self, input_ids, attention_mask):
        tokens = self.encoder(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state
        return torch.nn.functional.normalize(self.pool(tokens, attention_mask), dim=-1)


def dynamic_shapes(encoder):
    longest = encoder.config.max_position_embeddings
    sizes = {0: torch.export.Dim("batch", min=1), 1: torch.export.Dim("length", min=1, max=longest)}
    return sizes, sizes


def export(encoder, path):
    model = Embedder(encoder, tkw.torch_op(masked_mean)).eval()
    example = torch.ones(2, 16, dtype=torch.int64), torch.ones(2, 16, dtype=torch.int64)
    aot.export(model, args=example, dynamic_shapes=dynamic_shapes(encoder)).compile(path)


def milliseconds(function, *args):
    times = []
    for _ in range(21):
        start = time.perf_counter()
        function(*args)
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e3


def compare(ours, reference, *args):
    difference = (ours(*args) - reference(*args)).abs().max().item()
    print(f"Largest difference from PyTorch: {difference:.1e}")
    if not difference < 1e-4:
        raise SystemExit("That is too large.")
    fast, slow = milliseconds(ours, *args), milliseconds(reference, *args)
    print(f"Speed-up over PyTorch: {slow / fast:.2f}x ({fast:.2f} ms against {slow:.2f} ms)")


def run_kernel_alone():
    tokens = torch.randn(32, 128, 384)
    mask = (torch.arange(128) < torch.randint(1, 129, (32, 1))).long()
    compare(tkw.torch_op(masked_mean), torch_masked_mean, tokens, mask)


def is_cached():
    """Without its file, a tokenizer loads all the same, and knows no word."""
    files = "config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"
    return all(isinstance(hub.try_to_load_from_cache(MODEL, name), str) for name in files)


def is_available():
    """Asks once. Left to itself, transformers would retry for a minute."""
    if is_cached():
        return True
    try:
        hub.get_hf_file_metadata(hub.hf_hub_url(MODEL, "config.json"), timeout=20)
    except Exception:
        return False
    return True


def load(loader):
    return loader.from_pretrained(MODEL, local_files_only=is_cached())


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("query", nargs="?", default=QUERY)
    parser.add_argument("sentences", nargs="*", default=SENTENCES)
    parser.add_argument("--output", type=Path, default=Path("minilm.vmfb"), help="the VMFB")
    options = parser.parse_args()

    if not is_available():
        print(f"{MODEL} cannot be downloaded: there seems to be no network.")
        print("Running the pooling kernel alone, on random data.")
        return run_kernel_alone()
    tokenizer, encoder = load(transformers.AutoTokenizer), load(transformers.AutoModel).eval()

    print(f"Exporting {MODEL} to {options.output} ...", flush=True)
    start = time.perf_counter()
    export(encoder, options.output)
    megabytes = options.output.stat().st_size / 1e6
    print(f"Wrote {megabytes:.0f} MB in {time.perf_counter() - start:.0f} s.\n")

    embed = aot.load(options.output)
    texts = [options.query, *options.sentences]
    batch = tokenizer(texts, padding=True, truncation=True, return_tensors="pt")
    inputs = batch["input_ids"], batch["attention_mask"]
    vectors = embed(*inputs)
    scores = (vectors[1:] @ vectors[0]).tolist()
    print(options.query)
    for score, sentence in sorted(zip(scores, options.sentences, strict=True), reverse=True):
        print(f"  {score:6.3f}  {sentence}")
    print()
    compare(embed, Embedder(encoder, torch_masked_mean), *inputs)


if __name__ == "__main__":
    main()
