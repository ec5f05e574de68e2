"""Where a call of a model with random operators gets its seed."""

from __future__ import annotations

import numbers
import os
import random
from collections.abc import Callable
from functools import partial

from wave_lang._runtime.arrays import imported_torch
from wave_lang.errors import OptionError

_BITS = 63


def _from_process() -> int:
    """From PyTorch's generator, so that `manual_seed` repeats a call, or else from the system."""
    if torch := imported_torch():
        return int(torch.empty((), dtype=torch.int64, device="cpu").random_())
    return int.from_bytes(os.urandom(8), "little") >> 64 - _BITS


def seeds_from(seed: int | None) -> Callable[[], int]:
    """It gives a new one each time."""
    if seed is None:
        return _from_process
    if not isinstance(seed, numbers.Integral):
        raise OptionError(f"seed is {seed!r}", "give an int")
    return partial(random.Random(str(int(seed))).getrandbits, _BITS)
