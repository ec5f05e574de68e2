"""Whether a kernel can be run on pieces of a dimension, and how the pieces' results combine."""

from __future__ import annotations

from enum import Enum

from torch import fx
from torch.fx import Node

from wave_lang._ir import dtypes, functions, index, ops
from wave_lang._ir.graph import carried_of, domain_of, op_of, operands_of, type_of, yielded_of
from wave_lang._ir.kernel import Kernel, workgroup_id


class Share(Enum):
    """What a run on one piece has of a value."""

    ZERO = "all of it, and it is 0"
    WHOLE = "all of it"
    PIECE = "its own piece"
    TERM = "a term of its sum"


class _Inseparable(Exception):
    pass


def shares_of_results(kernel: Kernel, symbol: str) -> dict[str, Share] | None:
    """None if the dimension, which must be dynamic, cannot be cut."""
    size, dim = index.var(symbol), kernel.dimensions.get(symbol)
    if dim is None or dim.extent != size or kernel.allocations or kernel.waits:
        return None
    for buffer in kernel.buffers.values():
        uses = [x for x in buffer.declared if symbol in x.variables]
        if uses not in ([], [size]):
            return None
    others = [x for x in kernel.dimensions.values() if x is not dim]
    if dim.axis is not None and (
        not kernel.tiles_exactly(dim) or any(x.axis == dim.axis for x in others)
    ):
        return None
    analysis = _Analysis(kernel, symbol)
    try:
        analysis.require_blind(*(x for other in others for x in (other.extent, other.start)))
        analysis.require_blind(*(x for axis, x in enumerate(kernel.grid) if axis != dim.axis))
        analysis.run(kernel.body)
    except _Inseparable:
        return None
    return analysis.results if analysis.results.keys() == kernel.written else None


def _require(condition: object) -> None:
    if not condition:
        raise _Inseparable


def _sum(*shares: Share) -> Share:
    found = set(shares) - {Share.ZERO}
    _require(Share.TERM not in found or len(found) == 1)
    return Share.PIECE if Share.PIECE in found else next(iter(found), Share.ZERO)


def _product(a: Share, b: Share) -> Share:
    if Share.TERM in (a, b):
        _require({a, b} & {Share.WHOLE, Share.ZERO})
        return Share.TERM
    return _sum(a, b, Share.WHOLE)


