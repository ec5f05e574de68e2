"""The sizes of an attention, and their symbols."""

from collections.abc import Iterator
from dataclasses import astuple, dataclass

from wave_lang._language.symbols import sym

H, H_Q, H_KV = sym.H, sym.H_Q, sym.H_KV
N_Q, N_KV = sym.N_D, sym.N_KV  # the first has this name in Wave
D_Q, D_KV = sym.D_Q, sym.D_KV


@dataclass(frozen=True)
class AttentionShape:
    """`head_size` is the depth of queries and keys, and `head_size_kv` that of values."""

    num_query_heads: int
    num_kv_heads: int
    head_size: int
    head_size_kv: int
    batch_size: int | None = None
    num_seqs: int | None = None
    max_seq_len: int | None = None
    total_seq_len: int | None = None
    context_len: int | None = None
    fixed_seq_len_prefix: int | None = None
    fixed_seq_len_extend: int | None = None
    query_seq_len: int | None = None
    kv_seq_len: int | None = None
    block_size: int | None = None

    def __iter__(self) -> Iterator[int]:
        """The sizes that are given."""
        return filter(None, astuple(self))
