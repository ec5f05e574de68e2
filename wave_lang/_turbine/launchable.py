"""`Launchable`: a module that is called on PyTorch's tensors, and is loaded for each device."""

from __future__ import annotations

import hashlib
import os
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from wave_lang._files import replacing, scratch_folder
from wave_lang._runtime import failures, vm
from wave_lang._runtime import signature as _signature
from wave_lang._turbine.device import Device, get_device_from_torch
from wave_lang.errors import ArgumentError, LaunchError, LoadError, OptionError
from wave_lang.support.logging import runtime_logger

if TYPE_CHECKING:
    import iree.runtime as rt
    from iree.compiler import ir

_Folder = str | os.PathLike[str]


class _NotStarted(LoadError, ValueError):
    pass


class Launchable:
    """`loader` gives a device's entry point and `VmModule`. A call waits for its results.

    `is_async` says whether the entry point takes two fences after its arguments. By default it does
    if its name ends in `$async`.
    """

    def __init__(
        self,
        loader: Callable[[Device], tuple[str, rt.VmModule]],
        parameter_providers: Sequence[rt.ParameterProvider] = (),
        is_async: bool | None = None,
    ) -> None:
        self._loader, self._providers = loader, list(parameter_providers)
        self._is_async = is_async
        self._loaded: dict[object, tuple[str, vm.Context]] = {}
        self._lock = threading.Lock()

    @staticmethod
    def jit_compile(
        source: str | bytes | ir.Operation,
        *,
        parameter_providers: Sequence[rt.ParameterProvider] = (),
        entry_point: str = "main$async",
        file_cache_dir: _Folder | None = None,
    ) -> Launchable:
        """`source` is MLIR: text, bytecode or an operation."""
        data = _serialised(source)

        def module_for(device: Device) -> rt.VmModule:
            if file_cache_dir is None:
                return vm.open_module(_compile(data, device))
            path = _cached_path(file_cache_dir, device)
            stamp = path.with_suffix(".sha256")
            is_cached = path.exists() and stamp.exists()
            if is_cached and stamp.read_bytes() == _digest(data, vmfb := path.read_bytes()):
                runtime_logger.debug("Loading vmfb from cache: %s", path)
                return vm.open_module(vmfb)
            vmfb = _compile(data, device)
            path.parent.mkdir(parents=True, exist_ok=True)
            with replacing(stamp) as stamp_draft, replacing(path) as draft:
                draft.write_bytes(vmfb)
                stamp_draft.write_bytes(_digest(data, vmfb))
            return vm.open_module(vmfb)

        return Launchable.from_vm_module(
            module_for, parameter_providers=parameter_providers, entry_point=entry_point
        )

    @staticmethod
    def from_file_cache_only(
        file_cache_dir: _Folder,
        *,
        parameter_providers: Sequence[rt.ParameterProvider] = (),
        entry_point: str = "main$async",
    ) -> Launchable:
        if not Path(file_cache_dir).is_dir():
            raise OptionError(
                f"{file_cache_dir} is no folder", "give the file_cache_dir of jit_compile"
            )

        def module_for(device: Device) -> rt.VmModule:
            path = _cached_path(file_cache_dir, device)
            if not path.exists():
                raise LoadError(
                    f"{file_cache_dir} has no VMFB for {device}", "fill it with jit_compile"
                )
            return vm.open_module(path.read_bytes(), str(path))

        return Launchable.from_vm_module(
            module_for, parameter_providers=parameter_providers, entry_point=entry_point
        )

    @staticmethod
    def from_vm_module(
        vm_module_callback: Callable[[Device], rt.VmModule],
        *,
        parameter_providers: Sequence[rt.ParameterProvider] = (),
        entry_point: str = "main$async",
    ) -> Launchable:
        return Launchable(
            lambda device: (entry_point, vm_module_callback(device)), parameter_providers
        )

    def preload(self, device: torch.device) -> None:
        self._load(torch.device(device))

    def _load(self, place: torch.device) -> tuple[str, vm.Context]:
        key = place.type, place.index or 0, os.getpid()
        with self._lock:
            if key not in self._loaded:
                device = get_device_from_torch(place)
                name, module = self._loader(device)
                if name not in module.function_names:
                    known = ", ".join(x for x in module.function_names if not x.startswith("__"))
                    raise _NotStarted(
                        f"the module has no function {name}", f"choose one of {known}"
                    )
                name = self._entry_point(name, module)
                try:
                    self._loaded[key] = (
                        name,
                        vm.Context(module, device._state._open(), self._providers),
                    )
                except (LaunchError, LoadError):
                    raise
                except failures.FAULTS as error:
                    cure = (
                        "" if self._providers else "if it has parameters, pass parameter_providers"
                    )
                    raise _NotStarted(
                        f"the module cannot be started: {failures.reason(error)}", cure
                    ) from None
            return self._loaded[key]

    def _entry_point(self, name: str, module: rt.VmModule) -> str:
        """The form of the function that `is_async` asks for, where the compiler has made both."""
        plain = name.removesuffix("$async")
        if self._is_async is None or f"{plain}$async" not in module.function_names:
            return name
        wanted = f"{plain}$async" if self._is_async else plain
        if wanted not in module.function_names:
            raise OptionError(f"is_async is False, but {name} takes fences", "leave is_async out")
        return wanted

    def __call__(
        self, *args: Any, device: torch.device | None = None, outputs: Sequence[Tensor] = ()
    ) -> Any:
        """None, one result, or a list. `outputs` are more arguments, which the function fills."""
        given = [*args, *outputs]
        for position, x in enumerate(given):
            if not isinstance(x, Tensor | int | float):
                raise ArgumentError(
                    f"argument {position} is of type {type(x).__name__}", "pass tensors and numbers"
                )
        places = {x.device for x in given if isinstance(x, Tensor)} | (
            {torch.device(device)} if device else set()
        )
        if len({(x.type, x.index or 0) for x in places}) > 1:
            raise ArgumentError(
                f"the tensors are on {sorted(map(str, places))}", "move them to one device"
            )
        place = next(iter(places), torch.device("cpu"))
        name, context = self._load(place)
        dtypes, changed = _facts(context.module, name)
        updated = {i: given[i] for i in (*changed, *range(len(args), len(given))) if i < len(given)}
        try:
            found = context.call(name, given, dtypes, updated, is_async=self._is_async)
        except vm.FAILURES as error:
            failure = vm.call_error(error, name)
            if self._is_async is not None and not failure.cure:
                failure.cure = "check them, and that is_async says whether it takes two fences"
            raise failure from None
        results = [x.to(place) if isinstance(x, Tensor) else x for x in found]
        return results[0] if len(results) == 1 else results or None


