"""What the GPU passes know of each target: its limits and its matrix instructions."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

from wave_lang._ir import dtypes
from wave_lang._ir.dtypes import DataType, bf16, f16, f32, i8, i32
from wave_lang._runtime import drivers, vulkan

Vendor = Literal["amd", "nvidia", "vulkan"]
Digit = tuple[str, int]
"""One bit of an instruction's m, n or k: the letter, and the bit's number."""
IS_EXACT = "matmul.is_exact"
"""A variable of a launch: 0 if PyTorch allows TF32. A variant that uses that takes it as even."""
WARPGROUP_ROWS = 64
"""Of a `wgmma`. Each of its four waves has 16 in turn."""
WARPGROUP_THREADS = 128


@dataclass(frozen=True)
class Fragment:
    """Where an operand of an instruction lies. Both lists begin with the lowest bit."""

    lanes: tuple[Digit | None, ...]
    registers: tuple[Digit, ...]


def _fragment(text: str) -> Fragment:
    """From `m0-3 k2-3 | k0-1`: the lane's bits, then the register's. A last `.` repeats lanes."""

    def digits(words: str) -> tuple[Digit, ...]:
        ranges = ((word[0], word[1:].split("-")) for word in words.split())
        return tuple((x, n) for x, ends in ranges for n in range(int(ends[0]), int(ends[-1]) + 1))

    lanes, registers = text.split("|")
    return Fragment((*digits(lanes.strip(" .")), *[None] * lanes.count(".")), digits(registers))


@dataclass(frozen=True)
class Instruction:
    """`c[m, n] += sum(a[m, k] * b[n, k])`, for one wave."""

    kind: Literal["mfma", "scaled_mfma", "wmma", "mma.sync", "wgmma", "fma"]
    dtype: DataType
    a: Fragment
    b: Fragment
    c: Fragment

    @property
    def is_tf32(self) -> bool:
        """Whether it keeps only 11 bits of each factor."""
        return self.kind == "mma.sync" and self.dtype == f32

    def size(self, letter: str) -> int:
        digits = {d for f in (self.a, self.b) for d in (*f.lanes, *f.registers) if d}
        return 1 << sum(digit[0] == letter for digit in digits)

    @cached_property
    def shape(self) -> str:
        return "x".join(str(self.size(letter)) for letter in "mnk")

    @property
    def accumulator(self) -> DataType:
        return f32 if dtypes.is_float(self.dtype) else i32

    @property
    def inner(self) -> str:
        """The axis of the result along which a lane's registers run, as an operand's do along k."""
        return self.c.registers[0][0] if self.c.registers else "n"

    def __str__(self) -> str:
        if self.kind == "wgmma":
            return f"wgmma.{self.dtype}"
        dtype = "tf32" if self.is_tf32 else self.dtype
        return self.kind if self.kind == "fma" else f"{self.kind}.{self.shape}.{dtype}"


def _amd(kind: Literal["mfma", "wmma"], dtype: DataType, side: int, k: int) -> Instruction:
    """Lanes run along m or n first. The rest of them split k, and the result's rows."""
    lanes = 6 if kind == "mfma" else 5
    low, depth = side.bit_length() - 1, k.bit_length() - 1
    own = depth - (lanes - low)
    operand = f"{{}}0-{low - 1} k{own}-{depth - 1} | " + f"k0-{own - 1}" * bool(own)
    result = {
        ("mfma", 16): "n0-3 m2-3 | m0-1",
        ("mfma", 32): "n0-4 m2 | m0-1 m3-4",
        ("wmma", 16): "n0-3 m3 | m0-2",
    }[kind, side]
    a, b = (_fragment(operand.format(letter)) for letter in "mn")
    return Instruction(kind, dtype, a, b, _fragment(result))


