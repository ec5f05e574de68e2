"""Sizes far above real use, past which a kernel would exhaust the time, the memory or the stack."""

from __future__ import annotations

import math
from collections.abc import Sequence

from torch import fx

from wave_lang._ir import ops
from wave_lang._ir.graph import location_of, op_of, type_of, walk, walk_nested
from wave_lang._ir.index import Call, Expr
from wave_lang._ir.kernel import Kernel
from wave_lang._ir.types import Parameter
from wave_lang._location import Location
from wave_lang.errors import ConstraintError, KernelError, SignatureError

OPERATIONS = 100_000
NESTING = 100
GPU_LOOPS = 20  # each one doubles the time to place barriers
EXPRESSION_DEPTH = 100
EXPRESSION_FACTORS = 100_000
POWER = 1024
TILE = 1 << 62  # to which an extent can be added in 64 bits
ELEMENTS = 1 << 28
UNCUT, GPU_UNCUT = 1 << 25, 1 << 20  # what a thread's scratch, and a workgroup's registers, hold
PARAMETERS = 64  # IREE's limit on bindings, and the launcher's
AXES = 500  # the launcher has room for their sizes and strides


def check_trace(operations: int, depth: int) -> None:
    if operations > OPERATIONS:
        raise KernelError(
            f"the kernel unrolls to more than {OPERATIONS:,} operations, which is the limit",
            "loop with tkw.iterate in place of Python's for or while, or split the kernel",
        )
    if depth > NESTING:
        raise KernelError(
            f"loops and conditionals are nested more than {NESTING} deep, which is the limit",
            "join conditions with &, and put loops one after another",
        )


def too_deep(at: Location | None) -> KernelError:
    return KernelError(
        f"an expression is nested more than {EXPRESSION_DEPTH} deep, which is the limit",
        "compute it in steps with tkw.apply_expr; read a table from a tensor, not a Piecewise",
        at,
    )


def too_long(at: Location | None) -> KernelError:
    return KernelError(
        f"multiplied out, an expression has more than {EXPRESSION_FACTORS:,} factors "
        f"or a power above {POWER:,}, which are the limits",
        "compute it in steps with tkw.apply_expr",
        at,
    )


def bounded(expr: Expr, at: Location | None) -> Expr:
    """The expression, if it is within the limits."""
    if len(expr.text) > EXPRESSION_DEPTH:
        level, count = [expr], 0
        for _ in range(EXPRESSION_DEPTH + 1):
            atoms = [atom for own in level for monomial, _ in own.terms for atom in monomial]
            if (count := count + len(atoms)) > EXPRESSION_FACTORS:
                raise too_long(at)
            if not (level := [x for atom in atoms if isinstance(atom, Call) for x in atom.args]):
                return expr
        raise too_deep(at)
    return expr


def check_parameters(name: str, parameters: Sequence[Parameter], at: Location | None) -> None:
    if len(parameters) > PARAMETERS:
        raise SignatureError(
            f"with its logs and checks, {name} has {len(parameters)} parameters, "
            f"and the limit is {PARAMETERS}",
            "stack some of the tensors, or log fewer values",
            at,
        )
    if (axes := sum(len(getattr(p, "dims", [None])) for p in parameters)) > AXES:
        raise SignatureError(
            f"the parameters of {name} have {axes} axes in all, and the limit is {AXES}",
            "flatten the axes that the kernel treats alike",
            at,
        )


def check_for_interpreter(kernel: Kernel) -> None:
    """It holds every tile whole, for all the waves of a workgroup."""
    waves = math.prod(dim.waves for dim in kernel.dimensions.values())
    for node in walk(kernel.body):
        dims = [kernel.dimensions[d] for d in (type_of(node).dims if node.meta["type"] else ())]
        if dims and (size := waves * math.prod(dim.tile for dim in dims)) > ELEMENTS:
            widest = max(dims, key=lambda dim: dim.tile * dim.waves)
            raise ConstraintError(
                f"a workgroup's tile has {size:,} elements, "
                f"and the limit in the interpreter is {ELEMENTS:,}",
                f"make the tile of {widest.name} smaller, with a loop if need be",
                location_of(node),
            )


def check_for_gpu(body: fx.Graph) -> None:
    for node, around in walk_nested(body):
        loops = (x for x in (*around, node) if isinstance(op_of(x), ops.Loop))
        if len(around) >= GPU_LOOPS and len(list(loops)) > GPU_LOOPS:
            raise KernelError(
                f"loops and conditionals with results are nested more than {GPU_LOOPS} deep, "
                "which is the limit on a GPU",
                "choose values with tkw.select, and put loops one after another",
                location_of(node),
            )
