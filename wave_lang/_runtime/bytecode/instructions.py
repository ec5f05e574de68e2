"""IREE's instructions and host functions, in version 17 of its bytecode, as steps of a plan.

An instruction's form has a letter for each field: `w` for a register of numbers, `r` for one of
references, `W` and `R` for a list of them, `n` for a 32-bit number, and `t` for a type, which no
step needs. The last field is the result, if there is one.
"""

from __future__ import annotations

VERSION = 17, 0
F32, F64 = 224, 225
"""The prefixes of the instructions for floats."""
BLOCK, BRANCH, BRANCH_IF, BRANCH_TABLE, RETURN, FAIL, DISCARD = 121, 86, 87, 131, 90, 91, 133
CALLS = {88: (False, False), 89: (True, False), 135: (False, True), 136: (True, True)}
"""Whether each has lists among its arguments, and whether it names the block that follows."""

_Table = dict[int, tuple[str, str]]


def _run(first: int, form: str, names: str, kind: str = "") -> _Table:
    """Instructions with consecutive codes. `kind` follows each name, or replaces its `%`."""
    spelled = (
        x.replace("%", kind) if "%" in x else f"{x}.{kind}".strip(".") for x in names.split()
    )
    return {code: (name, form) for code, name in enumerate(spelled, first)}


def _integers(kind: str, *firsts: int) -> _Table:
    moves, sums, bits, shifts, comparisons, extremes = firsts
    return {
        **_run(moves, "nw", "global.load global.store", kind),
        **_run(sums, "www", "add sub mul div.%.s div.%.u rem.%.s rem.%.u", kind),
        **_run(sums + 7, "wwww", "fma", kind),
        **_run(bits, "ww", "not", kind),
        **_run(bits + 1, "www", "and or xor", kind),
        **_run(shifts, "www", "shl shr.%.s shr.%.u", kind),
        **_run(comparisons, "www", "cmp.eq cmp.ne cmp.lt.%.s cmp.lt.%.u", kind),
        **_run(comparisons + 4, "ww", "cmp.nz", kind),
        **_run(extremes, "www", "min.%.s min.%.u max.%.s max.%.u", kind),
    }


def _floats(kind: str, bits: str, constant: str, functions: int, extremes: int) -> _Table:
    """A float is moved as the integer of its width is."""
    tests = (f"cmp.{test}.%.{nan}" for test in ("eq", "ne", "lt", "lte") for nan in "ou")
    return {
        **_run(0, "nw", "global.load global.store", bits),
        **_run(4, "0" * len(constant) + "w", "const", bits),
        **_run(5, f"{constant}w", "const", bits),
        **_run(8, "wwww", "select", bits),
        **_run(9, "wwWw", "switch", bits),
        **_run(10, "www", "add sub mul div rem", kind),
        **_run(15, "wwww", "fma", kind),
        **_run(16, "ww", "abs neg ceil floor", kind),
        **_run(functions - 2, "ww", "copy copy", bits),
        **_run(functions, "ww", "atan", kind),
        **_run(functions + 1, "www", "atan2", kind),
        **_run(functions + 2, "ww", "cos sin exp exp2 expm1 log log10 log1p log2", kind),
        **_run(functions + 11, "www", "pow", kind),
        **_run(functions + 12, "ww", "rsqrt sqrt tanh erf", kind),
        **_run(functions + 16, "www", " ".join(tests), kind),
        **_run(functions + 24, "ww", "cmp.nan", kind),
        **_run(extremes - 1, "ww", "round", kind),
        **_run(extremes, "www", "min max", kind),
        **_run(extremes + 2, "ww", "round.%.even", kind),
    }


