"""The verifier and the allocator. The passes themselves are in lit_tests."""

import itertools
import random
from dataclasses import replace

import pytest
from helpers import gemm

from wave_lang._codegen.passes.liveness import Request, allocate
from wave_lang._codegen.pipeline import run_passes
from wave_lang._ir import dtypes, index, ops
from wave_lang._ir.graph import walk
from wave_lang._ir.types import TileType
from wave_lang.errors import CompileError


def first(kernel, kind):
    return next(node for node in walk(kernel.body) if isinstance(node.target, kind))


def wrong_type(kernel):
    first(kernel, ops.Mma).meta["type"] = TileType(("M",), dtypes.f32)


def escaped_value(kernel):
    first(kernel, ops.Write).args = (first(kernel, ops.Mma),)


def unknown_size(kernel):
    node = first(kernel, ops.Mma)
    node.target = replace(node.target, limit=index.var("Z"))


def missing_yield(kernel):
    first(kernel, ops.Yield).args = ()


def untiled_dimension(kernel):
    del kernel.dimensions["N"]


@pytest.mark.parametrize(
    ("damage", "problem"),
    [
        (wrong_type, r"mma at .*helpers.py:\d+: its type should be f32\[M, N\]"),
        (escaped_value, "an operand is not defined before it"),
        (unknown_size, "uses Z, which has no value"),
        (missing_yield, "carries 1 values but is given 0"),
        (untiled_dimension, "have no tiling"),
    ],
)
def test_the_verifier_names_the_pass_that_broke_the_graph(damage, problem):
    kernel = gemm()._definition.build({}, {"M", "N", "K"})
    passes = [("harmless", lambda k: k), ("harmful", lambda k: damage(k) or k)]
    with pytest.raises(CompileError, match=f"invalid after harmful: .*{problem}"):
        run_passes(kernel, passes)


def test_buffers_share_space_only_if_they_are_never_live_together():
    rng = random.Random(0)
    spans = (sorted(rng.choices(range(40), k=2)) for _ in range(60))
    requests = {key: Request(rng.randint(1, 99), *span) for key, span in enumerate(spans)}
    offsets, total = allocate(requests, alignment=16)
    assert all(offset % 16 == 0 for offset in offsets.values())
    assert total < sum(request.size for request in requests.values())
    for a, b in itertools.permutations(requests, 2):
        if requests[a].first <= requests[b].first <= requests[a].last:
            assert (
                offsets[a] + requests[a].size <= offsets[b]
                or offsets[b] + requests[b].size <= offsets[a]
            )
