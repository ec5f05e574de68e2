"""Translates a module's bytecode into a plan. Registers keep their numbers."""

from __future__ import annotations

import re
import struct
from array import array
from collections.abc import Iterable, Sequence

from wave_lang._runtime.bytecode import instructions as known
from wave_lang._runtime.bytecode.module import Function, Module
from wave_lang._runtime.plan import Plan, Routine
from wave_lang._runtime.vmfb import SET_SEED

# The flags of a register. A reference that is moved is not used again.
_IS_REFERENCE, _IS_MOVED, _IS_IMPORT = 0x8000, 0x4000, 1 << 31
_WIDE = "IF"
_Operand = int | list[int]
_Moves = list[tuple[int, int]]


class Untranslatable(Exception):
    """The message says what the module has, for which a plan has no step."""


def translate(module: Module) -> tuple[Plan, list[memoryview]]:
    """The plan, and its segments."""
    if module.version != known.VERSION:
        raise Untranslatable("version {}.{} of IREE's bytecode".format(*module.version))
    writer = _Writer(module)
    routines = [_Translator(writer, module, x).run() for x in module.functions]
    plan = Plan(
        steps=list(writer.steps),
        code=writer.add_segment(writer.code.tobytes()),
        functions=routines,
        exports=module.exports,
        initializer=module.exports.get("__init"),
        seed_setter=module.exports.get(SET_SEED),
        global_bytes=module.global_bytes,
        global_references=module.global_references,
    )
    return plan, writer.segments


class _Writer:
    def __init__(self, module: Module) -> None:
        self.steps: dict[str, int] = {}
        self.code, self.segments = array("i"), list(module.segments)

    def add_segment(self, data: bytes) -> int:
        self.segments.append(memoryview(data))
        return len(self.segments) - 1

    def step(self, name: str, *operands: _Operand) -> None:
        self.code.append(self.steps.setdefault(name, len(self.steps)))
        for x in operands:
            self.code.extend([len(x), *x] if isinstance(x, list) else [x])


def _words(registers: Iterable[int], types: str) -> list[int]:
    """With both words of each wide number."""
    pairs = zip(registers, types, strict=True)
    return [x + half for x, kind in pairs for half in range(1 + (kind in _WIDE))]


def _first_registers(types: str) -> list[int]:
    """Where a function finds its arguments."""
    found, words, references = [], 0, 0
    for kind in types:
        if kind == "r":
            found.append(~references)
            references += 1
        else:
            words += words % 2 * (kind in _WIDE)
            found.append(words)
            words += 1 + (kind in _WIDE)
    return found


def _grouped(registers: Sequence[int], types: str, counts: Sequence[int]) -> list[_Operand]:
    """A host function's arguments. In its types, those of a list's items are between C and D."""
    found: list[_Operand] = []
    rest = iter(registers)
    for position, kind in enumerate(re.findall("C.*?D|.", types)):
        if len(kind) == 1:
            found.append(next(rest))
        else:
            found.append([next(rest) for _ in range(counts[position] * (len(kind) - 2))])
    return found