INSTRUCTIONS: dict[int | None, _Table] = {
    None: {
        **_integers("i32", 0, 34, 50, 58, 73, 122),
        **_integers("i64", 4, 42, 54, 61, 78, 126),
        8: ("global.load.ref", "ntr"),
        9: ("global.store.ref", "ntr"),
        12: ("const.i32", "0w"),
        13: ("const.i32", "nw"),
        14: ("const.i64", "00w"),
        15: ("const.i64", "nnw"),
        16: ("null", "r"),
        17: ("segment", "nr"),
        26: ("list.get", "rwtr"),
        **_run(28, "wwww", "select.i32 select.i64"),
        30: ("select.ref", "wtrrr"),
        **_run(31, "wwWw", "switch.i32 switch.i64"),
        33: ("switch.ref", "wtrRr"),
        **_run(64, "ww", "ext.i8.i32.u ext.i16.i32.u copy.i32 ext.i8.i32.s ext.i8.i32.u"),
        **_run(69, "ww", "ext.i16.i32.s ext.i16.i32.u ext.i32.i64.s ext.i32.i64.u"),
        **_run(83, "rrw", "cmp.eq.ref cmp.ne.ref"),
        85: ("cmp.nz.ref", "rw"),
        **_run(117, "ww", "ctlz.i32 ctlz.i64 abs.i32 abs.i64"),
        130: ("copy.ref", "rtr"),
        134: ("copy.ref", "rr"),
    },
    F32: {
        **_floats("f32", "i32", "n", 26, 55),
        **_run(20, "ww", "cast.si32 cast.ui32 cast.%.si32 cast.%.ui32", "f32"),
        **_run(58, "ww", "cast.%.si64 cast.%.ui64 cast.si64 cast.ui64", "f32"),
    },
    F64: {
        **_floats("f64", "i64", "nn", 32, 61),
        **_run(20, "ww", "trunc.f64.f32 ext.f32.f64"),
        **_run(22, "ww", "cast.si32 cast.ui32 cast.%.si32 cast.%.ui32", "f64"),
        **_run(26, "ww", "cast.si64 cast.ui64 cast.%.si64 cast.%.ui64", "f64"),
    },
}
"""By prefix and code, the step and the form. A `0` there is an operand of 0, which has no field."""

IMPORTS: dict[str, tuple[str, list[int]]] = {
    "hal.allocator.allocate": ("allocate", [3, 4]),
    "hal.allocator.import": ("import", [4, 5, 6, 7]),
    "hal.buffer.assert": ("require.length", [0, 3]),
    "hal.buffer.length": ("length", [0]),
    "hal.buffer.load": ("load", [0, 1, 2]),
    "hal.buffer.store": ("store", [0, 1, 2, 3]),
    "hal.buffer.subspan": ("range", [0, 1, 2]),
    "hal.buffer_view.assert": ("require.shape", [0, 4]),
    "hal.buffer_view.buffer": ("copy.ref", [0]),
    "hal.buffer_view.create": ("tensor", [0, 1, 2, 3, 5]),
    "hal.buffer_view.dim": ("size", [0, 1]),
    "hal.buffer_view.rank": ("rank", [0]),
    "hal.buffer_view.trace": ("trace", [0, 1]),
    "hal.command_buffer.copy_buffer": ("copy", [0, 1, 3, 4, 2, 5, 6, 7]),
    "hal.command_buffer.create": ("commands", []),
    "hal.command_buffer.dispatch": ("launch", [0, 1, 2, 3, 4, 5, 7, 8]),
    "hal.command_buffer.fill_buffer": ("fill", [0, 4, 1, 2, 3, 5, 6]),
    "hal.command_buffer.update_buffer": ("copy", [0, 6, 1, 2, 6, 3, 4, 5]),
    "hal.device.allocator": ("device", []),
    "hal.device.query.i64": ("query", [1, 2]),
    "hal.device.queue.alloca": ("allocate", [6, 7]),
    "hal.device.queue.execute.indirect": ("run", [4, 6]),
    "hal.devices.get": ("device", []),
    "hal.ex.file.from_memory": ("range", [3, 4, 5]),
    "hal.executable.create": ("executable", [3, 4]),
    "hal.executable.lookup.function": ("kernel", [0, 1]),
    "io_parameters.gather": ("parameters.gather", [4, 5, 6, 7, 8]),
    "io_parameters.load": ("parameters.load", [4, 7, 8, 9, 10]),
}
"""The step for a host function, and the positions of the arguments that it needs."""

TRANSFERS: dict[str, tuple[str, list[int]]] = {
    "hal.device.queue.copy": ("copy", [1, 4, 5, 1, 6, 7, 8]),
    "hal.device.queue.fill": ("fill", [1, 4, 5, 6, 7, 8]),
    "hal.device.queue.read": ("copy", [1, 4, 5, 1, 6, 7, 8]),
    "hal.device.queue.update": ("copy", [1, 4, 5, 1, 6, 7, 8]),
}
"""Likewise, for one that is a list of one command. Any word is a known buffer's slot."""

NOTHING = {
    *(f"hal.buffer.allocation.{x}" for x in ("discard", "is_terminal", "preserve")),
    *(f"hal.command_buffer.{x}" for x in ("advise_buffer", "execution_barrier", "finalize")),
    *(f"hal.command_buffer.{x}_debug_group" for x in ("begin", "end")),
    *(f"hal.device.queue.{x}" for x in ("barrier", "dealloca", "flush")),
    *(f"hal.fence.{x}" for x in ("await", "create", "join", "query", "signal")),
}
"""These give 0 or null, as each step ends before the next, and a buffer goes with its last user."""
