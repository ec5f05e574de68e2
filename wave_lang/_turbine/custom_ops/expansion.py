"""Puts the MLIR of a `CustomOp` in the place of one of its uses."""

from __future__ import annotations

from collections.abc import Callable

import torch

from wave_lang import _pytorch
from wave_lang._export.mlir import building, conversion
from wave_lang._export.mlir.building import ir
from wave_lang._export.mlir.module import OVERWRITES, Module, Operand, Use, mark_overwrites, replace
from wave_lang._turbine.custom_ops.builders import KernelBuilder
from wave_lang._turbine.custom_ops.selection import ArgDescriptor, KernelSelection
from wave_lang.errors import CompileError


def expand(select: Callable[[list[object]], KernelSelection], module: Module, use: Use) -> None:
    """`select` takes all of the operator's arguments, in order."""
    shapes, types = _pytorch.ShapeEnv(), use.operand_types

    def unknown() -> torch.SymInt:
        size: torch.SymInt = shapes.create_unbacked_symint()
        _pytorch.check(size >= 0)
        return size

    def stand_in(argument: object) -> object:
        if isinstance(argument, tuple):
            return list(map(stand_in, argument))
        if not isinstance(argument, Operand):
            return argument
        kind = types[argument.position]
        if kind.shape is None:
            return unknown()
        return torch.empty([unknown() if n is None else n for n in kind.shape], dtype=kind.dtype)

    with _pytorch.FakeTensorMode(shape_env=shapes):
        selection = select(list(map(stand_in, use.arguments)))

    def binding(value: ir.Value, descriptor: ArgDescriptor | None) -> ir.Value:
        if descriptor is None or not (descriptor.ir_arity or descriptor.is_list):
            return None
        if descriptor.is_list:
            pairs = zip(value.owner.operands, descriptor.mlir_type_asm, strict=True)
            return [building.cast(conversion.to_native(x), kind) for x, kind in pairs]
        return building.cast(conversion.to_native(value), descriptor.mlir_type_asm)

    with building.inside(use.op):
        bindings = list(map(binding, use.op.operands, selection.arg_descs))
        builder = KernelBuilder(
            selection,
            bindings,
            ip=ir.InsertionPoint(use.op),
            module_body=building.body_of(module.operation),
            symbol_table=ir.SymbolTable(module.operation),
        )
        found = dict(zip(map(id, selection._yielded()), builder._generate(), strict=True))
        tied = [
            next((x for x in selection.inplace_tied_arg_descs if x is own), None)
            for own in selection.arg_descs
        ]
        for own, old in zip(tied, bindings, strict=True):
            if own and old is not None:
                _mark_write(old, found[id(own)])
        wanted = [found.get(id(x)) for x in selection.result_descs]
        # PyTorch expects a new value for each argument that the signature says is changed.
        declared = selection.op._parsed_schema.arguments
        for argument, own, value in zip(declared, tied, use.op.operands, strict=True):
            is_changed = argument.alias_info is not None and argument.alias_info.is_write
            if own and not is_changed:
                raise CompileError(
                    f"{selection.op.name} writes '{argument.name}' in place, against its signature",
                    f"declare it as Tensor(a!) {argument.name}",
                )
            if is_changed and len(wanted) < len(use.op.results):
                wanted.append(found[id(own)] if own else conversion.to_native(value))
        results = [
            building.create("torch.constant.none", [], ["!torch.none"]).result
            if x is None
            else conversion.to_torch(x, old.type)
            for x, old in zip(wanted, use.op.results, strict=True)
        ]
    replace(use.op, results)


def _mark_write(old: ir.Value, new: ir.Value) -> None:
    """Where the write takes several operations, it counts as made by the operand's conversion."""
    if new != old:
        writer = new.owner.operation
        is_direct = old in list(writer.operands)
        writer, old = (writer, old) if is_direct else (old.owner.operation, old.owner.operands[0])
        known = list(building.attribute(writer, OVERWRITES) or ())
        mark_overwrites(writer, [*known, list(writer.operands).index(old)])
