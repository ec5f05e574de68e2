"""Touches one vector's worth of addresses with as few instructions as their pattern allows."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial, reduce

from wave_lang._codegen.cpu.layout import runs_along
from wave_lang._codegen.mlir.code import Code, MemRef, Value
from wave_lang._ir import index
from wave_lang._ir.index import Expr

LANE = "$lane"
_MOST_WINDOWS = 4


def lanes_below(code: Code, count: Expr, lanes: int) -> Value:
    clamped = index.maximum(index.minimum(count, lanes), 0)
    limit = code.convert("index_cast", code.index(clamped), "i32")
    return code.compare("slt", code.lane_numbers("i32", lanes), limit)


@dataclass(frozen=True)
class _Window:
    """From the lane `first` on, a lane's address is `start` plus its own of the `offsets`."""

    start: Expr
    offsets: tuple[int, ...]
    first: Expr = index.ZERO


@dataclass
class Addresses:
    """One vector's addresses in one memory, and the conditions under which each is touched."""

    code: Code
    memory: MemRef
    address: Expr
    lanes: int
    local: dict[str, Value] = field(default_factory=dict)
    positive: list[Expr] = field(default_factory=list)
    """A lane takes part if all of these are above 0."""
    active: Expr | None = None
    """Later lanes are of no interest: they may load anything, but must not store or fault."""
    size: Expr | None = None
    """If it is known, every address below this can be loaded."""
    avoids_branches: bool = False
    """Whether a masked load is better, as many values are live."""

    def _at(self, expr: Expr, lane: Expr | int) -> Expr:
        return expr.substitute({LANE: lane})

    def _has_vectors(self, expr: Expr) -> bool:
        return any(self.local[name].lanes for name in expr.variables & self.local.keys() - {LANE})

    def _slope(self, expr: Expr) -> int | None:
        slope = None if self._has_vectors(expr) else expr.slope(LANE)
        return None if slope is None else slope.value

    def _is_positive(self, expr: Expr) -> Value:
        return self.code.compare("sgt", self.code.index(expr, self.local), 0)

    def _all(self, conditions: Sequence[Value]) -> Value | None:
        ordered = sorted(conditions, key=lambda condition: (condition.lanes, condition.depth))
        return reduce(partial(self.code.op, "arith.andi"), ordered) if ordered else None

    @cached_property
    def _doubts(self) -> list[Expr]:
        return [expr for expr in self.positive if expr.interval()[0] <= 0]

    def _is_uniform(self) -> bool:
        """Whether all lanes take part or none."""
        return self.active is None and all(self._slope(expr) == 0 for expr in self._doubts)

    def _mask(self) -> Value | None:
        def condition(expr: Expr) -> Value:
            if self._slope(expr) != -1:
                return self._is_positive(expr)
            first = self.code.index(self._at(expr, 0), self.local)
            return lanes_below(self.code, self.code.variable(first, signed=True), self.lanes)

        edge = [] if self.active is None else [self.active - index.var(LANE)]
        return self._all([condition(expr) for expr in (*self._doubts, *edge)])

    def _everywhere(self, exprs: Sequence[Expr]) -> Value | None:
        """Whether each is above 0 in every lane. A straight line is lowest at one end."""
        conditions = []
        for expr in exprs:
            slope = self._slope(expr)
            if slope is not None:
                expr = self._at(expr, self.lanes - 1 if slope < 0 else 0)
            holds = self._is_positive(expr)
            conditions.append(self.code.all_lanes(holds) if holds.lanes else holds)
        return self._all(conditions)

    def _windows(self) -> list[_Window]:
        """A few stretches of memory that hold all the addresses, and lie between the two ends."""
        address, last = self.address, self.lanes - 1
        if self._has_vectors(address):
            return []
        start, slope = self._at(address, 0), self._slope(address)
        if slope in (0, 1):
            return [_Window(start, tuple(slope * lane for lane in range(self.lanes)))]
        if slope == -1:
            return [_Window(start - last, tuple(reversed(range(self.lanes))))]
        steps = [self._at(address, lane) - start for lane in range(self.lanes)]
        if not any(step.terms for step in steps):
            offsets = tuple(step.offset for step in steps)
            is_compact = list(offsets) == sorted(offsets) and offsets[-1] <= 2 * last
            return [_Window(start, offsets)] if is_compact else []
        return self._windows_of_runs()

    def _windows_of_runs(self) -> list[_Window]:
        """One for each run that a vector may meet, such as the rows of an im2col patch."""
        runs, last = runs_along(self.address, LANE), self.lanes - 1
        if runs is None or runs.slope > 2 or last > (_MOST_WINDOWS - 1) * runs.length:
            return []
        offsets = tuple(runs.slope * lane for lane in range(self.lanes))
        phase = self._at(runs.position, 0) % runs.length
        windows = []
        for begin in range(0, last + runs.length, runs.length):
            lane = min(begin, last)
            start = self._at(self.address, lane) - offsets[lane]
            windows.append(_Window(start, offsets, begin - phase))
        return windows

    def _load_window(self, window: _Window, floor: int | None) -> Value:
        code, span = self.code, max(window.offsets) + 1

        def part(offset: int, lanes: int) -> Value:
            return code.load(
                self.memory, code.index(window.start + offset, self.local), lanes, floor
            )

        if span == 1 or window.offsets == tuple(range(self.lanes)):
            return part(0, span * (span > 1))
        # Two halves that overlap, so that nothing past the last address is touched.
        width = min(span, self.lanes)
        picks = [at if at < width else at + 2 * width - span for at in window.offsets]
        return code.shuffle(part(0, width), part(span - width, width), picks)

    def _load_windows(self, windows: Sequence[_Window], floor: int | None = None) -> Value:
        code, x = self.code, self._load_window(windows[0], floor)
        for window in windows[1:]:
            first = code.convert("index_cast", code.index(window.first, self.local), "i32")
            is_earlier = code.compare("slt", code.lane_numbers("i32", self.lanes), first)
            x = code.select(is_earlier, x, self._load_window(window, floor))
        return x

    def _addresses(self) -> Value:
        """The first, if they are consecutive, or else a vector of them all."""
        if self._slope(self.address) == 1:
            return self.code.index(self._at(self.address, 0), self.local)
        return self.code.splat(self.code.index(self.address, self.local), self.lanes)

    def load(self, floor: int | None = None) -> Value:
        """Plain loads where all lanes may be loaded, and elsewhere a masked load or a gather."""
        code, windows = self.code, self._windows()
        if not windows and (straight := self._without_wrapping()):
            return self._unless_it_wraps(
                *straight, lambda x: [code.splat(x._load(None), self.lanes)]
            )[0]
        return self._load(floor)

    def _without_wrapping(self) -> tuple[Addresses, list[Expr]] | None:
        """The consecutive addresses that these are, if each of some expressions is above 0.

        Those say that no remainder by a run-time size wraps round within this vector.
        """
        room: list[Expr] = []

        def call(function: str, *args: Expr | int) -> Expr:
            top, by = index.wrap(args[0]), index.wrap(args[-1])
            divides = function in ("floordiv", "mod") and by.terms and by.interval()[0] >= 0
            if not divides or self._slope(top) != 1 or self._slope(by) != 0:
                return index.FUNCTIONS[function](*map(index.wrap, args))
            first = self._at(top, 0)
            room.append(by - first % by - (self.lanes - 1))
            return first % by + index.var(LANE) if function == "mod" else first // by

        def straightened(expr: Expr) -> Expr:
            return index.wrap(expr.fold(lambda x: index.var(x.name, x.signed), call))

        address = straightened(self.address)
        if not room or self._slope(address) != 1:
            return None
        return replace(self, address=address, positive=list(map(straightened, self.positive))), room

    def _unless_it_wraps(
        self,
        straight: Addresses,
        room: list[Expr],
        touch: Callable[[Addresses], Sequence[Value] | None],
    ) -> list[Value]:
        fits = self._everywhere(list(dict.fromkeys(room)))
        assert fits is not None
        return self.code.branch(fits, lambda: touch(straight), lambda: touch(self))

    def _load(self, floor: int | None) -> Value:
        code, windows = self.code, self._windows()
        true = code.constant(1, "i1", self.lanes)
        if windows and not self._doubts and self.active is None:
            return self._load_windows(windows, floor)
        is_uniform, slope = self._is_uniform(), self._slope(self.address)
        lanes = 0 if is_uniform and slope == 0 else self.lanes

        def unmasked() -> Value:
            if not windows:
                return code.masked_load(self.memory, self._addresses(), true)
            return code.splat(self._load_windows(windows), lanes)

        def masked() -> Value:
            if is_uniform:
                return code.constant(0, self.memory.element, lanes)
            at = self._addresses()
            return code.masked_load(self.memory, at, code.splat(self._mask() or true, self.lanes))

        # Most CPUs can mask consecutive elements of 32 or 64 bits, and nothing else cheaply.
        is_cheap = slope == 1 and self.memory.element[1:] in ("32", "64")
        if is_cheap and (self.active is not None or self.avoids_branches):
            is_uniform = False
            return masked()
        if is_safe := self._everywhere([*self._doubts, *self._room_past_edge(windows)]):
            return code.branch(is_safe, lambda: [unmasked()], lambda: [masked()])[0]
        return unmasked()

    def _room_past_edge(self, windows: Sequence[_Window]) -> list[Expr]:
        """What must be above 0 for the lanes past `active` to be loaded too."""
        if self.active is None:
            return []
        if windows and self.size is not None and self._slope(self.address) != -1:
            return [self.size - self._at(self.address, self.lanes - 1)]
        return [self.active - (self.lanes - 1)]

    def store(self, x: Value) -> None:
        """A plain store where all lanes are consecutive and wanted, and elsewhere a masked one."""
        if straight := self._without_wrapping():
            self._unless_it_wraps(*straight, lambda addresses: addresses._store(x))
        else:
            self._store(x)

    def _store(self, x: Value) -> None:
        code, slope = self.code, self._slope(self.address)
        first = self._at(self.address, 0)
        if slope == 0 and not x.lanes and (mask := self._mask()) and mask.lanes:
            # Every lane would store one value at one place, as a check does.
            at = code.index(first, self.local)
            code.branch(code.any_lane(mask), lambda: code.store(self.memory, at, x))
            return
        if slope == 0 and self._is_uniform():
            x = code.first_lane(x) if x.lanes else x
        else:
            x = code.splat(x, self.lanes)

        def unmasked() -> None:
            code.store(self.memory, code.index(first, self.local), x)

        def masked() -> None:
            mask = code.splat(self._mask() or code.constant(1, "i1"), self.lanes)
            code.masked_store(self.memory, self._addresses(), mask, x)

        if (conditions := self._for_plain_store(x)) is None:
            masked()
        elif is_plain := self._everywhere(conditions):
            code.branch(is_plain, unmasked, masked if x.lanes else lambda: None)
        else:
            unmasked()

    def _for_plain_store(self, x: Value) -> list[Expr] | None:
        """What must be above 0 for one unmasked store to do, or None if it never will."""
        exprs, last = list(self._doubts), self.lanes - 1
        if x.lanes and self._slope(self.address) != 1:
            runs = None if self._has_vectors(self.address) else runs_along(self.address, LANE)
            if runs is None or runs.slope != 1:
                return None
            exprs.append(self.lanes + self._at(self.address, 0) - self._at(self.address, last))
        if self.active is not None:
            if self.active.interval()[1] < self.lanes:
                return None
            exprs.append(self.active - last)
        return [expr for expr in exprs if expr.interval()[0] <= 0]

    def update(self, values: Sequence[Value], change: Callable[..., Value], unroll: bool) -> Value:
        """`change(address, *elements)` for each lane in turn. Returns what it returns."""
        code, mask, x = self.code, self._mask(), values[0]
        operands = code.index(self.address, self.local), *values
        zero, zeros = (code.constant(0, x.element, lanes) for lanes in (0, x.lanes))

        def one(i: Expr, touched: Value | None) -> Value:
            elements = [code.lane(operand, i) for operand in operands]
            if touched is None:
                return change(*elements)
            return code.branch(code.lane(touched, i), lambda: [change(*elements)], lambda: [zero])[
                0
            ]

        def in_a_loop() -> Sequence[Value]:
            count = index.wrap(x.lanes)
            return code.loop(
                count, lambda i, old: [code.with_lane(old[0], i, one(i, mask))], [zeros]
            )

        def unrolled() -> Sequence[Value]:
            found = zeros
            for i in map(index.wrap, range(x.lanes)):
                found = code.with_lane(found, i, one(i, None))
            return [found]

        if not x.lanes:
            return one(index.ZERO, mask)
        if not unroll:
            return in_a_loop()[0]
        is_whole = code.all_lanes(code.splat(mask or code.constant(1, "i1"), x.lanes))
        return code.branch(is_whole, unrolled, in_a_loop)[0]

    def prefetch(self, ahead: Expr | int, level: int = 2) -> None:
        at = self.code.index(self._at(self.address, 0) + ahead, self.local)
        self.code.prefetch(self.memory, at, level)
