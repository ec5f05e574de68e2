"""Norms and softmax, however they are spelled: elementwise work around statistics of rows."""

from __future__ import annotations

import math
from contextlib import suppress

from torch.fx import Node

from wave_lang import _pytorch
from wave_lang._export.fuse import regions
from wave_lang._export.fuse.walker import Unfit, Walker
from wave_lang._export.graph.editing import Editor, are_floats, dtype_of, same_sizes, value
from wave_lang._library.rows import rows_operator
from wave_lang._library.terms import Statistic, parts_of

_LONGEST_ROW = 28 << 10  # which fits the memory that a worker is sure to have


def rewrite_rows(editor: Editor, node: Node) -> None:
    count, x = regions.folded_axes(node), node.all_input_nodes[0]
    shape = value(x).shape
    if not count or not are_floats(x) or not 1 < math.prod(shape[-count:]) <= _LONGEST_ROW:
        return
    for last in regions.endings([node], folds=True):
        if not same_sizes(value(last).shape, shape):
            continue
        walker = Walker({"M": shape[:-count], "N": shape[-count:]}, fold="N")
        walker.restart(regions.needed_only_by([last], folds=True))
        editor.start(last, node)
        with suppress(Unfit):
            root = walker.computed(last, walker.at("MN"))
            if any(isinstance(part.op, Statistic) for part in parts_of(root)):
                inputs, nodes, (result,) = walker.finish(editor, [root])
                sizes = [math.prod(shape[:-count]), math.prod(shape[-count:])]
                operator = rows_operator(inputs, result, dtype_of(last))
                editor.finish(editor.reshape(editor.kernel(operator, nodes, sizes, last), shape))
                return None if _pytorch.is_erased(node) else rewrite_rows(editor, node)
