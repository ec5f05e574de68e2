"""The `at=` and `mask=` of an access, as index expressions.

Arithmetic on coordinates becomes part of the address, so that a shifted read is still a vector
load. Any other tile is a dynamic value of the access.
"""

from collections.abc import Callable

from torch.fx import Node

from wave_lang._ir import dtypes, index, ops
from wave_lang._ir import functions as f
from wave_lang._ir.graph import op_of, operands_of, type_of
from wave_lang._ir.index import Expr, Interval
from wave_lang._ir.types import Dims
from wave_lang._language.tracer import Trace, is_number
from wave_lang.errors import DTypeError

_WIDE = (dtypes.i32, dtypes.i64, dtypes.index)
_LONGEST = 1 << 28  # what a dynamic size is taken not to pass, in asking whether a tile would wrap
_MOST_NODES = 64
_WRAPPING: dict[f.Function, Callable[..., Expr]] = {
    f.ADD: Expr.__add__,
    f.SUB: Expr.__sub__,
    f.MUL: Expr.__mul__,
    f.NEG: Expr.__neg__,
}
"""These give the same low bits in 64 as in the tile's own."""
_OTHERS: dict[f.Function, Callable[[Expr, Expr], Expr]] = {
    f.REM: Expr.__mod__,
    f.MINIMUM: index.minimum,
    f.MAXIMUM: index.maximum,
    f.LT: index.less,
    f.GT: lambda a, b: index.less(b, a),
    f.LE: lambda a, b: index.less(a, b + 1),
    f.GE: lambda a, b: index.less(b, a + 1),
}


class Coordinates:
    def __init__(self, trace: Trace, dynamic: list[Node]) -> None:
        """It adds to the access's `dynamic` values."""
        self.trace, self.dynamic, self._left = trace, dynamic, _MOST_NODES

    def position(self, value: object, what: str) -> tuple[Expr, Dims]:
        if is_number(value):
            return self.trace.resolver.index(value), ()
        node = self.trace.node(value, what)
        ops.require_integers(what, [type_of(node)])
        return self._expression(node), type_of(node).dims

    def predicate(self, value: object) -> tuple[Expr, Dims]:
        if is_number(value):
            return 1 - index.equal(self.trace.resolver.index(value), 0), ()
        node = self.trace.as_condition(self.trace.node(value, "the mask"))
        if type_of(node).dtype != dtypes.i1:
            raise DTypeError(
                f"the mask must be i1, but is {type_of(node).dtype}",
                "use a comparison, as in x != 0",
            )
        return self._expression(node), type_of(node).dims

    def _operand(self, node: Node) -> Expr:
        if node not in self.dynamic:
            self.dynamic.append(node)
        value = ops.operand(self.dynamic.index(node))
        return index.less(0, value) if type_of(node).dtype == dtypes.i1 else value

    def _expression(self, node: Node) -> Expr:
        op, operands, dtype = op_of(node), operands_of(node), type_of(node).dtype
        self._left -= 1
        if self._left < 0 or dtype not in (*_WIDE, dtypes.i1) or self._has_moved(node):
            return self._operand(node)
        are_wide = all(type_of(x).dtype in _WIDE for x in operands)
        function = op.function if isinstance(op, ops.Elementwise) else None
        if isinstance(op, ops.Constant):
            return index.wrap(int(op.value))
        if isinstance(op, ops.Broadcast):
            return self._expression(operands[0])
        if function == f.AND and dtype == dtypes.i1:
            return index.product(map(self._expression, operands))
        if function in _WRAPPING and are_wide:
            return _WRAPPING[function](*map(self._expression, operands))
        if function in _OTHERS and are_wide:
            return _OTHERS[function](*map(self._unwrapped, operands))
        if isinstance(op, ops.Index) and are_wide and dtype in _WIDE:
            values = {str(ops.operand(i)): self._unwrapped(x) for i, x in enumerate(operands)}
            return op.expr.substitute(values)
        if isinstance(op, ops.Cast) and are_wide and dtype in _WIDE:
            return self._unwrapped(operands[0])
        return self._operand(node)

    def _unwrapped(self, node: Node) -> Expr:
        """Exactly the tile's value, for an operation in which its high bits matter."""
        count, dtype = len(self.dynamic), type_of(node).dtype
        expr = self._expression(node)
        known: dict[str, Interval] = {x: (0, _LONGEST) for x in expr.variables if "'" not in x}
        for dim in ops.coordinates_in(expr):
            known[str(ops.coordinate(dim))] = 0, self.trace.extent(dim).value or _LONGEST
        for position, x in enumerate(self.dynamic):
            known[str(ops.operand(position))] = dtypes.limits(type_of(x).dtype)
        (low, high), (lowest, highest) = expr.interval(known), dtypes.limits(dtype)
        if dtype != dtypes.i32 or lowest <= low <= high <= highest:
            return expr
        del self.dynamic[count:]
        return self._operand(node)

    def _has_moved(self, node: Node) -> bool:
        """Whether its coordinates were other ones where it was computed."""
        trace = self.trace
        depth = trace.builder.regions.index(node.graph)
        entered = {axis for axis, inside in trace.open_axes.items() if depth < inside}
        return trace.threads.are_named or bool(entered.union(trace.walks) & {*type_of(node).dims})
