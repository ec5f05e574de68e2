"""The table of decompositions that export applies first."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule

from wave_lang import _pytorch
from wave_lang.errors import OptionError

_Table = dict[Any, Callable[..., object]]
_ACTIVE: ContextVar[tuple[_Table, frozenset[_pytorch.OpOverload]] | None] = ContextVar(
    "table", default=None
)
"""With the operators that were removed."""


@functools.cache
def _default() -> _Table:
    from wave_lang._export.decompose.recurrent import LAYERS
    from wave_lang._export.decompose.rules import rule_table

    table, ours = torch.export.default_decompositions().materialize(), rule_table()
    # The rewrites look for what these two come to.
    early = (torch.ops.aten.transpose.int, torch.ops.aten._unsafe_view.default)
    own = (ours.keys() | LAYERS.keys()) - set(early)
    return {op: function for op, function in table.items() if op not in own}


def current_aot_decompositions() -> _Table:
    """A copy of the table that is active in this thread."""
    return dict((_ACTIVE.get() or (_default(),))[0])


def table_and_kept(
    table: Mapping[Any, Callable[..., object]] | None,
) -> tuple[_Table, frozenset[_pytorch.OpOverload]]:
    kept = (_ACTIVE.get() or ({}, frozenset()))[1]
    return current_aot_decompositions() if table is None else dict(table), kept


def for_kernels(program: ExportedProgram) -> _Table:
    """What brings its operators to forms that kernels take. Only an export can run the results."""
    from wave_lang._export.decompose import quantisation, recurrent
    from wave_lang._export.decompose.rules.loops import GROUPED_MATMULS
    from wave_lang._export.decompose.transposed import transposed_as_plain

    by_name = {**GROUPED_MATMULS, **quantisation.OPERATORS}
    graphs = (x.graph for x in program.graph_module.modules() if isinstance(x, GraphModule))
    used = {
        x.target
        for graph in graphs
        for x in graph.nodes
        if isinstance(x.target, _pytorch.OpOverload)
    }
    return {
        **{op: by_name[op.name()] for op in used if op.name() in by_name},
        **recurrent.decompositions(),
        torch.ops.aten.convolution.default: transposed_as_plain,
    }


def _overloads(operators: Iterable[object]) -> Iterator[_pytorch.OpOverload]:
    for operator in operators:
        if isinstance(operator, _pytorch.OpOverloadPacket):
            yield from operator.op_overloads()
        elif isinstance(operator, _pytorch.OpOverload):
            yield operator
        else:
            raise OptionError(f"{operator!r} is no operator", "give one like torch.ops.aten.gelu")


@contextmanager
def extend_aot_decompositions(
    *,
    from_current: bool = True,
    add_ops: Iterable[object] | None = None,
    remove_ops: Iterable[object] | None = None,
) -> Iterator[_Table]:
    """An operator that is removed stays whole in the module, for IREE to lower."""
    table, kept = table_and_kept(None) if from_current else ({}, frozenset())
    added = _pytorch.get_decompositions(list(_overloads(add_ops or ())))
    removed = frozenset(_overloads(remove_ops or ()))
    table = {op: function for op, function in (table | added).items() if op not in removed}
    token = _ACTIVE.set((table, kept - added.keys() | removed))
    try:
        yield table
    finally:
        _ACTIVE.reset(token)
