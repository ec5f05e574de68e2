"""References, computed by PyTorch, to check kernels against."""

import torch
from torch import Tensor

from wave_lang.errors import OptionError

__all__ = ["scaled_dot_product_attention_bhsd"]


def scaled_dot_product_attention_bhsd(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    is_causal: bool = False,
    sliding_window: int = -1,
    custom_mask: Tensor | None = None,
) -> Tensor:
    """In f32. A query whose entry in the `[batch, tokens]` mask is not 0 gives zeros."""
    if sliding_window >= 0 and not is_causal:
        raise OptionError("a sliding window needs causal attention", "pass is_causal=True")
    seen = query.new_ones(query.shape[-2], key.shape[-2], dtype=torch.bool)
    seen = seen.tril() if is_causal else seen
    seen = seen.triu(-sliding_window) if sliding_window >= 0 else seen
    result = torch.nn.functional.scaled_dot_product_attention(
        query.float(), key.float(), value.float(), seen
    )
    if custom_mask is None:
        return result
    return result.masked_fill(custom_mask[:, None, :, None] != 0, 0)
