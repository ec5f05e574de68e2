"""A kernel as text. It holds everything that affects compiled code, so the cache keys on it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import MISSING, fields

from torch import fx

from wave_lang._ir import index, ops
from wave_lang._ir.graph import notes_of, op_of, operands_of, walk
from wave_lang._ir.kernel import Dimension, Kernel
from wave_lang._ir.types import Buffer, Dense, Parameter, show

# These are in the operation's name or in its result's type.
_SHOWN_ELSEWHERE = {"function", "reduction", "dtype", "dims"}


def value_names(kernel: Kernel) -> dict[fx.Node, str]:
    named = (n for n in walk(kernel.body) if n.meta["type"] or op_of(n).regions)
    return {node: f"%{number}" for number, node in enumerate(named)}


def print_kernel(kernel: Kernel) -> str:
    lines = [f"kernel {kernel.name}"]
    lines += [f"  {_parameter(p)}" for p in kernel.parameters]
    lines += [f"  allocation {b.name}: {b.dtype}{list(b.shape)}" for b in kernel.allocations]
    lines += [f"  let {name} = {expr}" for name, expr in kernel.derived.items()]
    lines += [f"  {_dimension(d)}" for d in kernel.dimensions.values()]
    lines.append(f"  grid {list(kernel.grid)}")
    if kernel.dynamic:
        lines.append(f"  dynamic {show(kernel.dynamic)}")
    if kernel.threads_per_wave:
        lines.append(f"  threads_per_wave {kernel.threads_per_wave}")
    if kernel.lanes:
        lines.append(f"  lanes {show(kernel.lanes)}")
    if kernel.mma_type:
        lines.append(f"  mma_type {kernel.mma_type}")
    if kernel.supplied:
        lines.append(f"  supplied {show(kernel.supplied)}")
    lines += [f"  {remark}" for remark in kernel.remarks()]
    lines += _region(kernel.body, value_names(kernel), "  ")
    return "\n".join(lines)


def _parameter(parameter: Parameter) -> str:
    text = f"parameter {parameter.name}: {parameter.dtype}"
    if isinstance(parameter, Buffer):
        text += str(list(parameter.declared))
        text += "".join(
            f" {f}" for f in ("shared", "own_size", "constant") if getattr(parameter, f)
        )
        if parameter.physical:
            text += f" physical={list(parameter.physical)}"
        if parameter.layout != Dense():
            text += f" {parameter.layout}"
    elif parameter.is_symbol:
        text += " symbol"
    return text


def _dimension(dim: Dimension) -> str:
    text = f"dim {dim.name}: extent={dim.extent} tile={dim.tile}"
    if dim.span != index.wrap(dim.tile):
        text += f" span={dim.span}"
    if dim.axis is not None:
        text += f" axis={dim.axis} start={dim.start}"
    if dim.waves > 1:
        text += f" waves={dim.waves} wave_stride={dim.wave_stride}"
    return text


def _attributes(op: ops.Op) -> Iterator[str]:
    if isinstance(op, ops.Access):
        yield f"{op.memory}{list(op.index)}"
        yield "if(" + ", ".join(f"@{dim} < {limit}" for dim, limit in op.bounds) + ")"
        if op.when != index.ONE:
            yield f"when({op.when})"
        if op.volatile:
            yield "volatile"
        if op.in_range:
            yield "in_range"
        if isinstance(op, ops.Write | ops.Check):
            yield f"over{show(op.dims)}"
    shown = {f.name for f in fields(ops.Access)} if isinstance(op, ops.Access) else set()
    for attribute in fields(op):
        value = getattr(op, attribute.name)
        changed = attribute.default is MISSING or value != attribute.default
        if attribute.repr and changed and attribute.name not in _SHOWN_ELSEWHERE | shown:
            yield value if attribute.name == "text" else f"{attribute.name}={value}"


def _region(graph: fx.Graph, names: dict[fx.Node, str], indent: str) -> Iterator[str]:
    for node in graph.nodes:
        op = op_of(node)
        words = [op.name, ", ".join(names[x] for x in operands_of(node)), *_attributes(op)]
        text = " ".join(filter(None, words))
        if node in names:
            text = f"{names[node]} = {text}"
        if node.meta["type"]:
            text += f" : {node.meta['type']}"
        yield indent + text + "".join(f" {k}={v}" for k, v in notes_of(node).items())
        for region in op.regions:
            yield from _region(region, names, indent + "  ")
