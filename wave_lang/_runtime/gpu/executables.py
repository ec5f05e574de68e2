"""The kernels in one of IREE's executables for CUDA or HIP, which is a FlatBuffer."""

from __future__ import annotations

import re
import struct

from wave_lang._runtime import drivers
from wave_lang._runtime.bytecode.module import Table
from wave_lang._runtime.bytecode.translate import Untranslatable

_HEADER_BYTES = 64
# The positions of the fields in the tables `ExecutableDef` and `ExportDef`.
_EXPORTS, _MODULES = 0, 1
_MODULE, _NAME, _BLOCK, _SHARED_BYTES = 0, 1, 2, 3


def as_symbol(name: str) -> str:
    return re.sub(r"\W", "_", name)


def functions_in(data: memoryview, device: drivers.Device) -> dict[str, drivers.Function]:
    """By their names as symbols."""
    if bytes(data[:8]) not in (b"CDA1\0\0\0\0", b"HIP1\0\0\0\0"):
        raise Untranslatable("code in a format that is not known")
    root = Table(data[_HEADER_BYTES:], struct.unpack_from("<I", data, _HEADER_BYTES)[0])
    modules = [device.load(bytes(x.vector(0))) for x in root.tables(_MODULES)]
    return {
        as_symbol(x.text(_NAME)): drivers.Function(
            device,
            modules[x.number(_MODULE)],
            x.text(_NAME),
            x.numbers(_BLOCK, 3),
            x.number(_SHARED_BYTES),
        )
        for x in root.tables(_EXPORTS)
    }
