"""From constraints, and defaults for those left out, to a grid and a tile for each dimension."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

import sympy
from torch import fx

from wave_lang._codegen import limits
from wave_lang._codegen.passes import dependence
from wave_lang._codegen.passes.placement import Follower, place
from wave_lang._ir import index, ops
from wave_lang._ir.graph import axes_of, domain_of, location_of, op_of, walk, walk_nested
from wave_lang._ir.index import Expr
from wave_lang._ir.kernel import Dimension, workgroup_id
from wave_lang._language.constraints import (
    Constraint,
    GridConstraint,
    HardwareConstraint,
    IteratorBindings,
    ReorderingConstraint,
    SymbolicAlias,
    TilingConstraint,
    WaveConstraint,
    WorkgroupConstraint,
)
from wave_lang._language.recording import Recording
from wave_lang._language.symbols import (
    LANE,
    THREAD_IDS,
    IndexExpr,
    IndexLike,
    Resolver,
    dim_name,
    get_workgroup_symbol,
    scale_of,
)
from wave_lang._location import Location
from wave_lang.errors import ConstraintError, MissingSymbolError, UnsupportedError

DEFAULT_TILE = 64
_RANKS = 1024

PerDim = TypeVar("PerDim", WorkgroupConstraint, WaveConstraint, TilingConstraint)
Sizing = WorkgroupConstraint | WaveConstraint | TilingConstraint
Leader = tuple[str, Callable[[IndexExpr], IndexLike]]
"""The dimension whose tiling another takes, and the other's tile size for each of its own."""


def _by_dim(constraints: Sequence[Constraint], kind: type[PerDim]) -> dict[str, PerDim]:
    found: dict[str, PerDim] = {}
    for constraint in constraints:
        if isinstance(constraint, kind):
            dim = dim_name(constraint.dim)
            if found.setdefault(dim, constraint) != constraint:
                raise ConstraintError(
                    f"{dim} has two different {kind.__name__}s", "keep one", constraint._location
                )
    return found


