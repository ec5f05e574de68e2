"""The weights of a file for several CPUs, which are stored once, as one plan wants them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wave_lang._runtime import vmfb
from wave_lang._runtime.plan import Panels, Plan, StoredWeight


def _packed_shape(shape: Sequence[int], panels: Panels | None) -> list[int]:
    if panels is None:
        return list(shape)
    axis, width = panels
    return [-(-shape[axis] // width), *shape[:axis], *shape[axis + 1 :], width]


def _unpacked(data: NDArray[Any], shape: Sequence[int], panels: Panels | None) -> NDArray[Any]:
    data = data.reshape(_packed_shape(shape, panels))
    if panels is None:
        return data
    joined = np.moveaxis(data, 0, -2).reshape(*data.shape[1:-1], -1)
    return np.moveaxis(joined[..., : shape[panels[0]]], -1, panels[0])


def _pack(plain: NDArray[Any], panels: Panels | None, into: NDArray[Any]) -> None:
    """`into` has zeros, which stay as the last panel's padding."""
    if panels is None:
        into[...] = plain
        return
    axis, width = panels
    last = np.moveaxis(plain, axis, -1)
    for number, panel in enumerate(into):
        own = last[..., number * width :][..., :width]
        panel[..., : own.shape[-1]] = own


def _repacked(image: vmfb.Image, weight: StoredWeight) -> memoryview:
    bits, shape = np.dtype(f"u{weight.itemsize}"), _packed_shape(weight.shape, weight.wanted)
    plain = _unpacked(np.frombuffer(image.bytes_at(weight.span), bits), weight.shape, weight.stored)
    memory = vmfb.large_memory(int(np.prod(shape)) * weight.itemsize)
    _pack(plain, weight.wanted, np.frombuffer(memory, bits).reshape(shape))
    return memoryview(memory)


def weights_for(plan: Plan, image: vmfb.Image) -> dict[str, memoryview]:
    """Afterwards, the image holds only what this plan reads."""
    found, kept = {}, list(plan.segments)
    for key, weight in plan.weights.items():
        if weight.stored == weight.wanted:
            found[key] = image.bytes_at(weight.span)
            kept.append(weight.span)
        else:
            found[key] = _repacked(image, weight)
    image.keep_only(kept)
    return found
