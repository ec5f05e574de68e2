"""`c = a @ b.T`, in the forms that the templates offer."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import sympy

from wave_lang._ir import ops
from wave_lang._ir.dtypes import DataType, bf16, f4e2m1fn, f8e8m0fnu, f16, f32, i8, i32
from wave_lang._ir.graph import op_as, type_of
from wave_lang._jit.kernel import WaveKernel
from wave_lang._language.annotations import Memory, MemoryType
from wave_lang._language.constraints import (
    Constraint,
    GridConstraint,
    MMAHint,
    ReorderingConstraint,
    TilingConstraint,
    WaveConstraint,
    WorkgroupConstraint,
)
from wave_lang._language.ops.atomics import atomic_add
from wave_lang._language.ops.control import set_symbol
from wave_lang._language.ops.loops import iterate
from wave_lang._language.ops.memory import read, write
from wave_lang._language.ops.packed import bitcast, scaled_mma
from wave_lang._language.ops.tiles import broadcast, mma, register, scalar
from wave_lang._language.symbols import IndexExpr, IndexLike, get_workgroup_symbol, sym
from wave_lang._language.tracer import Tile
from wave_lang._library.arguments import check_counts
from wave_lang._library.factory import (
    Dims,
    Parameters,
    Subs,
    block,
    fitted,
    hardware,
    make_kernel,
    plain,
    settings,
    shared_out,
    tensor,
)
from wave_lang._library.indexing import Place, at, load, store
from wave_lang.errors import OptionError

M, N, K = sym.M, sym.N, sym.K
TILES = sympy.ceiling(M / block(M)) * sympy.ceiling(N / block(N))
SCALE_GROUP_SIZE = 32
Step = Callable[[Tile], Tile]


def accumulate(axis: IndexExpr, dims: Dims, step: Step, tag: str | None = None) -> Tile:
    """Takes an f32 accumulator, which begins as zeros, through each tile of `axis`."""
    acc: Tile = iterate(axis, init_args=[register(dims, f32, 0.0)], tag=tag)(step)
    return acc


def sum_over_k(step: Step, dims: Dims = (M, N)) -> Tile:
    return accumulate(K, dims, step, "k_loop")


def mma_of(dtype: DataType | None, a: Tile, b: Tile, acc: Tile, tag: str | None = None) -> Tile:
    """In a model of this dtype, to which a GPU rounds factors that were computed in f32."""
    found = mma(a, b, acc, tag=tag)
    if dtype in (f16, bf16) and type_of(a._node).dtype == f32:
        found._node.target = replace(op_as(ops.Mma, found._node), precision=dtype)
    return found


def grouped(flat: IndexExpr, group: IndexLike) -> tuple[IndexExpr, IndexExpr]:
    """The row and column of a tile, in an order that finishes `group` rows at a time."""
    rows, columns = sympy.ceiling(M / block(M)), sympy.ceiling(N / block(N))
    first, within = flat // (group * columns) * group, flat % (group * columns)
    height = sympy.Max(sympy.Min(rows - first, group), 1)
    return first + within % height, within // height


def grouped_workgroups(group: IndexLike) -> list[Constraint]:
    flat = get_workgroup_symbol(1) * sympy.ceiling(M / block(M)) + get_workgroup_symbol(0)
    return [ReorderingConstraint(place, axis) for axis, place in enumerate(grouped(flat, group))]


def tile_product(
    a: Memory, b: Memory, tile: IndexExpr, group: int, begin: IndexLike = 0
) -> tuple[Tile, Place]:
    """From `begin` along K, with its place in `c`. M and N then count from that place."""
    row, column = grouped(tile, group)
    set_symbol(sym.TOP, scalar(row * block(M), i32))
    set_symbol(sym.LEFT, scalar(column * block(N), i32))
    set_symbol(M, scalar(M - sym.TOP, i32))
    set_symbol(N, scalar(N - sym.LEFT, i32))
    place = {M: sym.TOP + at(M), N: sym.LEFT + at(N), K: begin + at(K)}
    return sum_over_k(lambda x: mma(load(a, [M, K], place), load(b, [N, K], place), x)), place


def take_tiles(
    a: Memory, b: Memory, c: Memory, first: IndexExpr, stride: int, group: int = 1
) -> None:
    @iterate(sym.TILE, [], start=first, condition=sym.TILE < TILES)
    def tiles() -> None:
        acc, place = tile_product(a, b, sym.TILE, group)
        store(acc, c, [M, N], place)
        set_symbol(sym.TILE, scalar(sym.TILE + stride, i32))


@dataclass(frozen=True)
class Gemm:
    shape: Sequence[int]
    mma_type: MMAHint
    tiles: Sequence[int] = (64, 64, 32)
    waves: Sequence[int] = (2, 2)
    dtype: DataType = f16
    output_dtype: DataType = f32
    threads_per_wave: int | None = None
    splits: int | None = None
    """Workgroups share K out in this many parts, and each adds its part to the result."""
    more: Sequence[Constraint] = ()
    is_fitted: bool = False
    """Whether steps along K may be shorter on a target with little shared memory."""

    def __post_init__(self) -> None:
        lengths = {
            "shape": (self.shape, 3),
            "block_shape": (self.tiles, 3),
            "waves": (self.waves, 2),
        }
        for name, (sizes, count) in lengths.items():
            if not isinstance(sizes, Sequence) or len(sizes) != count:
                raise OptionError(f"{name} is {sizes!r}", f"give {', '.join('MNK'[:count])}")
        check_counts(num_splits=self.splits, threads_per_wave=self.threads_per_wave)

    def subs(self, dynamic: Sequence[IndexExpr] = ()) -> Subs:
        sizes, tiles = (dict(zip((M, N, K), x, strict=True)) for x in (self.shape, self.tiles))
        return settings(sizes, tiles, dynamic) | ({sym.S: self.splits} if self.splits else {})

    def made(self, body: Callable[..., None], inputs: Parameters, *more: Constraint) -> WaveKernel:
        step = fitted(block(K)) if self.is_fitted else block(K)
        steps: list[Constraint] = [TilingConstraint(K, step)]
        if self.splits:
            count = sympy.ceiling(K / (block(K) * sym.S))
            start = get_workgroup_symbol(2) * count * block(K)
            steps = [
                WorkgroupConstraint(sym.S, 1, 2),
                TilingConstraint(K, block(K), iters=count, start=start),
            ]
        constraints = [
            *shared_out(M, N),
            *steps,
            *(WaveConstraint(d, block(d) / n) for d, n in zip((M, N), self.waves, strict=True)),
            hardware(self.mma_type, threads=self.threads_per_wave),
            *self.more,
            *more,
        ]
        return make_kernel(body, {**inputs, "c": tensor([M, N], self.output_dtype)}, constraints)

    def _epilogue(self, acc: Tile, c: Memory) -> None:
        (atomic_add if self.splits else write)(acc, c)

    def kernel(self, transposed: bool = False) -> WaveKernel:
        """If `transposed`, K is the first axis of both operands."""

        def gemm(a: Memory, b: Memory, c: Memory) -> None:
            def step(acc: Tile) -> Tile:
                return mma(read(a, tag="read_a"), read(b, tag="read_b"), acc, tag="mma")

            self._epilogue(sum_over_k(step), c)

        a, b = (plain([K, d] if transposed else [d, K], self.dtype, staged=True) for d in (M, N))
        return self.made(gemm, {"a": a, "b": b})

    def operands(self) -> dict[str, MemoryType]:
        return {"a": tensor([M, K], self.dtype, True), "b": tensor([N, K], self.dtype, True)}

    def persistent(self, workgroups: int, group: int = 1) -> WaveKernel:
        """Each of a fixed number of workgroups takes whole tiles in turn."""
        check_counts(group_size_m=group)

        def persistent_gemm(a: Memory, b: Memory, c: Memory) -> None:
            take_tiles(a, b, c, get_workgroup_symbol(0), workgroups, group)

        return self.made(persistent_gemm, self.operands(), GridConstraint(workgroups))

    def scaled(self, shuffled: Sequence[str] = (), one_scale_a_row: bool = False) -> WaveKernel:
        """Of MXFP4. The `shuffled` parameters come in the orders that `mxfp_utils` makes."""
        bytes_, groups = K / 2, K / SCALE_GROUP_SIZE
        dims = {"a": [M, bytes_], "a_scale": [M, groups], "b": [N, bytes_], "b_scale": [N, groups]}
        m, n, k = self.shape
        if shuffled and (k % 256 or n % 32 or ("a_scale" in shuffled and m % 32)):
            raise OptionError(
                f"the shape {tuple(self.shape)} cannot be preshuffled",
                "make K a multiple of 256, and M and N multiples of 32",
            )

        def fetch(name: str, memory: Memory) -> Tile:
            (row, column), is_scale = dims[name], name.endswith("scale")
            if name in shuffled:
                position = _shuffled_scale if is_scale else _shuffled_byte
                flat = position(at(row), at(column), column)
                tile = load(memory, dims[name], {row: flat // column, column: flat % column})
            else:
                tile = broadcast(read(memory, tag=f"read_{name}"), dims[name])
            return bitcast(tile, f8e8m0fnu if is_scale else f4e2m1fn)

        def scaled_gemm(c: Memory, **inputs: Memory) -> None:
            def step(acc: Tile) -> Tile:
                a, a_scale, b, b_scale = (fetch(name, inputs[name]) for name in dims)
                return scaled_mma(a, a_scale, b, b_scale, acc, tag="scaled_mma")

            self._epilogue(sum_over_k(step), c)

        inputs = {name: tensor(dims[name], i8, staged=True) for name in dims}
        if one_scale_a_row:
            inputs["a_scale"] = plain([M], i8)
        return self.made(scaled_gemm, inputs)


def _linearize(*coordinates: tuple[IndexExpr, IndexLike]) -> IndexExpr:
    """The flat position of coordinates, each with the size of its axis."""
    flat = 0
    for coordinate, size in coordinates:
        flat = flat * size + coordinate
    return flat


def _shuffled_byte(n: IndexExpr, k: IndexExpr, length: IndexExpr) -> IndexExpr:
    return _linearize((n // 16, 1), (k // 16, length / 16), (n % 16, 16), (k % 16, 16))


def _shuffled_scale(m: IndexExpr, k: IndexExpr, length: IndexExpr) -> IndexExpr:
    outer = (m // 32, 1), (k // 8, length / 8)
    return _linearize(*outer, (k % 4, 4), (m % 16, 16), (k // 4 % 2, 2), (m // 16 % 2, 2))
