"""Attention, plain or causal, in three layouts."""

from dataclasses import replace

from wave_lang._ir.dtypes import i8
from wave_lang._language.annotations import Memory
from wave_lang._language.constraints import MMAHint
from wave_lang._language.ops.memory import read
from wave_lang._language.symbols import sym
from wave_lang._language.tracer import Tile
from wave_lang._library import flash
from wave_lang._library.arguments import scale_or_default
from wave_lang._library.dense_attention import DenseAttention
from wave_lang._library.factory import Dims, plain
from wave_lang._library.shapes import AttentionShape
from wave_lang._library.templates import K1, K2, B, M, N, Template, dense_template, single_head

__all__ = ["get_bhsd_attention_kernel", "get_bshd_attention_kernel", "get_vanilla_attention_kernel"]

H = sym.H


def get_vanilla_attention_kernel(
    shape: AttentionShape,
    mfma_variant: MMAHint,
    dynamic_dims: bool,
    is_causal: bool = False,
    is_v_transposed: bool = False,
    sliding_window_size: int = -1,
    scale: float | None = None,
) -> Template:
    """`kernel(q, k, v, c)` on `[heads, tokens, depth]`."""
    form = single_head(
        mfma_variant,
        v=[B, N, K2] if is_v_transposed else [B, K2, N],
        bits_per_product=scale_or_default(scale, shape.head_size) * flash.LOG2E,
        is_causal=is_causal,
        window=sliding_window_size,
    )
    dynamic = [M, N, B, K2] * bool(dynamic_dims)
    return dense_template(form, shape, {B: shape.num_query_heads}, dynamic)


def _with_heads(
    form: DenseAttention, shape: AttentionShape, has_mask: bool, dynamic: Dims
) -> Template:
    def mask_rows(scores: Tile, custom_mask: Memory) -> Tile:
        return flash.masked(read(custom_mask) == 0, scores)

    form = replace(form, bits_per_product=shape.head_size**-0.5 * flash.LOG2E)
    if has_mask:
        form = replace(form, extra={"custom_mask": plain([B, M], i8)}, adjust=mask_rows)
    batch = {B: shape.batch_size or 1, H: shape.num_query_heads}
    return dense_template(form, shape, batch, dynamic)


def get_bshd_attention_kernel(
    shape: AttentionShape,
    mfma_variant: MMAHint,
    dynamic_dims: bool,
    is_causal: bool = False,
    is_custom_mask: bool = False,
    num_waves: int = 4,
) -> Template:
    """`kernel(q, k, v, [custom_mask,] c)` on `[batch, tokens, heads, depth]`.

    A query whose entry in the `[batch, tokens]` mask is not 0 gives zeros.
    """
    layouts = [B, M, H, K1], [B, K2, H, K1], [B, K2, H, N], [B, M, H, N]
    form = DenseAttention(*layouts, M, K2, mfma_variant, is_causal=is_causal, waves=num_waves)
    return _with_heads(form, shape, is_custom_mask, [M, N, B, K2] * bool(dynamic_dims))


def get_bhsd_attention_kernel(
    shape: AttentionShape,
    mfma_variant: MMAHint,
    dynamic_dims: bool,
    is_causal: bool = False,
    is_custom_mask: bool = False,
) -> Template:
    """The same on `[batch, heads, tokens, depth]`."""
    layouts = [B, H, M, K1], [B, H, K2, K1], [B, H, K2, N], [B, H, M, N]
    form = DenseAttention(*layouts, M, K2, mfma_variant, is_causal=is_causal)
    return _with_heads(form, shape, is_custom_mask, [B, H, M, K2] * bool(dynamic_dims))
