"""Layer normalisation."""

from __future__ import annotations

import math

from torch.fx import Node

from wave_lang.library.norms import layer_norm_operator
from wave_lang.rewrites.editing import Replacement, arguments, common_dtype, is_fixed


def rewrite_layer_norm(node: Node) -> None:
    given = arguments(node)
    x, weight, bias, shape = (given[k] for k in ("input", "weight", "bias", "normalized_shape"))
    dtype = common_dtype(x, weight, bias)
    if dtype is None or not is_fixed(*shape):
        return
    operator = layer_norm_operator(dtype, weight is not None, bias is not None, given["eps"])
    new, width = Replacement(node), math.prod(shape)
    affine = [p if len(shape) == 1 else new.reshape(p, [width]) for p in (weight, bias) if p]
    result = new.call(operator.overload, new.as_rows(x, width), *affine)
    new.finish(new.reshape(result, new.sizes(x)))
