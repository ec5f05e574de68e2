"""Scatters along one axis of a tensor that has others, which threads can share out."""

from __future__ import annotations

import math
from contextlib import suppress
from typing import NamedTuple

import torch
from torch.fx import Node

from wave_lang._export.fuse import elementwise, regions
from wave_lang._export.fuse.indexing import checked
from wave_lang._export.fuse.walker import Unfit, Walker
from wave_lang._export.graph.editing import Editor, arguments, aten, dtype_of, same_sizes, value
from wave_lang._export.graph.positions import broadcast, shape_of
from wave_lang._export.group.rewrite import FEWEST_ELEMENTS
from wave_lang._library.scatters import COMBINERS, scatter_operator

TARGETS = (
    *(aten.scatter.src, aten.scatter_add.default, aten.scatter_reduce.two),
    *(aten.index_add.default, aten.index_copy.default, aten.index_put.default),
)
_LETTERS = "ABCDE"


class _Scatter(NamedTuple):
    axis: int
    places: Node
    values: Node
    combiner: str | None
    is_of_slices: bool
    """Whether the places are a vector, which serves all the other axes alike."""


def _scatter_of(node: Node) -> _Scatter | None:
    given = arguments(node)
    if node.target == aten.index_put.default:
        *others, places = given["indices"]
        combiner = "sum" if given["accumulate"] else None
        found = _Scatter(len(others), places, given["values"], combiner, True)
        return found if places and not any(others) else None
    if given.get("alpha", 1) != 1 or not given.get("include_self", True):
        return None
    adds = node.target in (aten.scatter_add.default, aten.index_add.default)
    combiner, values = "sum" if adds else given.get("reduce"), given.get("src") or given["source"]
    found = _Scatter(given["dim"], given["index"], values, combiner, "source" in given)
    return found if combiner in (None, *COMBINERS) else None


def _has_work_to_share(node: Node, own: _Scatter) -> bool:
    result, places, values = map(value, (node, own.places, own.values))
    dtypes = (torch.float32, torch.int32, torch.int64) if own.combiner else elementwise.DTYPES
    if result.dtype not in dtypes or values.dtype != result.dtype or places.itemsize < 4:
        return False
    rank = result.ndim
    if not 1 < rank <= len(_LETTERS) or places.ndim != (1 if own.is_of_slices else rank):
        return False
    others, theirs = list(result.shape), list(places.shape)
    others.pop(own.axis)
    length = theirs.pop(0 if own.is_of_slices else own.axis)
    if values.ndim > rank or not (own.is_of_slices or same_sizes(others, theirs)):
        return False
    sizes = (*result.shape, length)
    if any(isinstance(n, torch.SymInt) and n.node.hint is None for n in sizes):
        return False
    count = math.prod(others) * length
    is_empty = any(isinstance(n, int) and not n for n in sizes)
    return not is_empty and (not isinstance(count, int) or count >= FEWEST_ELEMENTS)


def rewrite_scatter(editor: Editor, node: Node) -> None:
    if (own := _scatter_of(node)) is None or not _has_work_to_share(node, own):
        return
    shape, places = list(value(node).shape), own.places
    axis = own.axis % len(shape)
    dims = "".join("P" if i == axis else _LETTERS[i] for i in range(len(shape)))
    length = value(places).shape[0 if own.is_of_slices else axis]
    sizes = dict(zip(dims, shape, strict=True)) | {"P": length}
    walker = Walker({dim: [size] for dim, size in sizes.items()})
    editor.start(node)
    # Places that are only repeated along other axes are checked and read once.
    while places.target in (aten.expand.default, aten.clone.default):
        places = places.all_input_nodes[0]
    walker.restart(regions.needed_only_by([], False, [node]))
    at = walker.at(dims)
    with suppress(Unfit):
        values = walker.visit(own.values, broadcast(at, shape_of(own.values)))
        flat = checked(editor, node, places, shape[axis], node.target == aten.index_put.default)
        places = editor.reshape(flat, value(places).shape)
        along = at[axis : axis + 1] if own.is_of_slices else at
        roots = [walker.read(places, broadcast(along, shape_of(places))), values]
        inputs, nodes, terms = walker.finish(editor, roots, dims.replace("P", ""))
        operator = scatter_operator(inputs, *terms, dims, dtype_of(node), own.combiner)
        editor.finish(editor.kernel(operator, [*nodes, node.all_input_nodes[0]], shape, node))
