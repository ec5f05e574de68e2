"""Needs a VMFB that IREE has written. Gives it plans, for its own CPU and for any others."""

from __future__ import annotations

import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import IO

import numpy as np

from wave_lang._codegen.cpu.machine import with_preferences
from wave_lang._export.compile.deployment import Executables
from wave_lang._export.compile.lifting import Lifted
from wave_lang._runtime import host, vmfb
from wave_lang._runtime.arrays import bytes_of
from wave_lang._runtime.contents import contents_of, translated
from wave_lang._runtime.plan import DATA, INDEX, Plan, Span, StoredWeight
from wave_lang._runtime.vmfb import ALIGNMENT

_WHAT = "the compiled model"
_LEAST_SOUGHT_BYTES, _COMPARED_AT_ONCE = 1024, 1 << 24


def _position_in(whole: memoryview, part: memoryview) -> int | None:
    """A multiple of `ALIGNMENT` at which `whole` has those bytes."""
    if not ALIGNMENT <= len(part) <= len(whole):
        return None
    rows, own = (np.frombuffer(x, np.uint64, len(x) // ALIGNMENT * 8)[::8] for x in (whole, part))
    probes = dict.fromkeys([int(own.argmax()), int(own.argmin()), len(own) // 2, len(own) - 1])
    probe, *others = probes
    starts = np.flatnonzero(rows[probe:][: len(rows) - len(own) + 1] == own[probe])
    for other in others:
        starts = starts[rows[starts + other] == own[other]]
    pieces = [slice(x, x + _COMPARED_AT_ONCE) for x in range(0, len(part), _COMPARED_AT_ONCE)]
    for start in map(int, starts * ALIGNMENT):
        there = whole[start:][: len(part)]
        if all(there[x].tobytes() == part[x].tobytes() for x in pieces):
            return start
    return None


class Plans:
    """Each is added from a VMFB of the same model. Bytes that the file has already are shared."""

    def __init__(self, image: vmfb.Image, data: IO[bytes], end: int) -> None:
        self._image, self._data, self._end = image, data, end
        self._added: dict[tuple[int, int], tuple[memoryview, Span]] = {}
        self.plans: list[Plan] = []

    def _find(self, data: memoryview) -> Span | None:
        """Not in the first member, so that no plan needs IREE's module."""
        _, *members = self._image.members.values()
        for member in members if len(data) >= _LEAST_SOUGHT_BYTES else ():
            if (start := _position_in(self._image.bytes_at(member), data)) is not None:
                return member[0] + start, len(data)
        earlier, span = self._added.get((len(data), zlib.crc32(data)), (None, None))
        return span if earlier == data else None

    def _place(self, data: memoryview) -> Span:
        if found := self._find(data):
            return found
        self._end += self._data.write(bytes(-self._end % ALIGNMENT))
        span = self._end, self._data.write(data)
        self._end += len(data)
        self._added[len(data), zlib.crc32(data)] = data, span
        return span

    def _stored(self, weight: Lifted) -> StoredWeight:
        forms = {weight.panels: weight.forms[weight.panels], **weight.forms}
        spans = ((panels, self._find(bytes_of(x).data)) for panels, x in forms.items())
        stored, span = next((x for x in spans if x[1]), (weight.panels, None))
        own = forms[weight.panels]
        span = span or self._place(bytes_of(own).data)
        return StoredWeight(span, weight.shape, own.itemsize, stored, weight.panels)

    def add(
        self, source: Path | None, executables: Executables, weights: Mapping[str, Lifted]
    ) -> None:
        """Without a `source`, of the file itself. Raises `Untranslatable`."""
        image = vmfb.read(source, _WHAT) if source else self._image
        plan, segments = translated(image, _WHAT)
        signature = next(iter(contents_of(image, _WHAT).signatures.values()))
        self.plans.append(
            replace(
                plan,
                cpu=signature.cpu,
                features=sorted(with_preferences(signature.features)),
                segments=list(map(self._place, segments)),
                kernels={symbol: x.spacing for symbol, x in executables.items()},
                weights={key: self._stored(x) for key, x in weights.items()},
            )
        )


@contextmanager
def adding_plans(path: Path) -> Iterator[Plans]:
    """Its members stay where they are, and IREE's runtime does not look beyond them."""
    image = vmfb.read(path, _WHAT, is_mapped=True)
    contents, cpus = contents_of(image, _WHAT), list(host.FEATURES)
    with path.open("r+b") as file, zipfile.ZipFile(file, "a") as archive:
        with archive.open(zipfile.ZipInfo(DATA), "w", force_zip64=True) as data:
            yield (added := Plans(image, data, file.tell()))
        best_first = sorted(added.plans, key=lambda x: (cpus.index(x.cpu), -len(x.features)))
        archive.writestr(zipfile.ZipInfo(INDEX), replace(contents, plans=best_first).dumps())
