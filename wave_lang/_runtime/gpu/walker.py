"""Walks a plan's code: registers, jumps and calls."""

from __future__ import annotations

import copy
import re
import struct
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from wave_lang import _pytorch
from wave_lang._runtime.gpu import arithmetic, steps
from wave_lang._runtime.gpu.arithmetic import Refusal
from wave_lang._runtime.gpu.card import Buffer
from wave_lang._runtime.gpu.steps import Call
from wave_lang._runtime.plan import Plan, Routine

_FORMS = {
    "jump": "n>",
    "jump.if": "in>",
    "jump.if.equal": "snn>",
    "fail.if": "in>",
    "return": "[n]>",
    "call": "n[n][n][n]>",
    **{name: form for name, (form, _) in (arithmetic.STEPS | steps.STEPS).items()},
}
_REFUSALS = 3, 9, 11  # IREE's codes for bad arguments
_NUMBERS = {x: struct.Struct(f"<{y}") for x, y in zip("isfISF", "IifQqd", strict=True)}
_FLOATS = {"f": np.float32, "F": np.float64}
_LOOK_AHEAD = 64


class Fault(Exception):
    pass


class _Frame:
    """A register is the index of a 32-bit word, or the complement of that of a reference."""

    def __init__(self, routine: Routine) -> None:
        self.words = bytearray(4 * routine.words + 8)
        self.references: list[object] = [None] * routine.references
        self.guessed: set[int] = set()
        """The words that depend on a guard's flag."""
        self.used_guesses: set[int] = set()

    def read(self, kind: str, place: Any) -> Any:
        if kind == "n":
            return place
        if kind == "r":
            return self.references[~place]
        if kind[0] == "[":
            return [list(map(self.read, kind[1:-1], own)) for own in place]
        if place in self.guessed:
            self.used_guesses.add(place)
        (value,) = _NUMBERS[kind].unpack_from(self.words, 4 * place)
        return _FLOATS[kind](value) if kind in _FLOATS else value

    def write(self, kind: str, place: int, value: Any) -> None:
        self.guessed -= {place, place + (kind in "ISF")}
        if kind == "r":
            self.references[~place] = value
        elif kind in _FLOATS:
            _NUMBERS[kind].pack_into(self.words, 4 * place, _FLOATS[kind](value))
        else:
            form = _NUMBERS["i" if kind.islower() else "I"]
            form.pack_into(self.words, 4 * place, int(value) % 256**form.size)

    def take(
        self, targets: Sequence[list[int]], other: _Frame, sources: Sequence[list[int]]
    ) -> None:
        for (target,), (source,) in zip(targets, sources, strict=True):
            kind = "r" if source < 0 else "i"
            self.write(kind, target, other.read(kind, source))


class _Step(NamedTuple):
    name: str
    operands: list[tuple[str, Any]]
    results: list[tuple[str, int]]
    following: int


