"""Operators that speak to IREE. In eager mode they compute nothing."""

from wave_lang._turbine.iree_ops import (
    barrier_on_logical_device,
    compute_barrier_end,
    compute_barrier_start,
    trace_tensor,
    transfer_to_logical_device,
)

__all__ = [
    "barrier_on_logical_device",
    "compute_barrier_end",
    "compute_barrier_start",
    "trace_tensor",
    "transfer_to_logical_device",
]
