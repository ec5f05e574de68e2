"""Builds a module from programs and globals."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram

from wave_lang._export.emit.importer import Importer
from wave_lang._export.failures import explained
from wave_lang._export.mlir import building, conversion, weights
from wave_lang._export.mlir.building import body_of, inside, ir
from wave_lang._export.mlir.module import MARK, Module, reflect
from wave_lang._export.mlir.weights import Global
from wave_lang._export.options import GlobalAttributes, ModuleBuilderOptions
from wave_lang._export.program import Program, prepare
from wave_lang._export.tensor_traits import (
    DeviceAffinity,
    DeviceTensorTrait,
    ExternalTensorTrait,
    _aliases,
)
from wave_lang._export.types import TorchType
from wave_lang._export.verify.check import Evidence
from wave_lang._runtime.signature import ATTRIBUTE, Signature
from wave_lang._tensors import identity_of
from wave_lang._torch.operator import operator_named
from wave_lang._torch.prepacking import preparation_named
from wave_lang._turbine.abstract import Abstract, AbstractScalar, abstractify
from wave_lang._turbine.traced import type_of
from wave_lang.errors import ExportError, OptionError

_LARGEST_INLINE = 512
"""A constant that is neither a parameter nor a buffer becomes a global above this many elements."""


class ModuleBuilder:
    """`module_op` is the module, and `context` its MLIR context."""

    def __init__(self, module: Module, options: ModuleBuilderOptions) -> None:
        self._module, self._options = module, options
        self.module_op, self.context = module.operation, module.operation.context
        self._importer = Importer(module, self._constant)
        self._evidence = Evidence(options.weight_dtype == torch.int8)
        self._plain_bodies: dict[tuple[object, ...], str] = {}

    def _prepare(self, program: ExportedProgram, table: Mapping[Any, Any] | None = None) -> Program:
        with explained("the model cannot be exported"):
            return prepare(program, table, self._evidence.quantises)

    def _inside(self) -> Any:
        return inside(body_of(self.module_op))

    def _add_global(self, name: str, value: Any, how: GlobalAttributes, key: str) -> Global:
        """`value` is a tensor, or an abstract value. `key` is its name in an archive."""
        is_tensor = isinstance(value, Tensor)
        if is_tensor and (known := self._module.weights.global_of(value)):
            return known
        kind = type_of(abstractify(value))
        trait = ExternalTensorTrait.get(value) if is_tensor else None
        more: dict[str, Any] = {"noinline": "unit"} if how.noinline else {}
        with self._inside():
            if is_tensor and (device := DeviceTensorTrait.get(value)):
                more["stream.affinity"] = building.promise(device.ordinal, device.queues)
            if how.uninitialized:
                initial = f"#util.uninitialized : {kind}"
                self._evidence.obstacle = "it has a global that is uninitialized"
            elif how.external:
                mapped = how.name_mapper(key) if how.name_mapper else None
                initial = self._external(how.external_scope, mapped or key, kind, value)
            elif trait:
                initial = self._external(trait.external_scope, trait.external_name, kind, value)
                more["aliases"] = _aliases(value, trait)
            elif is_tensor and not (how.mutable and _is_zero(value)):
                initial = self._module.weights.attribute(_with_data(value, key), is_signed=False)
            else:
                initial = _zero(abstractify(value))
                self._module.weights.zeroed.update([identity_of(value)] if is_tensor else [])
            if how.external or trait:
                more[weights.DTYPE] = building.quoted(
                    str(abstractify(value).dtype).removeprefix("torch.")
                )
            found = weights.add_global(
                self.module_op, name, kind, initial, bool(how.mutable), **more
            )
        if is_tensor:
            self._module.weights.globals[identity_of(value)] = value, found
        return found

    def _external(self, scope: str | None, key: str, kind: str, value: Any) -> str:
        scope = scope or "model"
        self._evidence.externals.setdefault(scope, {})[key] = value
        return weights.external(scope, key, kind)

    def _constant(self, tensor: Tensor) -> Any:
        if known := self._module.weights.global_of(tensor):
            return conversion.to_torch(
                known.load(), TorchType.tensor(tensor.shape, tensor.dtype).text
            )
        return self._module.weights.literal(_with_data(tensor, "a weight"))

    def _declare_weights(self, programs: Iterable[Program]) -> None:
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
                    self._add_global(f"__auto.{name}", tensor, GlobalAttributes(is_changed), name)

    def _add_program(
        self,
        program: Program,
        name: str,
        is_public: bool,
        arg_device: Mapping[int, DeviceAffinity] | None = None,
    ) -> Any:
        self._declare_weights([program])
        updates = [
            partial(self._store, program.weights[x]) if x in program.weights else x
            for x in program.updated
        ]
        ranges = program.exported if self._options.import_symbolic_shape_expressions else None
        function = self._importer.function(
            program.exported.graph_module, name, is_public, program.weights, updates, ranges
        )
        self._describe(function, program.signature if is_public else None, arg_device)
        self._attach_plain_bodies(program)
        return function

    def _store(self, tensor: Tensor, value: Any) -> None:
        known = self._module.weights.global_of(tensor)
        assert known is not None
        known.store(building.cast(conversion.to_native(value), known.type))

    def _describe(
        self,
        function: Any,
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

    def _attach_plain_bodies(self, program: Program) -> None:
        """A library operator becomes a call of a marked function that does its work."""
        for operator, graph in program.plain_bodies:
            name = next(self._module.unused_names(operator.rpartition(".")[2]))
            function = self._importer.function(graph, name, is_public=False)
            function.attributes[MARK] = ir.StringAttr.get(operator, self.context)
            types = tuple(TorchType(str(x.type)) for x in body_of(function).arguments)
            self._plain_bodies.setdefault((operator, types), name)
        for use in self._module.uses(_is_of_library) if program.plain_bodies else ():
            if function := self._plain_bodies.get((use.operator, use.operand_types)):
                self._module.redirect(use, function)


def _is_of_library(name: str) -> bool:
    return bool(operator_named(name) or preparation_named(name))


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


def _zero(abstract: Abstract) -> str:
    kind, dtype = type_of(abstract), abstract.dtype
    zero = str(torch.zeros([], dtype=dtype).item()).lower().replace("0j", "(0.0, 0.0)")
    if isinstance(abstract, AbstractScalar):
        return zero if dtype == torch.bool else f"{zero} : {kind}"
    if None in abstract.size:
        raise OptionError(
            f"Cannot create initialization value for dynamic shaped tensor {kind}",
            "give the global a static shape",
        )
    return f"dense<{zero}> : {kind}"
