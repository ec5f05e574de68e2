"""Two small convolutional networks that `transformers` lacks."""

import itertools

import torch
import torch.nn.functional as F
from torch import nn

# For each block: the filter, the expanded and final widths, a gate, hard swish, and the stride.
_MOBILENET_V3_LARGE = [
    (3, 16, 16, False, False, 1),
    (3, 64, 24, False, False, 2),
    (3, 72, 24, False, False, 1),
    (5, 72, 40, True, False, 2),
    *[(5, 120, 40, True, False, 1)] * 2,
    (3, 240, 80, False, True, 2),
    (3, 200, 80, False, True, 1),
    *[(3, 184, 80, False, True, 1)] * 2,
    (3, 480, 112, True, True, 1),
    (3, 672, 112, True, True, 1),
    (5, 672, 160, True, True, 2),
    *[(5, 960, 160, True, True, 1)] * 2,
]


def _normed(before, after, size=1, stride=1, groups=1):
    convolution = nn.Conv2d(before, after, size, stride, size // 2, groups=groups, bias=False)
    nn.init.kaiming_normal_(convolution.weight)
    return [convolution, nn.BatchNorm2d(after)]


class _Gate(nn.Sequential):
    def __init__(self, width):
        narrow = -(-width // 32) * 8
        layers = nn.Conv2d(width, narrow, 1), nn.ReLU(), nn.Conv2d(narrow, width, 1)
        super().__init__(nn.AdaptiveAvgPool2d(1), *layers, nn.Hardsigmoid())

    def forward(self, x):
        return x * super().forward(x)


class _InvertedResidual(nn.Sequential):
    def __init__(self, before, size, wide, after, is_gated, is_swish, stride):
        activation = nn.Hardswish if is_swish else nn.ReLU
        expansion = [*_normed(before, wide), activation()] * (wide != before)
        depthwise = *_normed(wide, wide, size, stride, wide), activation()
        super().__init__(*expansion, *depthwise, *[_Gate(wide)] * is_gated, *_normed(wide, after))
        self.is_residual = before == after and stride == 1

    def forward(self, x):
        return x + super().forward(x) if self.is_residual else super().forward(x)


def mobilenet_v3():
    widths = [16, *(row[2] for row in _MOBILENET_V3_LARGE)]
    blocks = (
        _InvertedResidual(n, *row) for n, row in zip(widths, _MOBILENET_V3_LARGE, strict=False)
    )
    stem, last = _normed(3, 16, 3, 2), _normed(160, 960)
    head = nn.Flatten(), nn.Linear(960, 1280), nn.Hardswish(), nn.Linear(1280, 1000)
    return nn.Sequential(
        *stem, nn.Hardswish(), *blocks, *last, nn.Hardswish(), nn.AdaptiveAvgPool2d(1), *head
    )


def _double(before, after):
    pairs = (before, after), (after, after)
    layers = ((nn.Conv2d(a, b, 3, padding=1), nn.GroupNorm(8, b), nn.SiLU()) for a, b in pairs)
    return nn.Sequential(*itertools.chain(*layers))


class UNet(nn.Module):
    """It goes up once by a transposed convolution, and once by bilinear resizing."""

    def __init__(self, width=32):
        super().__init__()
        self.top, self.middle = _double(3, width), _double(width, 2 * width)
        self.bottom, self.up = (
            _double(2 * width, 4 * width),
            nn.ConvTranspose2d(4 * width, 2 * width, 2, 2),
        )
        self.middle_again, self.top_again = _double(4 * width, 2 * width), _double(3 * width, width)
        self.head = nn.Conv2d(width, 2, 1)

    def forward(self, x):
        top = self.top(x)
        middle = self.middle(F.max_pool2d(top, 2))
        y = self.up(self.bottom(F.max_pool2d(middle, 2)))
        y = self.middle_again(torch.cat([y, middle], 1))
        y = F.interpolate(y, scale_factor=2, mode="bilinear")
        return self.head(self.top_again(torch.cat([y, top], 1)))