class Tiling:
    def __init__(
        self, constraints: Sequence[Constraint], resolver: Resolver, at: Location | None
    ) -> None:
        for constraint in constraints:
            if not isinstance(constraint, Constraint):
                raise ConstraintError(
                    f"the constraints include {constraint!r}",
                    "give a flat list of constraints, such as tkw.WorkgroupConstraint(M, 64, 0)",
                    at,
                )
        self.resolver = resolver
        self.workgroups = _by_dim(constraints, WorkgroupConstraint)
        self.waves = _by_dim(constraints, WaveConstraint)
        self.loops = _by_dim(constraints, TilingConstraint)
        hardware = [c for c in constraints if isinstance(c, HardwareConstraint)]
        if len(hardware) > 1:
            raise ConstraintError(
                "a kernel has two HardwareConstraints", "keep one", hardware[1]._location
            )
        self.hardware = hardware[0] if hardware else None
        self.threads_per_wave, self.mma_type = None, None
        self.vector_shapes: dict[str, IndexExpr] = {}
        if self.hardware:
            threads, at = self.hardware.threads_per_wave, self.hardware._location
            self.threads_per_wave = resolver.count(threads, "threads_per_wave", at)
            hint = self.hardware.mma_type
            hint = hint[-1] if hint and isinstance(hint, tuple | list) else hint
            self.mma_type = str(hint) if hint else None
            shapes = self.hardware.vector_shapes or {}
            self.vector_shapes = {dim_name(d): resolver.expand(n) for d, n in shapes.items()}
        self.batch_dims = {dim for dim, size in self.vector_shapes.items() if size == 0}
        bindings = (c.bindings for c in constraints if isinstance(c, IteratorBindings))
        self.iterators = {symbol: dim for binding in bindings for symbol, dim in binding.items()}
        self._reorderings = [c for c in constraints if isinstance(c, ReorderingConstraint)]
        self._aliases = {dim_name(c.source): c for c in constraints if isinstance(c, SymbolicAlias)}
        for name, alias in self._aliases.items():
            if self.sizing(name) or not self.sizing(dim_name(alias.target)):
                raise ConstraintError(
                    f"{name} cannot be shared out like {alias.target}",
                    f"give {alias.target} the constraints that tile it, and {name} none",
                    alias._location,
                )
        self.functions = [c.apply_fn for c in self.workgroups.values() if c.apply_fn]
        """The author's, which `apply` calls."""
        self.functions += (alias.source_to_target for alias in self._aliases.values())
        self._grid = next((c for c in constraints if isinstance(c, GridConstraint)), None)
        self._followers: dict[str, Leader] = {}
        self.supplied: dict[str, int] = {}
        """The default tile of each dimension that gets a grid axis without asking for one."""
        self._uncut: dict[str, str] = {}
        """The dimensions that one tile holds because of a dependence, each with its memory."""
        self._ranks: set[str] = set()
        """Those of a `topk`, which are shared out only if they have no bound."""

    def sizing(self, dim: str) -> Sizing | None:
        """The constraint that sizes a program's tile."""
        return self.loops.get(dim) or self.waves.get(dim) or self.workgroups.get(dim)

    def is_tiled(self, dim: str) -> bool:
        return self.sizing(dim) is not None

    def is_cut(self, dim: str) -> bool:
        """Whether a tile may hold only a part of it."""
        return self.is_tiled(dim) or dim in {*self._followers, *self.supplied, *self.batch_dims}

    def _leader(self, dim: sympy.Expr) -> Leader | None:
        if alias := self._aliases.get(dim_name(dim)):
            return dim_name(alias.target), alias.source_to_target
        factor, leader = scale_of(dim)
        if self.sizing(dim_name(dim)) or not self.sizing(dim_name(leader)):
            return None
        return dim_name(leader), lambda size: size * factor

    def follows_with_one_element(self, dim: sympy.Expr) -> bool:
        leader = self._leader(dim)
        sizing = leader and self.sizing(leader[0])
        if not leader or not sizing:
            return False
        return self.resolver.index(leader[1](sympy.sympify(_size(sizing)))) == index.ONE

    def step_size(self, axis: str) -> Expr:
        if constraint := self.loops.get(axis):
            return self.resolver.index(_size(constraint), constraint._location)
        return index.wrap(1 if axis in self.batch_dims else DEFAULT_TILE)

    def steps(self, axis: str, extent: Expr) -> tuple[Expr, Expr]:
        """Where a loop begins, and its number of tiles, with the symbols that are set by now."""
        start, count = index.ZERO, index.ceildiv(extent, self.step_size(axis))
        if constraint := self.loops.get(axis):
            start = self.resolver.index(constraint.start, constraint._location)
            if constraint.iters is not None:
                count = self.resolver.index(constraint.iters, constraint._location)
        return start, count

    def unit_dims(self) -> frozenset[str]:
        sizing = filter(None, map(self.sizing, {*self.loops, *self.waves, *self.workgroups}))
        ones = (c for c in sizing if self.resolver.index(_size(c), c._location) == index.ONE)
        return frozenset(self.batch_dims.union(dim_name(c.dim) for c in ones))

    def following_dims(self) -> frozenset[str]:
        """Unit dimensions on an axis that another sizes, such as the shared heads of GQA.

        Their coordinate is the other's, which a mapping brings into range, so they have no mask.
        """
        return self.unit_dims() & {dim for dim, c in self.workgroups.items() if not c.primary}

    def complete(self, trace: Recording) -> None:
        """Supply what is left out, unless both workgroups and hardware are constrained."""
        is_whole = bool(self.hardware and self.workgroups) or self._grid is not None
        self._complete_loops(trace, is_whole)
        for dim in sorted(_used_dims(trace)):
            if leader := self._leader(trace.symbolic(dim)):
                self._followers[dim] = leader
        if not is_whole and not trace.allocations:
            self._supply_grid(trace)

    def _complete_loops(self, trace: Recording, is_whole: bool) -> None:
        nodes = list(walk_nested(trace.graph))
        iterated = {op.axis: n for n, _ in nodes if isinstance(op := op_of(n), ops.Iterate)}
        for dim, node in iterated.items():
            if dim in self.loops:
                continue
            if is_whole or dim in self.workgroups:
                raise ConstraintError(
                    f"{dim} is iterated but has no TilingConstraint",
                    f"add tkw.TilingConstraint({dim}, 32) to the constraints",
                    location_of(node),
                )
            size = 1 if dim in self.batch_dims else DEFAULT_TILE
            if dim in self.batch_dims or not self._keep_in_one_step(dim, trace):
                self.loops[dim] = TilingConstraint(trace.symbolic(dim), size)
            for other, loops in nodes:
                touches = isinstance(op_of(other), ops.Access) and dim in domain_of(other)
                if touches and dim not in axes_of(loops):
                    raise ConstraintError(
                        f"{dim} is iterated, so outside the loop this reaches only its first tile",
                        f"move it into a tkw.iterate({dim}, ...) loop",
                        location_of(other),
                    )
        for dim, constraint in self.loops.items():
            if dim not in {*iterated, *trace.walked} and dim in _used_dims(trace):
                raise ConstraintError(
                    f"{dim} has a TilingConstraint, but the kernel never iterates over it",
                    f"loop with @tkw.iterate({dim}, init_args=[...]), or drop the constraint",
                    constraint._location,
                )

    def _keep_in_one_step(self, dim: str, trace: Recording) -> bool:
        """Gives the loops over `dim` one step, if the size of their steps would change a result."""
        loops = {
            node: op
            for node in walk(trace.graph)
            if isinstance(op := op_of(node), ops.Iterate) and op.axis == dim
        }
        if any(op.step != 1 for op in loops.values()):
            return False
        scaled = (d for d, (x, _) in trace.symbolic_dims.items() if dim_name(scale_of(x)[1]) == dim)
        moving = {dim, *scaled}
        for loop in loops.values():
            if memory := dependence.reordered_by_steps(loop, moving):
                self._uncut |= dict.fromkeys(moving, memory)
                for node, op in loops.items():
                    node.target = replace(op, count=index.minimum(op.count, 1))
                return True
        return False

    def _supply_grid(self, trace: Recording) -> None:
        """Shares out what every write has, if nothing reduces it and no data passes along it."""
        nodes = list(walk(graph := trace.graph))
        written = [domain_of(n) for n in nodes if isinstance(op_of(n), ops.Store)]
        operations = list(map(op_of, nodes))
        reduced = {op.dim for op in operations if isinstance(op, ops.ReductionLike)}
        for op in (x for x in operations if isinstance(x, ops.Take)):
            # Each share of a reshaped tile would need all of its source.
            named = map(ops.coordinates_in, op.expressions() if op.must_hit else ())
            reduced.update(op.reduced_dims, *named)
        reduced |= {*self._followers, *self._uncut, LANE}
        everywhere = (d for d in ops.union(*written) if all(d in dims for dims in written))
        free = {d for d in everywhere if not self.sizing(d)} - reduced - self.batch_dims
        self._uncut |= dependence.dependent_dims(graph, free)
        self._ranks = free & {op.into for op in operations if isinstance(op, ops.PartialSort)}
        free -= self._ranks
        inner = {dim for dims in written for dim in dims[-2:]}
        for dim in reversed(ops.union(*written)):
            if dim in free and dim not in self._uncut:
                is_single = bool(self._uncut) and trace.extent(dim) == index.ONE
                self.supplied[dim] = DEFAULT_TILE if dim in inner and not is_single else 1
            elif dim in self.batch_dims and not self.sizing(dim):
                self.supplied[dim] = 1

    def untiled_symbols(self, trace: Recording) -> frozenset[str]:
        tiled = {*self.workgroups, *self.loops, *self.supplied, *self.batch_dims}
        tiled |= self._followers.keys()
        return index.variables_in(map(trace.extent, _used_dims(trace) - tiled))

    def tile_sizing_symbols(self, trace: Recording) -> frozenset[str]:
        sizings: list[Sizing] = [
            *self.workgroups.values(),
            *self.waves.values(),
            *self.loops.values(),
        ]
        exprs = [self.resolver.index(_size(c)) for c in sizings]
        exprs += (size for buffer in trace.allocations.values() for size in buffer.shape)
        for op in map(op_of, walk(trace.graph)):
            if isinstance(op, ops.ReductionLike) and op.dim in self.workgroups:
                exprs.append(trace.extent(op.dim))
        return index.variables_in(exprs)

    def apply(
        self, trace: Recording, dynamic: Collection[str], largest: Mapping[str, int]
    ) -> tuple[dict[str, Dimension], tuple[Expr, ...], fx.Graph]:
        """The dimensions, the grid, and the graph with its loops' counts filled in."""
        for dim, wave in self.waves.items():
            if dim not in self.workgroups:
                raise ConstraintError(
                    f"{dim} has a WaveConstraint but no WorkgroupConstraint to split",
                    f"add tkw.WorkgroupConstraint({dim}, tile_size, axis)",
                    wave._location,
                )
        tiled: list[Sizing] = [*self.workgroups.values(), *self.loops.values()]
        for constraint in tiled:
            trace.dims([constraint.dim], "the constraint", constraint._location)
        grid = self._declared_grid(trace)
        unbounded = set(dynamic).difference(largest)
        ranks = (dim for dim in sorted(self._ranks) if trace.extent(dim).variables & unbounded)
        self.supplied |= dict.fromkeys(ranks, _RANKS)
        dimensions = {}
        leaders = (leader for leader, _ in self._followers.values())
        for name in sorted({*_used_dims(trace), *self.workgroups, *leaders} - {*self._followers}):
            dimensions[name] = self._dimension(name, trace, dynamic, largest)
        for name, tile in self.supplied.items():
            axis = len(grid)
            start = workgroup_id(axis) * tile
            dimensions[name] = replace(dimensions[name], axis=axis, start=start)
            grid.append(index.ceildiv(dimensions[name].extent, tile))

        followers = {name: self._follower(name, trace, dimensions) for name in self._followers}
        for name, follower in followers.items():
            size = index.wrap(follower.tile)
            dimensions[name] = Dimension(name, size, follower.tile, size)
        return dimensions, tuple(grid), place(trace.graph, dimensions, followers)

    def _follower(
        self, name: str, trace: Recording, dimensions: Mapping[str, Dimension]
    ) -> Follower:
        (leader, size_for), at = self._followers[name], trace.symbolic_dims[name][1]
        dim = dimensions[leader]

        def follow(size: int) -> int:
            what = f"the tile size of {name}, for a tile of {size} in {leader},"
            return self.resolver.count(size_for(sympy.Integer(size)), what, at)

        start = index.ZERO
        if leader in self.workgroups:
            size = self._count(self.workgroups[leader])
            start = dim.start * follow(size) // size
        stride = follow(dim.wave_stride) if dim.waves > 1 else 0
        return Follower(leader, follow(dim.tile), start, stride)

    def _declared_grid(self, trace: Recording) -> list[Expr]:
        if self._grid:
            sizes = self._grid.grid_size
            sizes = sizes if isinstance(sizes, Sequence) else [sizes]
            return [index.maximum(self.resolver.index(n, self._grid._location), 0) for n in sizes]
        counts: dict[int, Expr] = {}
        for dim, constraint in sorted(self.workgroups.items(), key=lambda x: not x[1].primary):
            axis, at = constraint.workgroup_dim, constraint._location
            if constraint.primary == (axis in counts):
                raise ConstraintError(
                    f"grid axis {axis} is sized by "
                    + ("two WorkgroupConstraints" if constraint.primary else "no constraint"),
                    f"give {dim} an axis of its own, or make exactly one of them primary",
                    at,
                )
            if constraint.primary:
                count = index.ceildiv(trace.extent(dim), self._count(constraint))
                if constraint.iters is not None:
                    count = index.maximum(self.resolver.index(constraint.iters, at), 0)
                if any(name.startswith("$") for name in count.variables):
                    raise ConstraintError(
                        f"the size of grid axis {axis} depends on a workgroup id",
                        "compute it from tensor sizes alone, with iters=",
                        at,
                    )
                counts[axis] = count
        return [counts.get(axis, index.ONE) for axis in range(max(counts, default=-1) + 1)]

    def _count(self, constraint: Sizing) -> int:
        what = f"the tile size in the {type(constraint).__name__} of {constraint.dim}"
        size = self.resolver.count(_size(constraint), what, constraint._location)
        if size > limits.TILE:
            raise ConstraintError(
                f"{what} is {size:,}, and the limit is 2**62",
                "make it smaller",
                constraint._location,
            )
        return size

    def _dimension(
        self, name: str, trace: Recording, dynamic: Collection[str], largest: Mapping[str, int]
    ) -> Dimension:
        extent = trace.extent(name)
        if sizing := self.sizing(name):
            tile = self._count(sizing)
            if name in self.batch_dims and name not in self.loops:
                tile = 1
            elif name in self.batch_dims and tile > 1:
                raise ConstraintError(
                    f"{name} has steps of {tile}, but its vector shape of 0 leaves it one element",
                    "make the tile size 1, or the vector shape more than 0",
                    sizing._location,
                )
        elif name in self.supplied or name in self.batch_dims:
            tile = self.supplied.get(name, 1)
        else:
            tile = self._whole(name, trace, dynamic, largest)
        # An extent that only `set_symbol` gives is in the bounds that follow it, and nowhere else.
        extent = extent.substitute(dict.fromkeys(set(trace.lets).difference(dynamic), 0))
        dim = Dimension(name, extent, tile, index.wrap(tile))
        if name not in self.workgroups:
            return dim
        group = self.workgroups[name]
        axis, size = group.workgroup_dim, self._count(group)
        start = workgroup_id(axis) * size
        if group.apply_fn is not None:
            start = self.resolver.index(group.apply_fn(get_workgroup_symbol(axis)), group._location)
        reordered = {}
        for reordering in self._reorderings:
            new_id = self.resolver.index(reordering.reordered_equation, reordering._location)
            reordered[str(workgroup_id(reordering.workgroup_dim))] = new_id
        dim = replace(dim, axis=axis, start=start.substitute(reordered))
        dim = self._with_waves(dim, size) if name in self.waves else dim
        return replace(dim, axis=None, start=index.ZERO) if self._grid else dim

    def _whole(
        self, name: str, trace: Recording, dynamic: Collection[str], largest: Mapping[str, int]
    ) -> int:
        _, at = trace.symbolic_dims[name]
        extent = trace.extent(name)
        for symbol in sorted(extent.variables.difference(dynamic)):
            raise MissingSymbolError(f"{symbol} has no value", f"give {symbol} in subs", at)
        most = extent.interval({symbol: (0, n) for symbol, n in largest.items()})[1]
        if math.isinf(most) and name in self._uncut:
            raise ConstraintError(
                f"{name} is dynamic, but one tile must hold all of it, since {self._uncut[name]} "
                f"is written at one place along {name} and read or written at another",
                f"write the result to another tensor, or fix the size of {name}",
                at,
            )
        if math.isinf(most):
            raise ConstraintError(
                f"{name} is dynamic, but no constraint tiles it, so one tile would hold all of it",
                f"loop over it with tkw.iterate({name}, ...), share it out with a "
                "WorkgroupConstraint, or fix its size",
                at,
            )
        return max(int(most), 1)

    def _with_waves(self, dim: Dimension, workgroup_tile: int) -> Dimension:
        wave, axis = self.waves[dim.name], dim.axis
        assert axis is not None
        stride = self._count(wave)
        if workgroup_tile % stride:
            raise ConstraintError(
                f"the wave tile of {dim.name}, {stride}, "
                f"does not divide its workgroup tile, {workgroup_tile}",
                f"choose a divisor of {workgroup_tile}",
                wave._location,
            )
        thread = THREAD_IDS[min(axis, 2)]
        usual = thread / (self.threads_per_wave or 1) if axis == 0 else thread
        if wave.wave_id is not None and wave.wave_id not in (usual, sympy.floor(usual)):
            raise UnsupportedError(
                f"the wave_id of {dim.name} places waves by thread id",
                "leave wave_id out",
                wave._location,
            )
        waves = workgroup_tile // stride
        stated = self.hardware.waves_per_block if self.hardware else None
        if stated and axis < len(stated) and self.resolver.index(stated[axis]).offset < waves:
            raise ConstraintError(
                f"{dim.name} is split among {waves} waves, but waves_per_block is {stated}",
                "leave waves_per_block out; it follows from the WaveConstraints",
                wave._location,
            )
        return replace(dim, waves=waves, wave_stride=stride)


def _size(constraint: Sizing) -> IndexLike:
    return 1 if constraint.tile_size is None else constraint.tile_size


def _used_dims(trace: Recording) -> set[str]:
    nodes = list(walk(trace.graph))
    return {dim for node in nodes for dim in domain_of(node)}.union(axes_of(nodes))
