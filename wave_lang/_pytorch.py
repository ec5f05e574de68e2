"""PyTorch's private names. No other module spells one.

Each is imported when it is first used, as `_pytorch.name`. So a release of PyTorch that moves one
breaks only the feature that needs it, and says so.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

import torch

from wave_lang.errors import WaveError

# By module, the names that it has. Ours lack their leading underscore.
_NAMES = {
    "functorch.compile": "make_boxed_func min_cut_rematerialization_partition",
    "torch": "_check _is_functional_tensor",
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
    "torch.export._remove_effect_tokens_pass": "_remove_effect_tokens",
    "torch.export._trace": "_export",
    "torch.utils._python_dispatch": "TorchDispatchMode _pop_mode_temporarily",
}
_PLACES = {x.lstrip("_"): (module, x) for module, names in _NAMES.items() for x in names.split()}


def _imported(module: str, name: str) -> object:
    try:
        return getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError) as error:
        raise WaveError(
            f"this needs {module}.{name}, which PyTorch {torch.__version__} does not have",
            "upgrade wave-lang-portable, or use a PyTorch that docs/releasing.md lists",
        ) from error


class _LazyModule:
    def __init__(self, module: str) -> None:
        self._module = module

    def __getattr__(self, name: str) -> object:
        if name.startswith("__"):
            raise AttributeError(name)
        setattr(self, name, found := _imported(self._module, name))
        return found


if TYPE_CHECKING:
    from typing import Any

    from torch._ops import OpOverload as OpOverload
    from torch._ops import OpOverloadPacket as OpOverloadPacket
    from torch._subclasses.fake_tensor import FakeTensor as FakeTensor
    from torch._subclasses.fake_tensor import FakeTensorMode as FakeTensorMode
    from torch.utils import _pytree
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
