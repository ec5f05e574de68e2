"""PyTorch's operators in terms of simpler ones, where its own decompositions do not serve.

A rule is plain PyTorch code, which `tracer.py` records. It returns NotImplemented to leave a use to
PyTorch's decomposition, or as it is if the operator is a primitive. As in PyTorch's own signatures,
an `int` may be a `SymInt`, and a `float` any scalar.
"""

from wave_lang._export.decompose.rules import (  # noqa: F401
    attention,
    convolution,
    factorisations,
    histograms,
    indexing,
    linalg,
    loops,
    pointwise,
    pooling,
    reductions,
    sampling,
    shapes,
    sorting,
    special,
    spectral,
    vision,
)
from wave_lang._export.decompose.rules.common import rule_for, rule_table

__all__ = ["rule_for", "rule_table"]
