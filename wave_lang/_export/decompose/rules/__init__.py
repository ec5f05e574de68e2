"""PyTorch's operators in terms of simpler ones, where its own decompositions do not serve.

A rule is plain PyTorch code, which `tracer.py` records. It returns NotImplemented to leave a use to
PyTorch's decomposition, or as it is if the operator is basic.
"""

from wave_lang._export.decompose.rules import (
    convolution,
    factorisations,
    indexing,
    linalg,
    pointwise,
    pooling,
    reductions,
    sampling,
    shapes,
    sorting,
    special,
    spectral,
)
from wave_lang._export.decompose.rules.common import RULES

__all__ = [
    "RULES",
    "convolution",
    "factorisations",
    "indexing",
    "linalg",
    "pointwise",
    "pooling",
    "reductions",
    "sampling",
    "shapes",
    "sorting",
    "special",
    "spectral",
]
