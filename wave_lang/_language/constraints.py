"""The constraints that state a kernel's tiling."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from numbers import Integral

import sympy

from wave_lang._language.symbols import IndexExpr, IndexLike, IndexSymbol, with_literals
from wave_lang._location import caller
from wave_lang.errors import ConstraintError

GRID_AXES = 5

MMAType = Enum(
    "MMAType",
    "F32_16x16x16_F16 F32_32x32x8_F16 F32_16x16x32_K8_F16 F32_32x32x16_K8_F16 "
    "I32_16x16x16_I8 I32_32x32x8_I8 F32_16x16x32_F8 F32_32x32x16_F8 F32_16x16x32_K4_F8 "
    "F32_32x32x16_K4_F8 I32_16x16x32_I8 I32_32x32x16_I8 F32_32x32x16_BF16 F32_16x16x32_BF16 "
    "F32_32x32x16_F16 F32_16x16x32_F16 RDNA4_WAVE32_F32_16x16x16_F16 GFX1250_F32_16x16x32_F16",
)


ScaledMMAType = Enum(
    "ScaledMMAType", "F32_16x16x128_F8F6F4 F32_32x32x64_F8F6F4 GFX1250_F32_16x16x128_F8F6F4"
)


class MMAOperand(Enum):
    M = 0
    N = 1
    K = 2


@dataclass(frozen=True)
class GenericDot:
    """As an `mma_type`, a hint to use no matrix cores."""

    out_vec_size: int = 1
    k_vec_size: int = 4
    k_mult: int = 1
    along_dim: MMAOperand = MMAOperand.N


MMAKind = MMAType | ScaledMMAType | GenericDot
MMAHint = MMAKind | Sequence[MMAKind] | None
"""A pair is attention's, for its two matmuls."""


@dataclass
class Constraint:
    """The base of all constraints."""

    def __post_init__(self) -> None:
        self._location = caller()
        if "dim" not in vars(self):
            return
        (dim,) = with_literals([vars(self)["dim"]])
        vars(self)["dim"] = dim
        if not isinstance(dim, sympy.Expr) or (dim.is_number and not dim.is_Integer):
            raise ConstraintError(
                f"the first argument of {type(self).__name__} must be a dimension, not {dim!r}",
                "pass a symbol such as tkl.sym.M",
            )


@dataclass
class WorkgroupConstraint(Constraint):
    """Share `dim` out over grid axis `workgroup_dim`, in tiles of `tile_size`.

    A tile starts at `id * tile_size`, or at `apply_fn(id)`. The axis has enough workgroups to
    cover `dim`, or `iters`. With `primary=False`, another constraint sizes the axis.
    """

    dim: IndexExpr
    tile_size: IndexLike
    workgroup_dim: int
    apply_fn: Callable[[IndexExpr], IndexLike] | None = None
    primary: bool = True
    iters: IndexLike | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_axis(self.workgroup_dim)


@dataclass
class WaveConstraint(Constraint):
    """Split a workgroup's tile of `dim` evenly among waves that take `tile_size` each."""

    dim: IndexExpr
    tile_size: IndexLike
    wave_id: IndexExpr | None = None


@dataclass
class TilingConstraint(Constraint):
    """Step `i` of `iterate(dim)` begins at `start + i * tile_size`.

    There are enough steps to cover `dim`, or `iters`.
    """

    dim: IndexExpr
    tile_size: IndexLike | None = None
    induction_var: IndexExpr | None = None
    iters: IndexLike | None = None
    start: IndexLike = 0


@dataclass
class HardwareConstraint(Constraint):
    """What the author had in mind for a GPU. All of it is a hint but a vector shape of 0.

    Such a dimension has one element in each program.
    """

    threads_per_wave: int
    waves_per_block: Sequence[int] | None = None
    workgroups_per_cluster: Sequence[int] | None = None
    mma_type: MMAHint = MMAType.F32_16x16x16_F16
    vector_shapes: Mapping[IndexExpr, IndexLike] | None = None
    max_bits_per_load: int = 128
    n_service_waves: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        hint = self.mma_type
        for mma_type in hint if isinstance(hint, tuple | list) else [hint]:
            check_mma_type(mma_type)
        shapes = self.vector_shapes or {}
        if not isinstance(shapes, Mapping) or not all(isinstance(d, sympy.Expr) for d in shapes):
            raise ConstraintError(
                f"vector_shapes is {shapes!r}", "map dimensions to sizes, as in {B: 0, M: 16}"
            )


@dataclass
class Assumption(Constraint):
    """A promise about dynamic sizes. Results never depend on it."""

    expr: IndexExpr


@dataclass
class ReorderingConstraint(Constraint):
    """Replace the id of a grid axis, where it places tiles, by an expression of the ids."""

    reordered_equation: IndexExpr
    workgroup_dim: int

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_axis(self.workgroup_dim)


@dataclass
class DeviceConstraint(Constraint):
    """Split `dim` along an axis of the mesh that `torch_op` is given. It changes no result."""

    dim: IndexExpr
    tile_size: IndexLike | None = None
    device_dim: int = 0


@dataclass
class IteratorBindings(Constraint):
    """Names the dimension that each symbol in `source=` and `target=` iterates over."""

    bindings: Mapping[IndexSymbol, IndexExpr]

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.bindings, Mapping) or not all(
            isinstance(symbol, sympy.Symbol) for symbol in self.bindings
        ):
            raise ConstraintError(
                f"the bindings are {self.bindings!r}", "map symbols to dimensions, as in {m: M}"
            )


@dataclass
class SymbolicAlias(Constraint):
    """`source` is shared out like `target`, in tiles of `source_to_target(target's tile size)`."""

    source: IndexExpr
    target: IndexExpr
    source_to_target: Callable[[IndexExpr], IndexLike]

    def __post_init__(self) -> None:
        super().__post_init__()
        dims = (self.source, self.target)
        if not all(isinstance(d, sympy.Expr) for d in dims) or not callable(self.source_to_target):
            raise ConstraintError(
                "a SymbolicAlias takes two dimensions and a function",
                "write it like SymbolicAlias(U, K, lambda size: size / 32)",
            )


@dataclass
class GridConstraint(Constraint):
    """Launch this many workgroups. Every tile then starts at 0, and the kernel places it."""

    grid_size: IndexLike | Sequence[IndexLike]


def _check_axis(axis: object) -> None:
    if not isinstance(axis, Integral) or not 0 <= int(axis) < GRID_AXES:
        raise ConstraintError(
            f"workgroup_dim is {axis!r}", f"choose a grid axis from 0 to {GRID_AXES - 1}"
        )


def check_mma_type(mma_type: object) -> None:
    if mma_type is not None and not isinstance(mma_type, MMAKind):
        raise ConstraintError(f"mma_type is {mma_type!r}", "use a member of tkw.MMAType")
