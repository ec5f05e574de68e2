"""The operations in which a wave's lanes exchange data. Values here are waves by lanes."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np
import torch

from wave_lang._codegen.gpu.simulator.arithmetic import Array
from wave_lang._codegen.gpu.simulator.memory import OURS, fault
from wave_lang._codegen.gpu.simulator.program import Operation, fragment

_FP4 = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0]


@functools.cache
def _table(element: str) -> Array:
    """The value of each pattern of bits."""
    if element == "f4E2M1FN":
        return np.array([*_FP4, *(-x for x in _FP4)])
    dtype = getattr(torch, "float8_" + element[2:].lower())
    return np.array(torch.arange(256, dtype=torch.uint8).view(dtype).double().tolist())


def numbers(x: Array, element: str) -> Array:
    if element == "bf16":
        x = (x.astype("i4") << 16).view("f4")
    return np.asarray(_table(element)[x.view("u1")] if element[:2] in ("f8", "f4") else x, "f8")


def _intrinsic(op: Operation) -> str:
    """IREE's name for an instruction with this layout."""
    stated, element = op.attributes, op.operand_types[0].element.upper()
    shape = "x".join(str(stated[letter]) for letter in "mnk")
    if op.name == "amdgpu.scaled_mfma":
        return f"MFMA_F32_{shape}_F8E5M2"
    family = "MFMA" if op.name == "amdgpu.mfma" else "WMMAR4"
    family = "WMMAR3" if op.operand_types[0].shape == (16,) and family == "WMMAR4" else family
    return f"{family}_{op.types[0].element.upper()}_{shape}_{element}"


def multiply(op: Operation, operands: Sequence[Array]) -> Array:
    a, b, c, *scales = (
        numbers(x, kind.element) for x, kind in zip(operands, op.operand_types, strict=True)
    )
    if scales:
        a, b = a * scales[0][..., None], b * scales[1][..., None]
    intrinsic, lanes, matrices = _intrinsic(op), a.shape[1], []
    for position, x in enumerate((a, b)):
        rows, columns = fragment(intrinsic, position, lanes)
        matrices.append(np.empty((len(x), rows.max() + 1, columns.max() + 1)))
        matrices[-1][:, rows, columns] = x = x.reshape(len(x), lanes, -1)
        if not np.array_equal(matrices[-1][:, rows, columns], x, equal_nan=True):
            raise fault(op, "the halves of a wave give this wmma different operands", OURS)
    rows, columns = fragment(intrinsic, 2, lanes)
    total = (matrices[0] @ matrices[1])[:, rows, columns] + c
    if operands[2].dtype.kind == "i":
        total = total.astype("i8")
    return total.astype(operands[2].dtype)  # type: ignore[no-any-return]


def shuffle(op: Operation, x: Array, offset: Array) -> Array:
    lanes = np.arange(x.shape[1])
    source = offset ^ lanes if "xor" in op.attributes["mode"] else offset
    return np.take_along_axis(x, source % len(lanes), axis=1)


def deal_matrices(rows: Array, count: int, transposed: bool) -> Array:
    """`ldmatrix`: lanes 8i to 8i + 7 have fetched the rows of matrix i."""
    matrices = rows[:, : 8 * count].reshape(len(rows), count, 8, -1)
    matrices = matrices.swapaxes(2, 3) if transposed else matrices
    return matrices.reshape(len(rows), count, 32, -1).swapaxes(1, 2).reshape(len(rows), 32, -1)