def _facts(module: rt.VmModule, name: str) -> tuple[list[str | None], list[int]]:
    """If `aot.export` made the function: its results' dtypes, and the arguments that it changes."""
    plain = name.removesuffix("$async")
    function = module.lookup_function(plain if plain in module.function_names else name)
    text = function.reflection.get(_signature.ATTRIBUTE)
    if text is None:
        return [], []
    signature = _signature.parse(text, name)
    passed = (leaf for leaf in signature.inputs if "value" not in leaf)
    dtypes = [leaf.get("dtype") for leaf in signature.outputs if "value" not in leaf]
    return dtypes, [i for i, leaf in enumerate(passed) if leaf.get("is_updated")]


def _cached_path(folder: _Folder, device: Device) -> Path:
    return Path(folder, f"{device.get_type_key_hash()}.vmfb")


def _digest(source: bytes, vmfb: bytes) -> bytes:
    return " ".join(hashlib.sha256(x).hexdigest() for x in (source, vmfb)).encode()


def _serialised(source: str | bytes | ir.Operation) -> bytes:
    if hasattr(source, "operation"):
        return bytes(source.operation.get_asm(binary=True, enable_debug_info=True))
    if not isinstance(source, str | bytes | bytearray | memoryview):
        raise OptionError(f"the source is of type {type(source).__name__}", "give MLIR, as text")
    return source.encode() if isinstance(source, str) else bytes(source)


def _compile(source: bytes, device: Device) -> bytes:
    from wave_lang._export.compile import target as _target
    from wave_lang._export.mlir.building import ir, parse
    from wave_lang._export.mlir.module import Module
    from wave_lang._export.pipeline import compile_module

    module = Module(parse(source, ir.Context(), "the source"))
    with scratch_folder() as folder:
        target = _target.choose(device._target.name)
        compile_module(module, target, path := Path(folder, "module.vmfb"))
        return path.read_bytes()
