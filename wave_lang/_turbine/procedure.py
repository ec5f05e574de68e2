"""Traces the functions of a `CompiledModule` into its module."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from wave_lang._export.emit.builder import GlobalType
from wave_lang._export.mlir import building, conversion
from wave_lang._export.mlir.building import ir
from wave_lang._export.mlir.weights import Global
from wave_lang._export.pipeline import EntryPoint, Export
from wave_lang._export.program import Program
from wave_lang._export.types import TorchType
from wave_lang._pytorch import pytree
from wave_lang._runtime.parameters.traits import DeviceAffinity
from wave_lang._runtime.signature import Leaf, Signature
from wave_lang._runtime.trees import by_fields, loaded_tree, stored_trees
from wave_lang._turbine import traced as _traced
from wave_lang._turbine.abstract import (
    SCALARS,
    Abstract,
    AbstractScalar,
    AbstractTensor,
    GlobalsDef,
    abstractify,
)
from wave_lang._turbine.jittable import capture_call, jittable
from wave_lang._turbine.traced import (
    TRACE,
    Traced,
    TracedScalar,
    TracedTensor,
    TraceError,
    traced,
    type_of,
)


class _Slot:
    """A leaf of a tree of globals."""

    def __init__(self, target: Global, abstract: Abstract) -> None:
        self.target, self.abstract = target, abstract


def _read(tree: object) -> object:
    """The globals' values now, in containers that store what is assigned to them."""
    if isinstance(tree, _Slot):
        return traced(tree.target.load(), tree.abstract, tree.target)
    if type(tree) is dict:
        return _StoringDict(tree, {key: _read(x) for key, x in tree.items()})
    if type(tree) is list:
        return _StoringList(tree, list(map(_read, tree)))
    return pytree.tree_map(_read, tree)


def _write(tree: object, value: object) -> None:
    slots, structure = pytree.tree_flatten(tree)
    try:
        values = structure.flatten_up_to(_plain(value))
    except ValueError as error:
        raise TraceError(
            f"the value is not structured like the global: {error}", "nest it alike"
        ) from None
    for slot, leaf in zip(slots, values, strict=True):
        _traced.store(slot.target, slot.abstract, leaf)


class _Storing:
    def __init__(self, slots: Any, values: object) -> None:
        super().__init__(values)  # type: ignore[call-arg]
        self._slots = slots

    def __setitem__(self, key: object, value: object) -> None:
        _write(self._slots[key], value)
        super().__setitem__(key, _read(self._slots[key]))  # type: ignore[misc]


class _StoringDict(_Storing, dict[object, object]):
    pass


class _StoringList(_Storing, list[object]):
    pass


def _plain(tree: object) -> Any:
    def unwrap(x: dict[object, object] | list[object]) -> object:
        return _plain(dict(x) if isinstance(x, dict) else list(x))

    return pytree.tree_map_only((_StoringDict, _StoringList), unwrap, tree)


class _Self:
    """What a traced function gets for `self`."""

    __members: Mapping[str, object]
    __trees: Mapping[str, object]

    def __init__(self, members: Mapping[str, object], trees: Mapping[str, object]) -> None:
        vars(self).update(_Self__members=members, _Self__trees=trees)

    def __getattr__(self, name: str) -> object:
        if name in self.__trees:
            return _read(self.__trees[name])
        if name not in self.__members:
            raise AttributeError(
                f"'{name}' is not a global, a jittable or a private program of this module"
                " (traced functions cannot call each other)"
            )
        return self.__members[name]

    def __setattr__(self, name: str, value: object) -> None:
        if name not in self.__trees:
            raise AttributeError(f"'{name}' is not a global of this module, so it cannot be set")
        _write(self.__trees[name], value)


