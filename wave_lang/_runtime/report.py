"""Which kernel does each layer's work, or why none does."""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple


class Work(NamedTuple):
    layer: str
    """The path of the model's module, which is empty for the model itself."""
    operator: str
    """A kernel, or else an operator whose code IREE generates."""
    reason: str = ""
    """Why it has no kernel. Empty for a kernel."""

    @property
    def kernel(self) -> str | None:
        return None if self.reason else self.operator


class Report(list[Work]):
    """In the order of the graph. It prints as a table."""

    def __str__(self) -> str:
        lines: dict[tuple[str, str], Counter[str]] = {}
        for work in self:
            lines.setdefault((work.layer or "(the model)", work.reason), Counter())[
                work.operator
            ] += 1
        width = max((len(layer) for layer, _ in lines), default=0)
        return "\n".join(
            f"{layer:{width}}  {_listed(counts)}" + f": no kernel, as {reason}" * bool(reason)
            for (layer, reason), counts in lines.items()
        )


def _listed(counts: Counter[str]) -> str:
    return ", ".join(name + f" ({count} times)" * (count > 1) for name, count in counts.items())