class _Analysis:
    def __init__(self, kernel: Kernel, dim: str) -> None:
        self.kernel, self.dim, self.size = kernel, dim, index.var(dim)
        axis = kernel.dimensions[dim].axis
        self.telling = {
            dim,
            str(ops.coordinate(dim)),
            "" if axis is None else str(workgroup_id(axis)),
        }
        """The variables that differ between a piece and the whole."""
        for buffer in kernel.buffers.values():
            if self.size in buffer.declared:
                self.telling.add(str(buffer.actual_size(buffer.declared.index(self.size))))
        self.shares: dict[Node, Share] = {}
        self.results: dict[str, Share] = {}

    def require_blind(self, *exprs: index.Expr) -> None:
        _require(self.telling.isdisjoint(index.variables_in(exprs)))

    def run(self, graph: fx.Graph) -> None:
        for node in graph.nodes:
            op, operands = op_of(node), operands_of(node)
            if isinstance(op, ops.Result):
                self.shares[node] = self.shares[carried_of(operands[0])[op.position]]
            elif isinstance(op, ops.Iterate):
                self._loop(node, op)
            elif not isinstance(op, ops.Carried | ops.Yield):
                self.shares[node] = self._share(node, op, [self.shares[x] for x in operands])

    def _loop(self, node: Node, op: ops.Iterate) -> None:
        is_own = op.axis == self.dim
        if is_own:
            _require(self.kernel.steps_exactly(op) and op.limit == self.size)
            _require(not op.reads & op.writes)
            self.telling.add(op.counter)
        else:
            self.require_blind(op.start, op.count, op.limit)
        slots = carried_of(node)
        for slot, first in zip(slots, operands_of(node), strict=True):
            _require(not is_own or self.shares[first] == Share.ZERO)
            self.shares[slot] = Share.TERM if is_own else self.shares[first]
        for _ in range(len(slots) + 2):
            self.run(op.body)
            before = [self.shares[slot] for slot in slots]
            for slot, last in zip(slots, yielded_of(node), strict=True):
                _require(not is_own or self._only_adds_to(slot, last))
                self.shares[slot] = _sum(self.shares[slot], self.shares[last])
            if before == [self.shares[slot] for slot in slots]:
                return
        raise _Inseparable

    def _only_adds_to(self, slot: Node, last: Node) -> bool:
        """Whether each step adds to the value, and nothing else sees it on the way."""
        value = slot
        while len(value.users) == 1 and value is not last:
            (user,) = value.users
            op, operands = op_of(user), operands_of(user)
            adds = getattr(op, "function", None) == functions.ADD
            if operands.count(value) > 1 or not (
                adds or (isinstance(op, ops.Mma) and operands[2] is value)
            ):
                return False
            value = user
        return value is last and len(last.users) == 1

    def _share(self, node: Node, op: ops.Op, shares: list[Share]) -> Share:
        if isinstance(op, ops.Check):
            self._require_blind_mask(op)
            _require(Share.TERM not in shares)
            return Share.WHOLE
        if isinstance(op, ops.Access):
            return self._access(op, shares)
        _require(not isinstance(op, ops.Nested | ops.Let))
        if self.dim in op.reduced_dims:
            adds = isinstance(op, ops.Mma) or getattr(op, "reduction", None) == functions.SUM
            _require(adds and getattr(op, "limit", None) == self.size)
            _require(Share.TERM not in shares[:2])
            return _sum(Share.TERM, *shares[2:])
        self.require_blind(*op.expressions())
        function = getattr(op, "function", None)
        if isinstance(op, ops.Constant) and op.value == 0:
            return Share.ZERO
        if isinstance(op, ops.Mma):
            return _sum(_product(*shares[:2]), shares[2])
        if function == functions.MUL or (function == functions.DIV and shares[1] != Share.TERM):
            return _product(*shares)
        is_float_cast = isinstance(op, ops.Cast) and dtypes.is_float(type_of(node).dtype)
        is_linear = function in (functions.ADD, functions.SUB, functions.NEG) or is_float_cast
        if (
            is_linear
            or isinstance(op, ops.Broadcast)
            or getattr(op, "reduction", None) == functions.SUM
        ):
            found = _sum(*shares)
            _require(found != Share.TERM or self.dim not in domain_of(node))
            return found
        return _sum(*shares, Share.WHOLE)

    def _require_blind_mask(self, op: ops.Access) -> None:
        self.require_blind(
            op.when, *(x for dim, x in op.bounds if (dim, x) != (self.dim, self.size))
        )

    def _access(self, op: ops.Access, shares: list[Share]) -> Share:
        declared = self.kernel.buffers[op.memory].declared
        is_cut = self.size in declared
        for position, size in zip(op.index, declared, strict=True):
            if size == self.size:
                _require(position == ops.coordinate(self.dim))
            else:
                self.require_blind(position)
        self._require_blind_mask(op)
        if isinstance(op, ops.Read):
            _require(is_cut or op.memory not in self.kernel.written)
            return _sum(*shares, Share.PIECE if is_cut else Share.WHOLE)
        *places, value = shares
        if is_cut:
            result = _sum(*shares, Share.PIECE)
        else:
            _require(isinstance(op, ops.Write) and self.dim not in op.dims)
            _require(Share.PIECE not in shares and Share.TERM not in places)
            result = Share.TERM if value == Share.TERM else Share.WHOLE
        _require(self.results.setdefault(op.memory, result) == result)
        return result
