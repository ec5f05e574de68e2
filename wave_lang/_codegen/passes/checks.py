"""Lowers each check to a write of its own flag, which the caller looks at after the launch."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace

from torch.fx import Node

from wave_lang._codegen.limits import check_parameters
from wave_lang._codegen.passes.divisors import check_divisors
from wave_lang._ir import dtypes, index, ops
from wave_lang._ir.graph import Rewriter, location_of, op_of, walk
from wave_lang._ir.kernel import Kernel
from wave_lang._ir.types import CHECKS, Assertion, Buffer
from wave_lang.errors import CheckError


def lower_checks(kernel: Kernel) -> Kernel:
    """Needs a traced kernel. Gives it one more parameter, so runs before any target's passes."""
    if kernel.assertions:
        return kernel
    if kernel.checks_divisors:
        kernel = check_divisors(kernel)
    checks = {
        node: Assertion(op.problem, op.cure, location_of(node))
        for node in walk(kernel.body)
        if isinstance(op := op_of(node), ops.Check)
    }
    if not checks:
        return kernel
    numbers = {own: number for number, own in enumerate(dict.fromkeys(checks.values()))}

    class Lowerer(Rewriter):
        def visit(self, node: Node, operands: list[Node]) -> Node:
            op = op_of(node)
            if not isinstance(op, ops.Check):
                return self.copy(node, op, operands)
            at = (index.wrap(numbers[checks[node]]),)
            write = ops.Write(CHECKS, dtypes.i32, op.dims, at, op.bounds, when=op.when)
            return self.add(write, *operands, self.add(ops.Constant("1", dtypes.i32)))

    flags = Buffer(CHECKS, (CHECKS,), (index.wrap(len(numbers)),), dtypes.i32)
    parameters = (*kernel.parameters, flags)
    check_parameters(kernel.name, parameters, kernel.location)
    body = Lowerer().run(kernel.body)
    return replace(kernel, parameters=parameters, body=body, assertions=tuple(numbers))


def raise_first_failure(assertions: Sequence[Assertion], flags: Iterable[int]) -> None:
    for assertion, has_failed in zip(assertions, flags, strict=True):
        if has_failed:
            raise CheckError(assertion.problem, assertion.cure, assertion.location)
