"""The sizes of an attention, and their symbols."""

from wave_lang._library.factory import block
from wave_lang._library.shapes import D_KV, D_Q, H_KV, H_Q, N_KV, N_Q, AttentionShape, H

__all__ = [
    "BLOCK_D_KV",
    "BLOCK_D_Q",
    "BLOCK_H",
    "BLOCK_H_KV",
    "BLOCK_H_Q",
    "BLOCK_N_KV",
    "BLOCK_N_Q",
    "D_KV",
    "D_Q",
    "H_KV",
    "H_Q",
    "N_KV",
    "N_Q",
    "AttentionShape",
    "H",
]

BLOCK_H = block(H)
BLOCK_H_Q = block(H_Q)
BLOCK_H_KV = block(H_KV)
BLOCK_N_Q = block(N_Q)
BLOCK_N_KV = block(N_KV)
BLOCK_D_Q = block(D_Q)
BLOCK_D_KV = block(D_KV)
