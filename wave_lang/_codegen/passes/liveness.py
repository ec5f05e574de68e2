"""Places buffers in one block of memory, sharing space between those never live together."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import TypeVar

Key = TypeVar("Key", bound=Hashable)


@dataclass(frozen=True)
class Request:
    size: int
    first: int
    last: int
    """The buffer is live from time `first` to time `last`, both included."""


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def allocate(requests: Mapping[Key, Request], alignment: int) -> tuple[dict[Key, int], int]:
    """The offset of each buffer and the total size. The largest go first, each as low as it can."""
    offsets: dict[Key, int] = {}
    for key, request in sorted(requests.items(), key=lambda item: -item[1].size):
        taken = sorted(
            (offset, offset + requests[other].size)
            for other, offset in offsets.items()
            if requests[other].first <= request.last and request.first <= requests[other].last
        )
        offset = 0
        for begin, end in taken:
            if offset + request.size <= begin:
                break
            offset = max(offset, round_up(end, alignment))
        offsets[key] = offset
    return offsets, max((offsets[key] + requests[key].size for key in requests), default=0)
