"""A model for CUDA or HIP, whose arguments and results are PyTorch's tensors on that GPU."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from wave_lang._runtime import arrays, drivers, failures
from wave_lang._runtime.backend import Entry
from wave_lang._runtime.caller import Caller, gives_tensors, in_library_of
from wave_lang._runtime.element_types import ELEMENT_TYPES, name_of
from wave_lang._runtime.gpu.arithmetic import Refusal
from wave_lang._runtime.gpu.card import ALIGNMENT, Buffer, Card
from wave_lang._runtime.gpu.script import Script
from wave_lang._runtime.gpu.state import Globals
from wave_lang._runtime.gpu.steps import Call, Environment, Uncapturable
from wave_lang._runtime.gpu.walker import Fault, Walker
from wave_lang._runtime.plan import Contents, Plan
from wave_lang._runtime.signature import FIRST_FORMAT_IN_PLACE, Leaf
from wave_lang._runtime.threads import Threads
from wave_lang.errors import LaunchError

if TYPE_CHECKING:
    from wave_lang._runtime.parameters.snapshot import Snapshot


class GpuProgram:
    def __init__(
        self,
        contents: Contents,
        plan: Plan,
        segments: Sequence[memoryview],
        external: Snapshot | None,
        card: Card,
        what: str,
    ) -> None:
        self.contents, self._plan, self._card = contents, plan, card
        self._signature = signature = next(iter(contents.signatures.values()))
        self._walker, self._globals = Walker(plan, segments[plan.code]), Globals()
        scopes = external.scopes if external else {}
        self._device = drivers.Device(signature.gpu, card.index)
        self._environment = Environment(card, self._device, list(map(Buffer.of, segments)), scopes)
        try:
            if plan.initializer is not None:
                with self._device.current() as stream:
                    first = Call(self._environment, Globals(), stream, is_first=True)
                    self._walker.invoke(first, plan.initializer, [])
                    first.commit(self._globals)
            card.download(card.allocate(1))  # so that any stream may use the weights
        except (Fault, Refusal) as error:
            raise failures.not_started(what, error) from None
        except torch.OutOfMemoryError:
            failures.check_memory(MemoryError(), f"starting {what}")
        if external:
            external.release_pages()

    def new_state(self, threads: Threads, what: str) -> Globals | None:
        has_state = any(x.has_state for x in self.contents.signatures.values())
        return self._globals.copied(self._card) if has_state else None

    def entry(self, name: str, caller: Caller, threads: Threads, what: str) -> Entry:
        return partial(self._call, name, caller, what)

    def _call(
        self,
        name: str,
        caller: Caller,
        what: str,
        arguments: tuple[object, ...],
        state: Globals | None,
        seed: int | None,
    ) -> list[Any]:
        values, card = caller.checked(arguments, self._card.device), self._card
        stays = any(isinstance(x, Tensor) and card.holds(x) for x in values)
        own = (state or self._globals).shared()
        try:
            with torch.no_grad(), self._device.current() as stream:
                call = Call(self._environment, own, stream, is_captured=card.is_capturing())
                if not stays:
                    call.do_once("has no tensor on the GPU")
                results = self._run(call, name, caller, values, state, seed)
        except Refusal as error:
            raise failures.refused(what, error) from None
        except Fault as error:
            raise failures.failed(what, error) from None
        except Uncapturable as error:
            raise LaunchError(
                f"this call of {what} {error}, so a CUDA graph cannot hold it",
                "call it once before the capture, or leave it outside the graph",
            ) from None
        except torch.OutOfMemoryError:
            failures.check_memory(MemoryError(), what)
            raise
        if stays:
            return results
        return in_library_of(arguments, [self._on_host(x, gives_tensors(values)) for x in results])

    def _run(
        self,
        call: Call,
        name: str,
        caller: Caller,
        values: Sequence[Any],
        state: Globals | None,
        seed: int | None,
    ) -> list[Any]:
        given = [self._argument(x) if arrays.is_array(x) else x for x in values]
        if seed is not None and self._plan.seed_setter is not None:
            call.do_once("draws random numbers")
            self._walker.invoke(call, self._plan.seed_setter, [seed])
        key = name, *(x.shape if isinstance(x, Buffer) else repr(x) for x in given)
        scripts = call.globals.scripts
        if script := scripts.pop(key, None):
            found = script.repeat(call, given)
        else:
            call.script = Script(given) if seed is None else None
            found = self._walker.invoke(call, self._plan.exports[name], given)
            if state:
                call.commit(state, found)
            if script := call.script:
                script.results = found
        for position in caller.updated:
            self._write_back(values[position], given[position].on_card)
        seen: set[object] = set()
        results = [self._result(*x, seen) for x in zip(caller.outputs, found, strict=True)]
        if script:
            scripts.keep(key, script)
        return results

    def _argument(self, x: Any) -> Buffer:
        shape, kind = tuple(x.shape), ELEMENT_TYPES[name_of(x.dtype)].iree_code
        if not (isinstance(x, Tensor) and self._card.holds(x)):
            buffer = Buffer.of(self._card.upload(arrays.bytes_of(x).data), "call")
        elif self._suits(x):
            buffer = Buffer.of(x.detach().as_strided([x.numel()], [1]).view(torch.uint8), "caller")
        else:
            buffer = Buffer.of(self._card.copy(x), "caller")
        return replace(buffer, shape=shape, element_type=kind)

    def _suits(self, x: Tensor) -> bool:
        """Whether kernels may use it where it lies."""
        is_plain = x.is_contiguous() and not (x.is_conj() or x.is_neg() or x.data_ptr() % ALIGNMENT)
        return is_plain and self._signature.format >= FIRST_FORMAT_IN_PLACE

    def _write_back(self, x: Any, data: Tensor) -> None:
        if not (isinstance(x, Tensor) and self._card.holds(x)):
            arrays.overwrite(x, np.frombuffer(bytearray(self._card.download(data)), np.uint8))
        elif data.data_ptr() == x.data_ptr():
            torch.autograd.graph.increment_version(x)
        else:
            x.copy_(data.view(x.dtype).view(x.shape))

    def _result(self, leaf: Leaf, x: Any, seen: set[object]) -> object:
        """It shares memory with no argument, no weight and no other result."""
        if not isinstance(x, Buffer):
            return bool(x) if leaf.get("scalar") == "i1" else x if type(x) is int else float(x)
        dtype, data = getattr(torch, leaf["dtype"]), x.on_card
        if x.allocation.owner != "call" or x.allocation in seen or x.offset % dtype.itemsize:
            data = self._card.copy(data)
        seen.add(x.allocation)
        return data[: torch.Size(x.shape).numel() * dtype.itemsize].view(dtype).view(x.shape)

    def _on_host(self, x: object, as_tensor: bool) -> object:
        if not isinstance(x, Tensor):
            return x
        data = bytearray(self._card.download(x.reshape(-1).view(torch.uint8)))
        return arrays.from_bytes(
            np.frombuffer(data, np.uint8), name_of(x.dtype), x.shape, as_tensor
        )
