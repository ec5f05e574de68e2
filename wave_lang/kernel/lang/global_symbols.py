"""Symbols with a fixed meaning."""

import sympy

from wave_lang._language.symbols import (
    DEVICE_IDS,
    GET_ITER_ARG,
    GLOBAL_ADDRESS_SPACE,
    SHARED_ADDRESS_SPACE,
    THREAD_0,
    THREAD_1,
    THREAD_2,
    get_workgroup_symbol,
    index_symbol,
)

WORKGROUP_0, WORKGROUP_1, WORKGROUP_2 = map(get_workgroup_symbol, range(3))
DEVICE_DIM_0, DEVICE_DIM_1, DEVICE_DIM_2 = DEVICE_IDS

# Parts of a thread's layout. Like THREAD_n, a kernel that uses one is refused.
MMA_LHS = index_symbol("$MMA_LHS")
MMA_RHS = index_symbol("$MMA_RHS")
MMA_ACC = index_symbol("$MMA_ACC")
MMA_LHS_SCALE = index_symbol("$MMA_LHS_SCALE")
MMA_RHS_SCALE = index_symbol("$MMA_RHS_SCALE")
MMA_SCALE_FP4 = index_symbol("$MMA_SCALE_FP4")
GPR_NUM = index_symbol("$GPR_NUM")

# A GPU scheduler's costs, as keys of `subs`.
READ_SHARED_DELAY = index_symbol("$READ_SHARED_DELAY")
WRITE_SHARED_DELAY = index_symbol("$WRITE_SHARED_DELAY")
READ_GLOBAL_DELAY = index_symbol("$READ_GLOBAL_DELAY")
WRITE_GLOBAL_DELAY = index_symbol("$WRITE_GLOBAL_DELAY")
GLOBAL_TO_SHARED_DELAY = index_symbol("$GLOBAL_TO_SHARED_DELAY")
MMA_DELAY = index_symbol("$MMA_DELAY")
VALU_DELAY = index_symbol("$VALU_DELAY")
SHUFFLE_DELAY = index_symbol("$SHUFFLE_DELAY")
SHARED_MEMORY_UNITS = index_symbol("$SHARED_MEMORY_UNITS")
GLOBAL_MEMORY_UNITS = index_symbol("$GLOBAL_MEMORY_UNITS")
MMA_UNITS = index_symbol("$MMA_UNITS")
VALU_UNITS = index_symbol("$VALU_UNITS")
SHUFFLE_UNITS = index_symbol("$SHUFFLE_UNITS")

__all__ = [
    "DEVICE_DIM_0",
    "DEVICE_DIM_1",
    "DEVICE_DIM_2",
    "GET_ITER_ARG",
    "GLOBAL_ADDRESS_SPACE",
    "GLOBAL_MEMORY_UNITS",
    "GLOBAL_TO_SHARED_DELAY",
    "GPR_NUM",
    "MMA_ACC",
    "MMA_DELAY",
    "MMA_LHS",
    "MMA_LHS_SCALE",
    "MMA_RHS",
    "MMA_RHS_SCALE",
    "MMA_SCALE_FP4",
    "MMA_UNITS",
    "READ_GLOBAL_DELAY",
    "READ_SHARED_DELAY",
    "SHARED_ADDRESS_SPACE",
    "SHARED_MEMORY_UNITS",
    "SHUFFLE_DELAY",
    "SHUFFLE_UNITS",
    "THREAD_0",
    "THREAD_1",
    "THREAD_2",
    "VALU_DELAY",
    "VALU_UNITS",
    "WORKGROUP_0",
    "WORKGROUP_1",
    "WORKGROUP_2",
    "WRITE_GLOBAL_DELAY",
    "WRITE_SHARED_DELAY",
    "get_workgroup_symbol",
    "index_symbol",
    "sympy",
]
