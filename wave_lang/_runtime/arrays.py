"""PyTorch's tensors and NumPy's arrays, treated alike. Nothing here imports PyTorch."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any, TypeAlias, TypeGuard

import numpy as np
from numpy.typing import NDArray

from wave_lang._runtime.element_types import BY_IREE_CODE, name_of
from wave_lang.errors import ArgumentError

if TYPE_CHECKING:
    from torch import Tensor

Array: TypeAlias = "Tensor | NDArray[Any]"


def imported_torch() -> ModuleType | None:
    return sys.modules.get("torch")


def is_tensor(value: object) -> TypeGuard[Tensor]:
    return isinstance(value, getattr(imported_torch(), "Tensor", ()))


def is_array(value: object) -> bool:
    """Of any library."""
    return hasattr(value, "__dlpack__")


def as_array(value: object, what: str, gpu: object = None) -> Array:
    """A tensor on the CPU or the `gpu` as it is, and any other array as NumPy's view of it."""
    if is_tensor(value):
        is_there = value.is_cpu or value.device == gpu
        if not is_there or value.layout != sys.modules["torch"].strided or value.is_nested:
            place, move = (f"{gpu} or the CPU", f'.to("{gpu}")') if gpu else ("the CPU", ".cpu()")
            raise ArgumentError(f"{what} is not a dense tensor on {place}", f"move it with {move}")
        return value
    if isinstance(value, np.ndarray | np.generic):
        if hasattr(value, "mask") and np.ma.is_masked(value):
            raise ArgumentError(f"{what} has masked elements", "pass array.filled(...)")
        return np.asarray(value)
    if not is_array(value):
        raise ArgumentError(
            f"{what} is of type {type(value).__name__}", "pass a torch.Tensor or a NumPy array"
        )
    try:
        return np.from_dlpack(value)  # type: ignore[arg-type]
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise ArgumentError(
            f"{what} cannot be read by DLPack: {error}",
            "move it to the CPU, or convert it with numpy.asarray",
        ) from None


def require_dtype(array: Array, names: Sequence[str], what: str, expectation: str) -> None:
    """`expectation` says why it must have the first of `names`, or may have another."""
    if name_of(array.dtype) not in names:
        name = names[0]
        raise ArgumentError(
            f"{what} has dtype {array.dtype}, but {expectation}",
            f"convert it with .to(torch.{name})"
            if is_tensor(array)
            else f'convert it with .astype("{name}")',
        )


def is_numpys_own(dtype: str) -> bool:
    return not dtype.startswith(("bfloat", "float8"))


def numpy_dtype(name: str) -> np.dtype[Any]:
    if is_numpys_own(name):
        return np.dtype(name)
    import ml_dtypes

    found: np.dtype[Any] = np.dtype(getattr(ml_dtypes, name))
    return found


def bytes_of(array: Array) -> NDArray[np.uint8]:
    """The own memory of a dense array on the CPU, and a copy of any other's."""
    if isinstance(array, np.ndarray):
        return np.require(array, requirements=["C", "A"]).reshape(-1).view(np.uint8)
    data = array.detach().cpu().resolve_conj().resolve_neg().contiguous()
    return data.as_strided([data.numel()], [1]).view(sys.modules["torch"].uint8).numpy()


def bits_of(array: NDArray[Any]) -> NDArray[Any]:
    """A view with a dtype that NumPy itself has, which is all that it lends memory with."""
    return array.view(f"u{array.itemsize}" if array.itemsize <= 8 else np.complex128)


def from_bytes(data: NDArray[np.uint8], dtype: str, shape: Sequence[int], as_tensor: bool) -> Array:
    """It shares their memory."""
    if not as_tensor:
        return data.view(numpy_dtype(dtype)).reshape(shape)
    torch = sys.modules["torch"]
    kind = getattr(torch, dtype)
    flat = torch.from_numpy(data).view(kind) if len(data) else torch.empty(0, dtype=kind)
    return flat.view(shape)  # type: ignore[no-any-return]


def overwrite(array: Array, data: NDArray[np.uint8]) -> None:
    """With the bytes of a dense array of its dtype and shape."""
    new: Any = from_bytes(data, name_of(array.dtype), array.shape, is_tensor(array))
    if isinstance(array, np.ndarray):
        array[...] = new
    else:
        with sys.modules["torch"].no_grad():
            array.copy_(new)


def show_trace(key: bytes, tensors: Sequence[tuple[int, tuple[int, ...], bytes]]) -> None:
    print(f"=== {key.decode()} ===", file=sys.stderr)
    for code, shape, data in tensors:
        name = BY_IREE_CODE[code]
        values = np.frombuffer(data, numpy_dtype(name)).reshape(shape)
        print(f"{name}{list(shape)}\n{values}", file=sys.stderr)