class _Translator:
    """Of one function."""

    def __init__(self, writer: _Writer, module: Module, function: Function) -> None:
        self._writer, self._step, self._module = writer, writer.step, module
        self._function, self._at = function, 0
        self._blocks: dict[int, int] = {}
        self._jumps: list[int] = []
        """The places in the plan's code that still hold a place in the bytecode."""
        self._moved: list[int] = []
        self._spare = ~function.references
        self._words, self._named = function.words, set(_first_registers(function.argument_types))
        """The number of words, and those that are known to hold values of the program's own."""

    def run(self) -> Routine:
        function, code = self._function, self._writer.code
        start = len(code)
        while self._at < len(function.code):
            self._translate(self._read("B"))
        for place in self._jumps:
            code[place] = self._blocks[code[place]]
        types = function.argument_types, function.result_types
        counts = self._words, function.references + 1
        return Routine(start, *counts, *types, _first_registers(function.argument_types))

    def _read(self, form: str) -> int:
        (value,) = struct.unpack_from(f"<{form}", self._function.code, self._at)
        self._at += struct.calcsize(form)
        return int(value)

    def _numbers(self, each: int = 1) -> list[int]:
        self._at += self._at % 2
        return [self._read("H") for _ in range(each * self._read("H"))]

    def _register(self, encoded: int) -> int:
        if not encoded & _IS_REFERENCE:
            self._named.add(encoded)
            return encoded
        register = ~(encoded & _IS_MOVED - 1)
        if encoded & _IS_MOVED:
            self._moved.append(register)
        return register

    def _registers(self) -> list[int]:
        return list(map(self._register, self._numbers()))

    def _release_moved(self, *results: _Operand) -> None:
        for register in dict.fromkeys(self._moved):
            if register not in results:
                self._step("null", register)
        self._moved = []

    def _translate(self, code: int) -> None:
        if code == known.BLOCK:
            self._blocks[self._at - 1] = len(self._writer.code)
        elif code in known.CALLS:
            self._call(*known.CALLS[code])
        elif code == known.BRANCH:
            self._jump(*self._destination())
        elif code == known.BRANCH_IF:
            condition, taken = self._read("H"), self._destination()
            self._branch([(("jump.if", condition), taken)], self._destination())
        elif code == known.BRANCH_TABLE:
            index, otherwise, count = self._read("H"), self._destination(), self._read("H")
            cases = [(("jump.if.equal", index, i), self._destination()) for i in range(count)]
            self._branch(cases, otherwise)
        elif code == known.RETURN:
            self._step("return", _words(self._registers(), self._function.result_types))
            self._moved = []
        elif code == known.FAIL:
            status, length = self._read("H"), self._read("H")
            message = bytes(self._function.code[self._at :][:length])
            self._at += length
            self._step("fail.if", status, self._writer.add_segment(message))
        elif code == known.DISCARD:
            self._moved = self._registers()
            self._release_moved()
        else:
            self._plain(*((code, self._read("B")) if code in known.INSTRUCTIONS else (None, code)))

    def _plain(self, prefix: int | None, code: int) -> None:
        if code not in known.INSTRUCTIONS[prefix]:
            raise Untranslatable(f"IREE's instruction {code}" + f" after {prefix}" * bool(prefix))
        name, form = known.INSTRUCTIONS[prefix][code]
        operands: list[_Operand] = []
        for field in form:
            if field in "wr":
                operands.append(self._register(self._read("H")))
            elif field in "WR":
                operands.append(self._registers())
            elif field == "t":
                self._read("I")
            else:
                operands.append(self._read("i") if field == "n" else 0)
        self._step(name, *operands)
        self._release_moved(*operands[-1:] * (not name.startswith("global.store")))

    def _destination(self) -> tuple[int, _Moves]:
        block, registers = self._read("I"), self._numbers(2)
        return block, list(zip(registers[::2], registers[1::2], strict=True))

    def _aim(self, block: int, name: str, *operands: int) -> None:
        self._step(name, *operands, block)
        self._jumps.append(len(self._writer.code) - 1)

    def _without_hazards(self, moves: _Moves) -> _Moves:
        """IREE orders the moves as if a narrow number could not share a word with a wide one.

        So it may overwrite a value before moving it. The only words that should be read after they
        are written are its scratch words, which no instruction names.
        """
        saved: _Moves = []
        later: _Moves = []
        for source, target in moves:
            is_high_half = (
                source % 2 and later and moves[len(later) - 1] == (source - 1, target - 1)
            )
            is_own = source in self._named or (is_high_half and source - 1 in self._named)
            if is_own and any(source == written for _, written in later):
                saved.append((source, source := self._function.words + len(saved)))
                self._words = max(self._words, source + 1)
            later.append((source, target))
        return saved + later

    def _jump(self, block: int, moves: _Moves) -> None:
        for encoded in self._without_hazards(moves):
            source, target = (self._register(x) if x & _IS_REFERENCE else x for x in encoded)
            self._step("copy.ref" if source < 0 else "copy.i32", source, target)
            self._release_moved(target)
        if block != self._at:
            self._aim(block, "jump")

    def _branch(
        self,
        cases: Sequence[tuple[tuple[str, int] | tuple[str, int, int], tuple[int, _Moves]]],
        otherwise: tuple[int, _Moves],
    ) -> None:
        """A case that moves registers goes by way of a detour, which follows the others."""
        code, detours = self._writer.code, []
        for (name, *operands), (block, moves) in cases:
            if moves:
                self._step(name, *operands, 0)
                detours.append((len(code) - 1, block, moves))
            else:
                self._aim(block, name, *operands)
        for place, block, moves in [(None, *otherwise), *detours]:
            if place is not None:
                code[place] = len(code)
            self._jump(block, moves)
            if detours and block == self._at:
                self._aim(block, "jump")

    def _call(self, has_lists: bool, names_block: bool) -> None:
        number = self._read("I")
        counts = self._numbers() if has_lists else []
        arguments = self._registers()
        block = self._read("I") if names_block else None
        results = self._registers()
        if number & _IS_IMPORT:
            name, types = self._module.imports[number - _IS_IMPORT]
            self._call_host(name, _grouped(arguments, types, counts), results)
        else:
            callee = self._module.functions[number]
            types = callee.argument_types
            passed = _words(arguments, types), _words(_first_registers(types), types)
            self._step("call", number, *passed, _words(results, callee.result_types))
        self._release_moved(*results)
        if block is not None:
            self._jump(block, [])

    def _call_host(self, name: str, arguments: list[_Operand], results: list[int]) -> None:
        if name == "hal.command_buffer.dispatch":
            bindings = arguments[-1]
            assert isinstance(bindings, list)
            del bindings[::5]  # each begins with a word that is reserved
        if name in known.IMPORTS:
            step, positions = known.IMPORTS[name]
            self._step(step, *(arguments[i] for i in positions), *results)
        elif name in known.TRANSFERS:
            step, positions = known.TRANSFERS[name]
            self._step("commands", self._spare)
            self._step(step, self._spare, *(arguments[i] for i in positions))
            self._step("run", self._spare, [])
            self._step("null", self._spare)
        elif name == "hal.device.queue.execute":
            self._step("run", arguments[4], [])
        elif name == "hal.devices.count":
            self._step("const.i32", 1, *results)
        elif name == "hal.allocator.select":
            self._step("device", results[0])
            self._step("const.i64", -1, -1, results[1])
        elif name in known.NOTHING:
            for register in results:
                self._step(*(("null", register) if register < 0 else ("const.i32", 0, register)))
        else:
            raise Untranslatable(f"a call of {name}")
