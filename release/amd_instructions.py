"""The few instructions of our kernels that tinygrad's emulator lacks or gets wrong.

Most move data between lanes, and are written from AMD's manuals. It also writes a lane's result
before it has read all the operands, so DPP and dual instructions go by way of a spare register.
"""

import ctypes
import struct
from functools import cache
from types import SimpleNamespace

import numpy as np

_EXEC, _M0_OF_CDNA, _OFF, _LITERAL, _FIRST_VGPR = 126, 124, 0x7F, 255, 256
_DPP, _SPARE = 250, 254


class Wave:
    def __init__(self, state, buffers):
        self.state, self.buffers, self.lds = state, buffers, buffers[3].value
        self.scalars = np.asarray(state._sgpr_mv)
        self.vectors = np.asarray(state._vgpr_mv).reshape(-1, state.wave_size)
        self.lanes = np.arange(state.wave_size)
        self.active = self.scalars[_EXEC + self.lanes // 32] >> self.lanes % 32 & 1 == 1

    def vector(self, register):
        return self.vectors[register.offset - _FIRST_VGPR]

    def gather(self, result, source, lanes):
        values = np.where(self.active[lanes], self.vector(source)[lanes], 0)
        self.vector(result)[self.active] = values[self.active]


def _swizzle(wave, x, _):
    pattern = x.offset1 << 8 | x.offset0
    assert pattern < 0x8000, "only the masks' mode is modelled"
    kept, set_, flipped = (pattern >> first & 31 for first in (0, 5, 10))
    wave.gather(x.vdst, x.addr, (wave.lanes & (kept | 32) | set_) ^ flipped)


def _swap(distance):
    def swap(wave, x, _):
        assert wave.active.all()
        upper, a, b = wave.lanes & distance != 0, wave.vector(x.vdst), wave.vector(x.src0)
        a[upper], b[~upper] = b[~upper], a[upper]

    return swap


def _across_rows(wave, x, literal):
    words = (literal if y.offset == _LITERAL else wave.scalars[y.offset] for y in (x.src1, x.src2))
    picks = np.array([word >> 4 * i & 15 for word in map(int, words) for i in range(8)])
    wave.gather(x.vdst, x.src0, ~wave.lanes & 16 | picks[wave.lanes % 16])


def _high_half_of_i24(wave, x, _):
    """The emulator's product has only 32 bits. No literal is modelled."""

    def signed(source):
        assert source.offset != _LITERAL
        is_vector = source.offset >= _FIRST_VGPR
        word = wave.vector(source) if is_vector else wave.scalars[source.offset]
        return np.int64(word) << 40 >> 40

    high = np.broadcast_to(signed(x.src0) * signed(x.vsrc1) >> 32, wave.lanes.shape)
    wave.vector(x.vdst)[wave.active] = high[wave.active]


def _load_to_lds(size):
    def load(wave, x, _):
        assert not x.offset
        low, high = wave.vectors[x.addr.offset - _FIRST_VGPR :][:2].astype("u8")
        base = wave.scalars[x.saddr.offset :][:2].view("u8")[0] if x.saddr.offset != _OFF else 0
        sources = low + (base or high << 32)
        for lane in np.flatnonzero(wave.active).tolist():
            to = wave.lds + int(wave.scalars[_M0_OF_CDNA]) + lane * size
            ctypes.memmove(to, int(sources[lane]), size)

    return load


def _compare_and_swap(wave, x, _):
    """With a scalar base and no offset only."""
    at, data = (x.vaddr, x.vsrc) if hasattr(x, "vaddr") else (x.addr, x.data)
    assert x.saddr.offset not in (_OFF, _M0_OF_CDNA)
    base = int(wave.scalars[x.saddr.offset :][:2].view("u8")[0])
    new, expected = wave.vectors[data.offset - _FIRST_VGPR :][:2]
    for lane in np.flatnonzero(wave.active).tolist():
        cell = ctypes.c_uint32.from_address(base + int(wave.vector(at)[lane]))
        old = cell.value
        cell.value = int(new[lane]) if old == expected[lane] else old
        wave.vector(x.vdst)[lane] = old


_RULES = {
    **dict.fromkeys(["GLOBAL_ATOMIC_CMPSWAP", "GLOBAL_ATOMIC_CMPSWAP_B32"], _compare_and_swap),
    "DS_SWIZZLE_B32": _swizzle,
    "V_MUL_HI_I32_I24": _high_half_of_i24,
    "V_PERMLANE16_SWAP_B32": _swap(16),
    "V_PERMLANE32_SWAP_B32": _swap(32),
    "V_PERMLANEX16_B32": _across_rows,
    "GLOBAL_LOAD_LDS_DWORD": _load_to_lds(4),
    "GLOBAL_LOAD_LDS_DWORDX4": _load_to_lds(16),
    **dict.fromkeys(["GLOBAL_INV", "GLOBAL_WB", "BUFFER_INV", "BUFFER_WBL2"], lambda *_: None),
}


def _lanes_of_dpp(control, lanes):
    if control < 0x100:  # quad_perm
        return lanes & ~3 | control >> 2 * (lanes & 3) & 3
    count = control & 15
    within = {0x120: lanes - count, 0x150: count, 0x160: lanes ^ count}  # ror, share and xmask
    return lanes & ~15 | within[control & ~15] & 15


def _without_dpp(words, execute):
    """The first source is in the last word but one. The last says which lane's it is."""
    *plain, control = words
    assert control >> 20 == 0xFF0, "no masks and no modifiers are modelled"

    def run(wave, *_):
        lanes, kept = _lanes_of_dpp(control >> 8 & 0x1FF, wave.lanes), wave.vectors[_SPARE].copy()
        assert wave.active.all()
        wave.vectors[_SPARE] = wave.vectors[control & 0xFF][lanes]
        execute(wave, [*plain[:-1], plain[-1] & ~0x1FF | _FIRST_VGPR + _SPARE])
        wave.vectors[_SPARE] = kept

    return run


def _in_turn(words, execute):
    """The second half of a dual instruction is run again, on the first's old register."""
    first = words[1] >> 24
    aside = [words[0], words[1] & 0xFFFFFF | _SPARE + first % 2 << 24, *words[2:]]

    def run(wave, *_):
        before = wave.vectors.copy()
        execute(wave, words)
        before[first], wave.vectors[:] = wave.vectors[first].copy(), before.copy()
        execute(wave, aside)
        wave.vectors[[first, _SPARE + first % 2]] = before[[first, _SPARE + first % 2]]

    return run


def _from_constant(words, execute):
    """It takes a WMMA's constant for a register, so the result's own are filled with that."""
    result, constant = words[0] & 0xFF, words[1] >> 18 & 0x1FF

    def run(wave, *_):
        wave.vectors[result : result + 8] = wave.scalars[constant]
        execute(wave, [words[0], words[1] ^ (constant ^ _FIRST_VGPR + result) << 18])

    return run


def add_to(emu):
    decode, init_wave, states = emu._decode_at, emu._init_wave, {}

    def remembered(*arguments):
        state = init_wave(*arguments)
        states[arguments[1]] = state  # by its first thread, so those of one workgroup are kept
        return state

    @cache
    def compiled(words, arch):
        code = ctypes.create_string_buffer(struct.pack(f"{len(words)}I", *words), 16)
        return code, decode(ctypes.addressof(code), arch)[0]

    def decoded(pc, arch):
        def execute(wave, own):
            code, (program, runtime) = compiled(tuple(own), arch)
            wave.state.pc = ctypes.addressof(code)
            runtime.fxn(*(wave.buffers[i] for i in program.arg.globals))

        words = struct.unpack("4I", raw := ctypes.string_at(pc, 16))
        x = emu.decode_inst(raw, arch)
        kind, size = type(x).__name__, x.size() // 4
        rule = _RULES.get(emu._op_name(x).removesuffix("_E32")) if "VOPD" not in kind else None
        if kind.startswith("VOP3") and words[1] & 0x1FF == _DPP:
            rule = _without_dpp(words[: (size := 3)], execute)
        elif "DPP16" in kind:
            rule = _without_dpp(words[:size], execute)
        elif "VOPD" in kind and words[1] >> 24 in (words[1] & 0xFF, words[1] >> 9 & 0xFF):
            rule = _in_turn(words[:size], execute)
        elif kind == "VOP3P" and "WMMA" in emu._op_name(x) and x.src2.offset < _FIRST_VGPR:
            rule = _from_constant(words, execute)
        if rule is None:
            return decode(pc, arch)

        def run(*buffers):
            state = next(y for y in states.values() if y.sgpr_buf._buf.va_addr == buffers[0].value)
            rule(Wave(state, buffers), x, words[2])
            state.pc = pc + 4 * size

        return (SimpleNamespace(arg=SimpleNamespace(globals=range(6))), SimpleNamespace(fxn=run)), x

    emu._decode_at, emu._init_wave = decoded, remembered
