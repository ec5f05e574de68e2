"""An NVIDIA card of no hardware: a driver with the real one's rules, whose PTX is simulated.

Its memory is the CPU tensors that `Gpu.allocate` has made.
"""

import ctypes
import re
import threading
import weakref
from contextlib import contextmanager
from dataclasses import dataclass
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

from wave_lang._codegen.gpu.simulator.grid import Shape, simulate_ptx
from wave_lang._runtime import drivers, programs
from wave_lang._runtime.gpu import card

INVALID_VALUE, INVALID_CONTEXT, NO_BINARY, NOT_FOUND, ILLEGAL_ADDRESS = 1, 201, 209, 500, 700
CAPTURE_UNSUPPORTED = 900
CONTEXT, MOST_GRID, PLAIN_SHARED_BYTES = 0x7F00_0000_9ABC, (2**31 - 1, 65535, 65535), 48 << 10
_POINTER, _NUMBER = ctypes.c_void_p, ctypes.c_uint
_HANDLE = ctypes.POINTER(_POINTER)


class Refused(Exception):
    pass


def require(holds, status):
    if not holds:
        raise Refused(status)


def c_function(function, *kinds):
    """It takes its arguments as one from a library does, with no types declared."""
    kept = ctypes.CFUNCTYPE(ctypes.c_int, *kinds)(function)
    untyped = ctypes.CFUNCTYPE(ctypes.c_int)(ctypes.cast(kept, _POINTER).value)
    untyped.argtypes, untyped.kept = None, kept
    return untyped


@dataclass
class _Kernel:
    text: str
    symbol: str
    kinds: list
    most_shared: int = PLAIN_SHARED_BYTES


class Gpu(threading.local):
    """Each thread has its own contexts, stream and capture."""

    def __init__(self, shared):
        vars(self).update(shared=shared, contexts=[], stream=0x7F00_0000_1234, recording=None)

    def __getattr__(self, name):
        if not name.startswith("cu"):
            return getattr(self.shared, name)
        function, *kinds = {
            "cuInit": (lambda: None,),
            "cuDeviceGet": (lambda: None,),
            "cuDevicePrimaryCtxRetain": (lambda x: x.__setitem__(0, CONTEXT), _HANDLE),
            "cuCtxPushCurrent_v2": (self.contexts.append, _POINTER),
            "cuCtxPopCurrent_v2": (self.contexts.pop,),
            "cuModuleLoadData": (self._load, _HANDLE, ctypes.c_char_p),
            "cuModuleGetFunction": (self._function, _HANDLE, _POINTER, ctypes.c_char_p),
            "cuFuncSetAttribute": (self._allow, _POINTER, _NUMBER, _NUMBER),
            "cuLaunchKernel": (self._launch, _POINTER, *[_NUMBER] * 7, _POINTER, _HANDLE),
        }[name]

        def entry(*values):
            try:
                is_global = re.match("cu(Init|Device|CtxPush)", name)
                require(is_global or self.contexts[-1:] == [CONTEXT], INVALID_CONTEXT)
                function(*values)
            except Refused as refused:
                return refused.args[0]
            except Exception as error:  # which ctypes would only print
                self.errors.append(error)
                return ILLEGAL_ADDRESS
            return 0

        return c_function(entry, *kinds)

    def _new_handle(self, place, value):
        self.handles.append(value)
        place[0] = len(self.handles)

    def _load(self, place, image):
        require(self.recording is None, CAPTURE_UNSUPPORTED)
        require(int(re.search(rb"\.target sm_(\d+)", image)[1]) <= self.capability, NO_BINARY)
        self._new_handle(place, image.decode())

    def _function(self, place, module, symbol):
        text, symbol = self.handles[module - 1], symbol.decode()
        require(found := re.search(rf"(?s)\.entry {re.escape(symbol)}\((.*?)\)", text), NOT_FOUND)
        self._new_handle(place, _Kernel(text, symbol, re.findall(r"\.param \.\w(\d+)", found[1])))

    def _allow(self, kernel, attribute, size):
        require(attribute == 8 and size <= self.shared_bytes, INVALID_VALUE)
        self.handles[kernel - 1].most_shared = size

    def _launch(self, handle, *rest):
        kernel, (*sizes, shared_bytes, stream, places) = self.handles[handle - 1], rest
        grid, block = sizes[:3], sizes[3:]
        assert (stream or 0) == self.stream, "the launch is not on the current stream"
        require(all(0 < n <= most for n, most in zip(grid, MOST_GRID, strict=True)), INVALID_VALUE)
        require(shared_bytes <= kernel.most_shared, INVALID_VALUE)
        values = [
            getattr(ctypes, f"c_uint{bits}").from_address(places[i]).value
            for i, bits in enumerate(kernel.kinds)
        ]
        count = kernel.kinds.count("64")
        tensors = {f"tensor {i}": self._from(x) for i, x in enumerate(values[:count])}

        def run():
            self.launches.append(kernel.symbol)
            shape, waits = Shape(grid, block, shared_bytes), "volatile" in kernel.text
            simulate_ptx(
                kernel.text, tensors, tensors, values[count:], shape, waits, (), kernel.symbol
            )

        run() if self.recording is None else self.recording.append(run)

    def _from(self, address):
        """The rest of the allocation that it is in."""
        for first, memory in list(self.memory.items()):
            if first <= address < first + memory.nbytes():
                return torch.empty(0, dtype=torch.uint8).set_(memory)[address - first :]
        require(not address, ILLEGAL_ADDRESS)
        return torch.empty(0, dtype=torch.uint8)

    def allocate(self, size):
        data = torch.empty(size + 256, dtype=torch.uint8)
        data.numpy()[:] = 0xFD
        self.memory[data.data_ptr()] = data.untyped_storage()
        return data[-data.data_ptr() % 256 :][:size]

    def holds(self, x):
        return x.untyped_storage().data_ptr() in self.memory

    def tensor(self, x):
        """A copy on the card."""
        return self.allocate(x.nbytes).view(x.dtype).view(x.shape).copy_(x)

    @contextmanager
    def capture(self):
        """Gives a function that replays. Until then, nothing has run."""
        self.recording = steps = []
        try:
            with _Recorder(steps):
                yield lambda: [step() for step in steps]
        finally:
            self.recording = None


