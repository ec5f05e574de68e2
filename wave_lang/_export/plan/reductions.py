"""Gives a GPU's reductions of floats a kernel.

IREE's own take one thread for most lengths, and those in f64 do not compile for NVIDIA's cards.
Needs a module whose other kernels are expanded. Gives one with operators for them.
"""

from __future__ import annotations

import itertools
import json
import math
from collections.abc import Sequence

from wave_lang._codegen.mlir.host import TensorValue
from wave_lang._export.emit.implementations import use_kernel
from wave_lang._export.emit.operators.bridge import bridged_function
from wave_lang._export.emit.operators.tensors import TensorCode
from wave_lang._export.mlir.building import attribute, call, inside, ir, nested
from wave_lang._export.mlir.module import REDUCTION, Module, replace
from wave_lang._export.types import Shape, TorchType
from wave_lang._ir import dtypes, index
from wave_lang._library.reductions import COMBINERS, reduction_operator, tiling

_FEW_TERMS = 16  # which one thread takes as quickly
Groups = Sequence[Sequence[int]]
"""For each axis of a tensor, those of another that it joins."""


def use_reduction_kernels(module: Module) -> bool:
    """Whether there were any."""
    calls = [(op, x) for op in nested(module.operation) if (x := attribute(op, REDUCTION))]
    replaced = [_replace(module, op, *json.loads(x.value)) for op, x in calls]
    return any(replaced)


def _joined(shape: Shape, groups: Groups) -> Shape:
    sizes = ([shape[axis] for axis in group] for group in groups)
    return tuple(None if None in own else math.prod(n or 0 for n in own) for own in sizes)


def _replace(module: Module, op: ir.Operation, dims: list[int], combiner: str = "add") -> bool:
    """Each run of reduced axes takes a kernel, the innermost first."""
    x = whole = op.operands[0]
    kind, dtype = TorchType.of(whole), TorchType.of(op.result).dtype
    shape = kind.shape or ()
    (count,) = _joined(shape, [dims])
    is_long = count is None or count > _FEW_TERMS
    if not (is_long and combiner in COMBINERS and kind.dtype.is_floating_point):
        return False
    axes = list(range(len(shape)))
    runs = [
        list(run) for is_reduced, run in itertools.groupby(axes, dims.__contains__) if is_reduced
    ]
    with inside(op):
        for run in reversed(runs):
            groups = [i for i in axes if i < run[0]], run, [i for i in axes if i > run[-1]]
            x, (rows, length, width) = _reshaped(module, x, whole, groups), _joined(shape, groups)
            given, wanted = (dtypes.FROM_TORCH[y] for y in (TorchType.of(x).dtype, dtype))
            operator = reduction_operator(combiner, given, wanted, tiling(length, width))
            x = use_kernel(operator, [x], TorchType.tensor((rows, width), dtype))
            axes = [*groups[0], *groups[2]]
        replace(op, [_reshaped(module, x, whole, [[axis] for axis in axes])])
    return True


def _reshaped(module: Module, x: ir.Value, whole: ir.Value, groups: Groups) -> ir.Value:
    kinds = TorchType.of(x), TorchType.of(whole)
    shape = _joined(kinds[1].shape or (), groups)

    def body(code: TensorCode, given: list[TensorValue]) -> list[TensorValue]:
        sizes = ((code.variable(code.tensor_size(given[1], i)) for i in own) for own in groups)
        return [code.reshape(given[0], shape, [code.index(index.product(own)) for own in sizes])]

    name = next(module.unused_names("reshape"))
    module.merge(bridged_function(name, kinds, [TorchType.tensor(shape, kinds[0].dtype)], body))
    return call(module.members("func.func")[-1], [x, whole])[0]
