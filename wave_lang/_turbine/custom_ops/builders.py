"""Where a `CustomOp` writes its MLIR."""

from __future__ import annotations

from collections.abc import Sequence

from wave_lang._export.mlir import building
from wave_lang._export.mlir.building import ir
from wave_lang._turbine.custom_ops.selection import KernelSelection
from wave_lang.errors import ArgumentError, CompileError


def _is_compatible(kind: ir.Type, wanted: ir.RankedTensorType) -> bool:
    """A dynamic size, which is negative, agrees with any."""
    if not isinstance(kind, ir.RankedTensorType) or kind.rank != wanted.rank:
        return False
    sizes = zip(kind.shape, wanted.shape, strict=True)
    return kind.element_type == wanted.element_type and all(
        a == b or min(a, b) < 0 for a, b in sizes
    )


class KernelBuilder:
    """`arg_bindings` has, for each argument, its value, a list of values, or None."""

    def __init__(
        self,
        ksel: KernelSelection,
        arg_bindings: Sequence[ir.Value | list[ir.Value] | None],
        *,
        ip: ir.InsertionPoint,
        module_body: ir.Block,
        symbol_table: ir.SymbolTable,
    ) -> None:
        self.ksel, self.arg_bindings, self.ip = ksel, list(arg_bindings), ip
        self.module_body, self.symbol_table = module_body, symbol_table
        self.context = module_body.owner.context
        self._results: list[ir.Value] | None = None

    def arg_value(self, index: int) -> ir.Value:
        if index not in range(len(self.arg_bindings)) or self.arg_bindings[index] is None:
            raise ArgumentError(
                f"argument {index} of {type(self.ksel.op).__name__} has no value in MLIR",
                "describe it with arg_tensor or arg_int, or read ksel.arg_descs[...].v",
            )
        return self.arg_bindings[index]

    def constant_index(self, i: int) -> ir.Value:
        with self.ip, self.module_body.owner.location:
            return building.index(i)

    def yield_results(self, *results: ir.Value | ir.Operation | None) -> None:
        """The declared results that are present, and then the tied arguments."""
        declared, name = self.ksel._yielded(), type(self.ksel.op).__name__
        values = [getattr(x, "result", x) for x in results if x is not None]
        if self._results is not None or len(values) != len(declared):
            raise CompileError(
                f"generate of {name} yields {len(values)} values, or yields twice",
                f"yield once, the {len(declared)} that select declares",
            )
        for position, (value, own) in enumerate(zip(values, declared, strict=True)):
            kind, wanted = value.type, ir.Type.parse(own.mlir_type_asm, self.context)
            if not _is_compatible(kind, wanted):
                raise CompileError(
                    f"generate of {name} yields {kind} as result {position}",
                    f"yield {wanted}, as select declares",
                )
        self._results = values

    def _generate(self) -> list[ir.Value]:
        with self.context, self.module_body.owner.location, self.ip:
            self.ksel.op.generate(self.ksel, self)
        if self._results is None:
            raise CompileError(
                f"generate of {type(self.ksel.op).__name__} yields nothing",
                "end it with kb.yield_results(...)",
            )
        return self._results


class FreeFuncKernelBuilder(KernelBuilder):
    """Writes into a new function."""

    def __init__(
        self,
        ksel: KernelSelection,
        *,
        module_body: ir.Block,
        symbol_table: ir.SymbolTable,
        func_name: str | None = None,
        is_public: bool = True,
    ) -> None:
        present = [x for x in ksel.arg_descs if x and x.ir_arity]
        types = [
            kind for x in present for kind in (x.mlir_type_asm if x.is_list else [x.mlir_type_asm])
        ]
        with building.inside(module_body):
            self.func_op, block = building.new_function(func_name or ksel.op.name, types, is_public)
        symbol_table.insert(self.func_op)
        values, bindings = iter(block.arguments), list[ir.Value]()
        for x in ksel.arg_descs:
            own = [next(values) for _ in range(x.ir_arity if x else 0)]
            bindings.append(own if x and x.is_list else next(iter(own), None))
        ip = ir.InsertionPoint(block)
        super().__init__(ksel, bindings, ip=ip, module_body=module_body, symbol_table=symbol_table)

    @staticmethod
    def create_module(
        ksel: KernelSelection,
        *,
        context: ir.Context | None = None,
        func_name: str | None = None,
        is_public: bool = True,
    ) -> FreeFuncKernelBuilder:
        module = ir.Module.create(ir.Location.unknown(context or ir.Context()))
        table = ir.SymbolTable(module.operation)
        return FreeFuncKernelBuilder(
            ksel,
            module_body=module.body,
            symbol_table=table,
            func_name=func_name,
            is_public=is_public,
        )

    def yield_results(self, *results: ir.Value | ir.Operation | None) -> None:
        super().yield_results(*results)
        with self.context, self.func_op.location:
            building.finish(self.func_op, self._results or [])
