"""The FlatBuffer at the start of a VMFB: its functions, their attributes, and its data."""

from __future__ import annotations

import struct
from dataclasses import dataclass

from wave_lang._runtime.vmfb import ALIGNMENT, Image

# The positions of the fields in IREE's table `BytecodeModuleDef`.
_IMPORTS, _EXPORTS, _SIGNATURES, _SEGMENTS = 6, 7, 8, 9
_STATE, _DESCRIPTORS, _VERSION, _CODE = 11, 12, 13, 14
_DESCRIPTOR = struct.Struct("<ii8xhh")


class Table:
    """A field that has its default value is left out."""

    def __init__(self, data: memoryview, start: int) -> None:
        self._data, self._start = data, start
        layout = start - self._read("i", start)
        count = self._read("H", layout) // 2 - 2
        self._offsets = struct.unpack_from(f"<{count}H", data, layout + 4)

    def _read(self, form: str, at: int) -> int:
        return int(struct.unpack_from(f"<{form}", self._data, at)[0])

    def _place(self, field: int) -> int:
        offset = self._offsets[field] if field < len(self._offsets) else 0
        return offset and self._start + offset

    def _follow(self, at: int) -> int:
        return at and at + self._read("I", at)

    def number(self, field: int, form: str = "I") -> int:
        at = self._place(field)
        return at and self._read(form, at)

    def numbers(self, field: int, count: int) -> tuple[int, ...]:
        """Of a struct of words."""
        return struct.unpack_from(f"<{count}I", self._data, self._place(field))

    def vector(self, field: int, item_bytes: int = 1) -> memoryview:
        at = self._follow(self._place(field))
        return self._data[at + 4 :][: at and self._read("I", at) * item_bytes]

    def text(self, field: int) -> str:
        return str(self.vector(field), "utf-8")

    def table(self, field: int) -> Table | None:
        at = self._follow(self._place(field))
        return Table(self._data, at) if at else None

    def tables(self, field: int) -> list[Table]:
        at = self._follow(self._place(field))
        places = range(at + 4, at + 4 + len(self.vector(field, 4)), 4)
        return [Table(self._data, self._follow(place)) for place in places]


@dataclass(frozen=True)
class Function:
    code: memoryview
    words: int
    references: int
    argument_types: str
    result_types: str
    attributes: dict[str, str]


def _types(signature: Table | None) -> tuple[str, str]:
    convention = signature.text(0) if signature else ""
    arguments, _, results = convention[1:].replace("v", "").partition("_")
    return arguments, results


class Module:
    """Raises `struct.error`, `ValueError` or `LookupError` for bytes that are none."""

    def __init__(self, image: Image) -> None:
        start, _ = next(iter(image.members.values()))
        size, root, mark = struct.unpack_from("<II4s", image.data, start)
        if mark != b"IREE":
            raise ValueError("it holds no module of IREE's")
        module = Table(image.data[start + 4 :][:size], root)
        self.version = divmod(module.number(_VERSION), 1 << 16)
        self.imports = [(x.text(0), _types(x.table(1))[0]) for x in module.tables(_IMPORTS)]
        """The name of each, and the types of its arguments."""
        self.exports = {x.text(0): x.number(1) for x in module.tables(_EXPORTS)}
        state = module.table(_STATE)
        self.global_bytes, self.global_references = (
            state.number(i) if state else 0 for i in (0, 1)
        )

        after = image.data[-(-(start + 4 + size) // ALIGNMENT) * ALIGNMENT :]
        self.segments = [
            x.vector(2) or after[x.number(3, "Q") :][: x.number(4, "Q")]
            for x in module.tables(_SEGMENTS)
        ]

        code, self.functions = module.vector(_CODE), list[Function]()
        descriptors = _DESCRIPTOR.iter_unpack(module.vector(_DESCRIPTORS, _DESCRIPTOR.size))
        for own, signature in zip(descriptors, module.tables(_SIGNATURES), strict=True):
            offset, length, words, references = own
            attributes = {x.text(0): x.text(1) for x in signature.tables(1)}
            self.functions.append(
                Function(code[offset:][:length], words, references, *_types(signature), attributes)
            )

    def reflections(self, key: str) -> dict[str, str]:
        """The value of an attribute, for each synchronous function that has it."""
        found = {name: self.functions[i].attributes for name, i in self.exports.items()}
        return {x: own[key] for x, own in found.items() if key in own and not x.endswith("$async")}
