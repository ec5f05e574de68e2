"""Makes kernels and operators whose parameters depend on the variant."""

import inspect
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import sympy
from torch import Tensor

from wave_lang._ir.dtypes import DataType
from wave_lang._jit.kernel import WaveKernel
from wave_lang._language.annotations import (
    Annotation,
    ExactLayout,
    Memory,
    MemoryLayout,
    MemoryType,
)
from wave_lang._language.constraints import (
    Constraint,
    HardwareConstraint,
    MMAHint,
    WorkgroupConstraint,
)
from wave_lang._language.definition import Definition
from wave_lang._language.symbols import (
    MOST_TILE,
    SHARED_ADDRESS_SPACE,
    IndexExpr,
    IndexLike,
    index_symbol,
    sym,
)
from wave_lang._torch.operator import KernelOperator
from wave_lang.errors import OptionError

Declaration = tuple[Sequence[str | IndexExpr], DataType]
Dims = Sequence[IndexExpr]
Subs = dict[IndexExpr, IndexLike]
Parameters = Mapping[str, Annotation | None]
"""A kernel's annotations. One that is None is left out."""


def tensor(dims: Dims, dtype: DataType, staged: bool = False) -> MemoryType:
    """An annotation whose sizes are checked, however the tensor is indexed."""
    return any_length(dims, dtype, ExactLayout(dims), staged)


def any_length(
    dims: Dims,
    dtype: DataType,
    shape: MemoryLayout | Sequence[IndexLike | None] | None = None,
    staged: bool = False,
) -> MemoryType:
    """An annotation for a tensor of this shape, but for its first size."""
    layout = shape if isinstance(shape, MemoryLayout) else MemoryLayout(shape or dims)
    space = [sym.ADDRESS_SPACE] * staged
    return Memory.__class_getitem__((*dims, *space, dtype, layout))


def plain(dims: Dims, dtype: DataType, staged: bool = False) -> MemoryType:
    return Memory.__class_getitem__((*dims, *[sym.ADDRESS_SPACE] * staged, dtype))


def block(dim: IndexExpr) -> IndexExpr:
    """The symbol of a dimension's tile size. Wave's `N_Q` is named `N_D`."""
    return index_symbol("BLOCK_" + {"N_D": "N_Q"}.get(dim.name, dim.name))


def fitted(size: IndexLike, waves: int = 1) -> IndexExpr:
    """The tile size, or a smaller one for as many waves where the target has less room."""
    return sympy.Min(size, sympy.ceiling(MOST_TILE / waves) * waves)


def shared_out(*dims: IndexExpr) -> list[Constraint]:
    return [WorkgroupConstraint(dim, block(dim), axis) for axis, dim in enumerate(dims)]


def hardware(mma_type: MMAHint, units: Dims = (), threads: int | None = None) -> Constraint:
    last = mma_type[-1] if isinstance(mma_type, tuple | list) else mma_type
    is_narrow = getattr(last, "name", "").startswith(("RDNA", "GFX12"))
    shapes = dict.fromkeys(units, 0)
    return HardwareConstraint(threads or (32 if is_narrow else 64), None, None, last, shapes)


def settings(
    sizes: Mapping[IndexExpr, IndexLike | None],
    tiles: Mapping[IndexExpr, IndexLike],
    dynamic: Iterable[IndexExpr] = (),
) -> Subs:
    """The `subs` of a template."""
    static = {dim: size for dim, size in sizes.items() if dim not in set(dynamic)}
    for dim in (dim for dim, size in static.items() if size is None):
        raise OptionError(f"the shape gives no size for {dim}", "fill in that field of the shape")
    blocks = {block(dim): size for dim, size in tiles.items()}
    return {sym.ADDRESS_SPACE: SHARED_ADDRESS_SPACE, **blocks, **static}


def definition(
    name: str, body: Callable[..., None], parameters: Parameters, constraints: Sequence[Constraint]
) -> Definition:
    present = {name: annotation for name, annotation in parameters.items() if annotation}

    def kernel(*arguments: object) -> None:
        body(**dict(zip(present, arguments, strict=True)))

    signature = [
        inspect.Parameter(name, inspect.Parameter.POSITIONAL_ONLY, annotation=annotation)
        for name, annotation in present.items()
    ]
    kernel.__name__ = name
    kernel.__signature__ = inspect.Signature(signature)  # type: ignore[attr-defined]
    return Definition(kernel, constraints, {})


def make_kernel(
    body: Callable[..., None], parameters: Parameters, constraints: Sequence[Constraint]
) -> WaveKernel:
    """`body` takes the parameters by keyword."""
    return WaveKernel(definition(body.__name__, body, parameters, constraints), {})


def make_operator(
    body: Callable[..., None],
    reference: Callable[..., object] | None,
    parameters: Mapping[str, Declaration | None],
    constraints: Sequence[Constraint] = (),
    *,
    subs: Mapping[str, int] | None = None,
    aliases: Mapping[str, IndexExpr] | None = None,
    updated: Collection[str] = (),
    name: str | None = None,
) -> KernelOperator:
    """Both functions take the parameters that are not None, by keyword. Results come last.

    A dimension is an expression, or the name of a symbol or of one of the `aliases`.
    """

    def dim(x: str | IndexExpr) -> IndexExpr:
        return (aliases or {}).get(x) or index_symbol(x) if isinstance(x, str) else x

    present = {key: plain(list(map(dim, x[0])), x[1]) for key, x in parameters.items() if x}

    def positional_reference(*inputs: Tensor) -> object:
        assert reference is not None
        return reference(**dict(zip(present, inputs, strict=False)))

    own = definition(name or body.__name__, body, present, constraints)
    return KernelOperator(own, subs or {}, None, reference and positional_reference, updated)


def make_cpu_operator(*args: Any, **options: Any) -> KernelOperator:
    """One that writes all of its results, and whose reference takes its place on a GPU."""
    found = make_operator(*args, **options)
    found.is_for_cpus = found.writes_all = True
    return found
