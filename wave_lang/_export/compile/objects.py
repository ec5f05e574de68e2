"""Compiles a model's CPU kernels to object files, on other cores while later ones are lowered.

A run of IREE has a fixed cost, so an object has a batch of kernels. It is kept in the kernel cache.
The model's own library links the objects, and has a stub for each kernel.
"""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from wave_lang import _progress
from wave_lang._codegen import iree_compile
from wave_lang._codegen.iree_text import ExecutableTarget
from wave_lang._codegen.mlir import executable as mlir
from wave_lang._codegen.mlir.executable import Executable
from wave_lang._export.compile.target import ModuleTarget
from wave_lang._files import scratch_folder
from wave_lang._jit import cache

_BATCH_BYTES = 300_000
_QUERY = "iree_hal_executable_library_query"
_LIBRARY_VERSION = 6
_ENTRIES_WORD = 4  # of the table that the query gives, as `csrc/library.cpp` declares it


@dataclass(frozen=True)
class _Batch:
    query: str
    """What its object calls the function that gives its table."""
    path: Future[Path]


class Objects:
    """A model that does not fill one batch gets none, and its kernels are compiled with it."""

    def __init__(self, target: ModuleTarget, folder: Path, pool: ThreadPoolExecutor) -> None:
        self._target, self._folder, self._pool = target, folder, pool
        self._waiting: list[Executable] = []
        self._places: dict[str, tuple[_Batch, int]] = {}

    def add(self, executable: Executable) -> None:
        own = self._target.kernels
        if self._target.cpu and own and self._target.has_our_flags:
            self._waiting.append(executable)
            if sum(len(x.text) for x in self._waiting) >= _BATCH_BYTES:
                self._submit()

    def _submit(self) -> None:
        (meant,) = iree_compile.devices_meant_by(*self._target.flags).executable_targets
        text = mlir.configured("kernels", self._waiting, meant.variant, meant.attribute)
        query = f"wave_{cache.digest_of(text)}"[: len(_QUERY)]
        batch = _Batch(query, self._pool.submit(self._compile, text, query))
        self._places |= {x.symbol: (batch, number) for number, x in enumerate(self._waiting)}
        self._waiting = []

    def _compile(self, text: str, query: str) -> Path:
        flags, manager = self._target.flags, cache.get_cache_manager()
        if entry := manager.load(key := cache.key_of("object", text, *flags), counted=False):
            data = entry[1]
        else:
            data = iree_compile.object_of(text, flags, "the model's kernels")
            manager.store(key, None, data, counted=False)
        (path := self._folder / f"{query}.o").write_bytes(
            data.replace(_QUERY.encode(), query.encode())
        )
        return path

    def stubs(self, kernels: Sequence[Executable], target: ExecutableTarget) -> dict[str, str]:
        """For those that are in objects, the text of an executable that calls that code."""
        if self._places and self._waiting:
            self._submit()
        placed = [x for x in kernels if x.symbol in self._places]
        return {x.symbol: self._stub(x, target) for x in _progress.counted("machine code", placed)}

    def _stub(self, kernel: Executable, target: ExecutableTarget) -> str:
        batch, number = self._places[kernel.symbol]
        path = "".join(f"\\{byte:02X}" for byte in os.fsencode(batch.path.result()))
        memory = kernel.requirements.local_memory_bytes
        pointers = "!llvm.ptr, !llvm.ptr, !llvm.ptr"
        return f"""hal.executable private @{kernel.symbol} {{
hal.executable.variant public @{target.variant} target({target.attribute})
    objects([#hal.executable.object<{{path = "{path}"}}>]) {{
{kernel.export(0)} <workgroup_local_memory = {memory}>
builtin.module {{
llvm.func @{batch.query}(i32, !llvm.ptr) -> !llvm.ptr
llvm.func @{kernel.symbol}(%host: !llvm.ptr, %dispatch: !llvm.ptr, %group: !llvm.ptr) -> i32 {{
  %version = llvm.mlir.constant({_LIBRARY_VERSION} : i32) : i32
  %table = llvm.call @{batch.query}(%version, %host) : (i32, !llvm.ptr) -> !llvm.ptr
  %field = llvm.getelementptr %table[{_ENTRIES_WORD}] : (!llvm.ptr) -> !llvm.ptr, !llvm.ptr
  %entries = llvm.load %field : !llvm.ptr -> !llvm.ptr
  %entry = llvm.getelementptr %entries[{number}] : (!llvm.ptr) -> !llvm.ptr, !llvm.ptr
  %kernel = llvm.load %entry : !llvm.ptr -> !llvm.ptr
  %status = llvm.call %kernel(%host, %dispatch, %group) : !llvm.ptr, ({pointers}) -> i32
  llvm.return %status : i32
}}
}}
}}
}}
"""


@contextmanager
def compiling_objects(target: ModuleTarget) -> Iterator[Objects]:
    with scratch_folder() as folder:
        pool = ThreadPoolExecutor(len(os.sched_getaffinity(0)))
        try:
            yield Objects(target, folder, pool)
        finally:
            pool.shutdown(cancel_futures=True)
