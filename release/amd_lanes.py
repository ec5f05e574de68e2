"""The few instructions of our kernels that tinygrad's emulator lacks, from AMD's manuals.

Most move data between lanes. `v_permlanex16` takes the place of the emulator's own.
"""

import ctypes
import struct
from types import SimpleNamespace

import numpy as np

_EXEC, _M0_OF_CDNA, _OFF, _LITERAL, _FIRST_VGPR = 126, 124, 0x7F, 255, 256
_IDENTITY, _ROW_XMASK = 0xE4, 0x160


class Wave:
    def __init__(self, state, lds):
        self.scalars, self.lds = np.asarray(state._sgpr_mv), lds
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


_RULES = {
    "DS_SWIZZLE_B32": _swizzle,
    "V_PERMLANE16_SWAP_B32": _swap(16),
    "V_PERMLANE32_SWAP_B32": _swap(32),
    "V_PERMLANEX16_B32": _across_rows,
    "GLOBAL_LOAD_LDS_DWORD": _load_to_lds(4),
    "GLOBAL_LOAD_LDS_DWORDX4": _load_to_lds(16),
    **dict.fromkeys(["GLOBAL_INV", "GLOBAL_WB"], lambda *_: None),  # it has no caches
}


def add_to(emu):
    decode, init_wave, dpp, states = emu._decode_at, emu._init_wave, emu._dpp16_ctrl, {}

    def remembered(*arguments):
        state = init_wave(*arguments)
        states[arguments[1]] = state  # by its first thread, so those of one workgroup are kept
        return state

    def decoded(pc, arch):
        raw = ctypes.string_at(pc, 16)
        x = emu.decode_inst(raw, arch)
        if (rule := _RULES.get(emu._op_name(x).removesuffix("_E32"))) is None:
            return decode(pc, arch)

        def run(scalars, lds):
            state = next(y for y in states.values() if y.sgpr_buf._buf.va_addr == scalars.value)
            rule(Wave(state, lds.value), x, *struct.unpack_from("I", raw, 8))
            state.pc = pc + x.size()

        return (SimpleNamespace(arg=SimpleNamespace(globals=[0, 3])), SimpleNamespace(fxn=run)), x

    def with_xmask(lane, control, *rest):
        if control & ~15 != _ROW_XMASK:
            return dpp(lane, control, *rest)
        source, *others = dpp(lane, _IDENTITY, *rest)
        return source ^ control & 15, *others

    emu._decode_at, emu._init_wave, emu._dpp16_ctrl = decoded, remembered, with_xmask
