"""Builds a module from programs and globals."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import partial

import torch
from torch import Tensor

from wave_lang._export.emit.importer import Importer
from wave_lang._export.mlir import building, conversion, weights
from wave_lang._export.mlir.building import body_of, inside, ir
from wave_lang._export.mlir.module import MARK, Module, reflect
from wave_lang._export.mlir.weights import Global
from wave_lang._export.options import GlobalAttributes, ModuleBuilderOptions
from wave_lang._export.program import Program, Reference
from wave_lang._export.types import Shape, TorchType, builtin_tensor
from wave_lang._runtime.parameters.traits import (
    DeviceAffinity,
    DeviceTensorTrait,
    ExternalTensorTrait,
    aliases_of,
)
from wave_lang._runtime.report import Work
from wave_lang._runtime.signature import ATTRIBUTE, Signature
from wave_lang._tensors import identity_of
from wave_lang.errors import ExportError, OptionError

_LARGEST_INLINE = 512
"""A constant that is neither a parameter nor a buffer becomes a global above this many elements."""


@dataclass(frozen=True)
class GlobalType:
    """Stands for a value that has no data. A scalar has no shape."""

    text: str
    dtype: torch.dtype
    shape: Shape | None = None

    @staticmethod
    def tensor(shape: Shape, dtype: torch.dtype) -> GlobalType:
        return GlobalType(builtin_tensor(shape, dtype), dtype, shape)


class ModuleBuilder:
    """`module_op` is the module, and `context` its MLIR context."""

    def __init__(self, module: Module, options: ModuleBuilderOptions) -> None:
        self._module, self._options = module, options
        self.module_op, self.context = module.operation, module.operation.context
        self.externals: dict[str, dict[str, object]] = {}
        """By scope and name, each external weight or its `GlobalType`."""
        self.has_uninitialized = False
        self.pending: list[Reference] = []
        """Those that are not in the module yet. A compile for a CPU seldom needs any."""
        self.report: list[Work] = []
        self._importer = Importer(module, self.constant)
        self._references: dict[tuple[object, ...], str] = {}

    def add_global(
        self, name: str, value: Tensor | GlobalType, how: GlobalAttributes, key: str
    ) -> Global:
        """`key` is its name in an archive."""
        store, trait, device = self._module.weights, None, None
        if isinstance(value, Tensor):
            if known := store.global_of(value):
                return known
            kind = GlobalType.tensor(tuple(value.shape), value.dtype)
            trait, device = ExternalTensorTrait.get(value), DeviceTensorTrait.get(value)
        else:
            kind = value
        more: dict[str, ir.Attribute | str] = {"noinline": "unit"} if how.noinline else {}
        aliases: list[str] = []
        with inside(body_of(self.module_op)):
            if device:
                more["stream.affinity"] = building.promise(device.ordinal, device.queues)
            if how.uninitialized:
                initial = f"#util.uninitialized : {kind.text}"
                self.has_uninitialized = True
            elif how.external:
                mapped = how.name_mapper(key) if how.name_mapper else None
                initial = self._external(how.external_scope, mapped or key, kind, value)
            elif not isinstance(value, Tensor):
                initial = _zero(kind)
            elif trait:
                initial = self._external(trait.external_scope, trait.external_name, kind, value)
                aliases = aliases_of(value, trait)
            elif how.mutable and _is_zero(value):
                initial = _zero(kind)
                store.zeroed.add(identity_of(value))
            else:
                initial = store.attribute(_with_data(value, key), is_signed=False)
            # MLIR's type says all but an integer's sign.
            if (how.external or trait) and not kind.dtype.is_floating_point:
                more[weights.DTYPE] = building.quoted(str(kind.dtype).removeprefix("torch."))
            found = weights.add_global(
                self.module_op, name, kind.text, initial, bool(how.mutable), aliases, **more
            )
        if isinstance(value, Tensor):
            store.globals[identity_of(value)] = value, found
        return found

    def _external(self, scope: str | None, key: str, kind: GlobalType, value: object) -> str:
        scope = scope or "model"
        self.externals.setdefault(scope, {})[key] = value
        return weights.external(scope, key, kind.text)

    def constant(self, tensor: Tensor) -> ir.Value:
        if known := self._module.weights.global_of(tensor):
            return conversion.to_torch(
                known.load(), TorchType.tensor(tensor.shape, tensor.dtype).text
            )
        return self._module.weights.literal(_with_data(tensor, "a weight"))

    def declare_weights(self, programs: Iterable[Program]) -> None:
        """Makes globals of what is external or large, and of what any of the programs changes."""
        programs, store = list(programs), self._module.weights
        changed = {identity_of(p.weights[x]) for p in programs for x in p.updated if x in p.weights}
        for program in programs:
            for node, tensor in program.weights.items():
                is_changed, name = identity_of(tensor) in changed, program.names.get(node)
                known, trait = store.global_of(tensor), ExternalTensorTrait.get(tensor)
                if is_changed and (not known.is_mutable if known else store.is_frozen(tensor)):
                    raise ExportError(
                        f"the model changes '{name}', which this module holds as a constant",
                        "export it with mutable=True",
                    )
                is_large = name is None and tensor.numel() > _LARGEST_INLINE
                is_placed = trait or DeviceTensorTrait.get(tensor) or is_large
                if is_changed or (is_placed and node.users):
                    shape = "_".join(map(str, tensor.shape))
                    name = (
                        trait.external_name if trait else name or f"constant_{shape}_{tensor.dtype}"
                    )
                    self.add_global(f"__auto.{name}", tensor, GlobalAttributes(is_changed), name)

    def add_program(
        self,
        program: Program,
        name: str,
        is_public: bool,
        arg_device: Mapping[int, DeviceAffinity] | None = None,
    ) -> ir.Operation:
        self.declare_weights([program])
        updates = [
            partial(self._store, program.weights[x]) if x in program.weights else x
            for x in program.updated
        ]
        ranges = program.exported if self._options.import_symbolic_shape_expressions else None
        function = self._importer.function(
            program.exported.graph_module, name, is_public, program.weights, updates, ranges
        )
        self.describe(function, program.signature if is_public else None, arg_device)
        self.pending += program.references
        self.report += program.report
        return function

    def _store(self, tensor: Tensor, value: ir.Value) -> None:
        known = self._module.weights.global_of(tensor)
        assert known is not None
        known.store(building.cast(conversion.to_native(value), known.type))

    def describe(
        self,
        function: ir.Operation,
        signature: Signature | None,
        arg_device: Mapping[int, DeviceAffinity] | None,
    ) -> None:
        if signature:
            reflect(function, ATTRIBUTE, json.dumps(asdict(signature)))
        count = len(body_of(function).arguments)
        for position, device in (arg_device or {}).items():
            if position not in range(count) or not isinstance(device, DeviceAffinity):
                raise OptionError(
                    f"arg_device has {position!r}: {device!r}",
                    f"give a DeviceAffinity for an argument from 0 to {count - 1}",
                )
        if arg_device:
            placed = (arg_device.get(position) for position in range(count))
            texts = (
                f"{{iree.abi.affinity = {building.promise(x.ordinal, x.queues)}}}" if x else "{}"
                for x in placed
            )
            function.attributes["arg_attrs"] = ir.Attribute.parse(
                f"[{', '.join(texts)}]", self.context
            )

    def attach(self, references: Sequence[Reference]) -> None:
        """A library operator becomes a call of a marked function that does its work."""
        for overload, trace in references:
            operator, graph = f"torch.{overload}".removesuffix(".default"), trace()
            name = next(self._module.unused_names(operator.rpartition(".")[2]))
            function = self._importer.function(graph, name, is_public=False)
            function.attributes[MARK] = ir.StringAttr.get(operator, self.context)
            types = tuple(TorchType.of(x) for x in body_of(function).arguments)
            self._references.setdefault((operator, types), name)
        operators = {operator for operator, _ in self._references}
        for use in self._module.uses(operators.__contains__) if references else ():
            if function := self._references.get((use.operator, use.operand_types)):
                self._module.redirect(use, function)


def _with_data(tensor: Tensor, name: str) -> Tensor:
    if tensor.is_meta:
        raise ExportError(
            f"{name} is on the meta device, so it has no data to put in the file",
            "load the weights, or call aot.externalize_module_parameters(model)",
        )
    return tensor


def _is_zero(tensor: Tensor) -> bool:
    """As a cache is at first, which then takes no room in the file."""
    is_plain = not tensor.is_meta and tensor.is_contiguous() and tensor.numel() > 1
    return is_plain and not tensor.detach().view(torch.uint8).any()


def _zero(kind: GlobalType) -> str:
    zero = str(torch.zeros([], dtype=kind.dtype).item()).lower().replace("0j", "(0.0, 0.0)")
    if kind.shape is None:
        return zero if kind.dtype == torch.bool else f"{zero} : {kind.text}"
    if None in kind.shape:
        raise OptionError(
            f"Cannot create initialization value for dynamic shaped tensor {kind.text}",
            "give the global a static shape",
        )
    return f"dense<{zero}> : {kind.text}"
