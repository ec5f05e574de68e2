"""Which `i8` parameters need a signed tensor. For the others, `uint8` means the same."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from torch import fx
from torch.fx import Node

from wave_lang._ir import dtypes, index, ops
from wave_lang._ir import functions as f
from wave_lang._ir.graph import lets_in, op_of, operands_of, sources_in, type_of
from wave_lang._ir.index import Expr
from wave_lang._ir.types import Parameter

# These give the same bits for either sign. A count with its top bit set is too large for both.
_WRAPPING = {f.ADD, f.SUB, f.MUL, f.NEG, f.AND, f.OR, f.XOR, f.NOT, f.SHIFT_LEFT}
_MOVING = ops.Broadcast | ops.Squeeze | ops.Take | ops.Select | ops.Carried | ops.Result | ops.Let
_NUMBER = "$number"
"""The origin of a value that was computed as a signed number, and may be below 0."""

Origins = frozenset[str]


def signed_parameters(body: fx.Graph, parameters: Iterable[Parameter]) -> frozenset[str]:
    names = frozenset(p.name for p in parameters if p.dtype == dtypes.i8)
    return names and names & _Analysis(body).signed


def _constant(node: Node) -> float | None:
    while isinstance(op := op_of(node), ops.Broadcast | ops.Squeeze):
        (node,) = operands_of(node)
    return op.value if isinstance(op, ops.Constant) else None


def _has_small_constant(node: Node) -> bool:
    return any(x is not None and x >= 0 for x in map(_constant, operands_of(node)))


def _bits_used(user: Node) -> int:
    """How many of a byte's low bits it looks at."""
    op = op_of(user)
    if isinstance(op, ops.Cast) and op.dtype == dtypes.i4:
        return 4
    constants = map(_constant, operands_of(user)) if op == ops.Elementwise(f.AND) else ()
    return min((int(x).bit_length() for x in constants if x is not None and x >= 0), default=8)


def _drops_sign(shift: Node) -> bool:
    """Whether nothing looks at the bits that a right shift brings in, as in `(x >> 4) & 15`."""
    count = operands_of(shift)[1]
    op, known = op_of(count), _constant(count)
    low, high = op.expr.interval() if isinstance(op, ops.Index) else (-1, 0)
    low, high = (low, high) if known is None else (known, known)
    return low >= 0 and all(high + _bits_used(user) <= 8 for user in shift.users)


def _without_zero_tests(expr: Expr) -> Expr:
    def call(function: str, *values: Expr | int) -> Expr:
        args = list(map(index.wrap, values))
        difference = args[0] - args[-1]
        if function == "eq" and isinstance(difference.atom or (-difference).atom, index.Var):
            return index.var("$is_zero")
        return index.FUNCTIONS[function](*args)

    return index.wrap(expr.fold(lambda x: index.var(x.name, x.signed), call))


class _Analysis:
    """Follows the bytes of each memory, to see whether anything takes them for numbers."""

    def __init__(self, body: fx.Graph) -> None:
        self.sources, self.signed = sources_in(body), set[str]()
        self.lets = lets_in(body)
        self.origins: dict[Node, Origins] = dict.fromkeys(self.sources, frozenset())
        self.stored: dict[str, Origins] = {}
        before = None
        while before != (self.origins, self.stored):
            before = dict(self.origins), dict(self.stored)
            for node in self.sources:
                self.signed.update(self._indices(node))
                self.origins[node] = self._origins(node)
        self.signed.update(name for name, own in self.stored.items() if _NUMBER in own)

    def _of(self, nodes: Iterable[Node]) -> Origins:
        return frozenset[str]().union(*(self.origins[x] for x in nodes))

    def _indices(self, node: Node) -> Iterator[str]:
        op = op_of(node)
        exprs = op.expressions()
        if isinstance(op, ops.Conditional):
            exprs = iter([index.equal(op.condition, 0)])
        named = self.lets | {str(ops.operand(i)): x for i, x in enumerate(operands_of(node))}
        if self._of(named[name] for name in op.variables & named.keys()):
            used = index.variables_in(map(_without_zero_tests, exprs))
            yield from self._of(named[name] for name in used & named.keys())

    def _origins(self, node: Node) -> Origins:
        op, operands = op_of(node), operands_of(node)
        if isinstance(op, ops.Access):
            return self._access(op, operands) if op.dtype == dtypes.i8 else frozenset()
        if isinstance(op, ops.Nested | ops.Yield):
            return frozenset()
        is_byte = bool(node.meta["type"]) and type_of(node).dtype == dtypes.i8
        if isinstance(op, _MOVING):
            is_slot = isinstance(op, ops.Carried | ops.Result)
            return self._of(self.sources[node] if is_slot else operands)
        if isinstance(op, ops.Constant):
            return frozenset([_NUMBER] if is_byte and op.value < 0 else [])
        if isinstance(op, ops.Index):
            return frozenset([_NUMBER] if is_byte and op.expr.interval()[0] < 0 else [])
        function = op.function if isinstance(op, ops.Elementwise) else None
        if function in (f.AND, f.EQ, f.NE) and _has_small_constant(node):
            return frozenset()
        is_sum = isinstance(op, ops.Scan) or (isinstance(op, ops.Reduce) and op.reduction == f.SUM)
        if function in _WRAPPING or is_sum or (function == f.SHIFT_RIGHT and _drops_sign(node)):
            return self._of(x for x in operands if _constant(x) is None)
        is_narrowing = (
            isinstance(op, ops.Cast)
            and not dtypes.is_float(op.dtype)
            and not dtypes.is_float(type_of(operands[0]).dtype)
            and op.dtype.bitwidth() <= 8
        )
        if is_narrowing or isinstance(op, ops.Bitcast):
            return self._of(operands if is_byte else ())
        self.signed |= self._of(operands)
        return frozenset([_NUMBER] if is_byte else [])

    def _access(self, op: ops.Access, operands: tuple[Node, ...]) -> Origins:
        held = self.stored.get(op.memory, frozenset([op.memory]))
        if isinstance(op, ops.Store):
            held = self.stored[op.memory] = held | self.origins[operands[-1]]
        if isinstance(op, ops.Atomic) and op.function not in _WRAPPING:
            self.signed |= held
        return held