class _Recorder(TorchDispatchMode):
    def __init__(self, steps):
        super().__init__()
        self.steps = steps

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        name, kwargs = operator.overloadpacket.__name__, kwargs or {}
        assert name != "_local_scalar_dense", "a capture cannot wait for a value"
        if operator.is_view or name in ("empty", "set_"):
            return operator(*args, **kwargs)
        if operator._schema.is_mutable or name == "_assert_async":
            self.steps.append(lambda: operator(*args, **kwargs))
            return args[0] if operator._schema.is_mutable else None
        result = operator(*args, **kwargs)
        self.steps.append(lambda: tree_map(torch.Tensor.copy_, result, operator(*args, **kwargs)))
        return result


def plug_in(monkeypatch, capability=89, shared_bytes=99 << 10):
    shared = SimpleNamespace(capability=capability, shared_bytes=shared_bytes)
    vars(shared).update(handles=[], errors=[], launches=[], transfers=[])
    shared.memory = weakref.WeakValueDictionary()
    gpu = Gpu(shared)

    def transfer(size):
        assert gpu.recording is None, "a capture cannot copy through the host"
        gpu.transfers.append(size)

    class Card(card.Card):
        device = torch.device("cpu")
        holds, allocate = staticmethod(gpu.holds), staticmethod(gpu.allocate)

        def is_capturing(self):
            return gpu.recording is not None

        def upload(self, data):
            transfer(data.nbytes)
            return super().upload(data)

        def download(self, data):
            transfer(data.nbytes)
            return super().download(data)

    monkeypatch.setattr(card, "Card", Card)
    monkeypatch.setattr(drivers, "_library", lambda is_amd: gpu)
    monkeypatch.setattr(programs, "_gpu_for", lambda contents: 0)
    monkeypatch.setattr(
        torch.cuda, "current_stream", lambda _: SimpleNamespace(cuda_stream=gpu.stream)
    )
    return gpu
