"""Host code that keeps a module from starting on a CPU that lacks its instructions."""

from __future__ import annotations

from collections.abc import Iterable

# The features that IREE's runtime can report, as Linux names them, and as it does.
_REPORTED = {"pni": "sse3", "sse4_1": "sse4.1", "sse4_2": "sse4.2"}
_REPORTED |= {"avx512_vnni": "avx512vnni", "avx512_bf16": "avx512bf16"}
_REPORTED |= {name: name for name in ("ssse3", "avx", "avx2", "fma", "f16c")}
_REPORTED |= {f"avx512{x}": f"avx512{x}" for x in ("f", "cd", "vl", "dq", "bw")}


def feature_guard(cpu: str, features: Iterable[str]) -> str:
    """An initializer, which fails under any runtime. It goes before any that runs a kernel."""
    query = '%known{0}, %has{0} = hal.device.query<%cpu : !hal.device> key("hal.cpu" :: "{1}")'
    query += " : i1, i1 = true"
    lines = ["%first = arith.constant 0 : index", "%cpu = hal.devices.get %first : !hal.device"]
    # The runtime reports no feature at all until it has loaded some code.
    lines += query.format("_any", "sse3"), "%yes = arith.constant true"
    for n, name in enumerate(_REPORTED[x] for x in sorted(features) if x in _REPORTED):
        lines += (
            query.format(n, name),
            f"%fine{n} = arith.select %has_any, %has{n}, %yes : i1",
            f'cf.assert %fine{n}, "the module is built for {cpu}, and this CPU lacks {name}"',
        )
    return "\n".join(["util.initializer {", *lines, "util.return", "}"])
