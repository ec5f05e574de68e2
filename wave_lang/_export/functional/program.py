"""Runs PyTorch's decompositions: on each distinct operator once if it can, or else on them all."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind

from wave_lang import _pytorch
from wave_lang._export.functional import repeats, updates
from wave_lang.errors import ExportError

aten = torch.ops.aten
Table = Mapping["_pytorch.OpOverload", Callable[..., object]]

_WHOLE = (
    aten.addmm.default,
    aten.layer_norm.default,
    aten.linear.default,
    aten.matmul.default,
    aten.scaled_dot_product_attention.default,
)


def decomposed(program: ExportedProgram, table: Table) -> ExportedProgram:
    """The given program is left as it was."""
    retrace = partial(_retraced, table={op: x for op, x in table.items() if op not in _WHOLE})
    with suppress(repeats.Entangled):
        return repeats.decomposed_by_parts(program, retrace)
    return retrace(updates.with_old_values_copied(program))


def _retraced(program: ExportedProgram, table: Table) -> ExportedProgram:
    # The first form of a changed argument is the one that the importer knows.
    with (
        warnings.catch_warnings(),
        _pytorch.config.patch(enable_auto_functionalized_v2_for_export=False),
        updates.keeping_needed_copies(),
    ):
        # PyTorch warns of its own use of this class.
        warnings.filterwarnings("ignore", message=".*LeafSpec", category=FutureWarning)
        try:
            found: ExportedProgram = program.run_decompositions(dict(table))
        except AssertionError as error:
            if "expected compiled_fn to be GraphModule" not in str(error):
                raise
            raise ExportError(
                "the model changes a tensor that it holds under two names",
                "keep it in one module only, as PyTorch cannot trace that",
            ) from error
    has_effects = any(x.kind == InputKind.TOKEN for x in found.graph_signature.input_specs)
    # They keep their order without tokens.
    return _pytorch.remove_effect_tokens(found) if has_effects else found
