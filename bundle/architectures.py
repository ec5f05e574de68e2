"""MiniLM-L6, ResNet-50 and SmolLM2-135M in plain PyTorch, as a card's machine may have no more."""

import torch
import torch.nn.functional as F
from torch import nn


def _heads(x, count):
    return x.unflatten(-1, (count, -1)).transpose(1, 2)


class EncoderLayer(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.projections = nn.ModuleList(nn.Linear(width, width) for _ in "qkvo")
        self.norms = nn.ModuleList(nn.LayerNorm(width, 1e-12) for _ in range(2))
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x, mask):
        *inputs, output = self.projections
        mixed = F.scaled_dot_product_attention(*(_heads(f(x), self.heads) for f in inputs), mask)
        x = self.norms[0](x + output(mixed.transpose(1, 2).flatten(2)))
        return self.norms[1](x + self.down(F.gelu(self.up(x))))


class MiniLM(nn.Module):
    def __init__(self, words=30522, width=384, heads=12, depth=6):
        super().__init__()
        self.words, self.places = nn.Embedding(words, width), nn.Embedding(512, width)
        self.norm = nn.LayerNorm(width, 1e-12)
        self.layers = nn.ModuleList(EncoderLayer(width, heads) for _ in range(depth))

    def forward(self, tokens, mask):
        x = self.norm(self.words(tokens) + self.places.weight[: tokens.shape[1]])
        for layer in self.layers:
            x = layer(x, mask[:, None, None])
        return x

    def example(self, batch=8, length=128):
        lengths = torch.linspace(length, length // 2, batch)[:, None]
        tokens = torch.randint(self.words.num_embeddings, (batch, length))
        return tokens, torch.arange(length) < lengths


def _convolution(inputs, outputs, size, stride=1):
    layer = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    nn.init.kaiming_normal_(layer.weight, nonlinearity="linear")
    return nn.Sequential(layer, nn.BatchNorm2d(outputs))


class Bottleneck(nn.Module):
    def __init__(self, inputs, width, stride):
        super().__init__()
        self.first, self.last = _convolution(inputs, width, 1), _convolution(width, 4 * width, 1)
        self.middle = _convolution(width, width, 3, stride)
        self.skip = (
            nn.Identity() if inputs == 4 * width else _convolution(inputs, 4 * width, 1, stride)
        )

    def forward(self, x):
        return (self.skip(x) + self.last(self.middle(self.first(x).relu()).relu())).relu()


class ResNet50(nn.Module):
    def __init__(self, width=64, stages=(3, 4, 6, 3)):
        super().__init__()
        layers, inputs = [_convolution(3, width, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)], width
        for stage, count in enumerate(stages):
            for block in range(count):
                layers.append(Bottleneck(inputs, width << stage, 2 if stage and not block else 1))
                inputs = 4 * width << stage
        self.layers, self.head = nn.Sequential(*layers), nn.Linear(inputs, 1000)

    def forward(self, images):
        return self.head(self.layers(images).mean((2, 3)))

    def example(self, batch=8, length=224):
        return (torch.randn(batch, 3, length, length).half(),)


class DecoderLayer(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads, inner = (heads, heads // 3, heads // 3), width * 8 // 3
        sizes = [width // heads * count for count in self.heads]
        self.projections = nn.ModuleList(nn.Linear(width, n, False) for n in (*sizes, inner, inner))
        self.output, self.down = nn.Linear(width, width, False), nn.Linear(inner, width, False)
        self.norms = nn.ModuleList(nn.RMSNorm(width, 1e-5) for _ in range(2))

    def forward(self, x, cos, sin):
        def rotated(y):
            low, high = y.chunk(2, -1)
            return y * cos + torch.cat([-high, low], -1) * sin

        (*inputs, gate, up), y = self.projections, self.norms[0](x)
        q, k, v = (_heads(f(y), count) for f, count in zip(inputs, self.heads, strict=True))
        mixed = F.scaled_dot_product_attention(
            rotated(q), rotated(k), v, is_causal=True, enable_gqa=True
        )
        x = x + self.output(mixed.transpose(1, 2).flatten(2))
        y = self.norms[1](x)
        return x + self.down(F.silu(gate(y)) * up(y))


class SmolLM2(nn.Module):
    def __init__(self, words=49152, width=576, heads=9, depth=30):
        super().__init__()
        self.words, self.norm = nn.Embedding(words, width), nn.RMSNorm(width, 1e-5)
        self.layers = nn.ModuleList(DecoderLayer(width, heads) for _ in range(depth))
        speeds = 1e5 ** -torch.arange(0, 1, 2 * heads / width)
        angles = torch.outer(torch.arange(512.0), speeds).repeat(1, 2)
        self.register_buffer("turns", torch.stack([angles.cos(), angles.sin()]))

    def forward(self, tokens):
        x = self.words(tokens)
        for layer in self.layers:
            x = layer(x, *self.turns[:, : tokens.shape[1]])
        return F.linear(self.norm(x), self.words.weight)

    def example(self, batch=1, length=256):
        return (torch.randint(self.words.num_embeddings, (batch, length)),)


MODELS = {"MiniLM": MiniLM, "ResNet-50": ResNet50, "SmolLM2": SmolLM2}


def seeded(name, **sizes):
    """In f16, with the same weights each time."""
    torch.manual_seed(0)
    return MODELS[name](**sizes).half().eval().requires_grad_(False)
