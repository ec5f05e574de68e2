"""A model's globals. A call changes a copy of them, which is committed at its end."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from torch import Tensor

from wave_lang._runtime.gpu.card import Allocation, Buffer, Card
from wave_lang._runtime.gpu.script import Scripts


@dataclass
class Globals:
    numbers: dict[int, int] = field(default_factory=dict)
    references: dict[int, object] = field(default_factory=dict)
    scripts: Scripts = field(default_factory=Scripts, compare=False)
    """Those that were made with these values."""

    def shared(self) -> Globals:
        return Globals(dict(self.numbers), dict(self.references), self.scripts)

    def copied(self, card: Card) -> Globals:
        """Only constants are shared."""
        references, copies = dict(self.references), dict[Allocation, Allocation]()
        for number, x in references.items():
            if isinstance(x, Buffer) and (own := x.allocation).owner != "constant":
                assert isinstance(own.data, Tensor)
                copies[own] = copies.get(own) or Allocation(card.copy(own.data), own.owner)
                references[number] = replace(x, allocation=copies[own])
        return Globals(dict(self.numbers), references)

    def moves_to(
        self, after: Globals, results: Sequence[object]
    ) -> Iterator[tuple[Buffer, Buffer]]:
        """The new state that is to be copied over the old, so that its address stays.

        `after` then refers to the old.
        """
        for number, new in after.references.items():
            old = self.references.get(number)
            if not (isinstance(old, Buffer) and isinstance(new, Buffer)):
                continue
            is_alike = replace(new, allocation=old.allocation, offset=old.offset) == old
            owners = old.allocation.owner, new.allocation.owner
            is_needed = any(map(old.overlaps, (*after.references.values(), *results)))
            if is_alike and owners in (("state", "call"), ("state", "caller")) and not is_needed:
                after.references[number] = old
                yield new, old

    def take(self, after: Globals, card: Card) -> None:
        for x in after.references.values():
            if isinstance(x, Buffer) and (own := x.allocation).owner in ("call", "caller"):
                assert isinstance(own.data, Tensor)
                own.data = card.copy(own.data) if own.owner == "caller" else own.data
                own.owner = "state"
        self.numbers, self.references, self.scripts = after.numbers, after.references, Scripts()
