"""Checks of the arguments that the templates share."""

import numbers
from collections.abc import Sequence

from wave_lang.errors import OptionError


def check_counts(least: int = 1, /, **counts: object) -> None:
    """None stands for a default."""
    for name, count in counts.items():
        if count is not None and not (isinstance(count, numbers.Integral) and int(count) >= least):
            raise OptionError(f"{name} is {count!r}", f"give a whole number of at least {least}")


def check_shape(name: str, given: Sequence[object], wanted: Sequence[int], free: int = 1) -> None:
    """The first `free` sizes may be larger than those that the kernel covers."""
    if len(given) != len(wanted) or any(
        int(size) < own if axis < free else int(size) != own
        for axis, (size, own) in enumerate(zip(given, wanted, strict=True))
        if isinstance(size, numbers.Integral)
    ):
        sizes = (f"{n} or more" if axis < free else str(n) for axis, n in enumerate(wanted))
        raise OptionError(
            f"{name} is {tuple(given)}, but the other arguments need ({', '.join(sizes)})",
            "make them agree",
        )


def scale_or_default(scale: float | None, head_size: int) -> float:
    return float(head_size**-0.5 if scale is None else scale)