class _Trace:
    """One traced function."""

    def __init__(self, owner: Procedures) -> None:
        self._owner, self._export = owner, owner.export

    def constant(self, data: Tensor) -> TracedTensor:
        known = self._export.module.weights.global_of(data)
        value = known.load() if known else conversion.to_native(self._export.builder.constant(data))
        return TracedTensor(value, abstractify(data), known)

    def call_jittable(
        self,
        function: jittable,
        args: Sequence[object],
        kwargs: Mapping[str, object],
        dynamic_shapes: object,
    ) -> object:
        args, kwargs = pytree.tree_map(self._as_argument, _plain((args, kwargs)))
        tensors = [x for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, TracedTensor)]
        args, kwargs = pytree.tree_map_only(TracedTensor, lambda x: x._abstract, (args, kwargs))
        key = function, repr((args, kwargs, dynamic_shapes))
        if key not in self._owner.jitted:
            known = self._export.module.weights.globals.values()
            state = [tensor for tensor, target in known if target.is_mutable]
            captured = capture_call(function, args, kwargs, dynamic_shapes, state)
            program = self._export.prepare(captured, function.decomposition_table)
            name = building.free_name(self._owner.names(), function.function_name)
            self._owner.jitted[key] = (
                program,
                self._export.builder.add_program(program, name, False),
            )
        return _call(*self._owner.jitted[key], tensors)

    def _as_argument(self, x: object) -> object:
        """PyTorch gets a traced scalar as a tensor of rank 0."""
        if isinstance(x, Tensor):
            return self.constant(x)
        if not isinstance(x, TracedScalar):
            return x
        abstract = AbstractTensor(dtype=x.dtype)
        value = _traced.scalar(x, TorchType.tensor((), x.dtype).element)
        return TracedTensor(
            building.create("flow.tensor.splat", [value], [type_of(abstract)]).result, abstract
        )


def _call(program: Program, function: ir.Operation, given: Sequence[object]) -> object:
    signature, name = program.signature, function.attributes["sym_name"].value
    leaves = [leaf for leaf in signature.inputs if "value" not in leaf]
    operands = []
    for x, leaf, parameter in zip(given, leaves, building.body_of(function).arguments, strict=True):
        kind, what = TorchType.of(parameter), f"argument '{leaf['name']}' of {name}"
        if leaf.get("is_updated"):
            raise TraceError(f"{what} is changed in place", "return the new value, or use a buffer")
        if kind.shape is None:
            value = _traced.scalar(x, kind.element)
        else:
            value = _traced.conformed(x, AbstractTensor(*kind.shape, dtype=kind.dtype), what)
        operands.append(conversion.to_torch(value, parameter.type))
    results = map(_from_torch, building.call(function, operands))
    found = [leaf["value"] if "value" in leaf else next(results) for leaf in signature.outputs]
    return loaded_tree(signature.output_tree).unflatten(found)


def _from_torch(value: ir.Value) -> Traced:
    kind, native = TorchType.of(value), conversion.to_native(value)
    if kind.shape is None:
        return TracedScalar(native, SCALARS[kind.element])
    return TracedTensor(native, AbstractTensor(*kind.shape, dtype=kind.dtype))


def _private_program(program: Program, function: ir.Operation) -> Callable[..., object]:
    tree = loaded_tree(program.signature.input_tree)
    leaves = program.signature.inputs

    def call(*args: object, **kwargs: object) -> object:
        args, kwargs = _plain((args, kwargs))
        # iree-turbine hands a program its positional arguments as one list.
        for attempt in (args, (list(args),)):
            try:
                given = tree.flatten_up_to(by_fields((attempt, kwargs)))
            except ValueError:
                continue
            for x, leaf in zip(given, leaves, strict=True):
                if "value" in leaf and (isinstance(x, Traced) or x != leaf["value"]):
                    raise TraceError(
                        f"argument '{leaf['name']}' was fixed at {leaf['value']!r}", "pass that"
                    )
            values = [x for x, leaf in zip(given, leaves, strict=True) if "value" not in leaf]
            _traced.tracing("a program")
            return _call(program, function, values)
        names = ", ".join(leaf["name"] for leaf in leaves)
        raise TraceError("the arguments are not structured as they were at export", f"pass {names}")

    return call


def _global_type(abstract: Abstract) -> GlobalType:
    if isinstance(abstract, AbstractScalar):
        return GlobalType(abstract.type, abstract.dtype)
    return GlobalType.tensor(abstract.size, abstract.dtype)