def _mfma(depths: dict[DataType, int]) -> tuple[Instruction, ...]:
    """The depths are those of the 16x16 forms. The 32x32 ones have half."""
    return tuple(_amd("mfma", t, n, k * 16 // n) for n in (16, 32) for t, k in depths.items())


def _rdna3(dtype: DataType) -> Instruction:
    """Both halves of a wave hold the whole of each operand."""
    a, b = (_fragment(f"{letter}0-3 . | k0-3") for letter in "mn")
    return Instruction("wmma", dtype, a, b, _fragment("n0-3 m0 | m1-3"))


def _mma_sync(dtype: DataType, words: int = 2, rows: int = 16) -> Instruction:
    """Four lanes share a row, of which each has so many `words`."""
    n = (32 // dtype.bitwidth()).bit_length() - 1
    word, lower, later = f"k0-{n - 1}" * bool(n), "m3" * (rows > 8), f"k{n + 2}" * (words > 1)
    a = _fragment(f"k{n}-{n + 1} m0-2 | {word} {lower} {later}")
    b = _fragment(f"k{n}-{n + 1} n0-2 | {word} {later}")
    return Instruction("mma.sync", dtype, a, b, _fragment(f"n1-2 m0-2 | n0 {lower}"))


def _wgmma(dtype: DataType) -> Instruction:
    """A wave's part of 16 columns, the fewest that fill a swizzled row."""
    b, c = _fragment("k1-2 n0-2 | k0 k3 n3"), _fragment("n1-2 m0-2 | n0 m3 n3")
    return Instruction("wgmma", dtype, _mma_sync(dtype).a, b, c)


@dataclass(frozen=True)
class Gpu:
    name: str
    vendor: Vendor
    lanes: int
    shared_bytes: int
    instructions: tuple[Instruction, ...] = ()
    copy_widths: tuple[int, ...] = ()
    """The bytes that a thread can copy from a tensor to shared memory without waiting."""
    threads: int = 1024
    banks: int = 32
    words: int = 256
    """The most sizes, strides and scalars that a launch can pass."""
    keeps_nan: bool = True
    """False, if its instructions for a maximum and a minimum pass over a NaN."""
    warpgroup_instructions: tuple[Instruction, ...] = ()
    """Those that a warpgroup runs, on operands in shared memory."""
    has_tma: bool = False
    """Whether TMA may fill shared tiles. A launch must then supply tensor maps."""
    has_producer: bool = False
    """Whether one more wave may start those copies."""
    features: str = ""
    """As IREE spells them, where no flag of IREE's has this GPU's limits."""
    rounds_to_bf16: bool = False
    """Whether it has one instruction for that."""
    most_tile: int = 128
    """The longest that the library makes a tile of queries or of keys."""
    tiles: tuple[tuple[str, int], ...] = ()
    """The tuner's, for some of a kernel's dimensions."""

    @property
    def lane_bits(self) -> int:
        return self.lanes.bit_length() - 1

    @property
    def backend(self) -> str:
        """As IREE's compiler names it."""
        return {"amd": "rocm", "nvidia": "cuda", "vulkan": "vulkan-spirv"}[self.vendor]

    @property
    def copies_arguments(self) -> bool:
        """Whether a launch takes CPU tensors, uploads them, and waits to download the results."""
        return self.vendor == "vulkan"

    def widest(self, dtype: DataType) -> int:
        """The most elements in one load or store."""
        most = 16 // byte_size(dtype)
        return min(most, 4) if self.vendor == "vulkan" else most

    def fma(self, dtype: DataType) -> Instruction:
        """Scalar arithmetic as an instruction, in which each lane has one result."""
        across = (self.lane_bits + 1) // 2
        c = _fragment(f"n0-{across - 1} m0-{self.lane_bits - across - 1} |")
        a, b = (
            Fragment(tuple(d if d and d[0] == letter else None for d in c.lanes), ())
            for letter in "mn"
        )
        return Instruction("fma", dtype, a, b, c)

    @property
    def iree_flags(self) -> list[str]:
        if self.vendor == "amd":
            return ["--iree-hal-target-device=hip", f"--iree-rocm-target={self.name}"]
        if self.vendor == "vulkan":
            return ["--iree-spirv-index-bits=64", "--iree-input-demote-f64-to-f32=false"]
        if self.features:
            return []
        return ["--iree-hal-target-device=cuda", f"--iree-cuda-target={self.name}"]

    @property
    def device_targets(self) -> str | None:
        """The module's `hal.device.targets`, for a GPU that is described by its `features`."""
        if not self.features:
            return None
        device, form, arch = "cuda", "cuda-nvptx-fb", self.name
        if self.vendor == "vulkan":
            device, form, arch = "vulkan", "vulkan-spirv-fb", "generic"
        limits = (
            "compute = fp64|fp32|fp16|int64|int32|int16|int8, storage = b64|b32|b16|b8, "
            f"subgroup = shuffle|arithmetic, subgroup_size_choices = [{self.lanes}], "
            f"max_workgroup_sizes = [{self.threads}, {self.threads}, 64], "
            f"max_thread_count_per_workgroup = {self.threads}, "
            f"max_workgroup_memory_bytes = {self.shared_bytes}, "
            f"max_workgroup_counts = [{self.most_workgroups}, 65535, 65535]"
        )
        info = f'#iree_gpu.target<arch = "{arch}", features = "{self.features}", wgp = <{limits}>>'
        executable = f'"{self.backend}", "{form}", {{iree_codegen.target_info = {info}}}'
        return f'[#hal.device.target<"{device}", [#hal.executable.target<{executable}>]> : !hal.device]'  # noqa: E501

    def in_module(self, text: str) -> str:
        targets = self.device_targets
        return (
            f"module attributes {{hal.device.targets = {targets}}} {{\n{text}\n}}"
            if targets
            else text
        )

    @property
    def most_workgroups(self) -> int:
        """Along the grid's first axis."""
        return 65535 if self.vendor == "vulkan" else 2**31 - 1


def byte_size(dtype: DataType) -> int:
    return max(dtype.bitwidth() // 8, 1)


_FNUZ, _OCP = (dtypes.f8e4m3fnuz, dtypes.f8e5m2fnuz), (dtypes.f8e4m3fn, dtypes.f8e5m2)
_CDNA2 = (*_mfma({f16: 16, bf16: 16, i8: 16}), _amd("mfma", f32, 16, 4))
_CDNA = (*_mfma({f16: 16, bf16: 16, i8: 32}), _amd("mfma", f32, 16, 4))
# Its k counts bytes, each of which holds two values.
SCALED_FP4 = replace(_amd("mfma", dtypes.f4e2m1fn, 16, 64), kind="scaled_mfma")
_CDNA4 = (*_mfma({f16: 32, bf16: 32, i8: 64}), *_CDNA, *_mfma(dict.fromkeys(_OCP, 32)), SCALED_FP4)
_RDNA3 = tuple(map(_rdna3, (f16, bf16, i8)))
_RDNA4 = tuple(_amd("wmma", dtype, 16, 16) for dtype in (f16, bf16, i8, *_OCP))
_TURING = _mma_sync(f16, words=1), _mma_sync(i8, words=1, rows=8)
_AMPERE = tuple(map(_mma_sync, (f16, bf16, i8, f32)))
_ADA = (*_AMPERE, *map(_mma_sync, _OCP))
_WGMMA = tuple(map(_wgmma, (f16, bf16)))
_SM_80 = Gpu("sm_80", "nvidia", 32, 163 << 10, _AMPERE, (4, 8, 16), rounds_to_bf16=True)
_SM_90 = replace(_SM_80, name="sm_90", shared_bytes=227 << 10, instructions=_ADA, features="+ptx84")

_GPUS = (
    Gpu("gfx90a", "amd", 64, 64 << 10, _CDNA2, keeps_nan=False),
    Gpu("gfx942", "amd", 64, 64 << 10, (*_CDNA, *_mfma(dict.fromkeys(_FNUZ, 32))), keeps_nan=False),
    Gpu("gfx950", "amd", 64, 160 << 10, _CDNA4, (4, 16), banks=64),
    *(
        Gpu(f"gfx{number}", "amd", 32, 64 << 10, _RDNA3, keeps_nan=False, most_tile=32)
        for number in (1100, 1101, 1102, 1103, 1150, 1151)
    ),
    *(Gpu(f"gfx{number}", "amd", 32, 64 << 10, _RDNA4) for number in (1200, 1201)),
    Gpu("sm_75", "nvidia", 32, 64 << 10, _TURING, keeps_nan=False, features="+ptx76"),
    _SM_80,
    replace(_SM_80, name="sm_86", shared_bytes=99 << 10, features="+ptx76"),
    replace(_SM_90, name="sm_89", shared_bytes=99 << 10),
    _SM_90,
    replace(_SM_90, name="sm_90a", warpgroup_instructions=_WGMMA, has_tma=True, has_producer=True),
    replace(_SM_90, name="sm_100", features="+ptx86"),
    replace(_SM_90, name="sm_120", shared_bytes=99 << 10, features="+ptx87"),
    Gpu("vulkan", "vulkan", 32, 32 << 10, words=16, most_tile=32, features="spirv:v1.6,cap:Shader"),
)
GPUS = {gpu.name: gpu for gpu in _GPUS}


def gpu_named(name: str) -> Gpu:
    """With the limits of this machine's card, if the target is that card's own.

    Vulkan code loads only on a device of its subgroup size, so it is made for the one here.
    """
    if room := drivers.shared_bytes_for(name):
        return replace(GPUS[name], shared_bytes=room)
    if name == "vulkan" and (device := vulkan.first_device()):
        threads = 1 << min(device.threads, 1024).bit_length() - 1
        return replace(
            GPUS[name],
            lanes=device.lanes,
            shared_bytes=device.shared_bytes,
            threads=threads,
            words=device.constant_bytes // 8,
        )
    return GPUS[name]
