"""Speculative sampling over a tree of draft tokens."""

from wave_lang._language.symbols import sym
from wave_lang._library.factory import settings
from wave_lang._library.sampling import sampling_kernel
from wave_lang._library.templates import Template

__all__ = ["get_speculative_sampling_kernel"]


def get_speculative_sampling_kernel(
    batch_size: int,
    num_speculative_tokens: int,
    threshold_acc: float,
    threshold_single: float,
    num_draft_tokens: int,
    vocab_size: int,
    seq_len: int,
) -> Template:
    """`kernel(uniform_samples, uniform_samples_for_final_sampling, target_probs, draft_probs,
    candidates, retrieve_index, retrieve_next_token, retrieve_next_sibling, num_spec_tokens,
    predicts, accept_token_num, accept_index)`, as in SGLang's tree sampling.
    """
    sizes = {sym.BATCH_SIZE: batch_size, sym.VOCAB_SIZE: vocab_size, sym.SEQ_LEN: seq_len}
    sizes[sym.NUM_DRAFT_TOKENS] = num_draft_tokens
    sizes[sym.NUM_SPECULATIVE_TOKENS] = num_speculative_tokens
    return sampling_kernel(threshold_acc, threshold_single), settings(sizes, {}), []
