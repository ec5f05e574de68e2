"""A linear layer, however it is spelled."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from torch.fx import Node

from wave_lang._export.graph.editing import Editor, are_floats, arguments, aten, source, value

TARGETS = (aten.linear.default, aten.addmm.default, aten.mm.default, aten.matmul.default)


@dataclass
class Layer:
    node: Node
    x: Node
    weight: Node
    axes: str
    """The weight's: NK or KN."""
    bias: Node | None

    @property
    def width(self) -> Any:
        return value(self.weight).shape[self.axes.index("N")]

    def rows_of_weight(self, editor: Editor) -> Node:
        return (
            self.weight
            if self.axes == "NK"
            else editor.call(aten.permute.default, self.weight, [1, 0])
        )


def layer_of(node: Node) -> Layer | None:
    if node.target not in TARGETS:
        return None
    given, axes = arguments(node), "KN"
    if node.target == aten.linear.default:
        x, weight, bias, axes = given["input"], given["weight"], given["bias"], "NK"
    elif node.target == aten.addmm.default:
        x, weight, bias = given["mat1"], given["mat2"], given["self"]
        if not given["alpha"] == given["beta"] == 1:
            return None
    else:
        x, weight, bias = *node.args, None
    if not are_floats(x, weight, bias) or value(weight).ndim != 2:
        return None
    while (weight := source(weight)).target == aten.permute.default:
        axes = "".join(axes[i] for i in arguments(weight)["dims"])
        weight = weight.all_input_nodes[0]
    return Layer(node, x, weight, axes, bias)
