"""Making, reordering and widening MXFP4 tensors with PyTorch."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from wave_lang._ir import encodings
from wave_lang._ir.dtypes import f4e2m1fn, i4
from wave_lang._library.gemms import SCALE_GROUP_SIZE

__all__ = [
    "SCALE_GROUP_SIZE",
    "b_preshuffle",
    "e8m0_shuffle",
    "e8m0_to_f32",
    "generate_gemm_afp4wfp4_inputs",
    "mxfp4_to_f32",
    "torchScaledGemmMXFP4",
]


def generate_gemm_afp4wfp4_inputs(
    shape: Sequence[int], device: torch.device | None = None
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Random `x`, `w`, and the scales of each, for (M, N, K). `w` is `[K / 2, N]`."""
    m, n, k = shape
    draw = functools.partial(torch.randint, dtype=torch.uint8, device=device)
    x, w = (draw(256, (rows, k // 2)) for rows in (m, n))
    x_scales, w_scales = (draw(124, 128, (rows, k // SCALE_GROUP_SIZE)) for rows in (m, n))
    return x, w.T, x_scales, w_scales


def mxfp4_to_f32(x: Tensor) -> Tensor:
    """Each byte along the last axis becomes two values, the low half first."""
    halves = torch.stack([x, x >> 4], -1).flatten(-2).to(torch.int8)
    return encodings.bitcast(encodings.nearest(halves, i4), i4, f4e2m1fn)


def e8m0_to_f32(x: Tensor) -> Tensor:
    return x.to(torch.uint8).view(torch.float8_e8m0fnu).float()


def b_preshuffle(b: Tensor) -> Tensor:
    """Puts each block of 16 rows by 16 bytes together."""
    rows, length = b.shape
    return b.reshape(rows // 16, 16, length // 16, 16).transpose(1, 2).reshape(rows, length)


def e8m0_shuffle(scale: Tensor) -> Tensor:
    """Puts each block of 32 rows by 8 scales together, in the order of AMD's instructions."""
    rows, length = scale.shape
    padded = torch.nn.functional.pad(scale, (0, -length % 8, 0, -rows % 32))
    blocks = padded.view(-1, 2, 16, padded.shape[1] // 8, 2, 4)
    return torch.einsum("abcdef->adfceb", blocks).reshape(padded.shape)[:rows, :length].contiguous()


def torchScaledGemmMXFP4(x: Tensor, w: Tensor, x_scales: Tensor, w_scales: Tensor) -> Tensor:
    a, b = (
        mxfp4_to_f32(values) * e8m0_to_f32(scales).repeat_interleave(SCALE_GROUP_SIZE, 1)
        for values, scales in ((x, x_scales), (w.T, w_scales))
    )
    return a @ b.T
