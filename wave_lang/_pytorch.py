"""PyTorch's private names. No other module spells one.

Each is imported when it is first used, as `_pytorch.name`. So a release of PyTorch that moves one
breaks only the feature that needs it, and says so. That holds as long as no module uses one while
it is imported: as a base class, in a table, in a decorator or by `from`.
"""

from __future__ import annotations

import copy
import functools
import importlib
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

import torch

from wave_lang.errors import WaveError

# By module, the names that it has. Ours lack their leading underscore.
_NAMES = {
    "functorch.compile": "make_boxed_func min_cut_rematerialization_partition",
    "torch": "_assert_async _check _is_functional_tensor",
    "torch._C": "DispatchKey DispatchKeySet _AutoDispatchBelowADInplaceOrView "
    "_ExcludeDispatchKeyGuard _ForceDispatchKeyGuard _TorchDispatchModeKey "
    "_dispatch_tls_local_exclude_set _dispatch_tls_local_include_set _get_dispatch_mode "
    "_is_tracing _len_torch_dispatch_stack parse_schema",
    "torch._C._functorch": "is_functorch_wrapped_tensor",
    "torch._decomp": "decomposition_table get_decompositions",
    "torch._dispatch.python": "enable_python_dispatcher",
    "torch._dynamo.backends.common": "aot_autograd",
    "torch._export": "config",
    "torch._ops": "OpOverload OpOverloadPacket",
    "torch._prims_common": "is_non_overlapping_and_dense_or_false",
    "torch._subclasses.fake_tensor": "FakeTensor FakeTensorMode",
    "torch.distributed.tensor.experimental": "register_sharding",
    "torch.export._remove_effect_tokens_pass": "_remove_effect_tokens",
    "torch.export._trace": "_export",
    "torch.fx.experimental.proxy_tensor": "make_fx",
    "torch.fx.experimental.symbolic_shapes": "ShapeEnv guard_scalar optimization_hint "
    "statically_known_true sym_eq",
    "torch.utils._python_dispatch": "TorchDispatchMode _pop_mode_temporarily",
    "torch.utils._pytree": "_private_register_pytree_node",
}
_PLACES = {x.lstrip("_"): (module, x) for module, names in _NAMES.items() for x in names.split()}


class MissingName(WaveError):
    """This release of PyTorch lacks a private name."""


def _missing(name: str) -> MissingName:
    return MissingName(
        f"this needs {name}, which PyTorch {torch.__version__} does not have",
        "upgrade wave-lang-portable, or use a PyTorch that docs/releasing.md lists",
    )


def _imported(module: str, name: str) -> Any:
    try:
        return getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError) as error:
        raise _missing(f"{module}.{name}") from error


class _LazyModule:
    def __init__(self, module: str) -> None:
        self._module = module

    def __getattr__(self, name: str) -> object:
        if name.startswith("__"):
            raise AttributeError(name)
        setattr(self, name, found := _imported(self._module, name))
        return found


if TYPE_CHECKING:
    from torch._ops import OpOverload as OpOverload
    from torch._ops import OpOverloadPacket as OpOverloadPacket
    from torch._subclasses.fake_tensor import FakeTensor as FakeTensor
    from torch._subclasses.fake_tensor import FakeTensorMode as FakeTensorMode
    from torch.export import ExportedProgram, ExportGraphSignature
    from torch.fx import GraphModule, Node
    from torch.fx.experimental.symbolic_shapes import ShapeEnv as ShapeEnv
    from torch.fx.experimental.symbolic_shapes import guard_scalar as guard_scalar
    from torch.fx.experimental.symbolic_shapes import optimization_hint as optimization_hint
    from torch.fx.experimental.symbolic_shapes import statically_known_true as statically_known_true
    from torch.nn import Module
    from torch.utils import _pytree
    from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
    from torch.utils._pytree import TreeSpec as TreeSpec
    from torch.utils._sympy import functions

    pytree, sympy_functions = _pytree, functions

    def __getattr__(name: str) -> Any: ...

else:
    pytree = _LazyModule("torch.utils._pytree")
    sympy_functions = _LazyModule("torch.utils._sympy.functions")

    def __getattr__(name):
        if name not in _PLACES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        globals()[name] = found = _imported(*_PLACES[name])
        return found


def _attribute(owner: object, name: str) -> Any:
    try:
        return getattr(owner, name)
    except AttributeError as error:
        raise _missing(f"{type(owner).__name__}.{name}") from error


def _reader(name: str) -> Callable[[object], Any]:
    return lambda owner: _attribute(owner, name)


schema_of: Callable[[object], torch.FunctionSchema] = _reader("_schema")
overload_name: Callable[[OpOverload], str] = _reader("_overloadname")
is_erased: Callable[[Node], bool] = _reader("_erased")
own_parameters: Callable[[Module], dict[str, torch.Tensor | None]] = _reader("_parameters")
own_buffers: Callable[[Module], dict[str, torch.Tensor | None]] = _reader("_buffers")
non_persistent_buffers: Callable[[Module], set[str]] = _reader("_non_persistent_buffers_set")
guards_code: Callable[[ExportedProgram], list[str]] = _reader("_guards_code")
SYM_SQRT = "torch._sym_sqrt"
"""As the code of a guard spells it."""


@functools.cache
def module_tables() -> tuple[str, ...]:
    """The attributes in which an `nn.Module` keeps its parameters, buffers and children."""
    names = "_parameters", "_buffers", "_modules"
    for name in names:
        _attribute(torch.nn.Module(), name)
    return names


def version_attribute() -> str:
    """The attribute of a tensor that counts the writes to it."""
    if not hasattr(torch.Tensor, "_version"):
        raise _missing("Tensor._version")
    return "_version"


def _copy_with(program: ExportedProgram, **attributes: object) -> ExportedProgram:
    program = copy.copy(program)
    for name, value in attributes.items():
        _attribute(program, name)
        setattr(program, name, value)
    return program


def with_graph_module(
    program: ExportedProgram, module: GraphModule, specs: ExportGraphSignature
) -> ExportedProgram:
    return _copy_with(program, _graph_module=module, _graph_signature=specs)


def with_own_tables(program: ExportedProgram) -> ExportedProgram:
    """A copy whose `state_dict` and `constants` can be edited."""
    state, constants = dict(program.state_dict), dict(program.constants)
    return _copy_with(program, _state_dict=state, _constants=constants)


def replace_hook(module: GraphModule, hook: Callable[..., object]) -> AbstractContextManager[None]:
    """While it lasts, `hook` is told of each node that takes the place of another."""
    manager: AbstractContextManager[None] = _attribute(module, "_set_replace_hook")(hook)
    return manager


def patch_copy_removal(replacement: Callable[..., object]) -> AbstractContextManager[object]:
    """Replaces the pass of `run_decompositions` that drops copies, in a PyTorch that has it."""
    from unittest import mock

    name = "torch.export.exported_program._remove_unnecessary_copy_op_pass"
    return mock.patch(name, replacement, create=True)


@functools.cache
def _handler_mode() -> Callable[..., TorchDispatchMode]:
    def dispatch(
        mode: Any, func: object, types: object, args: object = (), kwargs: object = None
    ) -> object:
        return mode.handler(func, args, kwargs or {})

    base = _imported(*_PLACES["TorchDispatchMode"])
    return type("HandlerMode", (base,), {"__torch_dispatch__": dispatch})


def dispatch_mode(handler: Callable[..., object]) -> TorchDispatchMode:
    """While it is entered, each operator goes to `handler(operator, args, kwargs)`."""
    mode = _handler_mode()()
    vars(mode)["handler"] = handler
    return mode