def _inputs(parameters: Mapping[str, object]) -> tuple[list[Leaf], dict[str, list[int | None]]]:
    """A signature's `inputs` and `ranges`. Each dynamic size has a symbol of its own."""
    inputs: list[Leaf] = []
    ranges: dict[str, list[int | None]] = {}
    for parameter, tree in parameters.items():
        for path, abstract in pytree.tree_leaves_with_path(tree):
            name = parameter + pytree.keystr(path)
            inputs.append(leaf := {"name": name, **_leaf(abstract)})
            if isinstance(abstract, AbstractTensor):
                sizes = {f"{name}.{axis}": n for axis, n in enumerate(abstract.size)}
                leaf["shape"] = [[symbol, 1, 0] if n is None else n for symbol, n in sizes.items()]
                ranges |= {symbol: [0, None] for symbol, n in sizes.items() if n is None}
    return inputs, ranges


def _leaf(abstract: Abstract) -> Leaf:
    if isinstance(abstract, AbstractScalar):
        return {"scalar": abstract.type}
    return {"dtype": str(abstract.dtype).removeprefix("torch.")}


def parameters_of(name: str, function: Callable[..., object]) -> dict[str, object]:
    """The abstract value of each but the first."""
    found = {}
    for parameter in list(inspect.signature(function).parameters.values())[1:]:
        if parameter.default is parameter.empty or parameter.kind > parameter.POSITIONAL_OR_KEYWORD:
            raise TraceError(
                f"parameter '{parameter.name}' of {name} has no type for a default, or no position",
                f"write {parameter.name}=AbstractTensor(...), or make the function a jittable",
            )
        found[parameter.name] = abstractify(parameter.default)
    return found


class Procedures:
    """Adds a class's members to its module: globals, then programs, then traced functions."""

    def __init__(self, export: Export, reserved: Sequence[str]) -> None:
        self.export, self._reserved = export, set(reserved)
        self.jitted: dict[object, tuple[Program, ir.Operation]] = {}
        self._trees: dict[str, object] = {}
        self.callables: dict[str, object] = {}

    def names(self) -> set[str]:
        return self._reserved | building.symbol_names(self.export.module.operation)

    def add_globals(self, member: str, definition: GlobalsDef) -> None:
        slots = []
        for path, leaf in definition._leaves():
            key, abstract = f"{member}.{path}", abstractify(leaf)
            value = leaf if isinstance(leaf, Tensor) else _global_type(abstract)
            target = self.export.builder.add_global(f"_{key}", value, definition._attributes, key)
            slots.append(_Slot(target, abstract))
        self._trees[member] = pytree.tree_structure(definition._tree).unflatten(slots)

    def add_programs(self, entries: Mapping[str, EntryPoint]) -> None:
        for name, (program, function) in self.export.add_programs(entries).items():
            if not entries[name].is_public:
                self.callables[name] = _private_program(program, function)

    def add_function(
        self,
        name: str,
        body: Callable[..., object],
        arg_device: Mapping[int, DeviceAffinity] | None,
    ) -> None:
        parameters = parameters_of(name, body)
        self.export.evidence.gaps.append(f"'{name}' is a traced function, with no examples")
        abstracts, tree = pytree.tree_flatten((tuple(parameters.values()), {}))
        with building.inside(building.body_of(self.export.module.operation)):
            function, block = building.new_function(name, list(map(type_of, abstracts)), True)
        token = TRACE.set(_Trace(self))
        try:
            with building.inside(block), torch.no_grad():
                args, _ = tree.unflatten(list(map(traced, block.arguments, abstracts)))
                returned = body(_Self(self.callables, self._trees), *args)
                results, result_tree = pytree.tree_flatten(_plain(returned))
                results = [_traced.tensor(x, "") if isinstance(x, Tensor) else x for x in results]
                building.finish(function, [x.ir_value for x in results if isinstance(x, Traced)])
        finally:
            TRACE.reset(token)

        inputs, ranges = _inputs(parameters)
        for x in results:
            if not isinstance(x, Traced | bool | int | float | str | None):
                raise TraceError(
                    f"{name} returns a {type(x).__name__}", "return tensors and scalars"
                )
        outputs = [_leaf(x._abstract) if isinstance(x, Traced) else {"value": x} for x in results]
        trees = stored_trees(tree, result_tree)
        for key, text in zip(("torch.args_schema", "torch.return_schema"), trees, strict=True):
            function.attributes[key] = ir.StringAttr.get(text, function.context)
        signature = Signature(inputs, outputs, *trees, list(parameters), ranges)
        self.export.builder.describe(function, signature, arg_device)
