"""Shows what is under way."""

from __future__ import annotations

import sys
from contextlib import AbstractContextManager

from wave_lang import _progress


def step(doing: str) -> AbstractContextManager[None]:
    """A spinner with a clock on a terminal, and a line anywhere else."""
    if not _progress.is_visible():
        print(f"{doing} ...", file=sys.stderr, flush=True)
    return _progress.step(doing, delay=0)