class Walker:
    def __init__(self, plan: Plan, code: memoryview) -> None:
        self._plan, self._code, self._steps = plan, code.cast("i"), dict[int, _Step]()

    def _step_at(self, at: int) -> _Step:
        if known := self._steps.get(at):
            return known
        name, place, sides = self._plan.steps[self._code[at]], at + 1, []
        for side in _FORMS[name].split(">"):
            sides.append(fields := list[tuple[str, Any]]())
            for kind in re.findall(r"\[.*?\]|.", side):
                word, place, size = self._code[place], place + 1, len(kind) - 2
                if kind[0] == "[":
                    items = [
                        self._code[i : i + size].tolist() for i in range(place, place + word, size)
                    ]
                    place += word
                fields.append((kind, items if kind[0] == "[" else word))
        return self._steps.setdefault(at, _Step(name, sides[0], sides[1], place))

    def invoke(self, call: Call, number: int, arguments: Sequence[object]) -> list[Any]:
        """A tensor is a `Buffer`."""
        frame = _Frame(routine := self._plan.functions[number])
        for own in zip(routine.argument_types, routine.arguments, arguments, strict=True):
            frame.write(*own)
        with np.errstate(all="ignore"):
            places = iter(self._walk(call, frame, routine.start))
        results = []
        for kind in routine.result_types:
            results.append(frame.read({"i": "s", "I": "S"}.get(kind, kind), *next(places)))
            if kind in "IF":
                next(places)
        return results

    def _walk(self, call: Call, frame: _Frame, at: int) -> Any:
        """Gives the registers of the results."""
        while (step := self._step_at(at)).name != "return":
            operands = [frame.read(*x) for x in step.operands]
            if frame.used_guesses:
                call.do_once(steps.READS_VALUES)
            if step.name == "call":
                number, sources, targets, results = operands
                if any(x in frame.guessed for (x,) in sources):
                    call.do_once(steps.READS_VALUES)
                (callee := _Frame(routine := self._plan.functions[number])).take(
                    targets, frame, sources
                )
                frame.take(results, callee, self._walk(call, callee, routine.start))
            elif step.name == "load" and (after := self._guard(call, frame, step, *operands)):
                at = after
                continue
            elif step.name in steps.STEPS:
                _apply(frame, step, steps.STEPS[step.name][1], call, *operands)
            else:
                at = self._after(call, frame, step, operands)
                continue
            at = step.following
        if any(x in frame.guessed for (x,) in step.operands[0][1]):
            call.do_once(steps.READS_VALUES)
        return step.operands[0][1]

    def _after(self, call: Call, frame: _Frame, step: _Step, operands: Sequence[Any]) -> int:
        """Takes a step that changes only the frame, and gives the place of the next."""
        if step.name.startswith("jump"):
            *tested, target = operands
            is_taken = tested[0] == tested[1] if len(tested) == 2 else all(tested)
            return int(target if is_taken else step.following)
        if step.name != "fail.if":
            _apply(frame, step, arithmetic.STEPS[step.name][1], *operands)
        elif operands[0]:
            kind = Refusal if operands[0] in _REFUSALS else Fault
            raise kind(call.environment.segments[operands[1]].text)
        return step.following

    def _guard(
        self, call: Call, frame: _Frame, load: _Step, buffer: Buffer, offset: int, size: int
    ) -> int | None:
        """If the load is a guard's, checks its flag as an effect, and gives the place after it.

        It is one if the code that follows refuses either 0 or the other values, and takes one way
        for the rest.
        """
        if size != 1 or buffer.allocation.owner == "constant":
            return None
        flag = buffer.part(offset, 1)
        trials = [self._tried(call, frame, load, value) for value in (0, 1, 2, 255)]
        problems = [x for x in trials if isinstance(x, str)]
        passing = [x for x in trials if not isinstance(x, str)]
        is_zero_wrong = isinstance(trials[0], str)
        if len(problems) != (1 if is_zero_wrong else 3) or len({at for at, _ in passing}) > 1:
            return None
        call.do(partial(_check, flag, is_zero_wrong, problems[0]))
        value = int(is_zero_wrong) if call.is_captured else call.card.download(flag.on_card)[0]
        if isinstance(taken := self._tried(call, frame, load, value), str):
            raise Refusal(taken)
        at, first = taken
        vars(frame).update(vars(first))
        for _, other in passing:
            differing = np.frombuffer(first.words, "u4") != np.frombuffer(other.words, "u4")
            frame.guessed.update(np.flatnonzero(differing).tolist())
        return at

    def _tried(
        self, call: Call, frame: _Frame, load: _Step, value: int
    ) -> tuple[int, _Frame] | str:
        """The place and the frame at the next step that has an effect, or else the refusal."""
        trial, at = copy.copy(frame), load.following
        vars(trial).update({name: x.copy() for name, x in vars(frame).items()})
        trial.write(*load.results[0], value)
        for _ in range(_LOOK_AHEAD):
            if (step := self._step_at(at)).name in (*steps.STEPS, "call", "return"):
                break
            try:
                at = self._after(call, trial, step, [trial.read(*x) for x in step.operands])
            except Refusal as refusal:
                return str(refusal)
        return at, trial


def _check(flag: Buffer, is_zero_wrong: bool, problem: str, call: Call) -> None:
    """A CUDA graph cannot wait for the flag, so there the GPU asserts it."""
    if call.is_captured:
        _pytorch.assert_async(flag.on_card if is_zero_wrong else flag.on_card == 0, problem)
    elif (call.card.download(flag.on_card) == b"\0") == is_zero_wrong:
        raise Refusal(problem)


def _apply(frame: _Frame, step: _Step, function: Callable[..., Any], *operands: object) -> None:
    found = function(*operands)
    for result, value in zip(step.results, found if step.results[1:] else [found], strict=False):
        frame.write(*result, value)
