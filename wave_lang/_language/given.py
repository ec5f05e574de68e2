"""A kernel whose tile graph a pass has made, such as a gradient's, in the guise of an author's."""

from __future__ import annotations

from collections.abc import Collection, Mapping

from wave_lang._ir.graph import op_of
from wave_lang._ir.kernel import Kernel
from wave_lang._language.definition import Definition, Outline, Subs


class GivenDefinition(Definition):
    """Its sizes are static or dynamic as the graph has them, whatever a caller knows."""

    def __init__(self, kernel: Kernel, updated: Collection[str]) -> None:
        """Of the tensors that it writes, only the `updated` ones are inputs."""

        def function() -> None: ...

        function.__name__ = function.__qualname__ = kernel.name
        super().__init__(function, (), {})
        self.location = kernel.location or self.location
        self._kernel, self._updated = kernel, frozenset(updated)

    def outline(self, subs: Subs) -> Outline:
        kernel = self._kernel
        read = frozenset[str]().union(*(op_of(node).reads for node in kernel.body.nodes))
        return Outline(kernel.body, kernel.parameters, read - kernel.written | self._updated)

    def build(
        self, subs: Subs, dynamic: Collection[str], largest: Mapping[str, int] | None = None
    ) -> Kernel:
        return self._kernel
