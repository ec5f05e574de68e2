"""Runs a GPU kernel's optimised LLVM IR on the CPU, with a Python thread for each of the GPU's.

It checks what IREE and LLVM's middle end make of our MLIR. Lane layouts are as the vendors'
manuals give them, so they share nothing with the emitter or the simulator.
"""

import ctypes
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import llvmlite.binding as llvm
import numpy as np

_SLOT = 64
_DTYPES = {
    "half": "f2",
    "float": "f4",
    "i1": "u1",
    "i16": "i2",
    "i32": "i4",
    "i64": "i8",
    "ptr": "u8",
}
_TYPE = r"<\d+ x \w+>|\{[^}]*\}|ptr addrspace\(\d\)|\w+"
_ATTRIBUTES = (
    r"\b(?:noundef|immarg|nonnull|inreg|noalias|readonly|writeonly|readnone|nocapture|nofree)\b"
    r"|(?:range|captures|nofpclass)\([^()]*\)"
)
_HOST = ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.c_void_p)


def _older_float(found):
    """llvmlite's LLVM reads a float only as the bits of a double."""
    text = found[0]
    if text.startswith("f0x"):
        value = np.frombuffer(bytes.fromhex(text[3:]), f">f{len(text[3:]) // 2}")[0]
    else:
        value = np.float32(text.replace("qnan", "nan"))
    return "0x" + np.array(value, ">f8").tobytes().hex().upper()


def _for_host(text):
    """Each of the GPU's intrinsics becomes a function that hands its arguments to `host`."""
    text = re.sub(r'asm "ex2[^"]*", "[^"]*"', "@llvm.nvvm.ex2", text)
    text = re.sub(r"\bf0x\w+|[+-](?:inf|qnan)\b|(?<= )-?\d\.\d+e[+-]\d+", _older_float, text)
    text += "\ndeclare float @llvm.nvvm.ex2(float)"
    text = re.sub(r"asm sideeffect \"[^\"]*s_barrier[^\"]*\", \"\"", "@llvm.amdgcn.s.barrier", text)
    text = re.sub(rf",? ![\w.]+ !\d+| #\d+|{_ATTRIBUTES}|\w+_kernel ", "", text)
    text = re.sub(r"external (.*global) \[0 x i8\]", r"\1 [65536 x i8] zeroinitializer", text)
    lines, intrinsics = ["declare void @host(i32, ptr)"], []
    for line in text.splitlines():
        found = re.match(rf"declare +({_TYPE}) +@llvm\.((?:amdgcn|nvvm)[\w.]+)\((.*)\)", line)
        if found:
            kinds = [re.match(_TYPE, x.strip())[0] for x in found[3].split(",") if x.strip()]
            declared = ", ".join(f"{kind} %a{i}" for i, kind in enumerate(kinds))
            lines.append(f"define {found[1]} @gpu.{found[2]}({declared}) {{")
            lines.append(f"%slots = alloca [{_SLOT * (len(kinds) + 1)} x i8], align 64")
            for i, kind in enumerate(kinds):
                lines += [
                    f"%p{i} = getelementptr i8, ptr %slots, i64 {_SLOT * (i + 1)}",
                    f"store {kind} %a{i}, ptr %p{i}",
                ]
            lines.append(f"call void @host(i32 {len(intrinsics)}, ptr %slots)")
            lines += (
                ["ret void"]
                if found[1] == "void"
                else [f"%r = load {found[1]}, ptr %slots", f"ret {found[1]} %r"]
            )
            lines.append("}")
            intrinsics.append((found[2], kinds))
        elif not line.lstrip().startswith(
            ("source_", "target ", "attributes ", "!", "fence ", ";")
        ):
            lines.append(re.sub(r"@llvm\.(amdgcn|nvvm)", r"@gpu.\1", line))
    return "\n".join(lines), intrinsics


def _at(address, dtype, count):
    size = np.dtype(dtype).itemsize * count
    return np.frombuffer((ctypes.c_char * size).from_address(int(address)), dtype)


def _argument(address, kind):
    vector = re.match(r"<(\d+) x (\w+)>", kind)
    return _at(
        address, _DTYPES[vector[2] if vector else kind.split()[0]], int(vector[1]) if vector else 1
    ).copy()


