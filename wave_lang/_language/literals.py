"""Mistakes with dimensions that are written as numbers, as in `Memory[N, 3]`."""

from collections.abc import Sequence

from wave_lang._ir import ops
from wave_lang._ir.graph import domain_of, location_of, op_of, operands_of, type_of, walk
from wave_lang._ir.types import show
from wave_lang._language.constraints import Constraint
from wave_lang._language.recording import Recording
from wave_lang._language.symbols import dim_name, literal_size
from wave_lang.errors import ConstraintError, ShapeError


def check_literals(trace: Recording, constraints: Sequence[Constraint]) -> None:
    literals = {
        name: size
        for name, (dim, _) in trace.symbolic_dims.items()
        if (size := literal_size(dim)) is not None
    }
    constrained = set()
    for constraint in constraints:
        if (dim := getattr(constraint, "dim", None)) is None or literal_size(dim) is None:
            continue
        constrained.add(dim_name(dim))
        if dim_name(dim) not in literals:
            raise ConstraintError(
                f"the first argument of {type(constraint).__name__} must be a dimension, "
                f"and the kernel has none of size {dim}",
                "pass a symbol such as tkl.sym.M",
                constraint._location,
            )
    if not literals:
        return
    nodes = list(walk(trace.graph))
    used = constrained.union(*map(domain_of, nodes))
    for node in nodes:
        op, at = op_of(node), location_of(node)
        if isinstance(op, ops.Iterate) and op.axis in literals.keys() - used:
            raise ShapeError(
                f"iterate walks the tiles of a dimension, and no tile has one of size {op.axis}",
                f"to repeat its body, write a Python loop over range({op.axis})",
                at,
            )
        if isinstance(op, ops.ReductionLike) and (op.dim, at) in trace.named_by_size:
            dims = type_of(operands_of(node)[0]).dims
            if sum(literals.get(dim) == literals[op.dim] for dim in dims) > 1:
                raise ShapeError(
                    f"dim={op.dim} is ambiguous, as the tile has the dimensions {show(dims)}",
                    "take the dimension from its tensor, as in dim=x.shape[-1]",
                    at,
                )
