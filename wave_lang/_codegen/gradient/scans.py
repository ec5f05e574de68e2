"""The gradient of a scan or a reduction by the author's function, which is another scan.

Each result is `combine(the one before, an element)`. So what flows back from it is a linear
function of what flows back from the next, and linear functions compose associatively.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial, reduce

from torch.fx import Node

from wave_lang._codegen.gradient.activity import is_float
from wave_lang._codegen.gradient.elementwise import gradients_of_operands
from wave_lang._codegen.gradient.sweep import Sweep
from wave_lang._ir import dtypes, functions, index, ops
from wave_lang._ir.graph import combiner_of, op_as, operands_of, type_of


def reverse_combining(sweep: Sweep, node: Node, g: Node) -> None:
    old = op_as(ops.Combining, node)
    op, operands = old.substitute(sweep.variables), [sweep.new[x] for x in operands_of(node)]
    is_reverse = isinstance(op, ops.AssociativeScan) and op.reverse
    forwards = ops.AssociativeScan(op.dim, op.limit, op.combiner, 0, is_reverse)
    steps = _Steps(sweep, forwards, operands)
    domain = sweep.domain(node)
    if isinstance(op, ops.AssociativeReduce):
        g = sweep.select(steps.has_later, 0.0, g)
    elif domain[op.dim] != old.limit:
        g = sweep.masked(g, op.dim, domain[op.dim])
    totals = steps.gradients_of_results({op.position: g})
    through, width = steps.pulled_back(totals), op.combiner.width
    for number, operand in enumerate(operands_of(node)):
        if is_float(operand):
            zero = sweep.zero_like(operand)
            alone = totals.get(number, zero) if number < width else zero
            found = sweep.select(steps.has_earlier, through.get(width + number, zero), alone)
            sweep.contribute(operand, found, {**domain, op.dim: old.limit})


class _Steps:
    """Every step of the scan at once, as if it ran in order."""

    def __init__(self, sweep: Sweep, scan: ops.AssociativeScan, operands: Sequence[Node]) -> None:
        self.sweep, self.scan = sweep, scan
        dim, width, here = scan.dim, scan.combiner.width, ops.coordinate(scan.dim)
        end = index.minimum(scan.limit, sweep.origin(dim) + sweep.tile(dim))
        lower = ops.Take.along(dim, here - 1), sweep.holds(index.less(0, sweep.local(dim)))
        higher = ops.Take.along(dim, here + 1), sweep.holds(index.less(here + 1, end))
        sides = (higher, lower) if scan.reverse else (lower, higher)
        (earlier, self.has_earlier), (self.later, self.has_later) = sides
        results = (sweep.add(replace(scan, position=i), *operands) for i in range(width))
        arguments = [*(sweep.add(earlier, x) for x in results), *operands]
        self.values = scan.combiner.run(arguments, lambda op, x: sweep.add(op, *x))
        self.floats = [i for i in range(width) if is_float(operands[i])]

    def pulled_back(self, seeds: dict[int, Node]) -> dict[int, Node]:
        """From gradients by position in the result, to those of the combiner's values by number."""
        sweep, combiner, found = self.sweep, self.scan.combiner, dict[int, Node]()

        def add(number: int, g: Node | None) -> None:
            if g is not None and is_float(self.values[number]):
                found[number] = (
                    sweep.apply(functions.ADD, found[number], g) if number in found else g
                )

        for position, g in seeds.items():
            add(combiner.results[position], g)
        first = len(self.values) - len(combiner.steps)
        for number, (op, used) in reversed(list(enumerate(combiner.steps, first))):
            if number in found:
                operands = [self.values[x] for x in used]
                own = gradients_of_operands(sweep, op, operands, self.values[number], found[number])
                for x, part in zip(used, own, strict=True):
                    add(x, part)
        return found

    def gradients_of_results(self, direct: dict[int, Node]) -> dict[int, Node]:
        """With what flows back to each from the later ones."""
        sweep, floats = self.sweep, self.floats
        wides = {i: dtypes.widened(type_of(self.values[i]).dtype) for i in floats}
        dtype = max(wides.values(), key=dtypes.DataType.bitwidth)

        def to_earlier(seeds: dict[int, Node]) -> list[Node]:
            found = self.pulled_back(seeds)
            return [sweep.cast(found.get(i) or sweep.constant(0, dtype), dtype) for i in floats]

        columns = [x for i in floats for x in to_earlier({i: sweep.constant(1, wides[i])})]
        operands = [*to_earlier(direct), *columns]
        composing = _composition(sweep, len(floats), dtype)
        backwards = replace(self.scan, combiner=composing, reverse=not self.scan.reverse)
        totals = {}
        for position, i in enumerate(floats):
            flowing = sweep.add(
                self.later, sweep.add(replace(backwards, position=position), *operands)
            )
            totals[i] = sweep.cast(sweep.select(self.has_later, flowing, 0.0), wides[i])
            if i in direct:
                totals[i] = sweep.apply(functions.ADD, totals[i], direct[i])
        return totals


def _composition(sweep: Sweep, size: int, dtype: dtypes.DataType) -> ops.Combiner:
    """Of functions `x -> matrix @ x + vector`, each a tuple of the vector and then the columns."""
    add, count = partial(sweep.apply, functions.ADD), size + size * size
    with sweep.region():
        arguments = [sweep.constant(0, dtype) for _ in range(2 * count)]
        first, second = arguments[:count], arguments[count:]

        def mapped(column: Sequence[Node]) -> list[Node]:
            rows = (second[size + row :: size] for row in range(size))
            products = (map(partial(sweep.apply, functions.MUL), row, column) for row in rows)
            return [reduce(add, terms) for terms in products]

        vector = map(add, mapped(first[:size]), second[:size])
        matrix = [x for start in range(size, count, size) for x in mapped(first[start:][:size])]
        return combiner_of(arguments, [*vector, *matrix])[0]