def _mfma(a, b, c, *_):
    """16x16x16: a lane has row or column `lane % 16`, and four of k or of the rows."""
    a, b = (x.astype("f4").reshape(4, 16, 4).transpose(1, 0, 2).reshape(16, 16) for x in (a, b))
    return c + (a @ b.T).reshape(4, 4, 16).transpose(0, 2, 1).reshape(64, 4)


def _mma_sync(*registers):
    """m16n8k16: each register is an 8x8 matrix, in which a lane has two neighbours in a row."""
    a0, a1, a2, a3, b0, b1 = (x.astype("f4").reshape(8, 8) for x in registers[:6])
    total = np.block([[a0, a2], [a1, a3]]) @ np.hstack([b0, b1]).T
    return np.hstack(registers[6:]) + np.hstack(
        [half.reshape(32, 2) for half in (total[:8], total[8:])]
    )


def _in_wave(name, *values):
    lanes = np.arange(len(values[0]))
    if "mfma.f32.16x16x16f16" in name:
        return _mfma(*values)
    if "mma.m16n8k16" in name:
        return _mma_sync(*values)
    if "ldmatrix" in name:
        rows = np.stack([_at(x, "i2", 8) for x in values[0][:, 0]]).reshape(4, 8, 8)
        rows = rows.transpose(0, 2, 1) if "trans" in name else rows
        return np.hstack([matrix.reshape(32, 2) for matrix in rows])
    if "shfl.sync.bfly" in name:
        return values[1][lanes ^ values[2][:, 0]]
    if "ds.bpermute" in name:
        return values[1][values[0][:, 0] // 4 % 64]
    assert "ds.swizzle" in name and values[1][0, 0] & 0x83FF == 0x1F, name
    return values[0][lanes ^ (values[1][0, 0] >> 10)]


def run_llvm(text, symbol, tensors, workgroups, threads, lanes):
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    text, intrinsics = _for_host(text)
    own, failures = threading.local(), []
    everyone = threading.Barrier(threads, timeout=120)
    waves = [
        (threading.Barrier(lanes, timeout=120), [None] * (lanes + 1))
        for _ in range(threads // lanes)
    ]

    def evaluate(name, values):
        lane = own.thread % lanes
        if re.search(r"workitem\.id\.x|\.tid\.x|workgroup\.id\.x|ctaid\.x", name):
            return np.int32(own.workgroup if re.search("workgroup|ctaid", name) else own.thread)
        if "mbcnt" in name:
            return values[1] + np.int32(min(lane, 32) if "lo" in name else max(lane - 32, 0))
        if re.search("exp2|ex2", name):
            return np.exp2(values[0])
        if "barrier" in name:
            return np.int32(everyone.wait())
        if "cp.async" in name:
            if values[1:]:
                count = values[2][0] if values[2:] else 16
                ctypes.memset(int(values[0][0]), 0, 16)
                ctypes.memmove(int(values[0][0]), int(values[1][0]), int(count))
            return np.int32(0)
        meeting, board = waves[own.thread // lanes]
        board[lane] = values
        if meeting.wait() == 0:
            board[-1] = _in_wave(name, *map(np.stack, zip(*board[:-1], strict=True)))
        meeting.wait()
        return board[-1][lane]

    @_HOST
    def host(number, slots):
        name, kinds = intrinsics[number]
        try:
            values = [_argument(slots + _SLOT * (i + 1), kind) for i, kind in enumerate(kinds)]
            data = evaluate(name, values).tobytes()
            ctypes.memmove(slots, data, len(data))
        except Exception as error:  # it cannot pass through the kernel's frames
            failures.append(error)
            for barrier in (everyone, *(meeting for meeting, _ in waves)):
                barrier.abort()

    llvm.add_symbol("host", ctypes.cast(host, ctypes.c_void_p).value)
    cpu = {"cpu": llvm.get_host_cpu_name(), "features": llvm.get_host_cpu_features().flatten()}
    machine = llvm.Target.from_default_triple().create_target_machine(opt=0, **cpu)
    with llvm.create_mcjit_compiler(llvm.parse_assembly(text), machine) as engine:
        kernel = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * len(tensors))(
            engine.get_function_address(symbol)
        )

        def work(thread):
            for own.workgroup in range(workgroups):
                own.thread = thread
                kernel(*(x.data_ptr() for x in tensors))
                everyone.wait()

        with ThreadPoolExecutor(threads) as pool:
            pending = [pool.submit(work, thread) for thread in range(threads)]
    for error in (*failures, *filter(None, (x.exception() for x in pending))):
        raise error
