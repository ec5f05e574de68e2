"""Trains a small transformer twice, on Wave's kernels and on PyTorch's, and compares the losses."""

import argparse
import copy
import time
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from torch import nn

from wave_lang.kernel.wave.nn import functional as wave

WIDTH, HEADS, LENGTH, BATCH = 128, 4, 128, 8


class Transformer(nn.Module):
    """It predicts the next byte. `f` has the functions that do the work."""

    def __init__(self, depth=2):
        super().__init__()
        self.bytes, self.places = nn.Embedding(256, WIDTH), nn.Embedding(LENGTH, WIDTH)
        sizes = [(1, 3), (1, 1), (1, 4), (4, 1)]
        self.blocks = nn.ModuleList(
            nn.ModuleList(nn.Linear(a * WIDTH, b * WIDTH) for a, b in sizes) for _ in range(depth)
        )
        self.head = nn.Linear(WIDTH, 256)

    def forward(self, text, f):
        def apply(layer, x):
            return f.linear(x, layer.weight, layer.bias)

        x = self.bytes(text) + self.places.weight
        for qkv, mix, up, down in self.blocks:
            heads = apply(qkv, f.layer_norm(x, [WIDTH])).unflatten(-1, (3, HEADS, -1))
            seen = f.scaled_dot_product_attention(*heads.permute(2, 0, 3, 1, 4), is_causal=True)
            x = x + apply(mix, seen.transpose(1, 2).flatten(2))
            x = x + apply(down, F.gelu(apply(up, f.layer_norm(x, [WIDTH]))))
        return apply(self.head, f.layer_norm(x, [WIDTH]))


def train(model, functions, batches):
    """Yields each step's loss and time."""
    optimiser = torch.optim.AdamW(model.parameters(), 2e-3)
    for batch in batches:
        start = time.perf_counter()
        loss = F.cross_entropy(
            model(batch[:, :-1], functions).flatten(0, 1), batch[:, 1:].flatten()
        )
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        yield loss.item(), time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100)
    steps = max(parser.parse_args().steps, 1)
    torch.manual_seed(0)
    text = torch.tensor(list("".join(topics.values()).encode()))  # the Python Language Reference
    starts = torch.randint(len(text) - LENGTH, (steps, BATCH, 1))
    batches, model = text[starts + torch.arange(LENGTH + 1)], Transformer()

    print("step     Wave  PyTorch")
    runs = train(copy.deepcopy(model), wave, batches), train(model, F, batches)
    for step, ((ours, fast), (theirs, slow)) in enumerate(zip(*runs, strict=True)):
        if step % 10 == 0 or step == steps - 1:
            print(
                f"{step:4} {ours:8.4f} {theirs:8.4f}   {fast * 1e3:.0f} ms against {slow * 1e3:.0f}"
            )
        if abs(ours - theirs) > 1e-2:
            raise SystemExit(f"The losses part at step {step}: {ours} and {theirs}")


if __name__ == "__main__":
    main()
