"""How Python, PyTorch and NumPy reach `spellings.py`, and the error for a name that we lack.

Tiles get these hooks from here, since the operations that they lead to are built on tiles.
"""

from __future__ import annotations

import difflib
import functools
import inspect
import traceback
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NoReturn

import numpy as np
import torch

from wave_lang._ir import dtypes
from wave_lang._language.ops.reshaping import subscripted
from wave_lang._language.spellings import (
    ADVICE,
    FUNCTIONS,
    KEYWORDS,
    METHODS,
    PROPERTIES,
    SYNONYMS,
    Method,
)
from wave_lang._language.tracer import MemoryArgument, Tile, check_call, current
from wave_lang._location import Location, users_line
from wave_lang.errors import KernelError, UnsupportedError

Keywords = Mapping[str, object]

_NO_CHANGE = "a tile never changes, so use the result"


class MissingNameError(UnsupportedError, AttributeError):
    """Also an `AttributeError`, which `hasattr` and `import` count on."""


def _cure(name: str, known: Collection[str]) -> str:
    if name in ADVICE:
        return ADVICE[name]
    if name.endswith("_") and _method(name[:-1]):
        return f"{_NO_CHANGE}: x = x.{name[:-1]}(...)"
    near = difflib.get_close_matches(name, known, n=1, cutoff=0.8)
    if near and name not in vars(torch) | vars(torch.nn.functional):  # cosh is no slip for cos
        return f"did you mean {near[0]}?"
    return "build it from the operations in docs/language.md"


def _refuse_private(owner: str, name: str) -> None:
    """Libraries probe for these, and need no advice."""
    if name.startswith("_"):
        raise AttributeError(f"{owner} has no attribute {name!r}")


def missing_name(module: str, names: Collection[str], name: str) -> NoReturn:
    """The `__getattr__` of `tkw` and of `tkl`."""
    _refuse_private(module, name)
    as_dtype = vars(torch).get(name)
    if isinstance(as_dtype, torch.dtype) and as_dtype in dtypes.FROM_TORCH:
        cure = f"write tkl.{dtypes.FROM_TORCH[as_dtype]}"
    elif isinstance(vars(dtypes).get(name), dtypes.DataType):
        cure = f"write tkl.{name}"
    elif name not in ADVICE and _method(name):
        cure = f"it is a method of tiles: write x.{name}(...)"
    else:
        cure = _cure(name, names)
    raise MissingNameError(f"{module} has no {name}", cure)


def _method(name: str) -> Method | None:
    return METHODS.get(SYNONYMS.get(name, name))


def _call(name: str, method: Method, /, *args: object, **kwargs: object) -> object:
    keywords = {KEYWORDS.get(key, key): value for key, value in kwargs.items()}
    if keywords.pop("inplace", False) is not False or keywords.pop("out", None) is not None:
        raise UnsupportedError(f"{name} is to work in place", f"leave that out: {_NO_CHANGE}")
    if not args and "input" in keywords and "condition" not in keywords:
        args = (keywords.pop("input"),)
    check_call(name, method, args, keywords)
    return method(*args, **keywords)


def _call_function(library: str, name: str, args: Sequence[object], kwargs: Keywords) -> object:
    for x in (*args, *kwargs.values()):
        if isinstance(x, MemoryArgument):
            x._needs_read()
        if isinstance(x, torch.Tensor | np.ndarray):
            current().node(x, f"an operand of {name}")
    method = FUNCTIONS.get(name) or _method(name)
    if method is None:
        raise UnsupportedError(f"{library}'s {name} does not take tiles", _cure(name, METHODS))
    return _call(name, method, *args, **kwargs)


def _tile_attribute(tile: Tile, name: str) -> object:
    _refuse_private("a tile", name)
    if name in PROPERTIES:
        return PROPERTIES[name](tile)
    if method := _method(name):
        return functools.partial(_call, name, method, tile)
    raise MissingNameError(f"a tile has no {name}", _cure(name, [*METHODS, *PROPERTIES]))


def _memory_attribute(memory: MemoryArgument, name: str) -> object:
    _refuse_private("memory", name)
    buffer = memory._buffer
    if name in PROPERTIES:
        shape = tuple(map(current().symbolic, buffer.dims))
        return {"dtype": buffer.dtype, "ndim": len(shape), "shape": shape}[name]
    cure = f"load a tile with tkw.read({buffer.name}); store with tkw.write"
    raise MissingNameError(f"{buffer.name} is memory, which has no {name}", cure)


def _torch_function(
    owner: type,
    function: Method,
    types: object,
    args: Sequence[object] = (),
    kwargs: Keywords | None = None,
) -> object:
    try:
        return _call_function("PyTorch", function.__name__, args, kwargs or {})
    except KernelError as error:  # whose line may be one of torch.nn's
        frames = traceback.walk_stack(inspect.currentframe())
        error.location = users_line([Location(x.f_code.co_filename, line) for x, line in frames])
        raise


def _array_function(
    owner: object, function: Method, types: object, args: Sequence[object], kwargs: Keywords
) -> object:
    return _call_function("NumPy", function.__name__, args, kwargs)


def _array_ufunc(
    owner: object, ufunc: np.ufunc, how: str, *inputs: object, **kwargs: object
) -> object:
    """An operator with a NumPy scalar on its left also arrives here."""
    first, *rest = (
        x.item() if isinstance(x, np.generic | np.ndarray) and not x.ndim else x for x in inputs
    )
    name = ufunc.__name__ if how == "__call__" else f"{ufunc.__name__}.{how}"
    if name == "divide" and first is not inputs[0] and isinstance(rest[0], Tile):
        return rest[0].__rtruediv__(first)
    return _call_function("NumPy", "eq" if name == "equal" else name, [first, *rest], kwargs)


def _as_operator(name: str) -> Callable[..., object]:
    return lambda *args: _call(name, METHODS[name], *args)


def install() -> None:
    hooks: dict[str, object] = {
        "__torch_function__": classmethod(_torch_function),
        "__array_function__": _array_function,
        "__array_ufunc__": _array_ufunc,
    }
    roundings = {f"__{name}__": _as_operator(name) for name in ("ceil", "floor", "round", "trunc")}
    members = {"__getattr__": _tile_attribute, "__getitem__": subscripted}
    for name, hook in {**hooks, **roundings, **members}.items():
        setattr(Tile, name, hook)
    for name, hook in {**hooks, "__getattr__": _memory_attribute}.items():
        setattr(MemoryArgument, name, hook)
